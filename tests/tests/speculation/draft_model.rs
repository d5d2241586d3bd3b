//! A draft model guesses from the conversation as it is, whatever it guessed before.

use tare_engine::{Engine, Kernel, check_draft_tokens};
use tare_tests::{copy_of, edit_json};

use crate::script::{Script, played, repetitive};
use crate::{builder, drafted_by, options, spec};

fn likeliest(logits: &[f32]) -> u32 {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32
}

#[test]
fn each_guess_is_the_small_model_s_likeliest_token_after_a_miss_too() {
    for small in ["moe", "hybrid-moe", "window"] {
        // In each round it is right so many times of 3, and then the reply goes another way.
        let rounds = [3, 0, 1, 3, 3, 2, 0, 0, 2, 1];
        let mut alone = Engine::load(&spec(small), &options(Kernel::Auto, "f16")).unwrap();
        let mut tokens = repetitive(7, 71);
        for right in rounds {
            for step in 0..=right {
                let mut sequence = alone.sequence().unwrap();
                let best = likeliest(alone.feed(&mut sequence, &tokens).unwrap());
                tokens.push(if step < right { best } else { (best + 1) % 320 });
            }
        }
        let main = spec("dense");
        let engine = builder(&main).draft(drafted_by(small)).draft_tokens(3).load().unwrap();
        let guesses = played(engine, &[Script::new(&tokens, 70)])[0].guesses;
        assert_eq!((guesses.drafted_tokens, guesses.accepted_tokens), (33, rounds.iter().sum()), "{small}");
    }
}

#[test]
fn it_goes_on_guessing_past_its_own_window() {
    let short = copy_of("hybrid");
    edit_json(&short.path().join("config.json"), |config| config["text_config"]["max_position_embeddings"] = 48.into());
    let draft = tare_engine::Draft::Model(tare_engine::Spec::open(short.path()).unwrap().into());
    let main = spec("dense");
    let engine = builder(&main).draft(draft).draft_tokens(1).load().unwrap();
    assert_eq!(engine.plan().draft().drafter().unwrap().settings.context_tokens, 48);
    let guesses = played(engine, &[Script::new(&repetitive(8, 400), 100)])[0].guesses;
    assert!(guesses.drafted_tokens + guesses.accepted_tokens > 290, "{guesses:?}");
}

#[test]
fn another_tokenizer_is_refused() {
    check_draft_tokens(&spec("dense/model.gguf"), &spec("hybrid")).unwrap();
    let other = copy_of("dense");
    edit_json(&other.path().join("tokenizer.json"), |tokenizer| {
        let ids = &mut tokenizer["model"]["vocab"];
        (ids["a"], ids["b"]) = (ids["b"].clone(), ids["a"].clone());
    });
    let refusal = check_draft_tokens(&spec("moe"), &tare_engine::Spec::open(other.path()).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("another tokenizer"), "{refusal}");
}
