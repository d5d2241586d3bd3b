//! Admission and scheduling, through `tare-engine` alone.

mod admission;
mod disk;
mod pool;
mod recorder;
mod rewritten;
mod salts;
mod scheduler;
mod snapshots;

use tare_engine::{Builder, Device, Engine, Kernel, Options, Spec};
use tare_tests::fixtures;

fn spec(model: &str) -> Spec {
    Spec::open(fixtures().join(model)).unwrap()
}

fn builder(spec: &Spec) -> Builder<'_> {
    let mut options = Options { kernel: Kernel::fastest_in_f32(), device: Device::Cpu, ..Options::default() };
    options.settings.chunk_tokens = 32;
    Engine::builder(spec).options(options).context_tokens(256)
}
