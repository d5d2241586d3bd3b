//! What a sequence remembers from one pass to the next, as each layer declares it.

use crate::shape::{Heads, IndexHeads, Mixer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    pub layer: usize,
    pub memory: Memory,
    /// An operation keeps it, so it will be allocated. Otherwise it is only counted.
    pub is_used: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A key and a value for each KV head and token. They grow, or with a window they are a ring of that many tokens.
    KeysAndValues(Heads),
    /// A key for each whole group of tokens.
    IndexKeys(IndexHeads),
    /// One vector a token, which serves every head as both key and value.
    Latent {
        width: usize,
    },
    Recurrent(Recurrent),
}

/// Of fixed size, in f32: a matrix for each head, and the last inputs of a convolution or an average.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recurrent {
    /// 0 where there are only inputs.
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub past_tokens: usize,
    pub channels: usize,
}

impl Memory {
    pub(crate) fn inputs(past_tokens: usize, channels: usize) -> Self {
        Self::Recurrent(Recurrent { heads: 0, key_dim: 0, value_dim: 0, past_tokens, channels })
    }

    pub fn of(mixer: Mixer) -> Self {
        match mixer {
            Mixer::Attention(heads) => Self::KeysAndValues(heads),
            Mixer::Latent { kv_rank, rope_dim, .. } => Self::Latent { width: kv_rank + rope_dim },
            Mixer::Linear { key_heads, value_heads, key_dim, value_dim, kernel } => Self::Recurrent(Recurrent {
                heads: value_heads,
                key_dim,
                value_dim,
                past_tokens: kernel - 1,
                channels: 2 * key_heads * key_dim + value_heads * value_dim,
            }),
        }
    }
}
