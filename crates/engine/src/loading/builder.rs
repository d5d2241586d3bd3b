//! From one model and what is wanted of it to an engine.

use std::path::PathBuf;

use tare_formats::Spec;
use tare_plan::{Backing, CacheDir, CacheType, Draft, Pack, Settings, Split, Streaming};

use crate::engine::Engine;
use crate::error::Result;
use crate::loading::admission::Admission;
use crate::loading::machine::Machine;
use crate::options::Options;

/// Made by [`Engine::builder`]. It starts from the default [`Options`], in the memory that is free.
#[derive(Clone)]
pub struct Builder<'a> {
    spec: &'a Spec,
    options: Options,
    memory_bytes: Option<u64>,
}

impl Engine {
    /// For a model that is to have other settings than the default, or a bound on memory.
    pub fn builder(spec: &Spec) -> Builder<'_> {
        Builder { spec, options: Options::default(), memory_bytes: None }
    }

    /// Holds a local model's plan against the memory that is free, and allocates what it lists, except caches.
    pub fn load(spec: &Spec, options: &Options) -> Result<Self> {
        Self::builder(spec).options(options.clone()).load()
    }
}

impl Builder<'_> {
    /// Replaces all the options and their settings, so call it before the methods that change one.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.options.settings);
        self
    }

    /// The capacity of each conversation.
    pub fn context_tokens(self, tokens: usize) -> Self {
        self.set(|settings| {
            settings.context_tokens = tokens;
            settings.auto.context = false;
        })
    }

    /// The tokens of a prompt in each pass. Without this, streamed experts take several chunks in a pass.
    pub fn chunk_tokens(self, tokens: usize) -> Self {
        self.set(|settings| {
            settings.chunk_tokens = tokens;
            settings.auto.chunk = false;
        })
    }

    /// Leaves a mixture's experts on disk, and gives them the memory that is left as a cache. The logits keep their bits.
    pub fn stream_experts(self, streaming: Streaming) -> Self {
        self.set(|settings| settings.streaming = streaming)
    }

    /// Whether matrices move from the mapped file into memory of the process's own, where they are read faster.
    pub fn pack(self, pack: Pack) -> Self {
        self.set(|settings| settings.pack = pack)
    }

    /// Plans for the model's image tower, if it has one, and for images of up to so many tokens each. Give the same number
    /// to [`crate::Tokenizer::limit_images`], unless it is [`crate::USUAL_IMAGE_TOKENS`].
    pub fn image_tokens(self, tokens: usize) -> Self {
        self.set(|settings| settings.image_tokens = tokens)
    }

    /// How keys and values are stored.
    pub fn cache(self, keys: CacheType, values: CacheType) -> Self {
        self.best_cache(Some(keys), Some(values))
    }

    /// Takes the best cache type in which the plan fits. A side that is given keeps its type. If none fits, the options'
    /// types stay.
    pub fn best_cache(self, keys: Option<CacheType>, values: Option<CacheType>) -> Self {
        self.set(|settings| {
            settings.key_type = keys.unwrap_or(settings.key_type);
            settings.value_type = values.unwrap_or(settings.value_type);
            settings.auto.key_type = keys.is_none();
            settings.auto.value_type = values.is_none();
        })
    }

    /// Replies that a [`crate::Scheduler`] writes at once. The plan then has the pool that they share.
    pub fn slots(self, slots: usize) -> Self {
        self.set(|settings| {
            settings.is_pooled = true;
            settings.slots = slots;
            settings.auto.slots = false;
        })
    }

    /// The size of that pool, in place of a whole context for each slot. It is never less than one context.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        self.set(|settings| {
            settings.is_pooled = true;
            settings.cache_tokens = Some(tokens);
            settings.auto.cache_tokens = false;
        })
    }

    /// Keeps prefixes in a folder too, within so many bytes, for [`Engine::generate`] and a scheduler to reuse after a
    /// restart. Loading then reads all of the model's files once.
    pub fn cache_dir(self, folder: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        self.set(|settings| settings.cache_dir = Some(CacheDir { folder: folder.into(), limit_bytes }))
    }

    /// Saved recurrent states and small rings that each conversation may hold, so that its next prompt need not be read
    /// from the start.
    pub fn snapshots(self, snapshots: usize) -> Self {
        self.set(|settings| settings.snapshots = snapshots)
    }

    /// Drafts tokens ahead in [`Engine::generate`], and in a scheduler's pass that has one reply alone. On the CPU kernels
    /// that changes no token. The default is [`Draft::Off`].
    pub fn draft(self, draft: Draft) -> Self {
        self.set(|settings| {
            settings.draft = draft;
            settings.auto.draft = false;
        })
    }

    /// Drafts so many in every pass that can, in place of as many as have been paying.
    pub fn draft_tokens(self, tokens: usize) -> Self {
        self.set(|settings| settings.draft_tokens = Some(tokens))
    }

    /// Has the plan count one [`crate::Grammars`], and a grammar for each slot's reply.
    pub fn grammars(self) -> Self {
        self.set(|settings| settings.has_grammars = true)
    }

    /// Shares the model with the GPU in this way.
    pub fn split(self, split: Split) -> Self {
        self.set(|settings| settings.gpu = Some(split))
    }

    /// Where the weights come from. The default is the model's files.
    pub fn backing(self, backing: Backing) -> Self {
        self.set(|settings| settings.backing = backing)
    }

    /// A bound on the whole process's main memory, in place of what is free.
    pub fn memory_bytes(self, bytes: u64) -> Self {
        Self { memory_bytes: Some(bytes), ..self }
    }

    /// Makes the plan and holds it against the memory. It needs only headers, so it can come before a download.
    pub fn admit(&self) -> Result<Admission> {
        self.spec.check_runs()?;
        let machine = Machine::here(&self.options, self.memory_bytes)?;
        let choice = machine.plan([(self.spec, &self.options.settings)])?;
        Admission::new(machine, choice)
    }

    /// Admits the model and loads it. Its caches are allocated as sequences are made.
    pub fn load(&self) -> Result<Engine> {
        self.admit()?.load()
    }
}
