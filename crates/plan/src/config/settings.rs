//! The choices of a run that cost memory.

use tare_formats::limits;

use crate::config::cache_type::CacheType;
use crate::config::choices::{Backing, CacheDir, Draft, Pack, Streaming};
use crate::config::split::Split;
use crate::error::{Error, Result};

const MOST_THREADS: usize = 4096;
const MOST_SNAPSHOTS: usize = 1024;
const MOST_DRAFT_TOKENS: usize = 63;
pub(crate) const MOST_SLOTS: usize = 1 << 20;

/// The choices of a run that cost memory. It gains fields, so start from its default.
#[derive(Clone, Debug, PartialEq)]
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
    /// The key and value types of those slots that do not take the two above, for comparing types side by side.
    pub other_caches: Vec<[CacheType; 2]>,
    /// Saved recurrent states and small rings that each sequence may hold. They cost nothing in a model that has neither.
    pub snapshots: usize,
    /// The slots share one pool of pages, as a scheduler's do.
    pub is_pooled: bool,
    /// The pool's size, which is at least one context. Without it, the pool has a whole context for each slot.
    pub cache_tokens: Option<usize>,
    pub cache_dir: Option<CacheDir>,
    /// What goes on a GPU, where one is used.
    pub gpu: Option<Split>,
    pub pack: Pack,
    pub streaming: Streaming,
    /// Streamed experts get whole slots within this, but never fewer than those that the layers share. The planner sets it.
    pub expert_cache_bytes: u64,
    /// With streamed experts, a prompt is read so many chunks at a time, since each pass reads nearly every expert. The
    /// planner sets it.
    pub chunks_per_pass: usize,
    pub draft: Draft,
    /// The tokens drafted in every pass that can. Without it, the engine drafts as many as have been paying.
    pub draft_tokens: Option<usize>,
    /// The most tokens that one image becomes. A larger one is scaled down. With 0 the tower is left out.
    pub image_tokens: usize,
    /// Replies may be held to a grammar.
    pub has_grammars: bool,
    pub backing: Backing,
    /// The size of the program that runs the model. The engine reads it from the system.
    pub program_bytes: u64,
    /// What a GPU's driver takes for a process that has loaded the kernels and run cuBLAS. The engine measures it on the card.
    pub driver_bytes: Option<u64>,
    /// What a helper process takes while it renders a chat template between replies, if the program starts one, and how much
    /// more for each token of context.
    pub helper_bytes: u64,
    pub helper_bytes_per_token: u64,
    pub auto: Auto,
    /// Among several models, this one keeps its context when the context that they share changes.
    pub has_own_context: bool,
    /// The same for its cache types.
    pub has_own_cache: bool,
}

/// The settings that the planner may choose. Each that is true holds only a starting value until then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Auto {
    pub context: bool,
    pub key_type: bool,
    pub value_type: bool,
    /// Of a pool.
    pub slots: bool,
    /// A pool's size, where the context is to be chosen too.
    pub cache_tokens: bool,
    /// The number of chunks in a pass.
    pub chunk: bool,
    /// Where the GPU is too small.
    pub split: bool,
    /// The planner sets this for [`Draft::Auto`], whose place it gives to the drafters that fit.
    pub draft: bool,
    /// Whether to leave the image tower out.
    pub tower: bool,
}

impl Default for Auto {
    /// Only what changes no result.
    fn default() -> Self {
        Self {
            context: false,
            key_type: false,
            value_type: false,
            slots: false,
            cache_tokens: false,
            chunk: true,
            split: true,
            draft: false,
            tower: false,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            context_tokens: 4096,
            key_type: CacheType::F16,
            value_type: CacheType::F16,
            chunk_tokens: 512,
            threads: 1,
            slots: 1,
            other_caches: Vec::new(),
            // One each for the system prompt, the first reply to the latest question, and the latest reply.
            snapshots: 3,
            is_pooled: false,
            cache_tokens: None,
            cache_dir: None,
            gpu: None,
            pack: Pack::Auto,
            streaming: Streaming::Off,
            expert_cache_bytes: 0,
            chunks_per_pass: 1,
            draft: Draft::Off,
            draft_tokens: None,
            image_tokens: 0,
            has_grammars: false,
            backing: Backing::File,
            program_bytes: 0,
            driver_bytes: None,
            helper_bytes: 0,
            helper_bytes_per_token: 0,
            auto: Auto::default(),
            has_own_context: false,
            has_own_cache: false,
        }
    }
}

impl Settings {
    /// The keys' type and the values'.
    pub fn cache_types(&self) -> [CacheType; 2] {
        [self.key_type, self.value_type]
    }

    /// These settings with just these types of keys and of values.
    pub fn with_cache(self, [key_type, value_type]: [CacheType; 2]) -> Self {
        Self { key_type, value_type, auto: Auto { key_type: false, value_type: false, ..self.auto }, ..self }
    }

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
        self.cache_types().map(|kind| if is_ring && kind.is_tiered() { CacheType::F16 } else { kind })
    }

    /// The type of an index's keys. Rounding them further would change which tokens are attended to.
    #[doc(hidden)]
    pub fn index_type(&self) -> CacheType {
        if self.key_type == CacheType::F32 { CacheType::F32 } else { CacheType::F16 }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let ranges = [
            ("the context", self.context_tokens, limits::TOKENS),
            ("the chunk", self.chunk_tokens, limits::TOKENS),
            ("the count of chunks in a pass", self.chunks_per_pass, limits::TOKENS),
            ("the thread count", self.threads, MOST_THREADS),
            ("the slot count", self.slots, MOST_SLOTS),
            ("the count of cache types", self.other_caches.len() + 1, self.slots),
            ("a snapshot count other than 0", self.snapshots.max(1), MOST_SNAPSHOTS),
            ("the pool", self.cache_tokens.unwrap_or(0).max(1), limits::TOKENS),
            ("the count of drafted tokens", self.draft_tokens.unwrap_or(1), MOST_DRAFT_TOKENS),
        ];
        for (setting, value, most) in ranges {
            if !(1..=most).contains(&value) {
                return Err(Error::Setting { setting, value, most });
            }
        }
        Ok(())
    }
}
