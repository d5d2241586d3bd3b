//! The engine as a program would use it, held against transformers and Candle.

mod apart;
mod generate;
mod ledger;
mod logits;
mod packing;
mod tolerances;

use tare_engine::{Engine, Kernel, Options};
use tare_formats::Spec;
use tare_tests::fixtures;

fn spec(model: &str) -> Spec {
    Spec::open(fixtures().join(model)).unwrap()
}

fn options(kernel: Kernel, cache: &str) -> Options {
    let mut options = Options { kernel, device: "cpu".parse().unwrap(), ..Options::default() };
    options.settings.context_tokens = 128;
    options.settings.key_type = cache.parse().unwrap();
    options.settings.value_type = options.settings.key_type;
    options
}

fn load(model: &str, options: &Options) -> Engine {
    Engine::load(&spec(model), options).unwrap()
}

fn all_logits(model: &str, options: &Options, tokens: &[u32]) -> Vec<f32> {
    let (mut engine, mut logits) = (load(model, options), Vec::new());
    let mut sequence = engine.sequence().unwrap();
    let mut keep = |rows: &[f32]| {
        logits.extend_from_slice(rows);
        Ok(())
    };
    engine.feed_all(&mut sequence, tokens, &mut keep).unwrap();
    logits
}
