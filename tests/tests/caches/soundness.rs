use candle_core::{DType, Device, Tensor, safetensors};
use tare_engine::{Kernel, Options};
use tare_plan::CacheType::{self, F16, F32, Q4_0, Q5_0, Q8_0, T2, T3, T4, T8};
use tare_tests::{copy_of, relative_error};
use tempfile::TempDir;

use crate::{TIERED, VOCAB, WINDOW, every_pair, exact_kernels, fresh, load, logits, options, text};

/// A copy of a fixture in which `gain` multiplies each row of each tensor.
pub fn scaled(model: &str, gain: impl Fn(&str, usize) -> f32) -> TempDir {
    let copy = copy_of(model);
    let path = copy.path().join("model.safetensors");
    let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
    for (name, tensor) in &mut tensors {
        let gains = Tensor::from_iter((0..tensor.dim(0).unwrap()).map(|row| gain(name, row)), &Device::Cpu).unwrap();
        let gains = if tensor.rank() == 2 { gains.unsqueeze(1).unwrap() } else { gains };
        *tensor = tensor.to_dtype(DType::F32).unwrap().broadcast_mul(&gains).unwrap();
    }
    safetensors::save(&tensors, &path).unwrap();
    copy
}

/// The type's error in the logits past the window, against an f32 cache.
fn cost(model: impl AsRef<std::path::Path>, kind: CacheType) -> f32 {
    let [found, exact] = [kind, F32].map(|kind| fresh(&model, &options([kind; 2], 64), &text(400, 0)));
    relative_error(&found[WINDOW * VOCAB..], &exact[WINDOW * VOCAB..])
}

/// A value on the edge of a step may round either way, but two paths must agree far better than the type does.
/// A chunk of 1 is the decode path, so this also shows that prefill sees no fresher copy of the keys.
#[test]
fn every_kernel_matches_the_reference_in_prefill_and_decode() {
    let tokens = text(290, 0);
    let exact = fresh("dense", &options([F32; 2], 512), &tokens);
    for pair in every_pair() {
        let expected = fresh("dense", &Options { kernel: Kernel::Reference, ..options(pair, 512) }, &tokens);
        let cost = relative_error(&expected, &exact);
        for kernel in Kernel::available().filter(|&kernel| kernel != Kernel::Reference) {
            let most = if exact_kernels().any(|exact| exact == kernel) { 5e-4 + 0.25 * cost } else { 0.025 + cost };
            for (chunk_tokens, threads) in [(1, 1), (37, 2), (512, 1)] {
                let mut options = Options { kernel, ..options(pair, chunk_tokens) };
                options.settings.threads = threads;
                let error = relative_error(&fresh("dense", &options, &tokens), &expected);
                assert!(error < most, "{pair:?}, {kernel}, chunks of {chunk_tokens}: {error}; the type costs {cost}");
            }
        }
    }
}

#[test]
fn a_bit_more_about_halves_the_error() {
    for ladder in [&[(T8, 8), (T4, 4), (T3, 3), (T2, 2)][..], &[(Q8_0, 8), (Q5_0, 5), (Q4_0, 4)]] {
        let costs: Vec<f32> = ladder.iter().map(|&(kind, bits)| cost("dense", kind) * 2f32.powi(bits)).collect();
        assert!(costs.iter().all(|cost| (0.5..2.0).contains(&(cost / costs[1])) && *cost < 4.0), "{costs:?}");
    }
}

#[test]
fn outlier_keys_wreck_q4_0_and_leave_the_tiered_types_alone() {
    let twin = scaled("qwen2", |name, row| match (row % 16, name.contains("k_proj"), name.contains("q_proj")) {
        (3 | 13, true, _) => 32.0,
        (3 | 13, _, true) => 1.0 / 32.0,
        _ => 1.0,
    });
    assert!(cost(&twin, Q4_0) > 4.0 * cost("qwen2", Q4_0));
    for kind in TIERED {
        let (plain, outliers) = (cost("qwen2", kind), cost(&twin, kind));
        assert!(outliers < 1.2 * plain, "{kind}: {plain}, and {outliers} with outliers");
    }
}

#[test]
fn zero_and_constant_heads_are_sound() {
    // Without its weights a projection is its bias, the same for every token. Equal rows have equal errors, which
    // attention does not average away.
    let silenced = [&["k_proj"][..], &["v_proj"], &["q_proj"], &["k_proj", "q_proj"], &["k_proj.w", "v_proj.w"]];
    for names in silenced {
        let model = scaled("qwen2", |name, _| if names.iter().any(|part| name.contains(part)) { 0.0 } else { 1.0 });
        for kind in CacheType::ALL.iter().copied().filter(|kind| kind.is_quantized()) {
            let (found, usual) = (cost(&model, kind), cost("qwen2", kind));
            assert!(found < 4.0 * usual, "{kind} without {names:?}: {found}, and {usual} with");
        }
    }
}

#[test]
fn within_the_window_a_tiered_cache_is_f16() {
    for length in [1, 5, 13, WINDOW] {
        let expected = fresh("dense", &options([F16; 2], 64), &text(length, 0));
        for kind in TIERED {
            assert_eq!(fresh("dense", &options([kind; 2], 64), &text(length, 0)), expected, "{kind}, {length}");
        }
    }
    let [tiered, halves] = [T4, F16].map(|kind| fresh("dense", &options([kind; 2], 64), &text(WINDOW + 1, 0)));
    assert_ne!(tiered[WINDOW * VOCAB..], halves[WINDOW * VOCAB..]);
}

#[test]
fn a_cache_cut_anywhere_goes_on_about_as_well_as_a_fresh_one() {
    for pair in every_pair() {
        let mut engine = load("dense", &options(pair, 64));
        for kept in [0, 1, 11, 12, 13, 75, 76, 77, WINDOW, WINDOW + 1, 203, 204, 267, 268, 269, 339] {
            let mut sequence = engine.sequence().unwrap();
            let mut prompt = text(340, 0);
            engine.feed(&mut sequence, &prompt).unwrap();
            prompt.splice(kept.., text(500 - kept, 1));
            sequence.truncate(kept);
            let reused = logits(&mut engine, &mut sequence, &prompt[kept..]);

            let [anew, exact] = [pair, [F32; 2]].map(|pair| fresh("dense", &options(pair, 64), &prompt));
            let [error, cost] =
                [&reused[..], &anew[kept * VOCAB..]].map(|own| relative_error(own, &exact[kept * VOCAB..]));
            // Part of a block may be rounded twice.
            assert!(error < 5e-4 + 2.0 * cost, "{pair:?} cut to {kept}: {error}, and {cost} afresh");
            assert!(kept > 0 || reused == anew, "{pair:?} remembers what it was cleared of");
        }
    }
}

#[test]
fn reusing_a_prefix_again_and_again_does_not_wear_it() {
    let mut engine = load("dense", &options([T2; 2], 64));
    for (shared, kept) in [(5, 0), (75, 0), (76, 76), (130, 76), (204, 204)] {
        // No text holds the tokens from 317 on, so two requests share just the prefix.
        let request = |turn: u32| [text(shared, 0), vec![317 + turn % 2], text(399 - shared, turn % 2)].concat();
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &request(1)).unwrap();
        let replies = [0, 1, 2, 3, 4, 5, 6].map(|turn| {
            assert_eq!(sequence.keep_prefix_of(&request(turn)), kept);
            logits(&mut engine, &mut sequence, &request(turn)[kept..])
        });
        assert!(replies[6] == replies[0], "{shared} shared");
    }
}
