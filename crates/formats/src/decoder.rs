//! The shape of a model that the engine can run, and the places that its weights fill.

/// Everything that the decoder needs to know besides its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderShape {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    /// The window that the model supports, in tokens; not the capacity of any cache.
    pub window_tokens: usize,
    pub norm_eps: f32,
    pub rope: Rope,
    /// Queries and keys pass through a per-head RMS norm.
    pub head_norms: bool,
    /// The query, key and value projections have biases.
    pub qkv_bias: bool,
    /// The attention output projection has a bias.
    pub output_bias: bool,
    /// The embedding also serves as the head.
    pub tied: bool,
    pub layers: Vec<FeedForward>,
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

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    /// Channel `2i` pairs with `2i + 1`, as in a `llama` GGUF, rather than `i` with `i + head_dim / 2`.
    pub interleaved: bool,
    pub scaling: RopeScaling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// `attention_factor` is final: the reader has already derived it where the file does not give it.
    Yarn {
        factor: f64,
        original_tokens: usize,
        beta_fast: f64,
        beta_slow: f64,
        attention_factor: f64,
        truncate: bool,
    },
    Llama3 {
        factor: f64,
        original_tokens: usize,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    /// Each frequency is divided by its entry of [`Slot::RopeDivisors`].
    Stored,
}

/// A weight's place in the decoder, whatever its file calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Slot {
    Embedding,
    FinalNorm,
    Head,
    RopeDivisors,
    Layer(usize, Part),
    /// One expert's [`Part::Gate`], [`Part::Up`] or [`Part::Down`].
    Expert {
        layer: usize,
        expert: usize,
        part: Part,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    Output,
    QueryBias,
    KeyBias,
    ValueBias,
    OutputBias,
    QueryNorm,
    KeyNorm,
    FeedForwardNorm,
    Router,
    Gate,
    Up,
    Down,
}
