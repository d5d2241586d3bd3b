//! What the scheduler asks of the work that it is given.

use std::ops::ControlFlow;
use std::sync::Arc;

use tare_models::image_ids::ImageSpan;

use crate::error::Error;
use crate::reply::generation::Drawing;
use crate::reply::verify::Guesses;

/// One reply to write. The scheduler feeds the prompt and then each token that the task draws; what is drawn and where
/// the text goes are the task's own. [`crate::Answer`] is one that is ready to use.
pub trait Task {
    /// The same for as long as the scheduler has the task.
    fn prompt(&self) -> &[u32];

    /// The prompt's images, as [`crate::Prompt::images`] has them.
    fn images(&self) -> &[ImageSpan] {
        &[]
    }

    /// Takes the logits of the last token fed, and returns the next to feed. `None` ends the task.
    fn draw(&mut self, logits: &mut [f32]) -> Option<u32>;

    /// A task whose next [`Self::draw`] hands its logits straight to a [`crate::Generation`] can give that one's
    /// [`drawing`](crate::Generation::drawing) here. The replies of a pass are then sampled side by side.
    fn drawing(&mut self) -> Option<Drawing<'_>> {
        None
    }

    /// Ends the task. One failed pass gives its error to every task that was in it.
    fn fail(&mut self, error: Arc<Error>);

    fn reuse(&self) -> Reuse<'_> {
        Reuse::default()
    }

    /// The same for as long as the scheduler has the task.
    fn output(&self) -> Output {
        Output::LastToken
    }

    /// Under [`Output::EveryToken`]: the logits that come before the prompt's token at `position`. They come in order, and
    /// from the start again if the task loses its pages meanwhile.
    fn score(&mut self, _position: usize, _logits: &[f32]) {}

    /// Comes before [`Self::draw`] in a pass with guesses, with what that row adds to the reply's count.
    fn count_guesses(&mut self, _guesses: Guesses) {}

    /// The pool was full and an older task needed this one's pages. It keeps its slot, and what is lost is read again.
    fn lose_pages(&mut self) {}

    /// The task has a slot, and that much of the prompt need not be read. A break ends it.
    fn begin(&mut self, _cached_tokens: usize) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// That much of the prompt has been read, and more is left.
    fn advance(&mut self, _read_tokens: usize) {}

    /// A task that is not ready keeps its slot, and is left out of the passes until it is.
    fn is_ready(&self) -> bool {
        true
    }
}

/// What a task needs of its prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// The logits after it.
    LastToken,
    /// Those, and the logits before each of its tokens but the first. None of it is reused.
    EveryToken,
    /// In place of logits, [`Task::draw`] gets the last token's state after the final norm: an embedding.
    State,
}

/// Which prefix of an earlier task's tokens a task may take over.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Reuse<'a> {
    /// None at all, and nothing of this task is kept on disk.
    pub afresh: bool,
    /// Only that of a task with the same salt.
    pub salt: Option<&'a str>,
    /// The tokens at the prompt's end that the conversation's next prompt will not have, such as an empty think block.
    pub passing_tokens: usize,
    /// Where a recurrent state is to be saved, the most useful first, as [`crate::Tokenizer::forks`] gives them. The
    /// first three get a snapshot, and others as far as they are worth one. With none, it is saved just before the prompt's
    /// last token.
    pub forks: &'a [usize],
}
