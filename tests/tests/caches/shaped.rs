//! `s4`, `s3` and `s2`. Their search turns any change into other errors, so paths are held to the same cost, and not to
//! each other.

use std::path::Path;

use tare_engine::{CacheCheck, CacheType, Engine, Kernel, Options, Spec};
use tare_plan::CacheType::F32;
use tare_quant::tiers::{STRETCH_TOKENS, flip};
use tare_tests::{fixtures, relative_error};

use crate::soundness::scaled;
use crate::{VOCAB, WINDOW, exact_kernels, logits, options, text};

/// Three stretches have rows.
const TOKENS: usize = 700;

fn load(model: impl AsRef<Path>, formats: [&str; 2], change: impl Fn(&mut Options)) -> Engine {
    let mut options = options([F32; 2], 64);
    options.settings.context_tokens = TOKENS;
    change(&mut options);
    let [keys, values] = formats.map(|name| name.parse::<CacheType>().unwrap());
    let spec = Spec::open(fixtures().join(model)).unwrap();
    Engine::builder(&spec).options(options).cache(keys, values).load().unwrap()
}

fn past_the_window(mut engine: Engine) -> Vec<f32> {
    let mut sequence = engine.sequence().unwrap();
    let all = logits(&mut engine, &mut sequence, &text(TOKENS, 0));
    assert!(CacheCheck::new(engine.plan(), &sequence).matches());
    all[WINDOW * VOCAB..].to_vec()
}

fn cost(model: impl AsRef<Path>, formats: [&str; 2], change: impl Fn(&mut Options)) -> f32 {
    relative_error(&past_the_window(load(&model, formats, change)), &past_the_window(load(&model, ["f32"; 2], |_| {})))
}

#[test]
fn the_signs_are_murmurhash3s() {
    // The second unit of the first stretch has the hash of 1.
    let mut head = [1.0; 64];
    flip(STRETCH_TOKENS - 1, &mut head, 1);
    assert_eq!(head[32..].iter().rev().fold(0, |bits, &value| bits << 1 | u32::from(value < 0.0)), 0x514E_28B7);
    flip(STRETCH_TOKENS, &mut head, 1);
    assert_ne!(head, [1.0; 64]);
}

#[test]
fn where_queries_favour_some_channels_it_costs_far_less_in_the_same_bytes() {
    let choosy = scaled("qwen2", |name, row| if name.contains("q_proj") && row % 16 > 3 { 0.1 } else { 1.0 });
    for (shaped, plain) in [("s4", "t4"), ("s3", "t3"), ("s2", "t2")] {
        let [shaped_cost, plain_cost] = [shaped, plain].map(|keys| cost(&choosy, [keys, "f32"], |_| {}));
        assert!(shaped_cost < 0.8 * plain_cost, "{shaped}: {shaped_cost} against {plain_cost}");
        let [shaped, plain] = [shaped, plain].map(|name| load("qwen2", [name; 2], |_| {}).plan().total_bytes());
        assert_eq!(shaped, plain);
    }
}

#[test]
fn on_every_path_it_costs_no_more_than_the_plain_type() {
    for (shaped, plain) in [(["s4"; 2], ["t4"; 2]), (["s3", "t4"], ["t3", "t4"]), (["f16", "s4"], ["f16", "t4"])] {
        let most = 1.1 * cost("dense", plain, |_| {});
        for (kernel, chunk_tokens) in exact_kernels().flat_map(|kernel| [(kernel, 1), (kernel, 100)]) {
            if kernel != Kernel::Reference || chunk_tokens > 1 {
                let found = cost("dense", shaped, |it| (it.kernel, it.settings.chunk_tokens) = (kernel, chunk_tokens));
                assert!(found < most, "{shaped:?}, {kernel}, chunks of {chunk_tokens}: {found} of {most}");
            }
        }
    }
}

#[test]
fn the_threads_change_no_bit() {
    let [one, three] =
        [1, 3].map(|threads| past_the_window(load("dense", ["s3"; 2], |it| it.settings.threads = threads)));
    assert!(one == three);
}

#[test]
fn a_cut_in_a_later_stretch_brings_its_tokens_back() {
    let prompt = text(TOKENS, 0);
    let exact = past_the_window(load("dense", ["f32"; 2], |_| {}));
    let usual = cost("dense", ["s4"; 2], |_| {});
    for kernel in [Kernel::Reference, exact_kernels().last().unwrap()] {
        let mut engine = load("dense", ["s4"; 2], |it| it.kernel = kernel);
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &prompt).unwrap();
        let kept = 12 + STRETCH_TOKENS + 63;
        sequence.truncate(kept);
        let error =
            relative_error(&logits(&mut engine, &mut sequence, &prompt[kept..]), &exact[(kept - WINDOW) * VOCAB..]);
        assert!(error < 1.5 * usual, "{kernel}: {error}, and {usual} afresh");
    }
}

#[test]
fn outliers_and_silent_heads_are_sound() {
    let usual = cost("qwen2", ["s3"; 2], |_| {});
    let twin = scaled("qwen2", |name, row| match (row % 16, name.contains("k_proj"), name.contains("q_proj")) {
        (3 | 13, true, _) => 32.0,
        (3 | 13, _, true) => 1.0 / 32.0,
        _ => 1.0,
    });
    assert!(cost(&twin, ["s3"; 2], |_| {}) < 1.2 * usual);
    for names in [&["k_proj"][..], &["v_proj"], &["q_proj"], &["k_proj", "q_proj"], &["k_proj.w", "v_proj.w"]] {
        let model = scaled("qwen2", |name, _| if names.iter().any(|part| name.contains(part)) { 0.0 } else { 1.0 });
        let found = cost(&model, ["s3"; 2], |_| {});
        assert!(found < 4.0 * usual, "without {names:?}: {found}, and {usual} with");
    }
}
