//! One or several plans against an amount of memory: whether they fit, what else would, and what to change.

use tare_formats::limits;

use crate::cache_type::{CacheType, Side};
use crate::error::Result;
use crate::plan::Plan;
use crate::settings::{Extras, MOST_SLOTS, Own, Settings};

/// Models that are loaded at once. Each counts its own runtime, so the total also holds for separate processes.
#[derive(Clone, Debug)]
pub struct Budget {
    pub plans: Vec<Plan>,
    pub memory_bytes: u64,
    pub gpu_memory_bytes: u64,
}

/// The nearest settings that fit, each changing one thing, or two where one is not enough.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advice {
    pub context_tokens: Option<usize>,
    pub cache_type: Option<CacheType>,
    pub slots: Option<usize>,
    /// On all devices together.
    pub total_bytes: u64,
    pub gpu_bytes: u64,
}

impl Budget {
    /// With no GPU.
    pub fn new(plans: Vec<Plan>, memory_bytes: u64) -> Self {
        Self { plans, memory_bytes, gpu_memory_bytes: 0 }
    }

    pub fn gpu_bytes(&self) -> u64 {
        self.plans.iter().fold(0, |total, plan| total.saturating_add(plan.gpu_bytes()))
    }

    /// In main memory.
    pub fn total_bytes(&self) -> u64 {
        self.plans.iter().fold(0, |total, plan| total.saturating_add(plan.total_bytes()))
    }

    pub fn fits(&self) -> bool {
        self.total_bytes() <= self.memory_bytes && self.gpu_bytes() <= self.gpu_memory_bytes
    }

    /// The same models with a change to the settings of each.
    pub fn with(&self, change: impl Fn(&mut Settings)) -> Result<Self> {
        let changed = |plan: &Plan| {
            let mut settings = plan.settings.clone();
            change(&mut settings);
            plan.with(&settings)
        };
        Ok(Self { plans: self.plans.iter().map(changed).collect::<Result<_>>()?, ..*self }.with_fitting_drafts())
    }

    /// Gives each model under [`crate::Draft::Auto`] the guessers that fit or cost nothing: every lookup first.
    pub fn with_fitting_drafts(mut self) -> Self {
        for guessers in [[false, false], [true, false], [true, true]] {
            for index in 0..self.plans.len() {
                let Some(plan) = self.plans[index].taking(guessers) else { continue };
                let before = std::mem::replace(&mut self.plans[index], plan);
                if self.plans[index].total_bytes() > before.total_bytes() && !self.fits() {
                    self.plans[index] = before;
                }
            }
        }
        self
    }

    /// The models whose context is not their own; if there are none, all.
    fn following(&self) -> impl Iterator<Item = &Plan> + Clone {
        let follows = |plan: &Plan| plan.own().context_tokens.is_none();
        let is_any = self.plans.iter().any(follows);
        self.plans.iter().filter(move |plan| !is_any || follows(plan))
    }

    /// The context that the models share.
    pub fn context_tokens(&self) -> usize {
        self.following().next().map_or(1, |plan| plan.settings.context_tokens)
    }

    /// A model with a context of its own keeps it, unless they all have one.
    pub fn at_context(&self, tokens: usize) -> Result<Self> {
        let mut budget = self.clone();
        if self.plans.iter().all(|plan| plan.own().context_tokens.is_some()) {
            let freed = |plan: &Plan| plan.clone().with_own(Own { context_tokens: None, ..plan.own() });
            budget.plans = self.plans.iter().map(freed).collect::<Result<_>>()?;
        }
        budget.with(|settings| settings.context_tokens = tokens)
    }

    /// One of the models, free to change any setting, in the memory that the others leave.
    pub fn alone(&self, index: usize) -> Option<Self> {
        let plan = self.plans.get(index)?;
        Some(Self {
            memory_bytes: self.memory_bytes.checked_sub(self.total_bytes() - plan.total_bytes())?,
            gpu_memory_bytes: self.gpu_memory_bytes.checked_sub(self.gpu_bytes() - plan.gpu_bytes())?,
            plans: vec![plan.clone().with_own(Own::default()).ok()?],
        })
    }

    /// The shortest window among the models that share a context and keep a cache, or failing those, that keep none.
    pub fn window_tokens(&self) -> Option<usize> {
        let window = |plan: &Plan| plan.spec().window_tokens();
        let caching = self.following().filter(|plan| plan.sequence_bytes() > 0);
        caching.filter_map(window).min().or_else(|| self.following().filter_map(window).min())
    }

    /// The largest context that memory allows, whatever the models support; 0 if none does.
    pub fn memory_context(&self) -> usize {
        largest(limits::TOKENS, |tokens| self.at_context(tokens).is_ok_and(|budget| budget.fits()))
    }

    /// The largest context that fits, up to the models' window, or up to the context asked for if that is longer.
    pub fn max_context(&self) -> usize {
        let most = self.window_tokens().unwrap_or(limits::TOKENS).max(self.context_tokens());
        largest(most, |tokens| self.at_context(tokens).is_ok_and(|budget| budget.fits()))
    }

    /// Further conversations that fit, of the model whose conversations cost the most.
    pub fn spare_slots(&self) -> usize {
        self.plans.iter().max_by_key(|plan| plan.sequence_bytes()).map_or(0, |plan| self.spare_slots_of(plan))
    }

    /// Further conversations that fit of one of the budget's models; 0 for a model with no cache.
    pub fn spare_slots_of(&self, plan: &Plan) -> usize {
        let Some(free) = self.memory_bytes.checked_sub(self.total_bytes()) else { return 0 };
        let Some(gpu_free) = self.gpu_memory_bytes.checked_sub(self.gpu_bytes()) else { return 0 };
        let by_cache = free.saturating_add(gpu_free).checked_div(plan.sequence_bytes()).unwrap_or(0);
        // Many slots also need more scratch.
        largest(by_cache.min(MOST_SLOTS as u64) as usize, |more| {
            let grown = plan.with(&Settings { slots: plan.settings.slots + more, ..plan.settings.clone() });
            grown.is_ok_and(|grown| {
                grown.total_bytes().saturating_sub(plan.total_bytes()) <= free
                    && grown.gpu_bytes().saturating_sub(plan.gpu_bytes()) <= gpu_free
            })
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

    /// Where they do not fit: these models with the most snapshots that do, if fewer is enough.
    pub fn with_fewer_snapshots(&self) -> Option<Self> {
        let asked = self.plans.first().filter(|_| !self.fits())?.extras();
        let fitting = |snapshots| {
            let plans = self.plans.iter().map(|plan| plan.clone().with_extras(Extras { snapshots, ..plan.extras() }));
            Some(Self { plans: plans.collect::<Result<_>>().ok()?, ..*self }).filter(Self::fits)
        };
        fitting(largest(asked.snapshots, |snapshots| fitting(snapshots).is_some()))
    }

    /// These models in the best cache type that fits. A side that is given keeps its type.
    pub fn best_cache(&self, keys: Option<CacheType>, values: Option<CacheType>) -> Option<Self> {
        CacheType::BY_QUALITY.iter().find_map(|&kind| {
            let types = (keys.unwrap_or(kind), values.unwrap_or(kind));
            self.with(|settings| (settings.key_type, settings.value_type) = types).ok().filter(Self::fits)
        })
    }

    /// Empty if the budget fits already, or if no setting helps because the weights alone are too large.
    pub fn advice(&self) -> Vec<Advice> {
        let Some(asked) = self.plans.first().map(|plan| &plan.settings).filter(|_| !self.fits()) else {
            return Vec::new();
        };
        let attempt = |context_tokens: Option<usize>, cache_type: Option<CacheType>, slots: Option<usize>| {
            let changed = self.with(|settings| {
                settings.context_tokens = context_tokens.unwrap_or(settings.context_tokens);
                settings.key_type = cache_type.unwrap_or(settings.key_type);
                settings.value_type = cache_type.unwrap_or(settings.value_type);
                settings.slots = slots.unwrap_or(settings.slots);
            });
            let changed = changed.ok().filter(Self::fits)?;
            let total_bytes = changed.total_bytes() + changed.gpu_bytes();
            Some(Advice { context_tokens, cache_type, slots, total_bytes, gpu_bytes: changed.gpu_bytes() })
        };
        let shorter = |cache_type| {
            let tokens = largest(self.context_tokens(), |tokens| attempt(Some(tokens), cache_type, None).is_some());
            attempt(Some(tokens), cache_type, None)
        };
        let plain = shorter(None);
        let smaller = CacheType::BY_QUALITY.iter().find_map(|&kind| attempt(None, Some(kind), None));
        // Where only a type that hurts is small enough, a sound one at a shorter context is the other way.
        let is_sound = |advice: &Advice| advice.cache_type.is_some_and(|kind| kind.harm(Side::Key).is_none());
        let both = shorter(Some(CacheType::T4)).filter(|both| {
            !smaller.as_ref().is_some_and(is_sound)
                && both.context_tokens > plain.as_ref().and_then(|plain| plain.context_tokens)
        });
        let fewer = largest(asked.slots, |slots| attempt(None, None, Some(slots)).is_some());
        [plain, both, smaller, attempt(None, None, Some(fewer))].into_iter().flatten().collect()
    }
}

/// The largest number from 1 to `most` that passes, or 0. Whatever passes, smaller numbers pass too.
pub(crate) fn largest(most: usize, passes: impl Fn(usize) -> bool) -> usize {
    if most == 0 || passes(most) {
        return most;
    } else if !passes(1) {
        return 0;
    }
    let (mut good, mut bad) = (1, most);
    while bad - good > 1 {
        let middle = good + (bad - good) / 2;
        *(if passes(middle) { &mut good } else { &mut bad }) = middle;
    }
    good
}
