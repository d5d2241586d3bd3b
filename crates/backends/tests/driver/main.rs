//! The real driver calls, over a stand-in for NVIDIA's libraries. `.ci/cuda` runs it, and it needs no GPU.
//!
//! Candle's own kernels cannot run here, so these tests take the tuned back end without its check at load.

#![allow(unsafe_code)]

mod calls;
mod machine;

use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::cuda_backend::cudarc::driver::CudaContext;
use candle_core::cuda_backend::cudarc::driver::sys::CUresult;
use candle_core::{DType, Tensor};
use tare_backends::{Cuda, Feed, Keep, Model, Runner};
use tare_cuda::{Driver, Kernel, Launch, Unavailable, gpu};
use tare_formats::{Spec, Weights};
use tare_plan::{CpuExperts, GpuScratch, Plan, Settings, Split};
use tare_state::Sequence;
use tare_tests::{BLOCKS_MODEL, expected_logits, fixtures, tolerance};

use crate::machine::{CARDS, CONTEXT_BYTES, machine};

/// A long pass, a batch, a few tokens, and enough single ones for a graph to be recorded and replayed.
const PASSES: [usize; 7] = [20, 7, 3, 1, 1, 1, 1];

/// There is one machine, so tests take turns.
fn fresh_machine() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    *machine() = Default::default();
    machine().version = 13_000;
    turn
}

/// Loads a fixture and returns the logits of [`PASSES`]. As in the server, it runs on another thread than it loads on.
fn answer(model: &str, ordinal: usize) -> Result<Vec<f32>, Box<dyn Error>> {
    answer_with(model, ordinal, CpuExperts::None)
}

/// With no host to leave them to, experts in main memory are borrowed in every pass.
fn answer_with(model: &str, ordinal: usize, cpu_experts: CpuExperts) -> Result<Vec<f32>, Box<dyn Error>> {
    let spec = Spec::open(fixtures().join(model))?;
    let tokens = GpuScratch::BORROWING_TOKENS;
    let gpu = Some(Split { gpu_layers: None, cpu_experts });
    let settings = Settings { context_tokens: tokens, chunk_tokens: tokens, gpu, ..Settings::default() };
    let plan = Plan::new(&spec, &settings)?;
    let (steps, on_gpu) = (plan.steps(), plan.gpu.as_ref().unwrap());
    let driver: Arc<dyn Driver> = gpu::open(ordinal)?.into();
    let loaded = Model::offloaded(steps.clone(), &Weights::map(&spec)?, on_gpu.placement, Some(&driver), true)?;
    let mut backend = Cuda::new(loaded.into(), driver.clone(), &on_gpu.scratch)?;
    backend.borrow_experts(on_gpu.placement, true)?;
    let mut runner = Runner::new(steps.clone(), Box::new(backend));
    driver.trim()?;
    let states = steps.model.states.iter().map(|state| (state.memory, Some(driver.device())));
    let mut sequence = Sequence::new(states, &settings)?;

    let tokens = tare_tests::tokens(model);
    let vocab = expected_logits(model).len() / tokens.len();
    let run = || {
        let mut all = Vec::new();
        for count in PASSES {
            let done = all.len() / vocab;
            runner.pass(&mut [Feed { sequence: &mut sequence, tokens: &tokens[done..done + count] }], Keep::All)?;
            all.resize((done + count) * vocab, 0.0);
            for (first, row) in all[done * vocab..].chunks_mut(vocab).enumerate() {
                runner.logits(first, row)?;
            }
        }
        candle_core::Result::Ok(all)
    };
    Ok(std::thread::scope(|scope| scope.spawn(run).join().unwrap())?)
}

#[track_caller]
fn assert_all_is_in_order(case: &str) {
    let machine = machine();
    assert_eq!(machine.broken_rules, [""; 0], "{case}");
    assert!(machine.capture.is_none(), "{case}: a capture was left open");
    assert_eq!((machine.held_bytes(), machine.graphs.len(), machine.modules.len()), (0, 0, 0), "{case}: a leak");
    assert_eq!((machine.pinned.len(), machine.events.len()), (0, 0), "{case}: a leak");
}

#[test]
fn load_prefill_and_decode_keep_the_rules_on_each_card_and_match_transformers() {
    for (ordinal, model) in ["dense", "moe", "hybrid-moe", BLOCKS_MODEL].into_iter().enumerate() {
        let _turn = fresh_machine();
        let found = answer(model, ordinal);
        assert_all_is_in_order(model);
        let found = found.unwrap();
        tolerance::HALF.assert(&found, &expected_logits(model)[..found.len()], model);
        assert!(["cuGraphLaunch", "cublasGemmEx"].iter().all(|name| machine().calls.contains(name)), "{model}");
    }
}

#[test]
fn experts_on_loan_come_from_pinned_pages_on_a_stream_of_their_own() {
    let _turn = fresh_machine();
    let model = "hybrid-moe/model.gguf";
    let resident = answer(model, 1).unwrap();
    assert!(!machine().calls.contains(&"cuStreamWaitEvent"));
    let borrowed = answer_with(model, 1, CpuExperts::All);
    assert_all_is_in_order(model);
    assert!(borrowed.unwrap() == resident && machine().calls.contains(&"cuStreamWaitEvent"));
}

#[test]
fn the_drivers_share_is_measured_with_the_kernels_loaded() {
    let _turn = fresh_machine();
    let [idle, at_work] =
        [gpu::card(0), gpu::card_at_work(0)].map(|card| card.map(|it| it.total_bytes - it.free_bytes));
    assert_eq!([idle, at_work], [CONTEXT_BYTES, CONTEXT_BYTES + (8 << 20)].map(|bytes| Ok(bytes as u64)));
    assert!(machine().calls.contains(&"cublasGemmEx"));
    assert_all_is_in_order("measuring");
}

#[test]
fn of_the_drivers_refusals_only_that_there_is_no_device_is_no_fault() {
    let _turn = fresh_machine();
    for (refusal, is_a_fault) in
        [(CUresult::CUDA_ERROR_NO_DEVICE, false), (CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, true)]
    {
        machine().refusal = Some(refusal);
        assert_eq!(gpu::card(CARDS.len()).unwrap_err().is_a_fault(), is_a_fault, "{refusal:?}");
    }
}

#[test]
fn the_failure_of_any_call_is_an_error_and_all_is_given_back() {
    let _turn = fresh_machine();
    // The first run also makes the context, which later ones find made.
    let runs = [(); 2].map(|()| {
        machine().calls.clear();
        answer("dense", 2).unwrap();
        machine().calls.clone()
    });
    // The last call is the wait before the kernels are unloaded, when the answer has been given.
    let (last, calls) = runs[1].split_last().unwrap();
    assert_eq!(*last, "cuStreamSynchronize");
    // Each kind of call, after each kind that comes before it.
    let mut seen = std::collections::HashSet::new();
    for (index, name) in calls.iter().enumerate().filter(|&(at, _)| seen.insert(&calls[at.saturating_sub(2)..=at])) {
        machine().calls.clear();
        machine().failing = Some(index);
        assert!(answer("dense", 2).is_err(), "call {index}, {name}, failed in silence");
        assert_all_is_in_order(name);
    }
}

#[test]
fn an_old_driver_an_old_card_and_a_missing_one_are_each_named() {
    let _turn = fresh_machine();
    assert_eq!(gpu::open(CARDS.len() - 1).err(), Some(Unavailable::TooOld { found: 75, needed: 80 }));
    assert_eq!(gpu::open(CARDS.len()).err(), Some(Unavailable::Missing { count: CARDS.len() }));
    machine().version = 12_080;
    assert_eq!(gpu::open(CARDS.len()).err(), Some(Unavailable::OldDriver { found: 12_080, needed: 13_000 }));
}

#[test]
fn the_stand_in_notices_freed_memory_in_a_graph_a_wait_in_a_capture_and_too_large_a_launch() {
    let _turn = fresh_machine();
    let driver = gpu::open(0).unwrap();
    let freed = driver.address(&Tensor::zeros(8, DType::F32, driver.device()).unwrap()).unwrap();
    let launch =
        Launch { kernel: Kernel::Gather, grid: [1; 3], threads: 128, shared_bytes: 0, arguments: [freed; _], words: 4 };
    // SAFETY: the stand-in refuses each before it runs.
    unsafe {
        assert!(driver.record(std::slice::from_ref(&launch)).unwrap().replay().is_err());
        assert!(driver.launch(&[Launch { grid: [1, 1 << 16, 1], ..launch.clone() }]).is_err());
        assert!(driver.launch(&[Launch { shared_bytes: 49 << 10, ..launch }]).is_err());
    }
    machine().capture = Some((0, Vec::new()));
    assert!(CudaContext::new(0).unwrap().synchronize().is_err());
    machine().capture = None;
    let expected = ["freed memory", "too large", "not asked for", "being captured"];
    let rules = machine().broken_rules.clone();
    assert!(rules.len() == 4 && rules.iter().zip(expected).all(|(rule, words)| rule.contains(words)), "{rules:?}");
}
