//! The flags that bound the process and leave experts on disk, and what is said of streaming.

use serde::{Deserialize, Serialize};
use tare_engine::{Engine, ExpertReads, Plan, Streaming};

use crate::flags::Flags;
use crate::memory;
use crate::output::note;
use crate::table::{count, size};

#[derive(clap::Args)]
pub struct StreamArgs {
    /// Leave an MoE's experts on disk, with a cache in what is left of --memory or of free memory
    #[arg(long)]
    stream_experts: bool,
}

/// For a command that runs one model.
#[derive(clap::Args)]
#[command(next_help_heading = "Memory")]
pub struct BoundArgs {
    /// The bound on the whole process, such as 8GB or 8GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_memory)]
    memory: Option<u64>,
    #[command(flatten)]
    stream: StreamArgs,
}

impl StreamArgs {
    /// `otherwise` is what the command does without the flag.
    pub fn planned(&self, flags: &Flags, otherwise: Streaming) -> Flags {
        let mut flags = flags.clone();
        flags.streaming = if self.stream_experts { Streaming::On } else { otherwise };
        flags
    }
}

impl BoundArgs {
    pub fn planned(&self, flags: &Flags, otherwise: Streaming) -> Flags {
        let mut flags = self.stream.planned(flags, otherwise);
        flags.memory = self.memory;
        flags
    }
}

/// Says that a model streams unasked, or that it was asked to and does not.
pub fn note_choice(plan: &Plan, flags: &Flags) {
    let name = &plan.spec().name;
    match (plan.stream(), flags.streaming) {
        (None, Streaming::On) => note(format!("warning: {name} has no experts in main memory, so none are streamed")),
        (Some(_), Streaming::Auto) => note(format!(
            "{name} does not fit in memory; using --stream-experts, with a cache of {} for {}",
            size(plan.expert_cache_bytes()),
            contents(plan)
        )),
        _ => {}
    }
}

/// What a plan's cache of experts holds, and what a miss costs.
pub fn contents(plan: &Plan) -> String {
    plan.stream().map_or(String::new(), |stream| {
        let [kept, all] = stream.counts().map(|experts| count(experts as u64));
        format!("{kept} of {all} experts; a token reads up to {} from disk", size(stream.disk_bytes_per_token()))
    })
}

/// What some tokens cost. All are null where no experts are streamed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Cost {
    pub expert_hit_rate: Option<f64>,
    pub disk_bytes_per_token: Option<u64>,
    /// While any read was under way.
    pub disk_bytes_per_s: Option<f64>,
}

impl Cost {
    pub fn of(reads: ExpertReads, tokens: usize) -> Option<Self> {
        Some(Self {
            expert_hit_rate: Some(reads.hit_rate()?),
            disk_bytes_per_token: Some(reads.disk_bytes.checked_div(tokens as u64)?),
            disk_bytes_per_s: (reads.misses > 0).then(|| reads.disk_bytes as f64 / reads.reading.as_secs_f64()),
        })
    }

    /// Of all the tokens that an engine has been fed.
    pub fn so_far(engine: &Engine, tokens: usize) -> Self {
        Self::of(engine.expert_reads(), tokens).unwrap_or_default()
    }

    pub fn words(self) -> Option<String> {
        let rate = self.disk_bytes_per_s.map_or(String::new(), |rate| format!(" at {}/s", size(rate as u64)));
        let bytes = size(self.disk_bytes_per_token?);
        Some(format!("{:.0}% of experts hit, {bytes} a token from disk{rate}", 100.0 * self.expert_hit_rate?))
    }
}
