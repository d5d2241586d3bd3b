//! The few coarse operations that the decoder calls, once for each back end.

mod cpu;
mod layers;
mod profile;
mod rotary;
mod split;
mod stock;
mod threads;
mod tuned;
mod weight;

pub use cpu::Cpu;
pub use layers::{Attention, Gated, Linear, Norm, Routed};
pub use profile::{Profile, Profiled};
pub use rotary::Rotary;
pub use split::{Handover, Split};
pub use stock::{Products, Stock};
pub use threads::measure_bandwidth;
pub use tuned::{Mismatch, Parts, Tuned};
pub use weight::Weight;

use candle_core::Result;
use tare_kv::Sequence;

/// Tokens to append to a sequence. A step's rows are its feeds' tokens, one feed after another.
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
}

/// Which rows go on past an attention layer. Every row's keys and values are stored either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    All,
    /// The last of each feed, which then are the step's only rows.
    Last,
}

/// A back end holds one step's activations, the residual stream among them, and each operation advances them.
pub trait Backend: Send {
    /// Starts a step: the residual stream becomes the tokens' embeddings.
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()>;

    /// Normalises the stream and projects it to queries, keys and values, which get head norms and RoPE here or in
    /// [`Self::attend`].
    fn project(&mut self, attention: &Attention) -> Result<()>;

    /// Stores the keys and values in each feed's cache, and attends over it.
    fn attend(&mut self, layer: usize, feeds: &mut [Feed], keep: Keep) -> Result<()>;

    /// Adds the projection of attention's result to the stream.
    fn add_output(&mut self, output: &Linear) -> Result<()>;

    /// Adds a gated feed-forward of the normalised stream.
    fn add_gated(&mut self, norm: &Norm, gated: &Gated) -> Result<()>;

    /// Routes each row of the normalised stream, and adds its experts' weighted results.
    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()>;

    /// Fills `out` with the logits of the rows from `first` on.
    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()>;
}
