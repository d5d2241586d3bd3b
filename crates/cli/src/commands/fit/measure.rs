//! `--measure`: the operating system's peak with every cache full and every snapshot taken.

use std::fmt;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use tare_engine::{
    Backing, Budget, Device, Draft, Machine, Options, Plan, Sampler, Sampling, Spec, peak_rss_bytes, rss_bytes,
};
use tare_text::{LONGEST_RUN_BYTES, Tokenizer};

use crate::machine::used_on_gpu;
use crate::model::{self, about, is_on_disk};
use crate::output::note;
use crate::output::table::{count, size};
use crate::template;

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

/// With the model's own weights where they are at hand. Random ones take the same memory and time.
fn as_measured(plan: &Plan) -> Result<Plan> {
    let has_predictor = plan.draft().drafter().is_some_and(|drafter| drafter.is_predictor);
    Ok(plan.changed(|settings| {
        settings.backing = backing(plan.spec());
        if settings.backing == Backing::Random && has_predictor {
            settings.draft = Draft::Ngram;
        }
    })?)
}

/// `None`, with a note, where the machine has no room for the test.
pub(super) fn peak(budget: &Budget, options: &Options) -> Result<Option<Measurement>> {
    let mut options = options.clone();
    options.settings.gpu = budget.plans[0].settings.gpu;
    let machine = Machine::here(&options, None)?;
    let device = machine.device();
    let plans = budget.plans.iter().map(as_measured).collect::<Result<_>>()?;
    let budget = &Budget { plans, limits: machine.limits.clone() };
    let planned_bytes = budget.sum(|plan| {
        let stand_in = if device == Device::Cpu { plan.gpu_bytes() } else { 0 };
        plan.total_bytes().saturating_add(stand_in) - absent_tokenizer_bytes(plan)
    });
    if planned_bytes > machine.limits.free_bytes {
        let [planned, free] = [planned_bytes, machine.limits.free_bytes].map(size);
        note(format!("not measured: the plan is {planned} and this machine has {free} free"));
        return Ok(None);
    }
    let specs = || budget.plans.iter().map(|plan| plan.spec());
    specs().try_for_each(|spec| spec.check_runs()).context("--measure needs models that run")?;
    // The plan allows for all of the program's code.
    #[cfg(target_os = "linux")]
    if let Err(cause) = tare_system::touch_program() {
        note(format!("warning: the peak counts only the part of tare's code that was run: {cause}"));
    }
    // A model that has no tokenizer can still be measured.
    let mut tokenizers: Vec<_> = specs().filter_map(|spec| Tokenizer::load(spec).ok()).collect();
    tokenizers.iter_mut().try_for_each(encode_at_worst)?;

    let all_tokens = budget.plans.iter().map(|plan| (plan.settings.slots * plan.settings.context_tokens) as u64).sum();
    let style = ProgressStyle::with_template("filling the cache {wide_bar} {human_pos}/{human_len} tokens")?;
    let bar = ProgressBar::new(all_tokens).with_style(style);
    let mut random = StdRng::seed_from_u64(1);
    let mut held = Vec::new();
    for plan in &budget.plans {
        let spec = plan.spec();
        let settings = &plan.settings;
        let mut engine = model::load(&spec.name, &machine, plan)?;
        let vocab = engine.vocab() as u32;
        let mut sequences = Vec::new();
        for _ in 0..settings.slots {
            let mut sequence = engine.sequence()?;
            if sequences.is_empty() {
                engine.fill_draft(&mut sequence)?;
            }
            let tokens: Vec<u32> = (0..settings.context_tokens).map(|_| random.random_range(0..vocab)).collect();
            // The last tokens go alone, down the decode path. Each snapshot needs a position of its own.
            let singly = if engine.plan().sequence_snapshot_bytes() > 0 { engine.plan().settings.snapshots } else { 1 };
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
        engine.fill_tower()?;
        held.push((engine, sequences));
    }
    bar.finish_and_clear();
    tare_heap::give_back();
    tokenizers.iter_mut().try_for_each(encode_at_worst)?;
    let mut peak_rss_bytes = peak_rss_bytes();
    if !tokenizers.is_empty()
        && let Some(helper_bytes) = template::measure_helper(budget.context_tokens())?
    {
        peak_rss_bytes = peak_rss_bytes.max(rss_bytes().unwrap_or(0) + helper_bytes);
    }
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
