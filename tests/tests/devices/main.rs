//! A GPU's two paths without a GPU: the portable one on Candle's CPU device, and the tuned one on the host shim.

mod borrowing;
mod caches;
mod check;
mod faults;
mod hybrids;
mod logits;
mod ordering;
mod placement;
mod ranges;

use tare_engine::{Device, Engine, Kernel, Options, Plan, Sequence, Settings};
use tare_formats::{Spec, Weights};
use tare_shim::Shim;
use tare_tests::fixtures;

const PATHS: [Kernel; 2] = [Kernel::Portable, Kernel::Tuned];

fn options(kernel: Kernel, cache: &str, chunk_tokens: usize) -> Options {
    let mut options = Options { kernel, device: Device::Cpu, ..Options::default() };
    let settings = &mut options.settings;
    (settings.context_tokens, settings.chunk_tokens, settings.threads) = (320, chunk_tokens, 1);
    (settings.key_type, settings.value_type) = (cache.parse().unwrap(), cache.parse().unwrap());
    options
}

fn on_shim(model: &str, options: &Options, shim: &Shim) -> Engine {
    let spec = Spec::open(fixtures().join(model)).unwrap();
    try_on_shim(&spec, options, shim.clone()).unwrap()
}

fn try_on_shim(spec: &Spec, options: &Options, shim: Shim) -> tare_engine::Result<Engine> {
    let settings = Settings { gpu: Some(options.settings.gpu.unwrap_or_default()), ..options.settings.clone() };
    Engine::from_plan(Plan::new(spec, &settings)?, &Weights::map(spec)?, options.kernel, Some(Box::new(shim)))
}

/// An engine that is really on the path asked for.
fn load(model: &str, options: &Options) -> Engine {
    let engine = match options.kernel {
        Kernel::Tuned => on_shim(model, options, &Shim::default()),
        _ => Engine::load(&Spec::open(fixtures().join(model)).unwrap(), options).unwrap(),
    };
    assert_eq!((engine.kernel(), engine.fallback()), (options.kernel, None), "{model}");
    engine
}

fn logits_after(engine: &mut Engine, sequence: &mut Sequence, tokens: &[u32]) -> Vec<f32> {
    let mut logits = Vec::new();
    let mut keep = |row: &[f32]| {
        logits.extend_from_slice(row);
        Ok(())
    };
    engine.feed_all(sequence, tokens, &mut keep).unwrap();
    logits
}

fn all_logits(engine: &mut Engine, tokens: &[u32]) -> Vec<f32> {
    let mut sequence = engine.sequence().unwrap();
    logits_after(engine, &mut sequence, tokens)
}
