//! The forward pass of Qwen3, dense and MoE. Qwen2 and Llama differ only in which weights a layer has.

use candle_core::Result;
use tare_ops::{Attention, Backend, Feed, Gated, Keep, Norm, Rotary, Routed, Weight};

/// Weights only: they never change, and each sequence owns its cache.
pub struct Model {
    pub(crate) embedding: Weight,
    pub(crate) rotary: Rotary,
    pub(crate) blocks: Vec<Block>,
    pub(crate) final_norm: Norm,
    /// Absent when the embedding serves.
    pub(crate) head: Option<Weight>,
}

pub(crate) struct Block {
    pub attention: Attention,
    pub feed_forward_norm: Norm,
    pub feed_forward: FeedForward,
}

pub(crate) enum FeedForward {
    Dense(Box<Gated>),
    Routed(Box<Routed>),
}

impl Model {
    /// Appends each feed's tokens to its sequence, and leaves the kept rows in the back end for [`Self::logits`].
    pub fn forward(&self, ops: &mut dyn Backend, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        ops.embed(&self.embedding, &self.rotary, feeds)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            ops.project(&block.attention)?;
            // After the last layer's keys and values are stored, only rows that need logits have work left.
            ops.attend(layer, feeds, if layer + 1 == self.blocks.len() { keep } else { Keep::All })?;
            ops.add_output(&block.attention.output)?;
            match &block.feed_forward {
                FeedForward::Dense(gated) => ops.add_gated(&block.feed_forward_norm, gated)?,
                FeedForward::Routed(routed) => ops.add_routed(&block.feed_forward_norm, routed)?,
            }
        }
        for feed in feeds {
            feed.sequence.commit(feed.tokens);
        }
        Ok(())
    }

    /// Fills `out` with the logits of the last step's kept rows, from `first` on.
    pub fn logits(&self, ops: &mut dyn Backend, first: usize, out: &mut [f32]) -> Result<()> {
        ops.logits(&self.final_norm, self.head.as_ref().unwrap_or(&self.embedding), first, out)
    }
}
