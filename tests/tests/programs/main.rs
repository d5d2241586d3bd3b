//! What follows from a family's program on every back end: windows, recurrent states, and operations that no fusion covers.

mod after_images;
mod checks;
mod converters;
mod gpt_oss;
mod hybrid_files;
mod hybrids;
mod images;
mod many_threads;
mod qwen4;
mod snapshots;
mod unfused;
mod windows;

use tare_engine::{Device, Engine, Kernel, Options, Plan, Sequence, Settings, Spec, Split};
use tare_formats::Weights;
use tare_plan::steps::{Fusion, Work};
use tare_shim::Shim;
use tare_tests::fixtures;
use tare_tests::tolerance::{self, Tolerance};

/// Of every fixture here.
const VOCAB: usize = 320;

/// Every CPU kernel, and a GPU's two paths.
fn kernels() -> impl Iterator<Item = Kernel> {
    Kernel::available().chain([Kernel::Portable, Kernel::Tuned])
}

/// `devices/hybrids.rs` has the tuned ones, for which the shim would take minutes here.
fn hybrid_kernels() -> impl Iterator<Item = Kernel> {
    kernels().filter(|&kernel| kernel != Kernel::Tuned)
}

/// All but one fusion, for each in turn, and then none.
fn some_fusions() -> impl Iterator<Item = Vec<Fusion>> {
    let without = |left_out| Fusion::ALL.into_iter().filter(|&fusion| fusion != left_out).collect();
    Fusion::ALL.into_iter().map(without).chain([Vec::new()])
}

fn step_names(model: &str) -> Vec<&'static str> {
    let plan = Plan::new(&spec(model), &Settings::default()).unwrap();
    plan.steps().list.iter().map(|step| Work::NAMES[step.work.kind()]).collect()
}

fn tolerance_of(kernel: Kernel) -> Tolerance {
    let rounds = matches!(kernel, Kernel::Portable | Kernel::Tuned) || kernel.rounds_to_bf16();
    if rounds { tolerance::HALF } else { tolerance::F32 }
}

/// For weights in f16, to which only the portable path rounds its activations.
fn f16_tolerance(kernel: Kernel) -> Tolerance {
    if kernel == Kernel::Portable { tolerance::HALF } else { tolerance::F32 }
}

fn options(kernel: Kernel, cache: &str, chunk_tokens: usize) -> Options {
    let mut options = Options { kernel, device: Device::Cpu, ..Options::default() };
    let settings = &mut options.settings;
    settings.context_tokens = 400;
    settings.chunk_tokens = chunk_tokens;
    settings.threads = 2;
    settings.key_type = cache.parse().unwrap();
    settings.value_type = settings.key_type;
    settings.gpu = matches!(kernel, Kernel::Portable | Kernel::Tuned).then(Split::default);
    options
}

fn spec(model: &str) -> Spec {
    Spec::open(fixtures().join(model)).unwrap()
}

fn load_with(spec: &Spec, options: &Options, fusions: &[Fusion]) -> Engine {
    let plan = Plan::fused_by(spec, &options.settings, fusions).unwrap();
    let driver = (options.kernel == Kernel::Tuned).then(|| Box::new(Shim::default()) as _);
    let engine = Engine::from_plan(plan, &Weights::map(spec).unwrap(), options.kernel, driver).unwrap();
    assert_eq!((engine.kernel(), engine.fallback()), (options.kernel, None));
    engine
}

fn load(model: &str, options: &Options) -> Engine {
    load_with(&spec(model), options, &Fusion::ALL)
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
