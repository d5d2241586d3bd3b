//! One or several plans against their limits: whether they fit, and how much more would.

use tare_formats::limits;

use crate::config::cache_type::CacheType;
use crate::config::choices::Draft;
use crate::config::settings::{MOST_SLOTS, Settings};
use crate::cost::gpu::GpuPlan;
use crate::cost::parts::PartName;
use crate::cost::plan::Plan;
use crate::error::Result;
use crate::fit::limits::Limits;

/// Models that are loaded at once. Those with pools are one server's, and count its process once. Any others count their own,
/// so that the total also holds for separate processes.
#[derive(Clone, Debug)]
pub struct Budget {
    pub plans: Vec<Plan>,
    pub limits: Limits,
}

impl Budget {
    /// Within a bound on main memory, and with no GPU.
    pub fn new(plans: Vec<Plan>, memory_bytes: u64) -> Self {
        Self { plans, limits: Limits::bound(memory_bytes) }
    }

    /// One figure, over all the models.
    pub fn sum(&self, bytes: impl Fn(&Plan) -> u64) -> u64 {
        self.plans.iter().map(bytes).fold(0, u64::saturating_add)
    }

    /// How much of a figure's sum is there only because each of a server's plans counts what they share.
    fn repeated(&self, shared_bytes: impl Fn(&Plan) -> u64) -> u64 {
        let each = || self.plans.iter().filter(|plan| plan.settings.is_pooled).map(&shared_bytes);
        each().fold(0, u64::saturating_add) - each().max().unwrap_or(0)
    }

    /// One part of main memory, over all the models.
    pub fn part_bytes(&self, name: PartName) -> u64 {
        let all =
            self.sum(|plan| plan.host_parts().iter().filter(|part| part.name == name).map(|part| part.bytes).sum());
        if name == PartName::Runtime { all - self.repeated(Plan::process_bytes) } else { all }
    }

    pub fn gpu_bytes(&self) -> u64 {
        self.sum(Plan::gpu_bytes) - self.repeated(|plan| plan.gpu.as_ref().map_or(0, GpuPlan::context_bytes))
    }

    /// What the caller takes of main memory beside the models.
    pub fn added_bytes(&self) -> u64 {
        self.limits.added_bytes(&self.plans)
    }

    /// In main memory, with what the caller adds.
    pub fn total_bytes(&self) -> u64 {
        (self.sum(Plan::total_bytes) - self.repeated(Plan::process_bytes)).saturating_add(self.added_bytes())
    }

    pub fn overfills_gpu(&self) -> bool {
        self.gpu_bytes() > self.limits.gpu_bytes
    }

    pub fn fits(&self) -> bool {
        self.total_bytes() <= self.limits.host_bytes && !self.overfills_gpu()
    }

    /// Whether the models may be loaded: they fit, or they would but for weights that can page.
    pub fn is_admitted(&self) -> bool {
        let reclaimable_bytes = if self.limits.may_page { self.sum(Plan::reclaimable_bytes) } else { 0 };
        self.total_bytes() - reclaimable_bytes <= self.limits.host_bytes && !self.overfills_gpu()
    }

    /// Whether any model's settings pass a test.
    pub(crate) fn any(&self, passes: impl Fn(&Settings) -> bool) -> bool {
        self.plans.iter().any(|plan| passes(&plan.settings))
    }

    /// The same models, each with a change to its settings and no other.
    pub(crate) fn changed(&self, change: impl Fn(&Plan, &mut Settings)) -> Result<Self> {
        let plans = self.plans.iter().map(|plan| plan.changed(|settings| change(plan, settings)));
        Ok(Self { plans: plans.collect::<Result<_>>()?, limits: self.limits.clone() })
    }

    /// The same models with a change to the settings that they share, and with the drafters that then fit.
    pub fn with(&self, change: impl Fn(&mut Settings)) -> Result<Self> {
        let changed = self.changed(|before, settings| {
            change(settings);
            if settings.has_own_context {
                settings.context_tokens = before.settings.context_tokens;
            }
            if settings.has_own_cache {
                [settings.key_type, settings.value_type] = before.settings.cache_types();
            }
        });
        changed?.with_fitting_drafts()
    }

    /// Takes away the drafters that are the planner's to choose.
    pub(crate) fn without_auto_drafts(&self) -> Result<Self> {
        self.changed(|_, settings| {
            if settings.auto.draft {
                settings.draft = Draft::Off;
            }
        })
    }

    /// Gives the models those drafters that fit or cost nothing. Every model's lookup comes before any prediction layer.
    pub fn with_fitting_drafts(self) -> Result<Self> {
        if !self.any(|settings| settings.auto.draft) {
            return Ok(self);
        }
        let mut budget = self.without_auto_drafts()?;
        for draft in [Draft::Ngram, Draft::Auto] {
            for index in 0..budget.plans.len() {
                let before = &budget.plans[index];
                if !before.settings.auto.draft || before.gpu.is_some() || !before.runs() {
                    continue;
                }
                let drafting = before.changed(|settings| settings.draft = draft.clone())?;
                let is_free = drafting.total_bytes() <= before.total_bytes();
                let before = std::mem::replace(&mut budget.plans[index], drafting);
                if !is_free && !budget.fits() {
                    budget.plans[index] = before;
                }
            }
        }
        Ok(budget)
    }

    /// The models with this type for each side of the cache that is to be chosen.
    pub(crate) fn with_auto_cache(&self, kind: CacheType) -> Result<Self> {
        self.with(|settings| {
            if settings.auto.key_type {
                settings.key_type = kind;
            }
            if settings.auto.value_type {
                settings.value_type = kind;
            }
        })
    }

    /// The models whose context is not their own; if there are none, all.
    fn following(&self) -> impl Iterator<Item = &Plan> + Clone {
        let is_any = self.any(|settings| !settings.has_own_context);
        self.plans.iter().filter(move |plan| !is_any || !plan.settings.has_own_context)
    }

    /// The context that the models share.
    pub fn context_tokens(&self) -> usize {
        self.following().next().map_or(1, |plan| plan.settings.context_tokens)
    }

    /// A model with a context of its own keeps it, unless they all have one.
    pub fn at_context(&self, tokens: usize) -> Result<Self> {
        let is_any_shared = self.any(|settings| !settings.has_own_context);
        self.with(|settings| {
            settings.has_own_context &= is_any_shared;
            settings.context_tokens = tokens;
        })
    }

    /// The shortest window among the models that share a context and keep a cache, or failing those, that keep none.
    pub fn window_tokens(&self) -> Option<usize> {
        let window = |plan: &Plan| plan.spec().window_tokens();
        let caching = self.following().filter(|plan| plan.sequence_bytes() > 0);
        caching.filter_map(window).min().or_else(|| self.following().filter_map(window).min())
    }

    /// The largest context up to `most` that fits; 0 if none does.
    pub(crate) fn longest_context(&self, most: usize) -> usize {
        largest(most, |tokens| self.at_context(tokens).is_ok_and(|budget| budget.fits()))
    }

    /// The largest context that memory allows, whatever the models support; 0 if none does.
    pub fn memory_context(&self) -> usize {
        self.longest_context(limits::TOKENS)
    }

    /// The largest context that fits, up to the models' window, or up to the context asked for if that is longer.
    pub fn max_context(&self) -> usize {
        self.longest_context(self.window_tokens().unwrap_or(limits::TOKENS).max(self.context_tokens()))
    }

    /// Further conversations that fit, of the model whose conversations cost the most.
    pub fn spare_slots(&self) -> usize {
        let costliest = (0..self.plans.len()).max_by_key(|&index| self.plans[index].sequence_bytes());
        costliest.map_or(0, |index| self.spare_slots_of(index))
    }

    /// Further conversations that fit of one of the models; 0 for a model with no cache.
    pub fn spare_slots_of(&self, index: usize) -> usize {
        let most = if self.plans[index].sequence_bytes() == 0 { 0 } else { MOST_SLOTS };
        largest(most, |more| {
            let Ok(plan) = self.plans[index].changed(|settings| settings.slots += more) else { return false };
            let mut grown = self.clone();
            grown.plans[index] = plan;
            grown.fits()
        })
    }

    /// Contexts that double from 1,024 to the window, with the window and the context asked for among them.
    pub fn ladder(&self) -> Vec<Self> {
        let asked = self.context_tokens();
        let window = self.window_tokens().unwrap_or(1 << 17);
        let doubling = (10..=30).map(|power| 1 << power).filter(|&tokens| tokens < window.max(asked));
        let mut contexts: Vec<usize> = doubling.chain([window, asked]).collect();
        contexts.sort_unstable();
        contexts.dedup();
        contexts.into_iter().filter_map(|tokens| self.at_context(tokens).ok()).collect()
    }
}

/// The largest number from 1 to `most` that passes, or 0. Whatever passes, smaller numbers pass too.
pub(crate) fn largest(most: usize, passes: impl Fn(usize) -> bool) -> usize {
    if most == 0 || passes(most) {
        return most;
    } else if !passes(1) {
        return 0;
    }
    let mut good = 1;
    let mut bad = most;
    while bad - good > 1 {
        let middle = good + (bad - good) / 2;
        if passes(middle) {
            good = middle;
        } else {
            bad = middle;
        }
    }
    good
}
