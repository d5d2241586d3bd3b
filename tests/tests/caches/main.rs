//! The quantised cache types, and their scoring.

mod bytes;
mod rows;
mod scoring;
mod shaped;
mod soundness;

use std::path::Path;

use tare_engine::{Engine, Kernel, Options, Sequence};
use tare_formats::Spec;
use tare_plan::CacheType::{self, F16, Q4_0, Q8_0, T2, T3, T4, T8};
use tare_tests::fixtures;

const TIERED: [CacheType; 4] = [T8, T4, T3, T2];
/// The first tokens and two blocks of 64.
const WINDOW: usize = 140;
const VOCAB: usize = 320;

fn every_pair() -> impl Iterator<Item = [CacheType; 2]> {
    CacheType::ALL.iter().map(|&kind| [kind; 2]).chain([[T8, T3], [T4, Q4_0], [Q8_0, T2], [F16, T4]])
}

/// The kernels that multiply floats in f32.
fn exact_kernels() -> impl Iterator<Item = Kernel> {
    Kernel::available().filter(|kernel| !kernel.rounds_to_bf16())
}

fn options([keys, values]: [CacheType; 2], chunk_tokens: usize) -> Options {
    let kernel = exact_kernels().last().unwrap();
    let mut options = Options { kernel, device: "cpu".parse().unwrap(), ..Options::default() };
    let settings = &mut options.settings;
    (settings.key_type, settings.value_type, settings.chunk_tokens) = (keys, values, chunk_tokens);
    (settings.context_tokens, settings.threads) = (512, 1);
    options
}

fn load(model: impl AsRef<Path>, options: &Options) -> Engine {
    Engine::load(&Spec::open(fixtures().join(model)).unwrap(), options).unwrap()
}

fn text(length: usize, seed: u32) -> Vec<u32> {
    (0..length as u32).map(|at| (at * at + seed * (at + 1)) % 317).collect()
}

fn logits(engine: &mut Engine, sequence: &mut Sequence, tokens: &[u32]) -> Vec<f32> {
    let mut all = Vec::new();
    let mut keep = |row: &[f32]| {
        all.extend_from_slice(row);
        Ok(())
    };
    engine.feed_all(sequence, tokens, &mut keep).unwrap();
    all
}

/// Every position's logits, from an empty cache.
fn fresh(model: impl AsRef<Path>, options: &Options, tokens: &[u32]) -> Vec<f32> {
    let mut engine = load(model, options);
    let mut sequence = engine.sequence().unwrap();
    logits(&mut engine, &mut sequence, tokens)
}
