//! What `fit` has found, and that as JSON.

use anyhow::Result;
use serde_json::{Value, json};
use tare_engine::{Budget, Machine, PartName, Plan, Remedy, Source};

use super::job::Throughput;
use super::measure::Measurement;
use crate::output::advice::Worded;
use crate::output::plan;

/// What is shown of any plan, a server's too.
pub(super) struct Findings {
    pub budget: Budget,
    pub memory_origin: String,
    /// Present where the machine has a GPU.
    pub gpu_origin: Option<String>,
    pub remedies: Vec<Remedy>,
}

/// What is shown besides, where the plan is not a server's.
pub(super) struct Details {
    /// The budget with streamed experts in the least memory.
    pub least: Budget,
    pub ladder: Vec<Budget>,
    pub measurement: Option<Measurement>,
    pub jobs: Vec<Throughput>,
}

impl Findings {
    pub fn new(budget: Budget, machine: &Machine, sources: &[Source]) -> Self {
        Self {
            remedies: tare_engine::remedies(sources, &budget),
            budget,
            memory_origin: plan::origin(&machine.host_origin),
            gpu_origin: machine.gpu_origin.as_ref().map(plan::origin),
        }
    }

    fn on_gpu(&self, bytes: u64) -> Option<u64> {
        self.gpu_origin.is_some().then_some(bytes)
    }

    pub fn json(&self) -> Value {
        let budget = &self.budget;
        json!({
            "fits": budget.fits(),
            "total_bytes": budget.total_bytes(),
            "state_bytes": budget.sum(Plan::state_bytes),
            "snapshot_bytes": budget.sum(Plan::snapshot_bytes),
            "draft_bytes": budget.sum(Plan::draft_bytes),
            "vision_bytes": budget.sum(Plan::vision_bytes),
            "packed_bytes": budget.sum(Plan::packed_bytes),
            "expert_cache_bytes": budget.sum(Plan::expert_cache_bytes),
            "disk_bytes_per_token": budget.disk_bytes_per_token(),
            "memory_bytes": budget.limits.host_bytes,
            "memory_origin": self.memory_origin,
            "gpu_bytes": self.on_gpu(budget.gpu_bytes()),
            "gpu_memory_bytes": self.on_gpu(budget.limits.gpu_bytes),
            "gpu_memory_origin": self.gpu_origin,
            "window_tokens": budget.window_tokens(),
            "models": Vec::from_iter((0..budget.plans.len()).map(|index| plan::json(budget, index))),
            "advice": Vec::from_iter(self.remedies.iter().map(Worded::from)),
        })
    }
}

impl Details {
    pub fn new(budget: &Budget) -> Result<Self> {
        let least = budget.with_least_expert_caches()?;
        Ok(Self { ladder: least.ladder(), least, measurement: None, jobs: Vec::new() })
    }

    pub fn json(&self, findings: &Findings) -> Value {
        let budget = &findings.budget;
        let ladder = self.ladder.iter().map(|rung| {
            json!({
                "context": rung.context_tokens(),
                "kv_bytes": rung.part_bytes(PartName::Cache),
                "total_bytes": rung.total_bytes(),
                "gpu_bytes": findings.on_gpu(rung.gpu_bytes()),
                "fits": rung.fits(),
            })
        });
        let mut json = findings.json();
        json["least_memory_bytes"] = self.least.total_bytes().into();
        json["context"] = budget.context_tokens().into();
        json["cache_tokens"] = budget.plans.first().map(plan::cache_tokens).into();
        json["max_context"] = self.least.max_context().into();
        json["memory_context"] = self.least.memory_context().into();
        json["spare_slots"] = self.least.spare_slots().into();
        json["ladder"] = ladder.collect();
        json["peak_rss_bytes"] = self.measurement.as_ref().map(|measurement| measurement.peak_rss_bytes).into();
        json["measured"] = json!(self.measurement);
        json["jobs"] = json!(self.jobs);
        json
    }
}
