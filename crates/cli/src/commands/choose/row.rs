//! One file on one machine, and which of several is best.

use anyhow::Result;
use serde::Serialize;
use tare_engine::{Draft, Options, Speeds};
use tare_plan::{Audit, Budget, CacheFormat, Parameters, Plan};

use super::files::{File, Way};
use crate::flags::Flags;
use crate::{admission, cache_choice, window};

/// Under this many bits a weight, a smaller model in a larger file is taken to be better.
pub(super) const LEAST_BITS: f64 = 3.5;
/// Past `Q8_0`, more bits are taken to add nothing.
const MOST_BITS: f64 = 9.0;

pub(super) struct Machine {
    pub options: Options,
    pub speeds: Speeds,
    pub memory_bytes: u64,
    pub memory_origin: &'static str,
    pub gpu_memory_bytes: u64,
    pub gpu_bytes_per_s: u64,
    /// Present where plans use a GPU.
    pub gpu_origin: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub model: String,
    pub quant: String,
    pub runs: bool,
    pub fits: bool,
    /// It does not, but would with its experts on disk.
    pub streams: bool,
    /// In main memory.
    pub total_bytes: u64,
    pub max_context: usize,
    pub read_bytes_per_token: u64,
    pub estimated_tokens_per_s: Option<f64>,
    pub gpu_bytes: Option<u64>,
    /// The flags that share it between the GPU and the host.
    pub split: Option<String>,
    pub context: usize,
    pub kv: String,
    pub parameters: u64,
    pub bits_per_weight: f64,
    /// Its sizes were read from a file, and not computed.
    pub exists: bool,
    pub refusal: Option<String>,
    pub best: bool,
    pub command: Option<String>,
}

impl Row {
    pub fn of(file: File, flags: &Flags, machine: &mut Machine) -> Result<Self> {
        let plans = vec![flags.with_draft(Draft::Off, None).plan(&file.spec, &machine.options.settings)?];
        let whole = Budget { plans, memory_bytes: machine.memory_bytes, gpu_memory_bytes: machine.gpu_memory_bytes };
        let best_cache = flags.kv_is_auto().then(|| cache_choice::best(flags, &whole)).flatten();
        let whole = best_cache.unwrap_or(whole);
        let is_open = flags.options().settings.gpu.is_none();
        let split = is_open.then(|| whole.fastest_split()).flatten();
        let budget = split.as_ref().unwrap_or(&whole);
        let plan = &budget.plans[0];
        let refusal = file.spec.embeds().then(|| "it generates no text".into()).or(admission::obstacle(&file.spec));
        let runs = refusal.is_none();
        let split = (split.is_some() || !is_open).then(|| admission::split_flags(plan.split()));
        Ok(Self {
            runs,
            fits: budget.fits(),
            streams: !budget.fits() && budget.fits_by_streaming(),
            total_bytes: budget.total_bytes(),
            max_context: budget.max_context().min(file.spec.window_tokens().unwrap_or(usize::MAX)),
            read_bytes_per_token: plan.read_bytes_per_token(),
            estimated_tokens_per_s: runs.then(|| machine.speeds.tokens_per_s(plan)).transpose()?,
            gpu_bytes: machine.gpu_origin.as_ref().and(Some(plan.gpu_bytes())),
            context: plan.settings.context_tokens,
            kv: cache_choice::name(plan.cache_formats()),
            parameters: Parameters::count(&file.spec).non_embedding,
            bits_per_weight: Audit::of(&file.spec).bits_per_weight.unwrap_or(0.0),
            exists: matches!(file.way, Way::Named(_)),
            best: false,
            command: runs.then(|| command(&file, plan, flags, split.as_deref())),
            split,
            refusal,
            model: file.model,
            quant: file.quant,
        })
    }

    /// The larger is the better.
    fn merit(&self, least_speed: f64) -> Option<(bool, f64, u64, f64)> {
        let speed = self.estimated_tokens_per_s.filter(|_| self.fits)?;
        let bits =
            if self.bits_per_weight <= MOST_BITS { self.bits_per_weight } else { MOST_BITS - self.bits_per_weight };
        Some((self.bits_per_weight >= LEAST_BITS, speed.min(least_speed), self.parameters, bits))
    }
}

pub(super) fn mark_best(rows: &mut [Row], least_speed: f64) {
    let candidates = rows.iter_mut().filter_map(|row| Some((row.merit(least_speed)?, row)));
    if let Some((_, row)) = candidates.reduce(|best, other| if other.0 > best.0 { other } else { best }) {
        row.best = true;
    }
}

fn command(file: &File, plan: &Plan, flags: &Flags, split: Option<&str>) -> String {
    let context = plan.settings.context_tokens;
    let mut settings = vec![format!("-c {context}")];
    let formats = plan.cache_formats();
    settings.extend((formats != [CacheFormat::default(); 2]).then(|| format!("--kv {}", cache_choice::name(formats))));
    let yarn = window::yarn_factor(&file.spec, context).map(|factor| factor as f64).or(flags.yarn);
    settings.extend(yarn.map(|factor| format!("--yarn {factor}")));
    settings.extend(flags.yarn_orig_ctx.map(|tokens| format!("--yarn-orig-ctx {tokens}")));
    settings.extend(flags.snapshots.map(|snapshots| format!("--snapshots {snapshots}")));
    settings.extend(flags.chunk.map(|tokens| format!("--chunk {tokens}")));
    settings.extend(split.map(String::from));

    let run = |model: &str| format!("tare run {} {}", quoted(model), settings.join(" "));
    let stem = file.model.rsplit('/').next().unwrap_or_default().trim_end_matches(".json");
    let gguf = format!("{stem}-{}.gguf", file.quant);
    match &file.way {
        Way::Named(name) | Way::Published(name) => run(name),
        Way::Made(source) => {
            format!("tare quantize {} {} --type {} && {}", quoted(source), quoted(&gguf), file.quant, run(&gguf))
        }
        Way::Unknown => format!("{}  # once you have it as a GGUF in {}", run(&gguf), file.quant),
    }
}

/// As one word of a shell, and not a flag.
fn quoted(name: &str) -> String {
    let name = if name.starts_with('-') { format!("./{name}") } else { name.into() };
    shell_words::quote(&name).into()
}
