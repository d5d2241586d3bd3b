//! Admission and scheduling, through `tare-engine` alone.

mod admission;
mod disk;
mod pool;
mod recorder;
mod scheduler;

use tare_engine::{Builder, Device, Engine, Kernel, Options, Spec};
use tare_tests::fixtures;

fn spec(model: &str) -> Spec {
    Spec::open(fixtures().join(model)).unwrap()
}

/// On the fastest kernel that can be expected to choose transformers' very tokens.
fn builder(spec: &Spec) -> Builder<'_> {
    let kernel = Kernel::available().filter(|kernel| !kernel.to_string().ends_with("bf16")).last().unwrap();
    let mut options = Options { kernel, device: Device::Cpu, ..Options::default() };
    options.settings.chunk_tokens = 32;
    Engine::builder(spec).options(options).context_tokens(256)
}
