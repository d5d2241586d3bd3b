//! A reply as a list of blocks, each of them thinking, text or one call. Responses calls them items.

use tare_text::Piece;

use crate::buffers::Lease;
use crate::job::{Ending, Progress};
use crate::refusal::Result;
use crate::response::run::Run;

/// What a block takes beside its text, as it is held and as JSON values.
const BLOCK_BYTES: usize = 2048;

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    /// Of the function with this name. The block's text is its arguments, as JSON.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    pub text: String,
}

/// A change to the last block of the list.
pub enum Step {
    Open(Kind),
    Append(String),
    Close,
}

/// Finds where blocks begin and end, and keeps none of their text.
#[derive(Default)]
pub struct Splitter {
    open: Option<Kind>,
}

impl Splitter {
    pub fn steps(&mut self, progress: Progress) -> Vec<Step> {
        let mut steps = Vec::new();
        self.append(Kind::Reasoning, progress.reasoning, &mut steps);
        for piece in progress.pieces {
            match piece {
                Piece::Text(text) => self.append(Kind::Text, text, &mut steps),
                Piece::Call(name) => self.begin(Kind::Call(name), &mut steps),
                Piece::Arguments(json) => steps.push(Step::Append(json)),
            }
        }
        if progress.ending.is_some() {
            steps.extend(self.open.take().map(|_| Step::Close));
        }
        steps
    }

    fn begin(&mut self, kind: Kind, steps: &mut Vec<Step>) {
        steps.extend(self.open.replace(kind.clone()).map(|_| Step::Close));
        steps.push(Step::Open(kind));
    }

    fn append(&mut self, kind: Kind, text: String, steps: &mut Vec<Step>) {
        if text.is_empty() {
            return;
        }
        if self.open.as_ref() != Some(&kind) {
            self.begin(kind, steps);
        }
        steps.push(Step::Append(text));
    }
}

/// Applies a step. Text counts three times: with room to grow, and with its copy for the response.
pub fn keep(blocks: &mut Vec<Block>, step: &Step, lease: &mut Lease) -> Result<()> {
    match (step, blocks.last_mut()) {
        (Step::Open(kind), _) => {
            let name_bytes = if let Kind::Call(name) = kind { name.len() } else { 0 };
            lease.grow(BLOCK_BYTES + 3 * name_bytes)?;
            blocks.push(Block { kind: kind.clone(), text: String::new() });
        }
        (Step::Append(text), Some(block)) => {
            lease.grow(3 * text.len())?;
            block.text += text;
        }
        _ => {}
    }
    Ok(())
}

/// The whole of a run's only choice.
pub async fn gather(run: &mut Run) -> Result<(Vec<Block>, Ending)> {
    let mut splitter = Splitter::default();
    let mut blocks = Vec::new();
    loop {
        let progress = run.next().await?;
        let ending = progress.ending;
        for step in splitter.steps(progress) {
            keep(&mut blocks, &step, &mut run.work.lease)?;
        }
        if let Some(ending) = ending {
            return Ok((blocks, ending));
        }
    }
}
