use tare_engine::{CacheCheck, Kernel};
use tare_plan::CacheType;
use tare_tests::relative_error;

use crate::{load, logits_after, options};

/// The logits of `length` tokens, and then of six more after a cut to a third of them.
fn run(kernel: Kernel, [keys, values]: [&str; 2], chunk_tokens: usize, length: usize) -> Vec<f32> {
    let mut options = options(kernel, keys, chunk_tokens);
    options.settings.value_type = values.parse().unwrap();
    let (mut engine, tokens) =
        (load("dense", &options), (0..length as u32).map(|at| at * at % 317).collect::<Vec<_>>());
    let mut sequence = engine.sequence().unwrap();
    let mut logits = logits_after(&mut engine, &mut sequence, &tokens);
    let check = CacheCheck::new(engine.plan(), &sequence);
    assert!(check.matches(), "{:?}: {check:?}", options.settings);
    sequence.truncate(length / 3);
    logits.extend(logits_after(&mut engine, &mut sequence, &tokens[..6]));
    logits
}

/// The CPU's scalar kernels have their own code for storing and for attention, and are held against transformers.
fn on_cpu(types: [&str; 2], length: usize) -> Vec<f32> {
    run(Kernel::Cpu("scalar"), types, 64, length)
}

fn every_pair() -> impl Iterator<Item = [&'static str; 2]> {
    CacheType::ALL.iter().map(|kind| [kind.name(); 2]).chain([["t4", "q8_0"], ["f16", "t3"]])
}

/// A value on the edge of a step may round either way, but two paths must agree far better than the type does.
fn assert_agrees(kernel: Kernel, types: [&str; 2], chunk_tokens: usize, length: usize) {
    let expected = on_cpu(types, length);
    let cost = relative_error(&expected, &on_cpu(["f32"; 2], length));
    let error = relative_error(&run(kernel, types, chunk_tokens, length), &expected);
    assert!(error < 1e-5 + 0.25 * cost, "{types:?}, {kernel}: {error}, and the type costs {cost}");
}

/// Three blocks retire, and the cut brings the second back.
#[test]
fn stock_operations_keep_every_cache_type_as_the_cpu_does() {
    every_pair().for_each(|types| assert_agrees(Kernel::Reference, types, 50, 310));
}

#[test]
fn tuned_decode_keeps_every_cache_type_as_the_cpu_does() {
    for types in every_pair() {
        let tiered = types.iter().any(|kind| kind.starts_with('t'));
        assert_agrees(Kernel::Tuned, types, 4, if tiered { 156 } else { 12 });
    }
}

/// With activations in bf16 many values round the other way, so these can only be as good as the type.
#[test]
fn prefill_on_either_path_costs_what_the_type_costs() {
    let exact = on_cpu(["f32"; 2], 280);
    let cases = every_pair()
        .map(|types| (Kernel::Portable, types))
        .chain([(Kernel::Tuned, ["t4", "q8_0"]), (Kernel::Tuned, ["s3", "s3"])]);
    for (kernel, types) in cases {
        let [cost, error] = [on_cpu(types, 280), run(kernel, types, 50, 280)].map(|own| relative_error(&own, &exact));
        assert!(error < 0.02 + 1.2 * cost, "{types:?}, {kernel}: {error}, and the type costs {cost}");
    }
}
