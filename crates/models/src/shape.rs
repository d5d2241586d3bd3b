//! The sizes that a model's headers give, the same from a config and from a GGUF.

use tare_files::{Error, Result, limits};

use crate::ngrams::Ngrams;
use crate::positions::Axes;
use crate::rope::Rope;
use crate::tower_shape::Tower;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub hidden: usize,
    /// 0 where a GGUF does not say.
    pub vocab: usize,
    /// The context that the model supports, RoPE scaling included, where the file gives it.
    pub window_tokens: Option<usize>,
    /// The embedding also serves as the head.
    pub tied: bool,
    /// An embedding model generates no text. Without a pooling it does not run, and keeps no state.
    pub embeds: bool,
    pub pooling: Option<Pooling>,
    pub biases: Biases,
    pub layers: Vec<Layer>,
    /// Parameters outside the decoder: an image encoder with its projector.
    pub vision_parameters: u64,
    /// Rows of an encoder's position and token-type tables.
    pub position_rows: usize,
    pub norm_eps: Option<f32>,
    pub rope: Option<Rope>,
    pub axes: Axes,
    /// The layers after which a config says that more of an image's rows are added.
    pub deepstack_layers: usize,
    /// Where this is the shape of an image tower.
    pub tower: Option<Tower>,
    /// The channels of each head that RoPE turns, in a family that need not turn them all.
    pub turned_channels: Option<usize>,
    pub delta_layout: DeltaLayout,
    /// What a Gated DeltaNet's gates go through.
    pub delta_gate: Activation,
    /// A checkpoint has each expert's matrices with the inputs first, as Qwen3-VL's do.
    pub has_transposed_experts: bool,
    /// The routed experts'.
    pub gating: Gating,
    /// Where the residual is several streams.
    pub streams: Option<Streams>,
    /// Where attention looks only at what an index chooses.
    pub index: Option<IndexHeads>,
    pub ngrams: Vec<Ngrams>,
    /// What the headers ask for that no program computes. Such a model is counted, and does not run.
    pub obstacles: Vec<String>,
}

/// What is done to each value by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    Silu,
    Sigmoid,
    /// GELU as tanh approximates it, and as erf defines it.
    TanhGelu,
    ErfGelu,
    Times(f32),
    /// sign(x) √max(|x|, 10⁻⁶).
    SignedRoot,
}

/// How a feed-forward's gate and up results become its inner activations.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Gating {
    /// `silu(gate) × up`.
    #[default]
    Silu,
    /// `g × sigmoid(slope × g) × (u + 1)`, where `g` is the gate up to `limit`, and `u` is up within ±`limit`.
    Clamped { slope: f32, limit: f32 },
}

/// A residual of `count` streams. A block reads a blend of them, by gates that come through `rank` channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streams {
    pub count: usize,
    pub rank: usize,
}

/// The geometry of an index, which has one key for each group of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexHeads {
    pub queries: usize,
    pub dim: usize,
    pub group_tokens: usize,
    /// How many it chooses.
    pub groups: usize,
}

impl IndexHeads {
    /// The first position that has more whole groups than are chosen.
    pub fn first_choosing(self) -> usize {
        (self.groups + 1) * self.group_tokens - 1
    }

    pub fn sees_all(self, position: usize) -> bool {
        position < self.first_choosing()
    }
}

/// What a decoder that generates no text makes of its last token's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Embedding,
    /// Two logits, for "yes" and "no", by the rows of [`crate::names::RANK_HEAD`].
    Rank,
}

/// How a file keeps a Gated DeltaNet's weights. By default each projection is a tensor of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeltaLayout {
    /// One projection yields each key head's query, key, values and gates in turn.
    pub joins_inputs: bool,
    /// One projection yields each key head's strengths and steps in turn.
    pub joins_scalars: bool,
    /// See [`DeltaHeads::is_tiled`].
    pub tiles_heads: bool,
}

/// Which projections have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub feed_forward: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// The width of the experts that every token takes beside its routed ones; 0 for none.
    pub shared_width: usize,
}

/// How a layer mixes tokens, which decides what it caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Caches a key and a value for each KV head, for the last `window` tokens or for all.
    Attention(Heads),
    /// DeepSeek's: caches one `kv_rank + rope_dim` vector a token for all heads.
    Latent { heads: usize, query_rank: usize, kv_rank: usize, rope_dim: usize, plain_dim: usize, value_dim: usize },
    /// Gated DeltaNet: a state of fixed size.
    Linear { key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize, kernel: usize },
}

impl Mixer {
    /// The heads of a layer that has ordinary attention.
    pub fn heads(self) -> Option<Heads> {
        match self {
            Self::Attention(heads) => Some(heads),
            Self::Latent { .. } | Self::Linear { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    Dense {
        width: usize,
    },
    /// A token takes `active` of `experts`; with `normalize`, their weights are scaled to sum to one.
    Routed {
        width: usize,
        experts: usize,
        active: usize,
        normalize: bool,
    },
}

/// The geometry of one layer's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub queries: usize,
    /// Each serves an equal group of the query heads.
    pub kv: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// A token sees only this many of the last tokens, itself among them.
    pub window: Option<usize>,
}

impl Heads {
    /// Query heads a KV head.
    pub fn group(self) -> usize {
        self.queries / self.kv
    }

    pub fn query_width(self) -> usize {
        self.queries * self.key_dim
    }

    pub fn key_width(self) -> usize {
        self.kv * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.kv * self.value_dim
    }

    pub fn output_width(self) -> usize {
        self.queries * self.value_dim
    }
}

/// The geometry of one layer's delta rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaHeads {
    /// Each has a query too, and serves an equal group of the value heads.
    pub keys: usize,
    pub values: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The value heads go round the key heads, 0 1 0 1, and not group by group, 0 0 1 1.
    pub is_tiled: bool,
}

impl DeltaHeads {
    /// Value heads a key head.
    pub fn group(self) -> usize {
        self.values / self.keys
    }

    pub fn key_head_of(self, value_head: usize) -> usize {
        if self.is_tiled { value_head % self.keys } else { value_head / self.group() }
    }

    pub fn key_width(self) -> usize {
        self.keys * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.values * self.value_dim
    }

    /// Of the queries, keys and values together.
    pub fn mixed_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl Shape {
    /// Those of the first layer that has attention.
    pub fn first_heads(&self) -> Option<Heads> {
        self.layers.iter().find_map(|layer| layer.mixer.heads())
    }

    /// The geometry of a layer that is a Gated DeltaNet, and the taps of its convolution.
    pub(crate) fn delta(&self, layer: &Layer) -> Option<(DeltaHeads, usize)> {
        let Mixer::Linear { key_heads, value_heads, key_dim, value_dim, kernel } = layer.mixer else { return None };
        let is_tiled = self.delta_layout.tiles_heads;
        Some((DeltaHeads { keys: key_heads, values: value_heads, key_dim, value_dim, is_tiled }, kernel))
    }
}

pub(crate) fn layer(mixer: Mixer, feed_forward: FeedForward) -> Layer {
    Layer { mixer, feed_forward, shared_width: 0 }
}

/// The size of a head where the file gives none.
pub(crate) fn derived_head_dim(file: &str, hidden: usize, heads: usize) -> Result<usize> {
    if heads > 0 && hidden.is_multiple_of(heads) && hidden / heads <= limits::HEAD_DIM {
        return Ok(hidden / heads);
    }
    Err(Error::invalid(file, format!("no head size is given, and hidden size {hidden} ÷ {heads} heads is not one")))
}

pub(crate) fn routed(file: &str, width: usize, experts: usize, active: usize, normalize: bool) -> Result<FeedForward> {
    if active > experts {
        return Err(Error::invalid(file, format!("a token is to take {active} experts, but a layer has {experts}")));
    }
    Ok(FeedForward::Routed { width, experts, active, normalize })
}
