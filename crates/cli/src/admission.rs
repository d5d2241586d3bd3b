//! The plan's say before a download or an allocation, and its advice when a model does not fit.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use tare_engine::Options;
use tare_formats::{Format, Mix, Source, Spec};
use tare_plan::{Advice, Budget, CacheType, FreeMemory, Parameters, Plan, Side};

use crate::memory;
use crate::output::note;
use crate::table::size;

/// Requests in flight while the headers of a repository's files are read.
const READERS: usize = 4;

/// The answer is no. The process exits 1 for this, and 2 for any other error.
#[derive(Debug)]
pub struct DoesNotFit(pub String);

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for DoesNotFit {}

/// Whether the system can drop a model's weights and read them again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    File,
    Memory,
}

/// What a plan takes of main memory. Weights with no file behind them stay there even after a GPU has its copy.
pub fn host_bytes(plan: &Plan, backing: Backing) -> u64 {
    plan.total_bytes().saturating_add(if backing == Backing::Memory { plan.moved_bytes() } else { 0 })
}

/// Refuses a model that cannot run or cannot fit, and warns of one that will page.
pub fn admit(source: &Source, spec: &Spec, options: &Options, backing: Backing) -> Result<()> {
    spec.decoder()?;
    let options = options.resolved()?;
    let plan = Plan::new(spec, &options.settings)?;
    tare_engine::check_gpu_types(&plan)?;
    let free_bytes = FreeMemory::now().map_or(u64::MAX, |free| free.bytes);
    let (gpu_memory_bytes, gpu_origin) = memory::on_gpu(&options)?;
    let advice = || {
        let budget = Budget { plans: vec![plan.clone()], memory_bytes: free_bytes, gpu_memory_bytes };
        describe(&remedies(std::slice::from_ref(source), &budget))
    };
    if let Some(gpu) = plan.gpu.as_ref().filter(|gpu| gpu.total_bytes() > gpu_memory_bytes) {
        let parts = [gpu.total_bytes(), gpu.weights_bytes, gpu.kv_bytes, gpu.scratch_bytes(), gpu.driver_bytes()];
        let [total, weights, cache, scratch, driver] = parts.map(size);
        return Err(DoesNotFit(format!(
            "{} does not fit the GPU: it needs {total} (weights {weights}, cache {cache}, scratch {scratch}, driver \
             {driver}) and {} is {gpu_origin}; --device cpu leaves the GPU out\n{}",
            spec.name,
            size(gpu_memory_bytes),
            advice()
        ))
        .into());
    }
    let needed_bytes = host_bytes(&plan, backing);
    if needed_bytes <= free_bytes {
        return Ok(());
    }
    let (name, total, free_size) = (&spec.name, size(needed_bytes), size(free_bytes));
    if backing == Backing::File && needed_bytes - plan.weights_bytes() <= free_bytes {
        note(format!(
            "warning: {name} needs {total} and {free_size} is free, so its weights will page from disk, which is slow; \
             `tare fit` shows what would fit"
        ));
        return Ok(());
    }
    let parts = [
        plan.weights_bytes() + needed_bytes - plan.total_bytes(),
        plan.kv_bytes(),
        plan.scratch_bytes(),
        plan.runtime_bytes(),
    ];
    let [weights, cache, scratch, runtime] = parts.map(size);
    Err(DoesNotFit(format!(
        "{name} does not fit: it needs {total} (weights {weights}, cache {cache}, scratch {scratch}, runtime {runtime}) \
         and {free_size} is free\n{}",
        advice()
    ))
    .into())
}

/// One change that makes a budget fit.
#[derive(Default, Serialize)]
pub struct Remedy {
    pub what: String,
    pub context: Option<usize>,
    pub kv: Option<String>,
    pub slots: Option<usize>,
    /// Another file, in place of the largest model.
    pub model: Option<String>,
    /// A type in which the largest model would fit, where no such file is at hand.
    pub quant: Option<String>,
    pub cpu_moe: Option<bool>,
    pub gpu_layers: Option<usize>,
    /// On all devices together.
    pub total_bytes: u64,
}

impl From<Advice> for Remedy {
    fn from(Advice { context_tokens, cache_type, slots, total_bytes }: Advice) -> Self {
        let smaller = |kind: CacheType| match kind.harm(Side::Key) {
            Some(_) => "a cache type that costs quality",
            None => "a smaller cache type",
        };
        let changes = [
            cache_type.map(|kind| (smaller(kind), format!("--kv {kind}"))),
            context_tokens.map(|tokens| ("a shorter context", format!("--ctx {tokens}"))),
            slots.map(|slots| ("fewer slots", format!("--slots {slots}"))),
        ];
        let (names, flags): (Vec<_>, Vec<_>) = changes.into_iter().flatten().unzip();
        let (what, kv) =
            (format!("{}: {}", names.join(" and "), flags.join(" ")), cache_type.map(|kind| kind.to_string()));
        Self { what, context: context_tokens, kv, slots, total_bytes, ..Self::default() }
    }
}

/// `sources` lists where each of the budget's plans came from.
pub fn remedies(sources: &[Source], budget: &Budget) -> Vec<Remedy> {
    let smaller = (!budget.fits()).then(|| smaller_file(sources, budget)).flatten();
    let splits = budget.splits().into_iter().filter_map(|split| split_remedy(budget, &split));
    budget.advice().into_iter().map(Remedy::from).chain(splits).chain(smaller).collect()
}

fn split_remedy(asked: &Budget, split: &Budget) -> Option<Remedy> {
    let (before, after) = (asked.plans.first()?.settings.gpu?, split.plans.first()?.settings.gpu?);
    let remedy = Remedy { total_bytes: split.total_bytes() + split.gpu_bytes(), ..Remedy::default() };
    Some(match after.layers.filter(|_| after.layers != before.layers) {
        Some(layers) => Remedy {
            what: format!("fewer layers on the GPU: --gpu-layers {layers}"),
            gpu_layers: Some(layers),
            ..remedy
        },
        None => Remedy { what: "experts on the CPU: --cpu-moe".into(), cpu_moe: Some(true), ..remedy },
    })
}

pub fn describe(remedies: &[Remedy]) -> String {
    let lines = remedies.iter().map(|remedy| format!("\n  {} ({})", remedy.what, size(remedy.total_bytes)));
    match remedies {
        [] => "No shorter context, smaller cache type or smaller file is enough; it takes a smaller model.".into(),
        _ => format!("It fits with any one of:{}", lines.collect::<String>()),
    }
}

/// The largest file that fits of the largest model, from its own repository or folder if there is one.
fn smaller_file(sources: &[Source], budget: &Budget) -> Option<Remedy> {
    let (source, plan) =
        sources.iter().zip(&budget.plans).max_by_key(|(_, plan)| plan.weights_bytes() + plan.moved_bytes())?;
    let others = budget.total_bytes() - plan.total_bytes();
    if others + plan.total_bytes() - plan.weights_bytes() >= budget.memory_bytes {
        return None;
    }
    let total_with = |spec: &Spec| {
        let smaller = Plan::new(spec, &plan.settings).ok()?;
        let total = others.saturating_add(smaller.total_bytes());
        let on_gpu = (budget.gpu_bytes() - plan.gpu_bytes()).saturating_add(smaller.gpu_bytes());
        (total <= budget.memory_bytes && on_gpu <= budget.gpu_memory_bytes).then(|| total.saturating_add(on_gpu))
    };
    let (runs, parameters) = (plan.spec().decoder().is_ok(), Parameters::count(plan.spec()).non_embedding);
    // A neighbour that cannot be listed or read is only one piece of advice fewer.
    let neighbours =
        if plan.spec().format == Format::Gguf { source.neighbours().unwrap_or_default() } else { Vec::new() };
    let files = neighbours.iter().zip(read_all(&neighbours)).filter_map(|(neighbour, spec)| {
        let spec = spec.ok().filter(|spec| Parameters::count(spec).non_embedding == parameters)?;
        // Of the files that fit, prefer those that run.
        Some((spec.decoder().is_ok() || !runs, total_with(&spec)?, neighbour))
    });
    if let Some((runs, total_bytes, neighbour)) = files.max_by_key(|&(runs, total, _)| (runs, total)) {
        let model =
            if let Source::Local { path, .. } = neighbour { path.display().to_string() } else { neighbour.name() };
        let what = format!("a smaller file{}: {model}", if runs { "" } else { ", which tare cannot run" });
        return Some(Remedy { what, model: Some(model), total_bytes, ..Remedy::default() });
    }
    Mix::ALL.into_iter().find_map(|mix| {
        let total_bytes = total_with(&plan.spec().with_mix(mix).ok()?)?;
        let what = format!("a smaller file: a {mix} GGUF of {}", plan.spec().name);
        Some(Remedy { what, quant: Some(mix.to_string()), total_bytes, ..Remedy::default() })
    })
}

/// Each source's headers, in order, a few at a time.
pub fn read_all(sources: &[Source]) -> Vec<tare_formats::Result<Spec>> {
    std::thread::scope(|scope| {
        let shares = sources.chunks(sources.len().div_ceil(READERS).max(1));
        let readers: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter().map(Spec::read).collect::<Vec<_>>())).collect();
        readers
            .into_iter()
            .flat_map(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
