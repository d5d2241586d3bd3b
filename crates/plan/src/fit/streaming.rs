//! Sharing memory between streamed experts and everything else.

use crate::config::choices::Streaming;
use crate::cost::plan::Plan;
use crate::error::Result;
use crate::fit::budget::Budget;

/// Of memory that is merely free, a cache leaves one part in so many to the rest of the system.
const SYSTEM_PARTS: u64 = 20;
/// Of what the experts could have, one part in so many may go to a longer pass, and to a longer context.
const PASS_PARTS: u64 = 10;
const CONTEXT_PARTS: u64 = 4;
/// A pass this long multiplies for far longer than it reads, and no reply moves on until it ends.
const LONGEST_PASS_TOKENS: usize = 4096;

impl Plan {
    /// What its cache lacks of holding every expert.
    fn lacking_bytes(&self) -> u64 {
        self.stream().map_or(0, |stream| stream.whole_cache_bytes() - stream.cache_bytes())
    }

    /// With so many more bytes at most, in a longer pass and a larger cache. The GPU's part grows by at most `gpu_bytes`.
    fn grown(&self, bytes: u64, gpu_bytes: u64) -> Result<Self> {
        let longest = LONGEST_PASS_TOKENS.min(self.settings.context_tokens);
        let may_lengthen = self.settings.auto.chunk && bytes < self.lacking_bytes();
        let mut plan = self.clone();
        while may_lengthen && plan.pass_tokens() < longest {
            let longer = plan.changed(|settings| settings.chunks_per_pass *= 2)?;
            if longer.total_bytes() - self.total_bytes() > bytes / PASS_PARTS
                || longer.gpu_bytes() - self.gpu_bytes() > gpu_bytes
            {
                break;
            }
            plan = longer;
        }
        let left_bytes = bytes - (plan.total_bytes() - self.total_bytes());
        plan.changed(|settings| settings.expert_cache_bytes = plan.expert_cache_bytes().saturating_add(left_bytes))
    }
}

impl Budget {
    /// Whether any of the models streams its experts.
    pub fn streams(&self) -> bool {
        self.plans.iter().any(|plan| plan.stream().is_some())
    }

    /// The same models with their experts on disk, in the least memory. `None` if no model has experts that could be.
    pub(crate) fn streaming(&self) -> Option<Self> {
        if !self.limits.can_stream || !self.plans.iter().any(Plan::can_stream) {
            return None;
        }
        let streamed = self.changed(|plan, settings| {
            if plan.can_stream() {
                settings.streaming = Streaming::On;
            }
        });
        streamed.ok()
    }

    /// The most that a token of any of the models reads from disk, where nothing hits. `None` if none streams.
    pub fn disk_bytes_per_token(&self) -> Option<u64> {
        self.plans.iter().filter_map(Plan::stream).map(|stream| stream.disk_bytes_per_token()).max()
    }

    /// For models that stream in the least memory: the memory that their contexts may grow into.
    pub(crate) fn memory_beside_experts(&self) -> u64 {
        let spare_bytes = self.limits.host_bytes.saturating_sub(self.total_bytes());
        self.limits.host_bytes - (spare_bytes - spare_bytes / CONTEXT_PARTS).min(self.sum(Plan::lacking_bytes))
    }

    /// The models with streamed experts in the least memory, which is what any other setting can take from.
    pub fn with_least_expert_caches(&self) -> Result<Self> {
        self.changed(|_, settings| {
            settings.expert_cache_bytes = 0;
            settings.chunks_per_pass = 1;
        })
    }

    /// Gives the models that stream what is left of the memory, in proportion to their experts.
    pub(crate) fn with_full_expert_caches(mut self) -> Result<Self> {
        let host_bytes = self.limits.host_bytes;
        let usable_bytes = if self.limits.is_bound { host_bytes } else { host_bytes - host_bytes / SYSTEM_PARTS };
        let spare_bytes = u128::from(usable_bytes.saturating_sub(self.total_bytes()));
        let lacking_bytes = u128::from(self.sum(Plan::lacking_bytes).max(1));
        for index in 0..self.plans.len() {
            let plan = &self.plans[index];
            if plan.stream().is_some() {
                let share = (spare_bytes * u128::from(plan.lacking_bytes()) / lacking_bytes) as u64;
                self.plans[index] = plan.grown(share, self.limits.gpu_bytes.saturating_sub(self.gpu_bytes()))?;
            }
        }
        Ok(self)
    }
}
