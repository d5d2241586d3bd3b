//! What every back end does.

use candle_core::Result;
use tare_cpu::thread_pool::Sharing;
use tare_models::{Patches, Value};
use tare_plan::steps::Step;
use tare_state::Sequence;

use crate::reads::ExpertReads;

/// Tokens to append to a sequence. A pass's rows are its feeds' tokens, one feed after another.
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
}

/// The rows whose results are needed. Every row's state is stored either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    All,
    /// The last of each feed.
    Last,
    /// All, where the last of each feed has the bits that it has under `Last`.
    AllAndLast,
    /// All, each with the bits of a pass of its own where the back end can give them. Some may then be taken back.
    Verify,
}

/// It holds one pass's activations: a row of each live value for each token.
///
/// A back end may hold work back from [`Self::begin`] until [`Self::end`] or [`Self::abandon`], and no longer.
/// [`crate::Runner`] borrows the sequences for all of that time, so nothing else can find their state half written.
pub trait Backend: Send {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()>;

    /// Begins a tower's pass, whose steps have no feeds.
    fn begin_patches(&mut self, _: Patches) -> Result<()> {
        candle_core::bail!("an image tower runs on the CPU")
    }

    /// Works out the step's outputs from its inputs. Rows that `keep` leaves out may be left with any value.
    fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()>;

    /// Follows a pass's last step. Whatever reads or writes the sequences from now on comes after all of the pass's work.
    fn end(&mut self, _: &[Feed]) -> Result<()> {
        Ok(())
    }

    /// Drops the work that a failed pass has held back.
    fn abandon(&mut self) {}

    /// Whether, in this pass, it would rather copy a step's weights from main memory than leave the step to the host.
    fn borrows(&self, _: &Step) -> bool {
        false
    }

    /// Those since this was last called.
    fn take_expert_reads(&mut self) -> ExpertReads {
        ExpertReads::default()
    }

    /// How the CPU's threads shared the work since this was last called. The first call starts the count.
    fn take_sharing(&mut self) -> Sharing {
        Sharing::default()
    }

    /// What it has allocated for streamed experts.
    fn expert_cache_bytes(&self) -> u64 {
        0
    }

    /// Whether a verification leaves every recurrent state as it was, for [`Self::replay`] to advance.
    fn replays(&self) -> bool {
        false
    }

    /// After a verification: advances the recurrent states by its first rows, which are the feed's. It spoils the pass's values.
    fn replay(&mut self, _: &mut Feed) {}

    /// Cuts the pass down to the last row of each feed. `live` are the values that are still needed.
    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()>;

    /// Fills `out` with the logits of the rows from `first` on.
    fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()>;

    /// Copies a value's rows out, to hand them to another back end.
    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()>;

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()>;
}

/// The row of each feed's last token.
pub(crate) fn last_rows<'a>(feeds: &'a [Feed]) -> impl Iterator<Item = usize> + 'a {
    feeds.iter().scan(0, |end, feed| {
        *end += feed.tokens.len();
        Some(*end - 1)
    })
}
