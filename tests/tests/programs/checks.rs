//! What every family has to pass, against transformers' logits.

use tare_engine::{CpuExperts, Feed, Kernel, Split};
use tare_tests::tolerance::Tolerance;
use tare_tests::{expected_logits, tokens};

use crate::{VOCAB, all_logits, hybrid_kernels, load, load_with, options, some_fusions, spec};

pub fn on_every_back_end(model: &str, chunks_tokens: [usize; 4], tolerance: impl Fn(Kernel) -> Tolerance) {
    for (kernel, chunk_tokens) in hybrid_kernels().flat_map(|kernel| chunks_tokens.map(|it| (kernel, it))) {
        let found = all_logits(&mut load(model, &options(kernel, "f32", chunk_tokens)), &tokens(model));
        let case = format!("{model}, {kernel}, chunks of {chunk_tokens}");
        tolerance(kernel).assert(&found, &expected_logits(model), &case);
    }
}

pub fn with_fewer_fusions(model: &str, tolerance: impl Fn(Kernel) -> Tolerance) {
    for (kernel, fusions) in Kernel::available().flat_map(|kernel| some_fusions().map(move |it| (kernel, it))) {
        let mut engine = load_with(&spec(model), &options(kernel, "f32", 37), &fusions);
        let case = format!("{model}, {kernel}, {fusions:?}");
        tolerance(kernel).assert(&all_logits(&mut engine, &tokens(model)), &expected_logits(model), &case);
    }
}

/// One step reads the start of a new sequence and the `later` tokens of another, with each share of the model on a GPU.
pub fn in_a_batch(model: &str, later: std::ops::Range<usize>, tolerance: impl Fn(Kernel) -> Tolerance) {
    let splits = [(None, false), (None, true), (Some(2), true), (Some(1), false)];
    let (tokens, expected) = (tokens(model), expected_logits(model));
    let row = |count: usize| &expected[(count - 1) * VOCAB..][..VOCAB];
    for kernel in hybrid_kernels() {
        let mut options = options(kernel, "f32", 32);
        let gpu = options.settings.gpu;
        for (layers, cpu_moe) in splits.into_iter().take(if gpu.is_some() { splits.len() } else { 1 }) {
            options.settings.gpu = gpu.and(Some(Split {
                gpu_layers: layers,
                cpu_experts: if cpu_moe { CpuExperts::All } else { CpuExperts::None },
            }));
            let mut engine = load(model, &options);
            let [mut new, mut ahead] = [(); 2].map(|()| engine.sequence().unwrap());
            engine.feed(&mut ahead, &tokens[..later.start]).unwrap();
            let mut feeds = [
                Feed { sequence: &mut new, tokens: &tokens[..19] },
                Feed { sequence: &mut ahead, tokens: &tokens[later.clone()] },
            ];
            let case = format!("{model}, {kernel}, {layers:?}, {cpu_moe}");
            tolerance(kernel).assert(engine.step(&mut feeds).unwrap(), &[row(19), row(later.end)].concat(), &case);
            let on_gpu = ahead.ledger().iter().filter(|layer| layer.on_gpu).map(|layer| layer.allocated_bytes).sum();
            let planned = engine.plan().gpu.as_ref().map_or((0, 0), |gpu| (gpu.weights_bytes, gpu.kv_bytes));
            assert_eq!((engine.gpu_weights_bytes(), on_gpu), planned, "{case}");
        }
    }
}

pub fn same_bits_on_any_threads(model: &str) {
    let [one, three] = [1, 3].map(|threads| {
        let mut options = options(Kernel::available().last().unwrap(), "f16", 37);
        options.settings.threads = threads;
        all_logits(&mut load(model, &options), &tokens(model))
    });
    assert!(one == three, "{model}");
}
