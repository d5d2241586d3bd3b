//! `--measure`: the operating system's peak with every cache full and every snapshot taken.

use std::fmt;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use tare_engine::{Device, Draft, Engine, Options, Sampler, Sampling, peak_rss_bytes};
use tare_formats::{Location, Spec, Weights};
use tare_plan::{Budget, FreeMemory, Plan};
use tare_text::{LONGEST_RUN_BYTES, Tokenizer};

use crate::flags::Flags;
use crate::memory::used_on_gpu;
use crate::model::{about, loaded};
use crate::output::note;
use crate::table::{count, size};
use tare_engine::Backing;

#[derive(Serialize)]
pub(super) struct Measurement {
    pub peak_rss_bytes: u64,
    pub planned_bytes: u64,
    /// The driver's count, for every process on the card.
    pub gpu_used_bytes: Option<u64>,
    pub gpu_planned_bytes: Option<u64>,
    /// What of that is not weights, cache or snapshots: the driver's and cuBLAS's share, with the scratch.
    pub gpu_overhead_bytes: Option<u64>,
    pub within_plan: bool,
    /// Some model was not on this machine, so it had random weights and no tokenizer.
    pub random_weights: bool,
}

pub(super) fn is_on_disk(spec: &Spec) -> bool {
    spec.files.first().is_some_and(|file| matches!(file.location, Location::Path(_)))
}

/// The model's own weights where they are at hand. Random ones take the same memory and time.
pub(super) fn load(plan: &Plan, flags: &Flags, options: &Options) -> Result<Engine> {
    let spec = plan.spec();
    spec.check_runs()?;
    let weights = if is_on_disk(spec) { Weights::map(spec) } else { Weights::random(spec) }?;
    loaded(&spec.name, flags.builder(spec, options).extras(plan.extras()).load_weights(&weights))
}

/// `None`, with a note, where the machine has no room for the test.
pub(super) fn peak(budget: &Budget, flags: &Flags, options: &Options) -> Result<Option<Measurement>> {
    let device = options.resolved()?.device;
    let on_host = |plan: &Plan| {
        let stand_in = if device == Device::Cpu { plan.gpu_bytes() } else { 0 };
        backing(plan.spec()).host_bytes(plan).saturating_add(stand_in) - absent_tokenizer_bytes(plan)
    };
    let planned_bytes = budget.plans.iter().map(on_host).fold(0, u64::saturating_add);
    if let Some(free) = FreeMemory::now().filter(|free| free.bytes < planned_bytes) {
        note(format!(
            "not measured: the plan is {} and this machine has {} free",
            size(planned_bytes),
            size(free.bytes)
        ));
        return Ok(None);
    }
    let specs = || budget.plans.iter().map(|plan| plan.spec());
    specs().try_for_each(|spec| spec.check_runs()).context("--measure needs models that run")?;
    // The plan allows for a release build's code, all of it. One with CUDA also holds 50 MB of kernels for the card,
    // of which a run reads few or none.
    #[cfg(all(target_os = "linux", not(debug_assertions), not(feature = "cuda")))]
    if let Err(cause) = tare_system::touch_program() {
        note(format!("warning: the peak counts only the part of tare's code that was run: {cause}"));
    }
    // A model that has no tokenizer can still be measured.
    let mut tokenizers: Vec<_> = specs().filter_map(|spec| Tokenizer::load(spec).ok()).collect();
    tokenizers.iter_mut().try_for_each(encode_at_worst)?;

    let all_tokens = budget.plans.iter().map(|plan| (plan.settings.slots * plan.settings.context_tokens) as u64).sum();
    let style = ProgressStyle::with_template("filling the cache {wide_bar} {human_pos}/{human_len} tokens")?;
    let bar = ProgressBar::new(all_tokens).with_style(style);
    let (mut random, mut held) = (StdRng::seed_from_u64(1), Vec::new());
    for plan in &budget.plans {
        let spec = plan.spec();
        let settings = &plan.settings;
        let options = &Options { settings: settings.clone(), ..options.clone() };
        // Random weights have no prediction layer.
        let is_lacking = !is_on_disk(spec) && plan.draft().guesser().is_some_and(|guesser| guesser.is_predictor);
        let draft = if is_lacking { Draft::Ngram } else { plan.draft().chosen() };
        let mut engine = load(plan, &flags.with_draft(draft, flags.draft_tokens), options)?;
        let (vocab, mut sequences) = (engine.vocab() as u32, Vec::new());
        for _ in 0..settings.slots {
            let mut sequence = engine.sequence()?;
            if sequences.is_empty() {
                engine.fill_draft(&mut sequence)?;
            }
            let tokens: Vec<u32> = (0..settings.context_tokens).map(|_| random.random_range(0..vocab)).collect();
            // The last tokens go alone, down the decode path. Each snapshot needs a position of its own.
            let singly = if engine.plan().sequence_snapshot_bytes() > 0 { engine.plan().extras().snapshots } else { 1 };
            let (prompt, last) = tokens.split_at(tokens.len().saturating_sub(singly));
            for piece in prompt.chunks(plan.pass_tokens()).chain(last.chunks(1)) {
                let logits = about(&spec.name, engine.feed(&mut sequence, piece))?;
                if piece.len() == 1 && !tokenizers.is_empty() {
                    Sampler::new(&Sampling { temperature: 1.0, ..Sampling::default() }, &[])?.sample(logits)?;
                }
                sequence.snapshot()?;
                bar.inc(piece.len() as u64);
            }
            sequences.push(sequence);
        }
        engine.finish_packing()?;
        held.push((engine, sequences));
    }
    bar.finish_and_clear();
    tare_heap::give_back();
    tokenizers.iter_mut().try_for_each(encode_at_worst)?;
    let peak_rss_bytes = peak_rss_bytes();
    ensure!(peak_rss_bytes > 0, "this system does not report a process's peak memory");
    let gpu_used_bytes = used_on_gpu(device)?;
    let gpu_planned_bytes = gpu_used_bytes.and(Some(budget.gpu_bytes()));
    let caches = held.iter().flat_map(|(_, sequences)| sequences).flat_map(|sequence| sequence.ledger());
    let tensor_bytes = caches.filter(|layer| layer.on_gpu).map(|layer| layer.allocated_bytes).sum::<u64>()
        + held.iter().map(|(engine, _)| engine.gpu_weights_bytes()).sum::<u64>()
        + budget.plans.iter().filter_map(|plan| plan.gpu.as_ref()).map(|gpu| gpu.snapshot_bytes).sum::<u64>();
    Ok(Some(Measurement {
        peak_rss_bytes,
        planned_bytes,
        gpu_used_bytes,
        gpu_planned_bytes,
        gpu_overhead_bytes: gpu_used_bytes.map(|used| used.saturating_sub(tensor_bytes)),
        within_plan: peak_rss_bytes <= planned_bytes && gpu_used_bytes <= gpu_planned_bytes,
        random_weights: !specs().all(is_on_disk),
    }))
}

/// What the plan has for the tokenizer of a model that is not at hand, and so gets none.
fn absent_tokenizer_bytes(plan: &Plan) -> u64 {
    let mut bare = plan.spec().clone();
    bare.tokenizer_size = Some((0, 0));
    let runtime = |spec: &Spec| Plan::new(spec, &plan.settings).map_or(0, |plan| plan.runtime_bytes());
    if is_on_disk(&bare) { 0 } else { runtime(plan.spec()).saturating_sub(runtime(&bare)) }
}

/// The first call stands for a prompt, and later ones for a chat's messages. Digits cost the most, as each is a word.
fn encode_at_worst(tokenizer: &mut Tokenizer) -> Result<()> {
    tokenizer.encode_in_pieces(&"1\n".repeat(LONGEST_RUN_BYTES / 2))?;
    tokenizer.cut_runs_short();
    tare_heap::give_back();
    Ok(())
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Measured peak with every cache full: {} bytes, {} {} the plan's {}{}.",
            count(self.peak_rss_bytes),
            size(self.peak_rss_bytes.abs_diff(self.planned_bytes)),
            if self.peak_rss_bytes <= self.planned_bytes { "under" } else { "OVER" },
            count(self.planned_bytes),
            if self.random_weights { " (random weights, no tokenizer)" } else { "" },
        )?;
        let (Some(used), Some(planned), Some(overhead)) =
            (self.gpu_used_bytes, self.gpu_planned_bytes, self.gpu_overhead_bytes)
        else {
            return Ok(());
        };
        write!(
            f,
            "\nMeasured on the GPU by its driver: {} bytes, {} {} the plan's {}; {} is driver, cuBLAS and scratch.",
            count(used),
            size(used.abs_diff(planned)),
            if used <= planned { "under" } else { "OVER" },
            count(planned),
            size(overhead),
        )
    }
}

pub(super) fn backing(spec: &Spec) -> Backing {
    if is_on_disk(spec) { Backing::File } else { Backing::Random }
}
