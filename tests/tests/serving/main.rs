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

/// The fastest that keeps activations in f32, and so can be expected to choose transformers' very tokens.
fn f32_kernel() -> Kernel {
    Kernel::available().filter(|kernel| !kernel.rounds_to_bf16()).last().unwrap()
}

fn builder(spec: &Spec) -> Builder<'_> {
    let mut options = Options { kernel: f32_kernel(), device: Device::Cpu, ..Options::default() };
    options.settings.chunk_tokens = 32;
    Engine::builder(spec).options(options).context_tokens(256)
}
