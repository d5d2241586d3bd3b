//! Replies after an image: drafting, reused prefixes and shared passes.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use tare_engine::{
    Answer, Completion, Draft, Engine, Error, Image, ImageSpan, Kernel, Prompt, Reuse, Scheduler, Sequence, Spec, Task,
    Tokenizer,
};
use tare_models::image_ids::proven_prefix;
use tare_tests::gguf::{F32, Gguf, Taken};
use tare_tests::vision::{CHECKPOINTS, cases, converted, picture};

use super::images::{asking, builder, greedy, image, prompt_of, seeing, spec};

fn reply(engine: &mut Engine, sequence: &mut Sequence, tokenizer: &Tokenizer, prompt: &Prompt) -> Completion {
    engine.generate(sequence, tokenizer, prompt, &greedy(8), |_| ControlFlow::Continue(())).unwrap()
}

#[test]
fn greedy_replies_are_transformers_with_and_without_guesses() {
    for model in CHECKPOINTS {
        let spec = spec(model);
        let tokenizer = Tokenizer::load(&spec).unwrap();
        for draft in [Draft::Off, Draft::Ngram, Draft::Model(spec.clone().into())] {
            let mut options = seeing(Kernel::Auto, 32);
            options.settings.draft_tokens = (draft != Draft::Off).then_some(3);
            options.settings.draft = draft;
            let mut engine = Engine::load(&spec, &options).unwrap();
            // One sequence serves them all, so each starts from what the last has left.
            let mut sequence = engine.sequence().unwrap();
            for case in cases(model) {
                let prompt = prompt_of(&tokenizer, &case.messages);
                let tokens = reply(&mut engine, &mut sequence, &tokenizer, &prompt).reply.tokens;
                assert_eq!(tokens, case.greedy, "{model}, {}", case.name);
            }
        }
    }
}

/// The converted Qwen3.5, with a copy of its last layer as a prediction layer.
fn with_prediction_layer(folder: &Path) -> Spec {
    let path = folder.join("model.gguf");
    let mut source = Gguf::read(&path);
    let mut model = Gguf::read(&path)
        .number("qwen35.block_count", 5)
        .number("qwen35.nextn_predict_layers", 1)
        .number("qwen35.full_attention_interval", 2)
        .without("qwen35.attention.recurrent_layers");
    for (name, ..) in source.tensors.clone() {
        if let Some(part) = name.strip_prefix("blk.3.") {
            model = model.put(&format!("blk.4.{part}"), source.take(&name).unwrap());
        }
    }
    let floats = |shape: &[u64]| {
        let values = (0..shape.iter().product()).map(|at: u64| (at as f32).sin());
        Taken { shape: shape.into(), kind: F32, bytes: values.flat_map(f32::to_le_bytes).collect() }
    };
    for norm in ["enorm", "hnorm", "shared_head_norm"] {
        model = model.put(&format!("blk.4.nextn.{norm}.weight"), floats(&[32]));
    }
    Spec::open(model.put("blk.4.nextn.eh_proj.weight", floats(&[32, 64])).write(folder, "model.gguf")).unwrap()
}

#[test]
fn a_prediction_layer_drafts_after_an_image_and_changes_no_token() {
    let folder = converted("qwen3.5");
    let spec = with_prediction_layer(folder.path());
    let tokenizer = Tokenizer::load(&spec).unwrap();
    let mut engine = builder(&spec).draft(Draft::PredictionLayer).draft_tokens(3).load().unwrap();
    let mut sequence = engine.sequence().unwrap();
    for case in cases("qwen3.5") {
        let prompt = prompt_of(&tokenizer, &case.messages);
        let go_on = |_: &_| ControlFlow::Continue(());
        let (completion, guesses) =
            engine.generate_counting_guesses(&mut sequence, &tokenizer, &prompt, &greedy(8), go_on).unwrap();
        assert_eq!(completion.reply.tokens, case.greedy, "{}", case.name);
        assert!(guesses.drafted_tokens > 0, "{}", case.name);
    }
}

/// Reads its prompt, and draws nothing.
struct Salted<'a>(&'a Prompt, &'a str);

impl Task for Salted<'_> {
    fn prompt(&self) -> &[u32] {
        &self.0.tokens
    }

    fn images(&self) -> &[ImageSpan] {
        &self.0.images
    }

    fn reuse(&self) -> Reuse<'_> {
        let mut reuse = Reuse::default();
        reuse.salt = Some(self.1);
        reuse.afresh = true;
        reuse
    }

    fn draw(&mut self, _: &mut [f32]) -> Option<u32> {
        None
    }

    fn fail(&mut self, error: Arc<Error>) {
        panic!("{error}")
    }
}

#[test]
fn an_images_rows_are_reused_only_under_the_same_salt() {
    let spec = spec("qwen3.5");
    let prompt = Tokenizer::load(&spec).unwrap().chat_prompt(&asking(&image("plain.png"), "What")).unwrap();
    let mut scheduler = Scheduler::new(builder(&spec).load().unwrap()).unwrap();
    for (salt, encoded) in [("one", 1), ("one", 1), ("other", 2)] {
        scheduler.submit(Salted(&prompt, salt));
        while !scheduler.is_idle() {
            scheduler.step();
        }
        assert_eq!(scheduler.engine().images_encoded(), encoded);
    }
}

#[test]
fn a_follow_up_reads_only_what_is_new_and_an_image_is_encoded_once() {
    for model in ["qwen3-vl", "qwen3.5"] {
        let spec = spec(model);
        let tokenizer = Tokenizer::load(&spec).unwrap();
        let mut engine = builder(&spec).load().unwrap();
        let mut sequence = engine.sequence().unwrap();
        let mut chat = asking(&image("plain.png"), "What");
        let first = tokenizer.chat_prompt(&chat).unwrap();
        reply(&mut engine, &mut sequence, &tokenizer, &first);
        chat.push("assistant", "the keys");
        chat.push("user", "and");
        let second = tokenizer.chat_prompt(&chat).unwrap();
        let again = reply(&mut engine, &mut sequence, &tokenizer, &second);
        assert!(again.cached_tokens > first.images[0].places().end, "{model}");

        let mut fresh = engine.sequence().unwrap();
        assert_eq!(reply(&mut engine, &mut fresh, &tokenizer, &second).reply.tokens, again.reply.tokens);
        assert_eq!(engine.images_encoded(), 1);
    }
}

#[test]
fn two_images_of_one_size_share_only_the_text_before_them_in_memory_and_on_disk() {
    let spec = spec("qwen3-vl");
    let tokenizer = Tokenizer::load(&spec).unwrap();
    // Only the bytes after the last chunk differ.
    let twin = Image::new("twin.png", [picture("plain.png"), vec![0]].concat()).unwrap();
    let [one, other] = [image("plain.png"), twin].map(|it| tokenizer.chat_prompt(&asking(&it, "What")).unwrap());
    let start = one.images[0].places().start;
    assert_eq!(one.tokens.len(), other.tokens.len());

    let folder = tempfile::tempdir().unwrap();
    let load = || builder(&spec).cache_dir(folder.path(), 1 << 30).load().unwrap();
    let mut engine = load();
    let mut sequence = engine.sequence().unwrap();
    reply(&mut engine, &mut sequence, &tokenizer, &one);
    let mut restarted = load();
    for (prompt, is_kept) in [(&other, false), (&one, true)] {
        let mut fresh = restarted.sequence().unwrap();
        assert_eq!(reply(&mut restarted, &mut fresh, &tokenizer, prompt).cached_tokens > start, is_kept);
    }
    let mut in_memory = builder(&spec).load().unwrap();
    let mut sequence = in_memory.sequence().unwrap();
    reply(&mut in_memory, &mut sequence, &tokenizer, &one);
    assert_eq!(reply(&mut in_memory, &mut sequence, &tokenizer, &other).cached_tokens, start);

    // Two images may agree in the bits that their first ids carry.
    assert_eq!([1, 4, 5].map(|rows| proven_prefix(&one.tokens, start + rows)), [start, start, start + 5]);
}

#[test]
fn replies_side_by_side_are_their_own_and_a_damaged_image_fails_alone() {
    let spec = spec("qwen3.5");
    let tokenizer = Tokenizer::load(&spec).unwrap();
    let cases = cases("qwen3.5");
    let mut scheduler = Scheduler::new(builder(&spec).slots(8).load().unwrap()).unwrap();
    let cut = Image::new("cut.png", picture("plain.png")[..200].into()).unwrap();
    let prompts = cases.iter().map(|case| prompt_of(&tokenizer, &case.messages));
    for (label, prompt) in prompts.chain([tokenizer.chat_prompt(&asking(&cut, "What")).unwrap()]).enumerate() {
        scheduler.submit(Answer::new(label, &tokenizer, prompt, &greedy(8), 400).unwrap());
    }
    while !scheduler.is_idle() {
        scheduler.step();
    }
    for _ in 0..=cases.len() {
        let answer = scheduler.take_ended().unwrap();
        match (cases.get(answer.label()), answer.into_reply()) {
            (Some(case), reply) => assert_eq!(reply.unwrap().tokens, case.greedy, "{}", case.name),
            (None, reply) => assert!(reply.unwrap_err().to_string().starts_with("cut.png: the image is damaged")),
        }
    }
}
