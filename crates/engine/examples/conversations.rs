//! Holds a conversation of two turns about each topic, all at once, within a bound on the whole process's memory.
//!
//!     cargo run --release -p tare-engine --example conversations -- Qwen/Qwen3-0.6B 2000 tides bees glass

use tare_engine::{Answer, Chat, Engine, Request, Scheduler, Source, Spec, Tokenizer, peak_rss_bytes};

const CONTEXT_TOKENS: usize = 2048;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, megabytes, topics @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: conversations MODEL MEGABYTES TOPIC...".into());
    };
    let bound_bytes = megabytes.parse::<u64>()? * 1_000_000;
    let spec = Spec::read(&Source::parse(model)?.fetch(&mut |_, _, _| {})?)?;
    let tokenizer = Tokenizer::load(&spec)?;
    // It takes a smaller cache type if it must, and fails before it allocates if none is small enough.
    let builder = Engine::builder(&spec).context_tokens(CONTEXT_TOKENS).slots(topics.len());
    let mut scheduler = Scheduler::new(builder.memory_bytes(bound_bytes).best_cache(None, None).load()?)?;

    let request = Request { sampling: tokenizer.sampling_defaults().into(), max_tokens: Some(400), stop: Vec::new() };
    let answer =
        |index, chat: &Chat| Answer::new(index, &tokenizer, tokenizer.chat_prompt(chat)?, &request, CONTEXT_TOKENS);
    let mut chats: Vec<Chat> =
        topics.iter().map(|topic| Chat::user(&format!("Tell me a fact about {topic}."))).collect();
    for (index, chat) in chats.iter().enumerate() {
        scheduler.submit(answer(index, chat)?);
    }
    while !scheduler.is_idle() {
        scheduler.step();
        while let Some(ended) = scheduler.take_ended() {
            let index = ended.label();
            let cached_tokens = ended.cached_tokens();
            let reply = ended.into_reply()?.content;
            println!("[{}, {cached_tokens} tokens reused] {reply}", topics[index]);
            let chat = &mut chats[index];
            if chat.messages.len() == 1 {
                chat.push("assistant", &reply);
                chat.push("user", "Say that in five words.");
                scheduler.submit(answer(index, chat)?);
            }
        }
    }
    let plan = scheduler.engine().plan();
    eprintln!("{} cache: {} bytes planned, peak {}", plan.settings.key_type, plan.total_bytes(), peak_rss_bytes());
    Ok(())
}
