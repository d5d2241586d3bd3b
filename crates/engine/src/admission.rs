//! The plan's say before a download or an allocation.

use std::fmt;

use tare_formats::{Source, Spec};
use tare_plan::{Budget, CacheType, DRIVER_BYTES, Draft, FreeMemory, Pack, Plan, Split, Stream};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::remedies::{Remedy, remedies};
use crate::target::card;

/// Where an engine's weights come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// The model's files, from which the system can read a dropped page again.
    File,
    /// Random values in the model's shapes and types, held in memory.
    Random,
}

impl Backing {
    /// What a plan takes of main memory. Weights with no file behind them stay there even after a GPU has its copy.
    pub fn host_bytes(self, plan: &Plan) -> u64 {
        plan.total_bytes().saturating_add(if self == Self::Random { plan.moved_bytes() } else { 0 })
    }
}

/// Whether a mixture's experts stay on disk, with a cache in the memory that is left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Streaming {
    #[default]
    Off,
    /// Where the model fits only so.
    Auto,
    On,
}

/// What an admission may decide.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    /// Present where the cache type is to be chosen: the keys' and the values', if either is fixed.
    pub best_cache: Option<[Option<CacheType>; 2]>,
    pub may_stream: bool,
    pub keeps_chunk: bool,
}

/// What a plan is held against. A figure that the system does not give is `u64::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    pub host_bytes: u64,
    pub gpu_bytes: u64,
    /// `host_bytes` was given, and is not merely what is free.
    pub is_bound: bool,
}

impl Memory {
    /// What is free now, in main memory and on the device of `options`.
    pub fn free(options: &Options) -> Result<Self> {
        let options = options.resolved()?;
        let host_bytes = FreeMemory::now().map_or(u64::MAX, |free| free.bytes);
        let gpu_bytes = match options.device {
            Device::Cuda(ordinal) => {
                // Asking has already cost this process a context, which the plan counts again.
                let card = card(ordinal)?;
                (card.free_bytes + DRIVER_BYTES / 2).min(card.total_bytes)
            }
            // Main memory stands in for the GPU.
            _ if options.settings.gpu.is_some() => host_bytes,
            _ => u64::MAX,
        };
        Ok(Self { host_bytes, gpu_bytes, is_bound: false })
    }

    pub(crate) fn bounded(self, host_bytes: u64) -> Self {
        Self { host_bytes, is_bound: true, ..self }
    }

    fn holding(self, plan: Plan) -> Budget {
        Budget { plans: vec![plan], memory_bytes: self.host_bytes, gpu_memory_bytes: self.gpu_bytes }
    }
}

/// A plan that fits, with the options that an engine will have.
#[derive(Clone, Debug)]
pub struct Admission {
    options: Options,
    plan: Plan,
    pages_within: Option<u64>,
    may_split: bool,
    chosen_split: Option<Split>,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdmissionError {
    #[error(transparent)]
    DoesNotFit(Box<Shortfall>),
    #[error(transparent)]
    Engine(#[from] Error),
}

/// A plan that does not fit.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub struct Shortfall {
    pub plan: Plan,
    pub memory: Memory,
    /// It is the GPU's memory that is too small.
    pub on_gpu: bool,
    /// Of the memory that is too small.
    pub needed_bytes: u64,
}

impl Admission {
    /// `complete` adds to a plan what the options do not hold.
    pub(crate) fn unchecked(
        spec: &Spec,
        options: &Options,
        complete: impl FnOnce(Plan) -> Result<Plan>,
    ) -> Result<Self> {
        let may_split = options.leave_split_open();
        let options = options.resolved()?;
        let plan = complete(Plan::new(spec, &options.settings)?)?;
        Ok(Self { options, plan, pages_within: None, may_split, chosen_split: None })
    }

    /// With the cache type and the split that suit the memory.
    fn arranged(mut self, memory: Memory, best_cache: Option<[Option<CacheType>; 2]>) -> Self {
        let best = best_cache.and_then(|[keys, values]| memory.holding(self.plan.clone()).best_cache(keys, values));
        if let Some(plan) = best.and_then(|mut best| best.plans.pop()) {
            self.options.settings = plan.settings.clone();
            self.plan = plan;
        }
        let split = self.may_split.then(|| memory.holding(self.plan.clone()).fastest_split()).flatten();
        if let Some(plan) = split.and_then(|mut split| split.plans.pop()) {
            self.options = self.options.with_split(plan.split());
            self.chosen_split = Some(plan.split());
            self.plan = plan;
        }
        self.plan = memory.holding(self.plan).with_fitting_drafts().plans.remove(0);
        self
    }

    pub(crate) fn within(mut self, memory: Memory, choices: Choices, backing: Backing) -> Result<Self, AdmissionError> {
        let fits = |admission: &Self| memory.holding(admission.plan.clone()).fits();
        let streamed = |asked: Self| {
            let plan = memory.holding(asked.plan.clone()).streaming(choices.keeps_chunk)?.plans.pop()?;
            Some(Self { plan, ..asked }.arranged(memory, choices.best_cache)).filter(fits)
        };
        let arranged = self.clone().arranged(memory, choices.best_cache);
        self = if choices.may_stream && !fits(&arranged) { streamed(self).unwrap_or(arranged) } else { arranged };
        self.plan = memory.holding(self.plan).with_full_expert_caches(memory.is_bound).plans.remove(0);
        let host_bytes = backing.host_bytes(&self.plan);
        // Mapped weights that exceed what is free only run slowly. A bound is on everything.
        let stays_mapped =
            backing == Backing::File && self.plan.stream().is_none() && self.plan.extras().pack != Pack::On;
        let can_page = stays_mapped && !memory.is_bound;
        let least_bytes = if can_page { host_bytes - self.plan.weights_bytes() } else { host_bytes };
        let on_gpu = self.plan.gpu_bytes() > memory.gpu_bytes;
        if on_gpu || least_bytes > memory.host_bytes {
            let needed_bytes = if on_gpu { self.plan.gpu_bytes() } else { host_bytes };
            return Err(AdmissionError::DoesNotFit(Box::new(Shortfall {
                plan: self.plan,
                memory,
                on_gpu,
                needed_bytes,
            })));
        }
        self.pages_within = (host_bytes > memory.host_bytes).then_some(memory.host_bytes);
        Ok(self)
    }

    /// With the device, and any cache type that was to be chosen, decided.
    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// What [`Draft::Auto`] has come to, or else what was asked for.
    pub fn chosen_draft(&self) -> Draft {
        self.plan.draft().chosen()
    }

    /// The split that [`Device::Auto`] took because the GPU is too small for the whole model.
    pub fn chosen_split(&self) -> Option<Split> {
        self.chosen_split
    }

    /// How experts are streamed, if any are.
    pub fn chosen_stream(&self) -> Option<Stream> {
        self.plan.extras().stream.filter(|_| self.plan.stream().is_some())
    }

    /// The free memory, if the weights do not all fit in it and so will be read from disk again and again.
    pub fn pages_within(&self) -> Option<u64> {
        self.pages_within
    }
}

impl Shortfall {
    /// The nearest changes that fit. `source` is where the model came from, and its neighbours' headers are read.
    pub fn remedies(&self, source: &Source) -> Vec<Remedy> {
        remedies(std::slice::from_ref(source), &self.memory.holding(self.plan.clone()))
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (place, bytes) =
            if self.on_gpu { ("the GPU", self.memory.gpu_bytes) } else { ("main memory", self.memory.host_bytes) };
        write!(f, "{} does not fit {place}: it needs {} bytes of {bytes}", self.plan.spec().name, self.needed_bytes)
    }
}

/// `main` prints an error this way, and a plan in full lists every tensor.
impl fmt::Debug for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
