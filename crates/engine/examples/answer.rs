//! Streams an answer, then sets the cache's formula beside its live tensors.
//!
//!     cargo run --release -p tare-engine --example answer -- Qwen/Qwen3-0.6B "Why is the sky blue?"

use std::io::{Write, stdout};
use std::ops::ControlFlow;

use tare_engine::{CacheCheck, Engine, Options, Request};
use tare_formats::{Source, Spec};
use tare_text::{Chat, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: answer MODEL QUESTION".into());
    };
    let spec = Spec::read(&Source::parse(model)?.fetch(&mut |_, _, _| {})?)?;
    let tokenizer = Tokenizer::load(&spec)?;
    let mut engine = Engine::load(&spec, &Options::default())?;
    let mut sequence = engine.sequence()?;

    let prompt = tokenizer.chat_prompt(&Chat::user(question))?;
    let request = Request { sampling: tokenizer.sampling_defaults().into(), ..Request::default() };
    engine.generate(&mut sequence, &tokenizer, &prompt, &request, |delta| {
        match write!(stdout(), "{}", delta.content).and_then(|()| stdout().flush()) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    })?;

    let cache = CacheCheck::new(engine.plan(), &sequence);
    eprintln!("\n{} tokens: {} bytes computed, {} measured", cache.tokens, cache.formula_bytes, cache.used_bytes);
    Ok(())
}
