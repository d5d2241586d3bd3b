//! `fit --serve`: the plan that `serve` makes from the same flags.

use serde_json::{Value, json};
use tare_engine::Remedy;
use tare_plan::{Basis, Budget, Plan};
use tare_server::ServerPlan;

use super::{gpu, models_json, text};
use crate::admission::{self, Worded};
use crate::table::{count, size, table};

pub(super) struct Served {
    pub plan: ServerPlan,
    pub memory_origin: &'static str,
    /// Present where the plan uses a GPU.
    pub gpu_origin: Option<String>,
    pub remedies: Vec<Remedy>,
}

impl Served {
    pub fn json(&self) -> Value {
        let Self { plan, .. } = self;
        let budget = plan.budget();
        let sum = |bytes: fn(&Plan) -> u64| plan.models.iter().map(bytes).fold(0, u64::saturating_add);
        let on_gpu = |bytes: u64| self.gpu_origin.as_ref().and(Some(bytes));
        json!({
            "fits": plan.fits(),
            "total_bytes": plan.total_bytes(),
            "state_bytes": sum(Plan::state_bytes),
            "snapshot_bytes": sum(Plan::snapshot_bytes),
            "draft_bytes": sum(Plan::draft_bytes),
            "packed_bytes": sum(Plan::packed_bytes),
            "expert_cache_bytes": sum(Plan::expert_cache_bytes),
            "disk_bytes_per_token": budget.disk_bytes_per_token(),
            "server_bytes": plan.server_bytes(),
            "server": plan.server_parts().into_iter().map(|(name, bytes)| (format!("{name}_bytes"), bytes)).collect::<Value>(),
            "memory_bytes": plan.requested.memory_bytes,
            "memory_origin": self.memory_origin,
            "gpu_bytes": on_gpu(budget.gpu_bytes()),
            "gpu_memory_bytes": on_gpu(budget.gpu_memory_bytes),
            "gpu_memory_origin": self.gpu_origin,
            "context": plan.longest_context(),
            "cache_tokens": plan.largest_pool_tokens(),
            "slots": plan.slots(),
            "window_tokens": budget.window_tokens(),
            "models": models_json(&budget),
            "advice": Vec::from_iter(self.remedies.iter().map(Worded::from)),
        })
    }

    pub fn report(&self) -> String {
        let Self { plan, .. } = self;
        let Budget { gpu_memory_bytes, .. } = plan.budget();
        let row = |name: &str, bytes: u64, basis: String| {
            [format!("  {}", name.replace('_', " ")), count(bytes), size(bytes), basis]
        };
        let parts = plan.server_parts().map(|(name, bytes)| row(name, bytes, Basis::Estimated.to_string()));
        let parts = parts.into_iter().chain([row("total", plan.server_bytes(), String::new())]);
        let mut sections = text::models(&plan.models);
        sections.push(format!("The server\n{}", table(&["", ">bytes", ">", ""], parts)));

        let mut verdict = format!("{}:", if plan.fits() { "Fits" } else { "Does not fit" });
        verdict += &gpu::line("host", plan.total_bytes(), plan.requested.memory_bytes, self.memory_origin);
        if let Some(origin) = &self.gpu_origin {
            verdict += &gpu::line("GPU", plan.budget().gpu_bytes(), gpu_memory_bytes, origin);
        }
        sections.push(verdict);
        sections.extend(text::past_windows(&plan.models));
        sections.extend((!plan.fits()).then(|| admission::describe(&self.remedies)));
        sections.join("\n\n")
    }
}
