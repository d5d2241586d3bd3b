mod gpu;
mod job;
mod measure;
mod plot;
mod server;
mod text;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use tare_engine::{LayerKind, Remedy, Streaming};
use tare_formats::{Mix, Source, Spec};
use tare_plan::{Basis, Budget, Own, Pack, Plan, PoolPlan};

use self::job::{Job, Rates, Throughput};
use self::measure::Measurement;
use self::server::Served;
use super::sizing::{self, Room, Sizing};
use crate::admission::Worded;
use crate::disk::DiskArgs;
use crate::draft::{self, DraftArgs};
use crate::each_model::{self, Apart, EachModel};
use crate::flags::Flags;
use crate::model::file_type;
use crate::saving::{Inputs, Saving};
use crate::streaming::StreamArgs;
use crate::{cache_choice, memory, output, streaming, window};

const EXAMPLES: &str = "\
Examples:
  tare fit Qwen/Qwen3-8B -c 32k                       against what is free now; no weight is fetched
  tare fit chat.gguf embed.gguf --memory 8GB --slots 4 -c 32k --for 2:ctx=512
  tare fit config.json --quant Q4_K_M --kv q8_0 --plot memory.svg
  tare fit Qwen/Qwen3-30B-A3B --quant Q4_K_M --gpu-memory 12GB --cpu-moe
  tare fit m.gguf --serve --cache-tokens 64k          what `tare serve` takes with the same flags
  tare fit m.gguf --measure --job 120+27

Exits 1 if the models do not fit, or if --measure finds a peak above the plan.";

/// Plan memory for one model or several together: weights + cache + scratch + runtime
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUFs, checkpoints, configs, hub names, URLs or ollama:NAME
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// 8GB is 8×10⁹ bytes and 8GiB is 8×2³⁰ [default: what is free, within any cgroup limit]
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_memory)]
    memory: Option<u64>,
    /// Plan for a GPU of this size, whether or not there is one here [default: what is free on the device]
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_memory)]
    gpu_memory: Option<u64>,
    /// Conversations that each model holds at once [default: 1, or as `serve` chooses]
    #[arg(long, value_name = "N")]
    slots: Option<NonZeroUsize>,
    /// Plan what `tare serve` takes with the same flags, its own buffers included. Any flag of its size implies this
    #[arg(long)]
    serve: bool,
    /// Plan for a GGUF of this type, such as Q4_K_M, whatever the model is stored in
    #[arg(long, value_name = "TYPE")]
    quant: Vec<Mix>,
    /// Load the models, fill their caches, and set the operating system's peak beside the plan. A model that is not
    /// on this machine gets random weights
    #[arg(long)]
    measure: bool,
    /// Time a job of so many prompt and reply tokens, such as 120+27
    #[arg(long, value_name = "IN+OUT")]
    job: Option<Job>,
    /// Tokens a second for --job, in place of measuring: one rate for all tokens, or PREFILL,DECODE
    #[arg(long, value_name = "R", requires = "job")]
    rate: Option<Rates>,
    /// Draw main memory against context
    #[arg(long, value_name = "F.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    stream: StreamArgs,
    #[command(flatten)]
    each: EachModel,
    #[command(flatten)]
    sizing: Sizing,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    disk: DiskArgs,
}

/// Everything that is shown.
struct Findings {
    budget: Budget,
    /// The same with streamed experts in the least memory, which is what any other setting can take from.
    least: Budget,
    memory_origin: &'static str,
    /// Present where the plan uses a GPU.
    gpu_origin: Option<String>,
    ladder: Vec<Budget>,
    remedies: Vec<Remedy>,
    measurement: Option<Measurement>,
    jobs: Vec<Throughput>,
}

/// The parts of a total, in the order that they are stacked. The last three are shown only where they take anything.
const PARTS: [&str; 7] = ["weights", "cache", "scratch", "runtime", "snapshots", "draft", "experts"];

fn parts(plan: &Plan) -> [(u64, Basis); 7] {
    [
        (plan.weights_bytes(), plan.weights_basis),
        (plan.kv_bytes(), plan.kv_basis),
        (plan.scratch_bytes(), plan.scratch_basis),
        (plan.runtime_bytes(), Basis::Estimated),
        (plan.snapshot_bytes(), plan.kv_basis),
        // A guesser has a runtime of its own.
        (plan.draft_bytes(), if plan.draft().guesser().is_some() { Basis::Estimated } else { Basis::Computed }),
        (plan.expert_cache_bytes(), Basis::Computed),
    ]
}

fn is_shown(plans: &[Plan], part: usize) -> bool {
    part < 4 || plans.iter().any(|plan| parts(plan)[part].0 > 0)
}

/// Each part, over all models.
fn summed_parts(budget: &Budget) -> [u64; 7] {
    std::array::from_fn(|part| budget.plans.iter().fold(0u64, |sum, plan| sum.saturating_add(parts(plan)[part].0)))
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let is_server = self.serve || self.sizing.is_given();
        let flags = &self.stream.planned(flags, if is_server { Streaming::Auto } else { Streaming::Off });
        let flags = &self.draft.planned(&self.disk.planned(flags))?;
        let (mut options, gpu_memory_bytes, gpu_origin) = memory::gpu_target(flags.options(), self.gpu_memory)?;
        let gpu_origin = options.settings.gpu.and(Some(gpu_origin));
        let (memory_bytes, memory_origin) = memory::to_plan_against(self.memory)?;
        let sources = self.models.iter().map(|name| Source::parse(name)).collect::<Result<Vec<_>, _>>()?;
        let each = self.each.resolve(flags, sources.len())?;
        if !self.quant.iter().all_equal() {
            each_model::note_repeated(("--quant", "quant"), sources.len());
        }
        let read = |(source, apart): (_, &Apart)| apart.flags.read(source, apart.quant.or(self.quant.last().copied()));
        let specs = sources.iter().zip(&each).map(read).collect::<Result<Vec<_>>>()?;
        let own = Vec::from_iter(each.iter().map(|apart| apart.own));
        if is_server {
            let is_plain = !self.measure && self.job.is_none() && self.plot.is_none();
            ensure!(is_plain, "--measure, --job and --plot do not take a server's plan; /v1/memory measures a server");
            let room = Room { memory_bytes, is_given: self.memory.is_some(), gpu_memory_bytes, slots: self.slots, own };
            let plan = self.sizing.choose(&specs, room, flags, &mut options)?;
            let served = Served { remedies: sizing::remedies(&plan, &sources), plan, memory_origin, gpu_origin };
            if flags.json { output::json(&served.json()) } else { output::line(served.report()) }?;
            return Ok(if served.plan.fits() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        options.settings.slots = self.slots.map_or(1, NonZeroUsize::get);
        let plan = |(spec, own): (&Spec, Own)| flags.plan(spec, &own.over(&options.settings))?.with_own(own);
        let plans = specs.iter().zip(own).map(plan).collect::<Result<_, _>>()?;
        let budget = Budget { plans, memory_bytes, gpu_memory_bytes };
        cache_choice::choose(flags, &mut options, &budget)?;
        let budget = budget.with(|settings| settings.clone_from(&options.settings))?;
        budget.plans.iter().for_each(cache_choice::note_rings);
        let ladder = budget.ladder();
        if let Some(path) = &self.plot {
            let models: Vec<_> = self.models.iter().map(String::as_str).collect();
            plot::write(Saving::svg(path, &Inputs { models: &models, files: &[] })?, &budget, &ladder)?;
        }
        let least = budget;
        let budget = least.clone().with_full_expert_caches(self.memory.is_some());
        budget.plans.iter().for_each(|plan| streaming::note_choice(plan, flags));
        let measurement = if self.measure { measure::peak(&budget, flags, &options)? } else { None };
        let generating = sources.iter().zip(&budget.plans).filter(|(_, plan)| plan.sequence_bytes() > 0);
        let jobs = match self.job {
            Some(job) => generating.map(|(source, plan)| job.time(source, plan, self.rate, flags, &options)).collect(),
            None => Ok(Vec::new()),
        }?;
        let remedies = tare_engine::remedies(&sources, &budget);
        let findings = Findings { budget, least, memory_origin, gpu_origin, ladder, remedies, measurement, jobs };
        if flags.json { output::json(&findings.json()) } else { output::line(text::report(&findings)) }?;
        let holds = findings.measurement.as_ref().is_none_or(|measurement| measurement.within_plan);
        Ok(if findings.budget.fits() && holds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn cache_tokens(plan: &Plan) -> usize {
    plan.pool().map_or(plan.settings.slots.saturating_mul(plan.settings.context_tokens), PoolPlan::tokens)
}

fn models_json(budget: &Budget) -> Value {
    let models = budget.plans.iter().map(|plan| {
        let [weights, kv, scratch, runtime, snapshots, draft, experts] = parts(plan);
        let states = plan.spec().description().map(|model| model.states.clone()).unwrap_or_default();
        let kinds = Vec::from_iter(states.iter().map(|state| LayerKind::of(state.memory)));
        let numbered = kinds.iter().zip(LayerKind::layer_numbers(&kinds));
        let layers = numbered.map(|(kind, layer)| json!({ "layer": layer, "kind": kind.name() }));
        json!({
            "model": plan.spec().name,
            "weights_bytes": weights.0,
            "packed_bytes": packed_bytes(budget, plan),
            "kv_bytes": kv.0,
            "state_bytes": plan.state_bytes(),
            "snapshots": plan.extras().snapshots,
            "snapshot_bytes": snapshots.0,
            "draft_bytes": draft.0,
            "draft": draft::json(plan),
            "expert_cache_bytes": experts.0,
            "disk_bytes_per_token": plan.stream().map(|stream| stream.disk_bytes_per_token()),
            "chunk": plan.pass_tokens(),
            "scratch_bytes": scratch.0,
            "runtime_bytes": runtime.0,
            "total_bytes": plan.total_bytes(),
            "gpu": gpu::json(plan),
            "kv": cache_choice::name(plan.cache_formats()),
            "quant": file_type(plan.spec()),
            "window_tokens": plan.spec().window_tokens(),
            "yarn_factor": window::yarn_factor(plan.spec(), plan.settings.context_tokens),
            "slot_parts": plan.cache.parts(plan.settings.context_tokens as u64).ok(),
            "kv_bits_per_value": plan.cache.bits_per_value(plan.settings.context_tokens as u64).ok(),
            "slots": plan.settings.slots,
            "context": plan.settings.context_tokens,
            "cache_tokens": cache_tokens(plan),
            "slot_bytes": plan.sequence_bytes(),
            "spare_slots": budget.spare_slots_of(plan),
            "runs": plan.scratch_basis == Basis::Computed,
            "basis": { "weights": weights.1, "kv": kv.1, "scratch": scratch.1, "runtime": runtime.1 },
            "layers": layers.collect::<Vec<_>>(),
        })
    });
    models.collect()
}

/// Under `--pack auto`, none where the models would have to page.
fn packed_bytes(budget: &Budget, plan: &Plan) -> u64 {
    if budget.fits() || plan.extras().pack == Pack::On { plan.packed_bytes() } else { 0 }
}

impl Findings {
    fn json(&self) -> Value {
        let budget = &self.budget;
        let on_gpu = |bytes: u64| self.gpu_origin.as_ref().and(Some(bytes));
        let ladder = self.ladder.iter().map(|rung| {
            let (context, kv_bytes) = (rung.context_tokens(), summed_parts(rung)[1]);
            json!({
                "context": context,
                "kv_bytes": kv_bytes,
                "total_bytes": rung.total_bytes(),
                "gpu_bytes": on_gpu(rung.gpu_bytes()),
                "fits": rung.fits(),
            })
        });
        json!({
            "fits": budget.fits(),
            "total_bytes": budget.total_bytes(),
            "state_bytes": budget.plans.iter().map(Plan::state_bytes).fold(0, u64::saturating_add),
            "snapshot_bytes": summed_parts(budget)[4],
            "draft_bytes": summed_parts(budget)[5],
            "packed_bytes": budget.plans.iter().map(|plan| packed_bytes(budget, plan)).fold(0, u64::saturating_add),
            "expert_cache_bytes": summed_parts(budget)[6],
            "disk_bytes_per_token": budget.disk_bytes_per_token(),
            "least_memory_bytes": self.least.total_bytes(),
            "memory_bytes": budget.memory_bytes,
            "memory_origin": self.memory_origin,
            "gpu_bytes": on_gpu(budget.gpu_bytes()),
            "gpu_memory_bytes": on_gpu(budget.gpu_memory_bytes),
            "gpu_memory_origin": self.gpu_origin,
            "context": budget.context_tokens(),
            "cache_tokens": budget.plans.first().map(cache_tokens),
            "max_context": self.least.max_context(),
            "memory_context": self.least.memory_context(),
            "window_tokens": budget.window_tokens(),
            "spare_slots": self.least.spare_slots(),
            "models": models_json(budget),
            "ladder": ladder.collect::<Vec<_>>(),
            "advice": Vec::from_iter(self.remedies.iter().map(Worded::from)),
            "peak_rss_bytes": self.measurement.as_ref().map(|measurement| measurement.peak_rss_bytes),
            "measured": self.measurement,
            "jobs": self.jobs,
        })
    }
}
