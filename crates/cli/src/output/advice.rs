//! Why a model is refused, and what would help, in the command line's words and flags.

use std::fmt;

use serde::Serialize;
use tare_engine::{Budget, CpuExperts, Machine, Part, Remedy, Source, Spec};
use tare_formats::Mix;
use tare_plan::Side;

use crate::output::plan;
use crate::output::table::size;

/// The answer is no. The process exits 1 for this, and 2 for any other error.
#[derive(Debug)]
pub struct DoesNotFit(pub String);

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for DoesNotFit {}

impl DoesNotFit {
    /// With the remedies for a budget that was not admitted. `sources` lists where its plans came from.
    pub fn new(budget: &Budget, machine: &Machine, sources: &[Source]) -> Self {
        Self(format!("{}\n{}", misfit(budget, machine), describe(&tare_engine::remedies(sources, budget))))
    }
}

fn misfit(budget: &Budget, machine: &Machine) -> String {
    let first = &budget.plans[0];
    let name = &first.spec().name;
    let is_server = first.settings.is_pooled;
    let list = |parts| {
        let each = plan::shown(parts).map(|Part { name, bytes, .. }| format!("{name} {}", size(bytes)));
        Vec::from_iter(each).join(", ")
    };
    if let Some(origin) = &machine.gpu_origin
        && budget.overfills_gpu()
    {
        let needed = size(budget.gpu_bytes());
        let limit = format!("{} is {}", size(budget.limits.gpu_bytes), plan::origin(origin));
        if is_server {
            return format!("the server does not fit: it needs {needed} on the GPU, and {limit}");
        }
        let parts = list(first.gpu_parts());
        return format!(
            "{name} does not fit the GPU: it needs {needed} ({parts}) and {limit}; --device cpu leaves the GPU out"
        );
    }
    let [needed, added, limit] = [budget.total_bytes(), budget.added_bytes(), budget.limits.host_bytes].map(size);
    let origin = if budget.limits.is_bound { "given" } else { "free" };
    if is_server {
        format!("the server does not fit: it needs {needed}, of which {added} is for requests, and {limit} is {origin}")
    } else {
        let parts = list(first.host_parts());
        format!("{name} does not fit: it needs {needed} ({parts}) and {limit} is {origin}")
    }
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
        let cpu_moe = remedy.cpu_experts == Some(CpuExperts::All);
        let n_cpu_moe =
            if let Some(CpuExperts::FirstLayers(layers)) = remedy.cpu_experts { Some(layers) } else { None };
        let changes = [
            model.clone().map(|model| (file, model)),
            remedy.mix.as_ref().map(|(mix, name)| match (remedy.can_quantize, remedy.mix_model) {
                (true, None) => ("smaller weights", format!("--quant {mix}")),
                (true, Some(index)) => ("smaller weights", format!("--for {}:quant={mix}", index + 1)),
                (false, _) => (file, format!("look on the hub for a GGUF of {} with {mix} in its name", stem(name))),
            }),
            remedy.cache_type.map(|kind| (cache, format!("{}{kind}", flag("kv")))),
            remedy.context_tokens.map(|tokens| ("a shorter context", format!("{}{tokens}", flag("ctx")))),
            remedy.cache_tokens.map(|tokens| ("a smaller cache", format!("--cache-tokens {tokens}"))),
            remedy.slots.map(|slots| ("fewer slots", format!("--slots {slots}"))),
            remedy.snapshots.map(|snapshots| ("fewer snapshots", format!("--snapshots {snapshots}"))),
            cpu_moe.then(|| ("experts on the CPU", "--cpu-moe".into())),
            n_cpu_moe.map(|layers| ("some experts on the CPU", format!("--n-cpu-moe {layers}"))),
            remedy.gpu_layers.map(|layers| ("fewer layers on the GPU", format!("--gpu-layers {layers}"))),
            remedy.streamed_bytes_per_token.map(|_| ("experts from disk", "--stream-experts".into())),
        ];
        let (names, ways): (Vec<_>, Vec<_>) = changes.into_iter().flatten().unzip();
        Self {
            what: format!(
                "{}: {}",
                names.join(" and "),
                ways.join(if remedy.mix.is_some() && !remedy.can_quantize { ", with " } else { " " })
            ),
            context: remedy.context_tokens,
            kv: remedy.cache_type.map(|kind| kind.to_string()),
            slots: remedy.slots,
            cache_tokens: remedy.cache_tokens,
            snapshots: remedy.snapshots,
            model,
            quant: remedy.mix.as_ref().map(|(mix, _)| mix.to_string()),
            cpu_moe: cpu_moe.then_some(true),
            n_cpu_moe,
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

/// A model's name, without the type or the ending of the file that it came from.
fn stem(name: &str) -> &str {
    let name = name.trim_end_matches(".json").trim_end_matches(".gguf");
    let is_type = |word: &str| word.parse::<Mix>().is_ok();
    name.rsplit_once(['-', ':', '.']).filter(|(_, last)| is_type(last)).map_or(name, |(stem, _)| stem)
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
