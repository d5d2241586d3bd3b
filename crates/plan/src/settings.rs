//! The choices of a run that cost memory.

use std::str::FromStr;

use tare_formats::limits;

use crate::cache_format::CacheFormat;
use crate::cache_type::CacheType;
use crate::error::{Error, Result};

const MOST_THREADS: usize = 4096;
const MOST_SNAPSHOTS: usize = 1024;
pub(crate) const MOST_SLOTS: usize = 1 << 20;

/// The choices of a run that cost memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The capacity of each sequence's cache.
    pub context_tokens: usize,
    pub key_type: CacheType,
    pub value_type: CacheType,
    /// Tokens in a prefill step.
    pub chunk_tokens: usize,
    pub threads: usize,
    /// Sequences held at once, each with its own cache.
    pub slots: usize,
    /// What goes on a GPU, where one is used.
    pub gpu: Option<Offload>,
}

impl Default for Settings {
    fn default() -> Self {
        let (key_type, value_type) = (CacheType::F16, CacheType::F16);
        Self { context_tokens: 4096, key_type, value_type, chunk_tokens: 512, threads: 1, slots: 1, gpu: None }
    }
}

impl Settings {
    /// The tokens in the ring of a layer with this window. `None` where the context never fills the window, so that
    /// the layer's cache grows as any other does.
    #[doc(hidden)]
    pub fn ring_tokens(&self, window: Option<usize>) -> Option<usize> {
        window.filter(|&window| window < self.context_tokens)
    }

    /// The types of the keys and of the values in a layer with this window. A tiered type retires tokens a block at a
    /// time for good, which a ring cannot, so a ring keeps them all as it keeps its newest: in f16.
    #[doc(hidden)]
    pub fn types_within(&self, window: Option<usize>) -> [CacheType; 2] {
        let is_ring = self.ring_tokens(window).is_some();
        [self.key_type, self.value_type].map(|kind| if is_ring && kind.is_tiered() { CacheType::F16 } else { kind })
    }

    /// The type of an index's keys. Rounding them further would change which tokens are attended to.
    #[doc(hidden)]
    pub fn index_type(&self) -> CacheType {
        if self.key_type == CacheType::F32 { CacheType::F32 } else { CacheType::F16 }
    }

    /// Stores keys and values so, as far as that is in the settings. [`Extras::with_cache`] has the rest.
    #[doc(hidden)]
    pub fn with_cache(self, [keys, values]: [CacheFormat; 2]) -> Self {
        Self { key_type: keys.kind(), value_type: values.kind(), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let ranges = [
            ("the context", self.context_tokens, limits::TOKENS),
            ("the chunk", self.chunk_tokens, limits::TOKENS),
            ("the thread count", self.threads, MOST_THREADS),
            ("the slot count", self.slots, MOST_SLOTS),
        ];
        let wrong = ranges.into_iter().find(|&(_, value, most)| !(1..=most).contains(&value));
        wrong.map_or(Ok(()), |(setting, value, most)| Err(Error::Setting { setting, value, most }))
    }
}

/// More choices that cost memory. Unlike [`Settings`], it can gain fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extras {
    /// Saved recurrent states and small rings that each sequence may hold. They cost nothing in a model that has neither.
    pub snapshots: usize,
    /// With [`Offload::cpu_moe`]: only the experts of so many first layers stay in main memory.
    pub cpu_moe_layers: Option<usize>,
    /// The slots share one pool of pages, as a scheduler's do.
    pub is_pooled: bool,
    /// The pool's size, which is at least one context. By default it has a whole context for each slot.
    pub cache_tokens: Option<usize>,
    /// Prefixes are kept on disk too.
    pub uses_disk: bool,
    /// Keys in `t4`, `t3` or `t2` become `s4`, `s3` or `s2`, which take the same bytes.
    pub shapes_keys: bool,
    pub shapes_values: bool,
    /// Experts that would be in main memory stay on disk instead.
    pub stream: Option<Stream>,
    pub pack: Pack,
}

impl Default for Extras {
    /// One snapshot each for the system prompt, the first reply to the latest question, and the latest reply.
    fn default() -> Self {
        Self {
            snapshots: 3,
            cpu_moe_layers: None,
            is_pooled: false,
            cache_tokens: None,
            uses_disk: false,
            shapes_keys: false,
            shapes_values: false,
            stream: None,
            pack: Pack::Auto,
        }
    }
}

impl Extras {
    #[doc(hidden)]
    pub fn with_cache(self, [keys, values]: [CacheFormat; 2]) -> Self {
        Self { shapes_keys: keys.is_shaped(), shapes_values: values.is_shaped(), ..self }
    }

    pub(crate) fn check(self) -> Result<()> {
        let ranges = [
            ("a snapshot count other than 0", self.snapshots, MOST_SNAPSHOTS),
            ("the pool", self.cache_tokens.unwrap_or(0), limits::TOKENS),
        ];
        let wrong = ranges.into_iter().find(|&(_, value, most)| value > most);
        wrong.map_or(Ok(()), |(setting, value, most)| Err(Error::Setting { setting, value, most }))
    }
}

/// Whether matrices are kept in the layout that the CPU kernels read fastest. No bit of a result depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pack {
    /// Unless the model has to page.
    #[default]
    Auto,
    On,
    /// They stay in the mapped file, which processes share.
    Off,
}

impl FromStr for Pack {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err("expected auto, on or off".into()),
        }
    }
}

/// How a model's experts are streamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stream {
    /// The cache takes whole slots within this, but never less than those that the layers share.
    pub cache_bytes: u64,
    /// A prompt is read so many more chunks at a time, since each pass reads nearly every expert.
    pub extra_chunks: usize,
    /// The chunk was asked for, so a budget adds none.
    pub keeps_chunk: bool,
}

impl Stream {
    /// In the least memory that works.
    pub fn least(keeps_chunk: bool) -> Self {
        Self { cache_bytes: 0, extra_chunks: 0, keeps_chunk }
    }
}

/// What one of several models keeps, whatever settings they are all given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Own {
    pub context_tokens: Option<usize>,
    /// The keys' and the values'.
    pub cache: Option<[CacheFormat; 2]>,
}

impl Own {
    pub fn over(self, settings: &Settings) -> Settings {
        let context_tokens = self.context_tokens.unwrap_or(settings.context_tokens);
        self.cache.into_iter().fold(Settings { context_tokens, ..settings.clone() }, Settings::with_cache)
    }
}

/// What goes on the GPU. The default is everything but the embedding, of which a step reads only its tokens' rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// Only this many of the last layers, with their caches and the head.
    pub layers: Option<usize>,
    /// Experts stay in main memory, with their router, and run on the CPU.
    pub cpu_moe: bool,
}

impl Offload {
    /// The first of a model's `layers` that is on the GPU.
    pub fn first_layer(self, layers: usize) -> usize {
        layers.saturating_sub(self.layers.unwrap_or(layers))
    }
}
