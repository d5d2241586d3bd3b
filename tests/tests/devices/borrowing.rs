//! Experts that stay in main memory, and go to the GPU for a long pass.

use std::time::Duration;

use tare_engine::{Engine, Kernel, Pack};
use tare_plan::{CpuExperts, GpuScratch, Split};
use tare_shim::Shim;

use crate::{all_logits, on_shim, options};

const TOKENS: usize = GpuScratch::BORROWING_TOKENS;

fn long_prompt() -> Vec<u32> {
    (0..TOKENS as u32).map(|at| at * at % 317).collect()
}

fn engine(model: &str, cpu_experts: CpuExperts, pack: Pack, shim: &Shim) -> Engine {
    let mut options = options(Kernel::Tuned, "f16", TOKENS);
    options.settings.gpu = Some(Split { gpu_layers: None, cpu_experts });
    options.settings.pack = pack;
    on_shim(model, &options, shim)
}

#[test]
fn a_long_chunk_borrows_the_experts_and_gives_what_resident_ones_do() {
    for model in ["moe", "hybrid-moe/model.gguf", "gpt-oss", "qwen4-moe"] {
        let [borrowed, resident] = [CpuExperts::All, CpuExperts::None].map(|cpu_experts| {
            let mut engine = engine(model, cpu_experts, Pack::Auto, &Shim::default());
            assert_eq!(engine.fallback(), None, "{model}");
            all_logits(&mut engine, &long_prompt())
        });
        // The CPU's kernels round otherwise, so only the same kernels give the same bits. With streams, the host still routes.
        if model == "qwen4-moe" {
            tare_tests::tolerance::HALF.assert(&borrowed, &resident, model);
        } else {
            assert!(borrowed == resident, "{model}");
        }
    }
}

#[test]
fn a_layer_goes_over_in_whole_stacks_from_pinned_pages() {
    let shim = Shim::default();
    let mut engine = engine("hybrid-moe/model.gguf", CpuExperts::All, Pack::Auto, &shim);
    assert!(!shim.state().pinned.is_empty());
    let before = shim.state().transfers;
    all_logits(&mut engine, &long_prompt());
    // Each of three layers has three stacks, a router, and a shared expert of four matrices. Its four experts alone have twelve.
    assert!((2..=3 * 8).contains(&(shim.state().transfers - before)), "{}", shim.state().transfers - before);
    drop(engine);
    assert!(shim.state().pinned.is_empty());
}

#[test]
fn weights_that_may_have_to_page_are_not_pinned() {
    let shim = Shim::default();
    let _engine = engine("moe", CpuExperts::All, Pack::Off, &shim);
    let state = shim.state();
    assert!(state.pinned.is_empty() && state.transfers > 0);
}

#[test]
fn where_a_loan_takes_longer_than_the_cpu_there_is_none() {
    let shim = Shim::default();
    shim.state().time = Duration::from_secs(3600);
    let mut engine = engine("moe", CpuExperts::All, Pack::Auto, &shim);
    let before = shim.state().transfers;
    all_logits(&mut engine, &long_prompt());
    let state = shim.state();
    assert!(state.pinned.is_empty() && state.transfers == before);
}

#[test]
fn work_that_does_not_wait_for_its_loan_is_caught_at_load() {
    let shim = Shim::default();
    shim.state().outruns_transfers = true;
    let engine = engine("moe", CpuExperts::All, Pack::Auto, &shim);
    assert!(engine.kernel() == Kernel::Portable && engine.fallback().unwrap().contains("on loan"));
}
