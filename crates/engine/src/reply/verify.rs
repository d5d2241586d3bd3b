//! One step of a reply: a pass over its next token, and over any guesses at those that follow.
//!
//! Each row has the bits of a pass of its own, and the reply draws from it as from any other. A guess is kept only if it is
//! the token that was drawn, and nothing is drawn past a wrong one. So guessing changes no token.

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use tare_backends::Feed;
use tare_state::Sequence;

use crate::backend::explained;
use crate::engine::{Engine, finite};
use crate::error::Result;

/// What speculation has come to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Guesses {
    /// Guesses that a pass checked.
    pub drafted_tokens: usize,
    /// Those that saved a pass.
    pub accepted_tokens: usize,
}

impl AddAssign for Guesses {
    fn add_assign(&mut self, more: Self) {
        self.drafted_tokens += more.drafted_tokens;
        self.accepted_tokens += more.accepted_tokens;
    }
}

/// What a reply has made of a row of logits.
pub(crate) enum Drawn {
    Token(u32),
    /// It can take no other row for now.
    TokenAndPause(u32),
    End,
}

impl Engine {
    /// Feeds `token`, with guesses that fit in `room` tokens more. `draw` gets each row that is kept, and what it adds to
    /// the count of guesses. Returns that count.
    pub(crate) fn reply_step(
        &mut self,
        sequence: &mut Sequence,
        token: u32,
        room: usize,
        mut draw: impl FnMut(&mut [f32], Guesses) -> Drawn,
    ) -> Result<Guesses> {
        self.check(sequence, &[token])?;
        self.resume(sequence)?;
        // Here, so that it is not taken for the cost of the step.
        self.packing.before_pass()?;
        let held = sequence.tokens().len();
        let in_context = self.plan.settings.context_tokens - held;
        let to_fork = sequence.next_fork().map_or(usize::MAX, |fork| fork - held);
        let room = room.min(sequence.room_to_verify().min(in_context).min(to_fork).saturating_sub(1));
        let vocab = self.vocab();
        let mut row = std::mem::take(&mut self.row);
        row.clear();
        row.push(token);
        if let Some(speculator) = &mut self.speculator {
            speculator.guess(sequence.tokens(), &mut row, room, vocab)?;
        }

        let mut guesses = Guesses { drafted_tokens: row.len() - 1, accepted_tokens: 0 };
        let mut kept = 0;
        let mut drawn = None;
        let mut drawing = Duration::ZERO;
        let mut goes_on = |logits: &mut [f32]| {
            let started = Instant::now();
            let accepted = Guesses { drafted_tokens: 0, accepted_tokens: 1 };
            let outcome = draw(logits, if kept == 0 { guesses } else { accepted });
            drawing += started.elapsed();
            kept += 1;
            drawn = if let Drawn::Token(token) | Drawn::TokenAndPause(token) = outcome { Some(token) } else { None };
            matches!(outcome, Drawn::Token(token) if row.get(kept) == Some(&token))
        };
        let started = Instant::now();
        if row.len() == 1 {
            goes_on(self.feed(sequence, &row)?);
        } else {
            self.verify(Feed { sequence, tokens: &row }, goes_on)?;
        }
        if let Some(speculator) = &mut self.speculator {
            speculator.learn(&sequence.tokens()[..held], &row, kept, drawn, started.elapsed() - drawing);
        }
        guesses.accepted_tokens = kept - 1;
        self.row = row;
        Ok(guesses)
    }

    /// Shows `goes_on` the logits of each token until it says no, and appends those tokens.
    fn verify(&mut self, mut feed: Feed, mut goes_on: impl FnMut(&mut [f32]) -> bool) -> Result<()> {
        self.runner.verify(&mut feed).map_err(|error| explained(&self.plan, error))?;
        self.skipped_rows = 0;
        let rows = feed.tokens.len();
        let vocab = self.vocab();
        // Equal batches, so that the head is never read for one row alone.
        let batch = rows.div_ceil(rows.div_ceil(self.plan.scratch.logit_rows));
        let mut kept = 0;
        while kept < rows {
            if kept.is_multiple_of(batch) {
                self.project(kept, batch.min(rows - kept))?;
            }
            let logits = finite(&self.plan, &mut self.logits[kept % batch * vocab..][..vocab])?;
            kept += 1;
            if !goes_on(logits) {
                break;
            }
        }
        self.read_states()?;
        self.states.truncate(kept * self.hidden());
        let Feed { sequence, tokens } = feed;
        let committed =
            self.runner.commit(Feed { sequence, tokens }, kept).and_then(|()| sequence.snapshot_if_at_fork());
        committed.map_err(|error| explained(&self.plan, error))?;
        self.show_states(sequence)
    }

    /// Makes all that speculation has planned resident, to measure it. The sequence is left empty.
    #[doc(hidden)]
    pub fn fill_draft(&mut self, sequence: &mut Sequence) -> Result<()> {
        let Some(speculator) = &mut self.speculator else { return Ok(()) };
        speculator.fill()?;
        let tokens = vec![0; sequence.capacity().min(self.plan.draft().tokens + 1)];
        sequence.truncate(0);
        self.resume(sequence)?;
        self.verify(Feed { sequence, tokens: &tokens }, |_| true)?;
        sequence.truncate(0);
        Ok(())
    }
}
