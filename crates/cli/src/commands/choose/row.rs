//! One file on one machine, and which of several is best.

use anyhow::Result;
use serde::Serialize;
use tare_engine::{CacheType, Choice, Machine, Note, Plan, Settings, Speeds};
use tare_plan::{Audit, Parameters};

use super::files::{File, Way};
use crate::args::flags::Flags;
use crate::machine;
use crate::output::advice;
use crate::output::notes;

/// Under this many bits a weight, a smaller model in a larger file is taken to be better.
pub(super) const LEAST_BITS: f64 = 3.5;
/// About `Q4_K_M`'s. Past these, a larger file is taken to be worth less than its speed and its room.
pub(super) const ENOUGH_BITS: f64 = 4.8;

/// What the system and other programs are taken to need of a machine's whole memory.
pub(super) fn system_bytes(memory_bytes: u64) -> u64 {
    (memory_bytes / 8).max(2_000_000_000).min(memory_bytes / 2)
}

/// What every row shares.
pub(super) struct Setup {
    pub machine: Machine,
    pub settings: Settings,
    pub speeds: Speeds,
    /// Where it is given, and not timed.
    pub host_bytes_per_s: Option<u64>,
    pub gpu_bytes_per_s: u64,
    /// Of `--memory`.
    pub system_bytes: u64,
    /// Why this program would refuse a GPU's flags here.
    pub gpu_obstacle: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub model: String,
    pub quant: String,
    pub runs: bool,
    pub fits: bool,
    /// It does not, but would with its experts on disk.
    pub streams: bool,
    /// It fits beside what the system needs.
    pub leaves_room: bool,
    /// In main memory.
    pub total_bytes: u64,
    pub max_context: usize,
    pub read_bytes_per_token: u64,
    /// For one that runs and fits.
    pub estimated_tokens_per_s: Option<f64>,
    pub busy_share: Option<f64>,
    pub gpu_obstacle: Option<String>,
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
    pub fn of(file: File, flags: &Flags, setup: &mut Setup) -> Result<Self> {
        let Setup { machine, settings, speeds, system_bytes, gpu_obstacle, .. } = setup;
        let Choice { budget, notes } = machine.plan([(&file.spec, &*settings)])?;
        let plan = &budget.plans[0];
        let refusal = file.spec.embeds().then(|| "it generates no text".into()).or(advice::obstacle(&file.spec));
        let runs = refusal.is_none();
        let is_split = settings.gpu.is_some() || notes.iter().any(|note| matches!(note, Note::Split(_)));
        let split = is_split.then(|| notes::split_flags(plan.split()));
        let fits = budget.fits();
        let streamed = if fits { None } else { machine::streamed(machine, &file.spec, settings)? };
        let command = match &streamed {
            Some(plan) => {
                let split = plan.is_split().then(|| notes::split_flags(plan.split()));
                command(&file, plan, flags, split.as_deref())
            }
            None => command(&file, plan, flags, split.as_deref()),
        };
        Ok(Self {
            runs,
            fits,
            streams: streamed.is_some(),
            leaves_room: fits && budget.total_bytes().saturating_add(*system_bytes) <= budget.limits.host_bytes,
            busy_share: None,
            gpu_obstacle: gpu_obstacle.clone(),
            total_bytes: budget.total_bytes(),
            max_context: budget.max_context().min(file.spec.window_tokens().unwrap_or(usize::MAX)),
            read_bytes_per_token: plan.read_bytes_per_token(),
            estimated_tokens_per_s: if runs && fits { Some(speeds.tokens_per_s(plan)?) } else { None },
            gpu_bytes: machine.gpu_origin.as_ref().and(Some(plan.gpu_bytes())),
            context: plan.settings.context_tokens,
            kv: CacheType::pair_name(plan.settings.cache_types()),
            parameters: Parameters::count(&file.spec).non_embedding,
            bits_per_weight: Audit::of(&file.spec).bits_per_weight.unwrap_or(0.0),
            exists: matches!(file.way, Way::Named(_)),
            best: false,
            command: runs.then_some(command),
            split,
            refusal,
            model: file.model,
            quant: file.quant,
        })
    }

    /// The larger is the better. `None` unless it runs and fits.
    pub fn merit(&self, least_speed: f64) -> Option<impl PartialOrd + use<>> {
        let speed = self.estimated_tokens_per_s?.min(least_speed);
        Some((self.bits_per_weight >= LEAST_BITS, self.leaves_room, speed, self.worth()))
    }

    /// The same without regard to the machine.
    pub fn worth(&self) -> impl PartialOrd + use<> {
        (self.parameters, self.bits_per_weight.min(ENOUGH_BITS), -self.bits_per_weight)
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
    let types = plan.settings.cache_types();
    if types != [CacheType::default(); 2] {
        settings.push(format!("--kv {}", CacheType::pair_name(types)));
    }
    let yarn = notes::yarn_factor(&file.spec, context).map(|factor| factor as f64).or(flags.yarn);
    settings.extend(yarn.map(|factor| format!("--yarn {factor}")));
    settings.extend(flags.yarn_orig_ctx.map(|tokens| format!("--yarn-orig-ctx {tokens}")));
    settings.extend(flags.snapshots.map(|snapshots| format!("--snapshots {snapshots}")));
    settings.extend(flags.chunk.map(|tokens| format!("--chunk {tokens}")));
    settings.extend(split.map(String::from));
    settings.extend(plan.stream().map(|_| "--stream-experts".into()));

    let run = |model: &str| format!("tare run {} {}", quoted(model), settings.join(" "));
    let stem = file.model.rsplit('/').next().unwrap_or_default().trim_end_matches(".json");
    let gguf = format!("{stem}-{}.gguf", file.quant);
    match &file.way {
        Way::Named(name) | Way::Published(name) => run(name),
        Way::Made(source) => {
            format!("tare quantize {} {} --type {} && {}", quoted(source), quoted(&gguf), file.quant, run(&gguf))
        }
        Way::Unknown => {
            format!("{}  # once you have it: look on the hub for a GGUF with {} in its name", run(&gguf), file.quant)
        }
    }
}

/// As one word of a shell, and not a flag.
fn quoted(name: &str) -> String {
    let name = if name.starts_with('-') { format!("./{name}") } else { name.into() };
    shell_words::quote(&name).into()
}
