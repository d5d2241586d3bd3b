//! Guessing ahead changes no bit, each drafter guesses what it should, and the plan holds them.

mod bits;
mod draft_model;
mod plan;
mod predictor;
mod script;

use std::sync::Arc;

use tare_engine::{Builder, Device, Draft, Engine, Kernel, Options, Spec};
use tare_tests::fixtures;

fn spec(model: &str) -> Spec {
    Spec::open(fixtures().join(model)).unwrap()
}

fn drafted_by(model: &str) -> Draft {
    Draft::Model(Arc::new(spec(model)))
}

fn options(kernel: Kernel, cache: &str) -> Options {
    let mut options = Options { kernel, device: Device::Cpu, ..Options::default() };
    let settings = &mut options.settings;
    let (keys, values) = cache.split_once('/').unwrap_or((cache, cache));
    settings.key_type = keys.parse().unwrap();
    settings.value_type = values.parse().unwrap();
    settings.context_tokens = 700;
    settings.chunk_tokens = 32;
    settings.threads = 2;
    options
}

fn builder(spec: &Spec) -> Builder<'_> {
    Engine::builder(spec).options(options(Kernel::Auto, "f16"))
}
