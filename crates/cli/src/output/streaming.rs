//! What is said of experts that are streamed from disk.

use serde::{Deserialize, Serialize};
use tare_engine::{Engine, ExpertReads, Plan};

use crate::output::table::{count, size};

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
