//! From a model and what is wanted of it to an engine.

use std::path::PathBuf;

use tare_cuda::Driver;
use tare_formats::{Spec, Weights};
use tare_plan::{Budget, CacheFormat, CacheType, Draft, Extras, Pack, Plan, Settings, Split, Stream};

use crate::admission::{Admission, AdmissionError, Backing, Choices, Memory, Streaming};
use crate::device::{Device, Kernel};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::load::check_stream;
use crate::machine::held_bytes;
use crate::options::Options;

/// Made by [`Engine::builder`]. It starts from the default [`Options`], in the memory that is free.
#[derive(Clone)]
pub struct Builder<'a> {
    spec: &'a Spec,
    options: Options,
    extras: Extras,
    draft: Draft,
    draft_tokens: Option<usize>,
    memory_bytes: Option<u64>,
    choices: Choices,
    streaming: Streaming,
    backing: Backing,
    /// A folder for prefixes, and the most that it may hold.
    disk: Option<(PathBuf, u64)>,
}

impl Engine {
    /// For a model that is to be held against the memory before it is loaded.
    pub fn builder(spec: &Spec) -> Builder<'_> {
        Builder {
            spec,
            options: Options::default(),
            extras: Extras::default(),
            draft: Draft::Off,
            draft_tokens: None,
            memory_bytes: None,
            choices: Choices { best_cache: None, may_stream: false, keeps_chunk: false },
            streaming: Streaming::Off,
            backing: Backing::File,
            disk: None,
        }
    }

    /// Maps a local model's weights and allocates what the plan lists, except caches, whatever memory there is.
    pub fn load(spec: &Spec, options: &Options) -> Result<Self> {
        Self::builder(spec).options(options.clone()).load_unadmitted()
    }

    pub fn with_weights(spec: &Spec, weights: Weights, options: &Options) -> Result<Self> {
        Self::builder(spec).options(options.clone()).load_weights(&weights)
    }

    /// Runs the GPU's part on a driver of the caller's own, such as the tests' shim, whatever the options' device.
    pub fn with_driver(spec: &Spec, weights: Weights, options: &Options, driver: Box<dyn Driver>) -> Result<Self> {
        spec.check_runs()?;
        let settings = Settings { gpu: Some(options.settings.gpu.unwrap_or_default()), ..options.settings.clone() };
        Self::from_plan(Plan::new(spec, &settings)?, &weights, options.kernel, Some(driver))
    }
}

impl Builder<'_> {
    /// Replaces all the options, so call it before the methods that change one.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// The capacity of each conversation.
    pub fn context_tokens(mut self, tokens: usize) -> Self {
        self.options.settings.context_tokens = tokens;
        self
    }

    /// The tokens of a prompt in each pass. Without this, streamed experts make the options' chunk longer.
    pub fn chunk_tokens(mut self, tokens: usize) -> Self {
        self.options.settings.chunk_tokens = tokens;
        self.choices.keeps_chunk = true;
        self
    }

    /// Leaves a mixture's experts on disk, and gives them the memory that is left as a cache. The logits keep their bits.
    pub fn stream_experts(self, streaming: Streaming) -> Self {
        Self { streaming, ..self }
    }

    /// Streams experts as an earlier admission did, for [`Self::load_unadmitted`].
    pub fn stream(mut self, stream: Stream) -> Self {
        self.extras.stream = Some(stream);
        self
    }

    /// Whether matrices move from the mapped file into memory of the process's own, where they are read faster.
    pub fn pack(mut self, pack: Pack) -> Self {
        self.extras.pack = pack;
        self
    }

    /// How keys and values are stored.
    pub fn cache(mut self, keys: CacheFormat, values: CacheFormat) -> Self {
        self.options.settings = self.options.settings.with_cache([keys, values]);
        Self { extras: self.extras.with_cache([keys, values]), ..self }
    }

    /// Replies that a [`crate::Scheduler`] writes at once. The plan then has the pool that they share.
    pub fn slots(mut self, slots: usize) -> Self {
        self.options.settings.slots = slots;
        self.extras.is_pooled = true;
        self
    }

    /// The size of that pool, in place of a whole context for each slot. It is never less than one context.
    pub fn cache_tokens(mut self, tokens: usize) -> Self {
        self.extras.is_pooled = true;
        self.extras.cache_tokens = Some(tokens);
        self
    }

    /// Keeps prefixes in a folder too, within so many bytes, for [`Engine::generate`] and a scheduler to reuse after a
    /// restart. Loading then reads all of the model's files once.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        self.extras.uses_disk = true;
        Self { disk: Some((folder.into(), limit_bytes)), ..self }
    }

    /// Saved recurrent states and small rings that each conversation may hold, so that its next prompt need not be read
    /// from the start.
    pub fn snapshots(mut self, snapshots: usize) -> Self {
        self.extras.snapshots = snapshots;
        self
    }

    /// Guesses tokens ahead in [`Engine::generate`], and in a scheduler's pass that has one reply alone. On the CPU kernels
    /// that changes no token. The default is [`Draft::Off`].
    pub fn draft(self, draft: Draft) -> Self {
        Self { draft, ..self }
    }

    /// Guesses so many in every pass that can, in place of as many as have been paying.
    pub fn draft_tokens(self, tokens: usize) -> Self {
        Self { draft_tokens: Some(tokens), ..self }
    }

    /// Replaces all the settings that [`Options`] has no field for.
    pub fn extras(self, extras: Extras) -> Self {
        Self { extras, ..self }
    }

    /// Shares the model with the GPU as an earlier admission or plan did.
    pub fn split(mut self, split: Split) -> Self {
        self.extras.cpu_moe_layers = split.cpu_moe_layers;
        Self { options: self.options.with_split(split), ..self }
    }

    /// A bound on the whole process's main memory, in place of what is free.
    pub fn memory_bytes(self, bytes: u64) -> Self {
        Self { memory_bytes: Some(bytes), ..self }
    }

    /// Takes the best cache type in which the plan fits. A side that is given keeps its type. If none fits, the options'
    /// types stay.
    pub fn best_cache(self, keys: Option<CacheType>, values: Option<CacheType>) -> Self {
        Self { choices: Choices { best_cache: Some([keys, values]), ..self.choices }, ..self }
    }

    /// Where the weights come from. The default is the model's files.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// Makes the plan and holds it against the memory. It needs only headers, so it can come before a download.
    pub fn admit(&self) -> Result<Admission, AdmissionError> {
        let unadmitted = self.unadmitted(self.backing == Backing::File)?;
        let mut free = Memory::free(unadmitted.options())?;
        free.host_bytes = free.host_bytes.saturating_add(held_bytes(unadmitted.plan().runtime_bytes()));
        let memory = self.memory_bytes.map_or(free, |bytes| free.bounded(bytes));
        let can_stream = self.backing == Backing::File && self.options.kernel != Kernel::Reference;
        let choices = Choices { may_stream: can_stream && self.streaming == Streaming::Auto, ..self.choices };
        unadmitted.within(memory, choices, self.backing)
    }

    /// Admits the model and loads it. Its caches are allocated as sequences are made.
    pub fn load(&self) -> Result<Engine, AdmissionError> {
        Ok(self.load_as(&self.admit()?)?)
    }

    /// Loads the model whatever memory there is, as [`Engine::load`] does.
    pub fn load_unadmitted(&self) -> Result<Engine> {
        self.load_as(&self.unadmitted(self.backing == Backing::File)?)
    }

    /// The same with weights that the caller has made.
    pub fn load_weights(&self, weights: &Weights) -> Result<Engine> {
        build(&self.unadmitted(weights.is_mapped())?, weights)
    }

    /// Random weights have no prediction layer, and nothing to guess.
    fn unadmitted(&self, is_real: bool) -> Result<Admission> {
        self.spec.check_runs()?;
        let is_ruled_out = matches!(self.draft, Draft::Auto) && (!is_real || self.options.kernel == Kernel::Reference);
        let draft = if is_ruled_out { &Draft::Off } else { &self.draft };
        Admission::unchecked(self.spec, &self.options, |plan| {
            let mut extras = self.extras;
            if self.streaming == Streaming::On {
                extras.stream.get_or_insert(Stream::least(self.choices.keeps_chunk));
            }
            let plans = vec![plan.with_extras(extras)?.with_draft(draft, self.draft_tokens)?];
            check_stream(&plans[0], self.options.kernel, is_real)?;
            let ample = Budget { plans, memory_bytes: u64::MAX, gpu_memory_bytes: u64::MAX };
            Ok(ample.with_fitting_drafts().plans.remove(0))
        })
    }

    fn load_as(&self, admission: &Admission) -> Result<Engine> {
        let weights = match self.backing {
            Backing::File => Weights::map(self.spec)?,
            Backing::Random => Weights::random(self.spec)?,
        };
        let mut engine = build(admission, &weights)?;
        // Random weights have no files to key a prefix by, and a text that is embedded does not come again.
        let has_use = self.backing == Backing::File && !self.spec.embeds();
        if let Some((folder, limit_bytes)) = self.disk.as_ref().filter(|_| has_use) {
            engine.open_disk(folder, *limit_bytes)?;
        }
        Ok(engine)
    }
}

fn build(admission: &Admission, weights: &Weights) -> Result<Engine> {
    let Options { device, kernel, .. } = *admission.options();
    let driver = match device {
        Device::Cuda(ordinal) => Some(tare_cuda::gpu::open(ordinal).map_err(|cause| Error::NoCuda { device, cause })?),
        _ => None,
    };
    Engine::from_plan(admission.plan().clone(), weights, kernel, driver)
}
