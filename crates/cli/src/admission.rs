//! The engine's admission, in the command line's words and flags.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use tare_engine::{Admission, AdmissionError, Backing, Kernel, Options, Remedy, Shortfall, Split};
use tare_formats::{Source, Spec};
use tare_plan::Side;

use crate::flags::Flags;
use crate::output::note;
use crate::table::size;
use crate::{memory, streaming};

/// The answer is no. The process exits 1 for this, and 2 for any other error.
#[derive(Debug)]
pub struct DoesNotFit(pub String);

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for DoesNotFit {}

/// Refuses a model that cannot run or cannot fit, and warns of one that will page.
pub fn admit(source: &Source, spec: &Spec, flags: &Flags, options: &Options, backing: Backing) -> Result<Admission> {
    let admission = match flags.builder(spec, options).backing(backing).admit() {
        Ok(admission) => admission,
        Err(AdmissionError::DoesNotFit(shortfall)) => {
            let mut remedies = shortfall.remedies(source);
            let can_stream = backing == Backing::File && options.kernel != Kernel::Reference;
            remedies.retain(|remedy| can_stream || remedy.streamed_bytes_per_token.is_none());
            let advice = describe(&remedies);
            return Err(DoesNotFit(format!("{} {}\n{advice}", spec.name, misfit(&shortfall, options)?)).into());
        }
        Err(AdmissionError::Engine(error)) => return Err(error.into()),
        Err(other) => return Err(other.into()),
    };
    if let Some(free_bytes) = admission.pages_within() {
        let [total, free] = [admission.plan().total_bytes(), free_bytes].map(size);
        note(format!(
            "warning: {} needs {total} and {free} is free, so its weights will page from disk, which is slow; \
             `tare fit` shows what would fit",
            spec.name
        ));
    }
    admission.chosen_split().inspect(|&split| note_split(&spec.name, split));
    streaming::note_choice(admission.plan(), flags);
    Ok(admission)
}

/// Says what `--device auto` has chosen, in the flags that would ask for it.
pub fn note_split(subject: &str, split: Split) {
    let flags = split_flags(split);
    note(format!("the GPU is too small for {subject}; using {flags}, which fits and is estimated to be fastest"));
}

pub fn split_flags(split: Split) -> String {
    split.offload.map_or("--device cpu".into(), |offload| {
        let experts = split.cpu_moe_layers.map_or("--cpu-moe".into(), |layers| format!("--n-cpu-moe {layers}"));
        let layers = offload.layers.map(|layers| format!("--gpu-layers {layers}"));
        Vec::from_iter(offload.cpu_moe.then_some(experts).into_iter().chain(layers)).join(" ")
    })
}

/// As a part of a list, if it takes anything.
fn part(name: &str, bytes: u64) -> String {
    if bytes == 0 { String::new() } else { format!(", {name} {}", size(bytes)) }
}

fn misfit(shortfall: &Shortfall, options: &Options) -> Result<String> {
    let plan = &shortfall.plan;
    let total = size(shortfall.needed_bytes);
    if let Some(gpu) = plan.gpu.as_ref().filter(|_| shortfall.on_gpu) {
        let [weights, cache, scratch, driver] =
            [gpu.weights_bytes, gpu.kv_bytes, gpu.scratch_bytes(), gpu.driver_bytes()].map(size);
        return Ok(format!(
            "does not fit the GPU: it needs {total} (weights {weights}, cache {cache}, scratch {scratch}, driver \
             {driver}{}) and {} is {}; --device cpu leaves the GPU out",
            part("snapshots", gpu.snapshot_bytes),
            size(shortfall.memory.gpu_bytes),
            memory::on_gpu(&options.resolved()?)?.1,
        ));
    }
    let weights_bytes = plan.weights_bytes() + shortfall.needed_bytes - plan.total_bytes();
    let [weights, cache, scratch, runtime] =
        [weights_bytes, plan.kv_bytes(), plan.scratch_bytes(), plan.runtime_bytes()].map(size);
    let others = part("snapshots", plan.snapshot_bytes())
        + &part("draft", plan.draft_bytes())
        + &part("experts", plan.expert_cache_bytes());
    Ok(format!(
        "does not fit: it needs {total} (weights {weights}, cache {cache}, scratch {scratch}, runtime {runtime}\
         {others}) and {} is {}",
        size(shortfall.memory.host_bytes),
        if shortfall.memory.is_bound { "given" } else { "free" }
    ))
}

/// A remedy as `fit --json` gives it.
#[derive(Serialize)]
pub struct Worded {
    what: String,
    context: Option<usize>,
    kv: Option<String>,
    slots: Option<usize>,
    cache_tokens: Option<usize>,
    snapshots: Option<usize>,
    /// Another file, in place of the largest model.
    model: Option<String>,
    /// A type in which the largest model would fit, where no such file is at hand.
    quant: Option<String>,
    cpu_moe: Option<bool>,
    n_cpu_moe: Option<usize>,
    gpu_layers: Option<usize>,
    stream_experts: Option<bool>,
    /// With that, where nothing hits.
    disk_bytes_per_token: Option<u64>,
    /// The one model that `context` and `kv` are for, counting from 1.
    r#for: Option<usize>,
    /// On all devices together.
    total_bytes: u64,
    host_bytes: u64,
    gpu_bytes: u64,
}

impl From<&Remedy> for Worded {
    fn from(remedy: &Remedy) -> Self {
        let model = remedy.file.as_ref().map(|file| match file {
            Source::Local { path, .. } => path.display().to_string(),
            other => other.name(),
        });
        let hurts = remedy.cache_type.is_some_and(|kind| kind.harm(Side::Key).is_some());
        let cache = if hurts { "a cache type that costs quality" } else { "a smaller cache type" };
        let file = if remedy.file_does_not_run { "a smaller file, which tare cannot run" } else { "a smaller file" };
        let number = remedy.only_model.map(|index| index + 1);
        let flag = |key: &str| number.map_or(format!("--{key} "), |number| format!("--for {number}:{key}="));
        let changes = [
            model.clone().map(|model| (file, model)),
            remedy.mix.as_ref().map(|(mix, name)| (file, format!("{name} as a GGUF in {mix}"))),
            remedy.cache_type.map(|kind| (cache, format!("{}{kind}", flag("kv")))),
            remedy.context_tokens.map(|tokens| ("a shorter context", format!("{}{tokens}", flag("ctx")))),
            remedy.cache_tokens.map(|tokens| ("a smaller cache", format!("--cache-tokens {tokens}"))),
            remedy.slots.map(|slots| ("fewer slots", format!("--slots {slots}"))),
            remedy.snapshots.map(|snapshots| ("fewer snapshots", format!("--snapshots {snapshots}"))),
            remedy.experts_on_cpu.then(|| ("experts on the CPU", "--cpu-moe".into())),
            remedy.cpu_moe_layers.map(|layers| ("some experts on the CPU", format!("--n-cpu-moe {layers}"))),
            remedy.gpu_layers.map(|layers| ("fewer layers on the GPU", format!("--gpu-layers {layers}"))),
            remedy.streamed_bytes_per_token.map(|_| ("experts from disk", "--stream-experts".into())),
        ];
        let (names, ways): (Vec<_>, Vec<_>) = changes.into_iter().flatten().unzip();
        Self {
            what: format!("{}: {}", names.join(" and "), ways.join(if remedy.mix.is_some() { ", with " } else { " " })),
            context: remedy.context_tokens,
            kv: remedy.cache_type.map(|kind| kind.to_string()),
            slots: remedy.slots,
            cache_tokens: remedy.cache_tokens,
            snapshots: remedy.snapshots,
            model,
            quant: remedy.mix.as_ref().map(|(mix, _)| mix.to_string()),
            cpu_moe: remedy.experts_on_cpu.then_some(true),
            n_cpu_moe: remedy.cpu_moe_layers,
            gpu_layers: remedy.gpu_layers,
            stream_experts: remedy.streamed_bytes_per_token.and(Some(true)),
            disk_bytes_per_token: remedy.streamed_bytes_per_token,
            r#for: number,
            total_bytes: remedy.total_bytes,
            host_bytes: remedy.total_bytes - remedy.gpu_bytes,
            gpu_bytes: remedy.gpu_bytes,
        }
    }
}

pub fn describe(remedies: &[Remedy]) -> String {
    let lines = remedies.iter().map(Worded::from).map(
        |Worded { what, host_bytes, gpu_bytes, disk_bytes_per_token, .. }| {
            let host = match disk_bytes_per_token {
                Some(bytes) => format!("{} at least; a token reads up to {} from disk", size(host_bytes), size(bytes)),
                None => size(host_bytes),
            };
            match gpu_bytes {
                0 => format!("\n  {what} ({host})"),
                _ => format!("\n  {what} (GPU {}, host {host})", size(gpu_bytes)),
            }
        },
    );
    match remedies {
        [] => "Nothing that tare tried fits: shorter contexts, smaller cache types, and any smaller files that it can size of \
               the largest model, alone and two at once."
            .into(),
        _ => format!("It fits with any one of:{}", lines.collect::<String>()),
    }
}

/// Why a model does not run, if it does not.
pub fn obstacle(spec: &Spec) -> Option<String> {
    spec.check_runs().err().map(|error| match error {
        tare_formats::Error::Unsupported { cause, .. } | tare_formats::Error::Invalid { cause, .. } => {
            tare_formats::printable(cause.trim_start_matches("cannot run: "))
        }
        other => other.to_string(),
    })
}
