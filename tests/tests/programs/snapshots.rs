//! Going back in a recurrent state.

use std::ops::ControlFlow;

use tare_engine::{Chat, Engine, Kernel, Prompt, Request, Sequence, Tokenizer};
use tare_tests::{expected_logits, tokens, tolerance};

use crate::{VOCAB, f16_tolerance, hybrid_kernels, load, logits_after, options, spec};

#[test]
fn after_any_cut_the_logits_are_those_of_a_fresh_run() {
    let (tokens, expected) = (tokens("hybrid-moe"), expected_logits("hybrid-moe"));
    for kernel in hybrid_kernels() {
        let mut engine = load("hybrid-moe", &options(kernel, "f32", 16));
        let mut sequence = engine.sequence().unwrap();
        for (saved, kept) in [(0, 30), (30, 30), (20, 30), (1, 2), (40, 30), (30, 0)] {
            let fed = [&tokens[..kept], &[9; 50][kept..]].concat();
            sequence.truncate(0);
            if saved > 0 {
                engine.feed(&mut sequence, &fed[..saved]).unwrap();
                sequence.snapshot().unwrap();
            }
            engine.feed(&mut sequence, &fed[saved..]).unwrap();
            assert_eq!(sequence.reusable(kept), if saved <= kept { saved } else { 0 });
            sequence.truncate(kept);
            let found = logits_after(&mut engine, &mut sequence, &tokens[kept..60]);
            let case = format!("{kernel}, saved at {saved}, cut to {kept}");
            f16_tolerance(kernel).assert(&found, &expected[kept * VOCAB..60 * VOCAB], &case);
        }
    }
}

/// A conversation on one sequence.
struct Talk {
    engine: Engine,
    sequence: Sequence,
    tokenizer: Tokenizer,
}

impl Talk {
    fn new(cache: &str, snapshots: usize) -> Self {
        let spec = spec("hybrid");
        let builder = Engine::builder(&spec).options(options(Kernel::Auto, cache, 48)).context_tokens(2000);
        let engine = builder.snapshots(snapshots).load().unwrap();
        Self { sequence: engine.sequence().unwrap(), engine, tokenizer: Tokenizer::load(&spec).unwrap() }
    }

    fn prompt(&self, messages: &[(&str, &str)]) -> Prompt {
        let mut chat = Chat::default();
        chat.set_thinking(false);
        messages.iter().for_each(|(role, content)| chat.push(role, content));
        self.tokenizer.chat_prompt(&chat).unwrap()
    }

    /// Writes a reply, and returns the text of the prompt that had to be read for it.
    fn read_for(&mut self, prompt: &Prompt) -> String {
        let request = Request { max_tokens: Some(5), ..Request::default() };
        let go_on = |_: &_| ControlFlow::Continue(());
        let done = self.engine.generate(&mut self.sequence, &self.tokenizer, prompt, &request, go_on).unwrap();
        assert_eq!(done.cached_tokens + done.prefill.tokens, prompt.tokens.len());
        assert!(self.sequence.snapshot_bytes() <= self.engine.plan().snapshot_bytes());
        self.tokenizer.decode(&prompt.tokens[done.cached_tokens..])
    }

    /// The same for a chat. The state that it leaves is held against that of a sequence that was never cut.
    fn read(&mut self, messages: &[(&str, &str)]) -> String {
        let read = self.read_for(&self.prompt(messages));
        let mut fresh = self.engine.sequence().unwrap();
        let all = [self.sequence.tokens(), &[7]].concat();
        let expected = self.engine.feed(&mut fresh, &all).unwrap().to_vec();
        let most =
            if self.engine.plan().settings.key_type.is_tiered() { tolerance::Q8_0_CACHE } else { tolerance::F32_FAR };
        most.assert(self.engine.feed(&mut self.sequence, &[7]).unwrap(), &expected, &read);
        read
    }
}

const OPENING: &str = "<|im_start|>assistant\n<think>\n\n</think>\n\n";

const SYSTEM: (&str, &str) = (
    "system",
    "Answer in French, and keep to what the documents say. Where they say nothing, say so. Be brief, and be polite.",
);

#[test]
fn the_next_turn_reads_the_last_reply_and_what_is_new_and_a_new_conversation_keeps_the_system_prompt() {
    let mut talk = Talk::new("f32", 2);
    let mut messages = vec![SYSTEM, ("user", "one")];
    assert!(talk.read(&messages).starts_with("<|im_start|>system"));
    for (reply, question) in [("A", "two"), ("B", "three"), ("C", "four")] {
        messages.extend([("assistant", reply), ("user", question)]);
        assert_eq!(
            talk.read(&messages),
            format!("\n{reply}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n{OPENING}")
        );
    }
    assert_eq!(talk.read(&messages), "\n<think>\n\n</think>\n\n");
    assert_eq!(talk.read(&[SYSTEM, ("user", "other")]), format!("\nother<|im_end|>\n{OPENING}"));
    assert_eq!(talk.sequence.snapshot_bytes(), 2 * talk.engine.plan().state_bytes());
}

#[test]
fn after_many_calls_a_question_goes_back_only_to_the_first_reply_since_the_last_one() {
    let mut talk = Talk::new("f32", 3);
    let mut messages = vec![SYSTEM, ("user", "one")];
    talk.read(&messages);
    for _ in 0..4 {
        messages.extend([("assistant", "thought, call"), ("user", "<tool_response>\n7\n</tool_response>")]);
        assert_eq!(talk.read(&messages).matches("call").count(), 1);
    }
    // The template now drops the thinking of all those replies.
    messages.iter_mut().filter(|(role, _)| *role == "assistant").for_each(|message| message.1 = "call");
    messages.extend([("assistant", "done"), ("user", "two")]);
    assert!(talk.read(&messages).starts_with("\ncall<|im_end|>"));
    assert!(talk.read(&[SYSTEM, ("user", "other")]).starts_with("\nother"));
}

#[test]
fn with_fewer_snapshots_the_latest_reply_comes_first_and_with_none_all_is_read() {
    for (snapshots, start) in [(1, "\nA<|im_end|>"), (0, "<|im_start|>system")] {
        let mut talk = Talk::new("f32", snapshots);
        talk.read(&[SYSTEM, ("user", "one")]);
        assert!(talk.read(&[SYSTEM, ("user", "one"), ("assistant", "A"), ("user", "two")]).starts_with(start));
        assert!(talk.read(&[SYSTEM, ("user", "other")]).starts_with("<|im_start|>system"));
    }
}

#[test]
fn a_tiered_cache_goes_back_by_less_than_a_block_more() {
    let mut talk = Talk::new("t8", 3);
    let long = "x y ".repeat(100);
    let first = [SYSTEM, ("user", &long)];
    talk.read(&first);
    for (messages, exact) in [
        (
            &[&first[..], &[("assistant", "A"), ("user", "two")]].concat(),
            "\nA<|im_end|>\n<|im_start|>user\ntwo<|im_end|>\n",
        ),
        (&vec![SYSTEM, ("user", "other")], "\nother<|im_end|>\n"),
    ] {
        let read = talk.read(messages);
        let extra = read.strip_suffix(&format!("{exact}{OPENING}")).unwrap();
        assert!(talk.tokenizer.encode(extra).unwrap().len() < 64, "{extra}");
    }
}

#[test]
fn raw_prompts_get_a_snapshot_where_two_of_them_have_parted() {
    let mut talk = Talk::new("f32", 3);
    let shared = "x y ".repeat(100);
    let mut read = |ending: &str| talk.read_for(&talk.tokenizer.raw_prompt(&format!("{shared}{ending}")).unwrap());
    assert!(read("123").starts_with(&shared) && read("456").starts_with(&shared));
    for ending in ["789", "012", "345", "678"] {
        assert_eq!(read(ending), ending);
    }
    assert_eq!(read("678"), "8");
}
