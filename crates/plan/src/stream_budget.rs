//! Sharing memory between streamed experts and everything else.

use crate::budget::Budget;
use crate::plan::Plan;
use crate::settings::{Extras, Stream};

/// Of memory that is merely free, a cache leaves one part in so many to the rest of the system.
const SYSTEM_PARTS: u64 = 20;
/// Of what the experts could have, one part in so many may go to a longer pass, and to a longer context.
const PASS_PARTS: u64 = 10;
const CONTEXT_PARTS: u64 = 4;
/// A pass this long multiplies for far longer than it reads, and no reply moves on until it ends.
const LONGEST_PASS_TOKENS: usize = 4096;

impl Plan {
    fn with_stream(&self, stream: Stream) -> Option<Self> {
        self.clone().with_extras(Extras { stream: Some(stream), ..self.extras() }).ok()
    }

    /// What its cache lacks of holding every expert.
    fn lacking_bytes(&self) -> u64 {
        self.stream().map_or(0, |stream| stream.whole_cache_bytes() - stream.cache_bytes())
    }

    /// With so many more bytes at most, in a longer pass and a larger cache. The GPU's part grows by at most `gpu_bytes`.
    fn grown(&self, bytes: u64, gpu_bytes: u64) -> Option<Self> {
        let least = self.extras().stream.filter(|_| self.stream().is_some())?;
        let longest = LONGEST_PASS_TOKENS.min(self.settings.context_tokens);
        let may_grow = !least.keeps_chunk && bytes < self.lacking_bytes();
        let doubling = (1..).map(|power| 1 << power);
        let counts = doubling.take_while(|chunks| may_grow && chunks / 2 * self.settings.chunk_tokens < longest);
        let longer = counts.map_while(|chunks| {
            let plan = self.with_stream(Stream { extra_chunks: chunks - 1, ..least })?;
            let fits = plan.total_bytes() - self.total_bytes() <= bytes / PASS_PARTS
                && plan.gpu_bytes() - self.gpu_bytes() <= gpu_bytes;
            fits.then_some(plan)
        });
        let plan = longer.last().unwrap_or_else(|| self.clone());
        let cache_bytes = (bytes - (plan.total_bytes() - self.total_bytes())).saturating_add(plan.expert_cache_bytes());
        plan.with_stream(Stream { cache_bytes, ..plan.extras().stream? })
    }
}

impl Budget {
    /// The same models with their experts on disk, in the least memory. `None` if no model has experts that could be.
    pub fn streaming(&self, keeps_chunk: bool) -> Option<Self> {
        let least = |plan: &Plan| plan.with_stream(Stream::least(keeps_chunk));
        let plans = self.plans.iter().map(least).collect::<Option<Vec<_>>>()?;
        plans.iter().any(Plan::can_stream).then_some(Self { plans, ..*self })
    }

    /// Whether those fit, as they are or in some split.
    pub fn fits_by_streaming(&self) -> bool {
        self.streaming(false).is_some_and(|least| least.fits() || least.fastest_split().is_some())
    }

    /// The most that a token of any of the models reads from disk, where nothing hits. `None` if none streams.
    pub fn disk_bytes_per_token(&self) -> Option<u64> {
        self.plans.iter().filter_map(Plan::stream).map(|stream| stream.disk_bytes_per_token()).max()
    }

    fn lacking_bytes(&self) -> u64 {
        self.plans.iter().map(Plan::lacking_bytes).fold(0, u64::saturating_add)
    }

    /// For models that stream in the least memory: the memory that their contexts may grow into.
    pub fn memory_beside_experts(&self) -> u64 {
        let spare_bytes = self.memory_bytes.saturating_sub(self.total_bytes());
        self.memory_bytes - (spare_bytes - spare_bytes / CONTEXT_PARTS).min(self.lacking_bytes())
    }

    /// Gives such models what is left of the memory, in proportion to their experts. `is_bound` says that it was all set
    /// aside for them.
    pub fn with_full_expert_caches(mut self, is_bound: bool) -> Self {
        let usable_bytes = self.memory_bytes - if is_bound { 0 } else { self.memory_bytes / SYSTEM_PARTS };
        let spare_bytes = u128::from(usable_bytes.saturating_sub(self.total_bytes()));
        let lacking_bytes = u128::from(self.lacking_bytes().max(1));
        for index in 0..self.plans.len() {
            let plan = &self.plans[index];
            let share = (spare_bytes * u128::from(plan.lacking_bytes()) / lacking_bytes) as u64;
            if let Some(grown) = plan.grown(share, self.gpu_memory_bytes.saturating_sub(self.gpu_bytes())) {
                self.plans[index] = grown;
            }
        }
        self
    }
}
