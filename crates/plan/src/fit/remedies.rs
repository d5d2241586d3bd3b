//! The settings to change when models do not fit.

use tare_formats::{Mix, Source};

use crate::config::cache_type::{CacheType, Side};
use crate::config::settings::Settings;
use crate::config::split::{CpuExperts, Split};
use crate::cost::plan::Plan;
use crate::fit::budget::{Budget, largest};
use crate::fit::pools::TOKEN_STEP;

/// A shorter context than this is offered beside another change only where nothing else fits.
const USEFUL_TOKENS: usize = 4096;

/// A change that makes a plan fit. What is `None` or false stays as it was.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Remedy {
    pub context_tokens: Option<usize>,
    pub cache_type: Option<CacheType>,
    pub slots: Option<usize>,
    /// A smaller pool.
    pub cache_tokens: Option<usize>,
    pub snapshots: Option<usize>,
    pub cpu_experts: Option<CpuExperts>,
    pub gpu_layers: Option<usize>,
    /// Experts streamed from disk, with what a token then reads if none is in the cache. The bytes below are the least bound.
    pub streamed_bytes_per_token: Option<u64>,
    /// A smaller file of the largest model, from its own repository or folder.
    pub file: Option<Source>,
    /// That file is of a type that tare cannot run.
    pub file_does_not_run: bool,
    /// A type in which the largest model would fit, where no such file is at hand, with that model's name.
    pub mix: Option<(Mix, String)>,
    /// The model's own weights can be quantised to that type as they load.
    pub can_quantize: bool,
    /// That type is for this one of several models, counting from 0.
    pub mix_model: Option<usize>,
    /// The context and the cache type are for this one of several models, counting from 0.
    pub only_model: Option<usize>,
    /// On all devices together.
    pub total_bytes: u64,
    /// Of those, on the GPU.
    pub gpu_bytes: u64,
}

impl Remedy {
    /// With the bytes of the changed models, and as yet no word of the change.
    #[doc(hidden)]
    pub fn taking(changed: &Budget) -> Self {
        let gpu_bytes = changed.gpu_bytes();
        Self { total_bytes: changed.total_bytes().saturating_add(gpu_bytes), gpu_bytes, ..Self::default() }
    }

    /// Whether the change leaves a model of much use.
    #[doc(hidden)]
    pub fn is_mild(&self) -> bool {
        self.context_tokens.or(self.cache_tokens).is_none_or(|tokens| tokens >= USEFUL_TOKENS)
            && self.cache_type.is_none_or(|kind| kind.harm(Side::Key).is_none())
    }

    fn with_split(self, before: Split, after: Split) -> Self {
        Self {
            gpu_layers: after.gpu_layers.filter(|&layers| Some(layers) != before.gpu_layers),
            cpu_experts: (after.cpu_experts != before.cpu_experts).then_some(after.cpu_experts),
            ..self
        }
    }
}

/// Whose settings a remedy changes.
#[derive(Clone, Copy)]
enum Scope {
    Shared,
    Model(usize),
}

impl Budget {
    /// The nearest settings that fit, with the experts in memory. Empty if the budget fits already, or if no setting helps.
    pub fn remedies(&self) -> Vec<Remedy> {
        let Some(first) = self.plans.first() else { return Vec::new() };
        if self.fits() {
            return Vec::new();
        }
        let mut remedies = self.smaller_caches(Scope::Shared);
        remedies.extend(self.fewer_slots(&first.settings));
        for (index, plan) in self.plans.iter().enumerate() {
            if plan.settings.has_own_context || plan.settings.has_own_cache {
                remedies.extend(self.smaller_caches(Scope::Model(index)));
            }
        }
        remedies.extend(self.fewer_snapshots(&first.settings));
        for split in self.splits() {
            remedies.push(Remedy::taking(&split).with_split(first.split(), split.plans[0].split()));
        }
        remedies
    }

    /// The remedies that change one size or type, and so can go with another change.
    pub fn single_remedies(&self) -> Vec<Remedy> {
        let Some(first) = self.plans.first() else { return Vec::new() };
        if self.fits() {
            return Vec::new();
        }
        let all =
            [self.shorter(Scope::Shared, None), self.smaller_type(Scope::Shared), self.fewer_slots(&first.settings)];
        all.into_iter().flatten().collect()
    }

    /// With a GPU that is too small, they also take the fastest split. Where streaming is not enough, one more change comes
    /// with it.
    pub fn streaming_remedies(&self) -> Vec<Remedy> {
        if self.fits() || self.streams() {
            return Vec::new();
        }
        let Some(least) = self.streaming() else { return Vec::new() };
        let split = least.fastest_split().filter(|split| split.plans.iter().all(|plan| plan.gpu.is_some()));
        let changed = split.as_ref().unwrap_or(&least);
        let Some(most_read) = changed.disk_bytes_per_token() else { return Vec::new() };
        let remedies = if changed.fits() {
            vec![Remedy::taking(changed).with_split(self.plans[0].split(), changed.plans[0].split())]
        } else {
            least.single_remedies().into_iter().filter(Remedy::is_mild).collect()
        };
        remedies.into_iter().map(|remedy| Remedy { streamed_bytes_per_token: Some(most_read), ..remedy }).collect()
    }

    /// The models with a change, if they then fit.
    fn attempt(&self, scope: Scope, change: impl Fn(&mut Settings)) -> Option<Remedy> {
        let (changed, only_model) = match scope {
            Scope::Shared => (self.with(change).ok()?, None),
            Scope::Model(index) => {
                let mut changed = self.clone();
                changed.plans[index] = self.plans[index].changed(change).ok()?;
                (changed.with_fitting_drafts().ok()?, Some(index))
            }
        };
        changed.fits().then(|| Remedy { only_model, ..Remedy::taking(&changed) })
    }

    /// A shorter context, a smaller type, or both where neither is much good alone.
    fn smaller_caches(&self, scope: Scope) -> Vec<Remedy> {
        let shorter = self.shorter(scope, None);
        let smaller = self.smaller_type(scope);
        let tokens = |remedy: &Remedy| remedy.context_tokens.or(remedy.cache_tokens);
        let both = match &smaller {
            Some(sound) if sound.is_mild() => None,
            _ => {
                self.shorter(scope, Some(CacheType::T4)).filter(|both| tokens(both) > shorter.as_ref().and_then(tokens))
            }
        };
        [shorter, both, smaller].into_iter().flatten().collect()
    }

    /// The longest context that fits, or the largest pool if it was the pool that was given.
    fn shorter(&self, scope: Scope, cache_type: Option<CacheType>) -> Option<Remedy> {
        let asked = match scope {
            Scope::Shared => &self.plans.iter().find(|plan| !plan.settings.has_own_context)?.settings,
            Scope::Model(index) => &self.plans[index].settings,
        };
        let has_given_pool = asked.cache_tokens.is_some() && !(asked.auto.context && asked.auto.cache_tokens);
        let has_open_pool = asked.is_pooled && asked.auto.context && !has_given_pool;
        if has_open_pool {
            // The planner has made it as small as it can.
            return None;
        }
        let shrinks_pool = has_given_pool && matches!(scope, Scope::Shared);
        let attempt = |tokens: usize| {
            let remedy = self.attempt(scope, |settings| {
                settings.context_tokens = settings.context_tokens.min(tokens);
                if shrinks_pool {
                    settings.cache_tokens = Some(tokens);
                }
                if let Some(kind) = cache_type {
                    [settings.key_type, settings.value_type] = [kind; 2];
                }
            });
            let names_context = tokens < asked.context_tokens && !(shrinks_pool && asked.auto.context);
            Some(Remedy {
                context_tokens: names_context.then_some(tokens),
                cache_tokens: shrinks_pool.then_some(tokens),
                cache_type,
                ..remedy?
            })
        };
        let (most, step) = match asked.cache_tokens {
            Some(tokens) if shrinks_pool => (tokens, TOKEN_STEP),
            _ => (asked.context_tokens, 1),
        };
        match largest(most.saturating_sub(1) / step, |steps| attempt(steps * step).is_some()) {
            steps if asked.is_pooled && steps * step < TOKEN_STEP => None,
            0 => None,
            steps => attempt(steps * step),
        }
    }

    pub(crate) fn cache_types_by_quality(&self) -> &'static [CacheType] {
        if self.any(|settings| settings.gpu.is_some()) { CacheType::BY_QUALITY } else { CacheType::BY_QUALITY_ON_CPU }
    }

    fn smaller_type(&self, scope: Scope) -> Option<Remedy> {
        self.cache_types_by_quality().iter().find_map(|&kind| {
            let remedy = self.attempt(scope, |settings| [settings.key_type, settings.value_type] = [kind; 2])?;
            Some(Remedy { cache_type: Some(kind), ..remedy })
        })
    }

    fn fewer_slots(&self, asked: &Settings) -> Option<Remedy> {
        let attempt = |slots| {
            let fewer = self.changed(|_, settings| settings.slots = slots).ok()?;
            // A pool that was chosen shrinks with them.
            let fewer = if asked.is_pooled { fewer.with_pools(slots, TOKEN_STEP).ok()? } else { fewer };
            Some(Remedy { slots: Some(slots), ..fewer.attempt(Scope::Shared, |_| {})? })
        };
        attempt(largest(asked.slots, |slots| attempt(slots).is_some()))
    }

    fn fewer_snapshots(&self, asked: &Settings) -> Option<Remedy> {
        if self.sum(Plan::one_snapshot_bytes) == 0 {
            return None;
        }
        let attempt = |snapshots| {
            let remedy = self.attempt(Scope::Shared, |settings| settings.snapshots = snapshots)?;
            Some(Remedy { snapshots: Some(snapshots), ..remedy })
        };
        attempt(largest(asked.snapshots, |snapshots| attempt(snapshots).is_some()))
    }
}
