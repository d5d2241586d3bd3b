//! Saved copies of a sequence's *fixed state*: its recurrent layers, and its rings if they are small.
//!
//! That state cannot be cut back as keys and values can. Going back means restoring the nearest copy, and reading on from
//! there. So copies are taken at *forks*: positions where a later prompt is likely to differ from this one.

pub(crate) mod copies;
pub(crate) mod demand;

use candle_core::{Result, Tensor};

use crate::part::state_parts;
use crate::snapshots::copies::Copies;
use crate::snapshots::demand::Demand;

#[derive(Default)]
pub(crate) struct Snapshots {
    /// All that the plan allows, each under the count of tokens that it has read.
    copies: Copies<usize>,
    /// The latest prompt's forks that have a snapshot or are to get one.
    forks: Vec<usize>,
}

impl Snapshots {
    /// None for a sequence that has no fixed state.
    pub fn new(count: usize, live: &[Tensor]) -> Result<Self> {
        Ok(Self { copies: Copies::new(count, &state_parts(live))?, forks: Vec::new() })
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.copies.keys()
    }

    /// Each that has been taken, after its position.
    pub fn each(&self) -> impl Iterator<Item = (usize, &[Tensor])> {
        self.copies.saved.iter().filter_map(|saved| Some((saved.key?, &*saved.tensors)))
    }

    /// Chooses the forks of a prompt of which `held` tokens have been read.
    pub fn expect(&mut self, demand: &Demand, held: usize) {
        self.forks = demand.choose(&Vec::from_iter(self.positions()), held, self.copies.capacity());
    }

    pub fn next_fork(&self, held: usize) -> Option<usize> {
        self.forks.iter().copied().filter(|&fork| fork > held).min()
    }

    pub fn is_fork(&self, position: usize) -> bool {
        self.forks.contains(&position)
    }

    pub fn forget_after(&mut self, length: usize) {
        self.copies.forget(|position| position > length);
        self.forks.retain(|&fork| fork <= length);
    }

    /// Those at forks are the last to make room.
    pub fn save(&mut self, position: usize, live: &[Tensor]) -> Result<()> {
        self.copies.save(position, &state_parts(live), |held| self.forks.contains(&held))
    }

    /// Puts the latest one back, or with none the state before any token. Returns the tokens that the state has then read.
    pub fn restore_latest(&mut self, live: &[Tensor]) -> Result<usize> {
        let latest = self.positions().max();
        match latest {
            Some(position) => self.copies.restore(position, &state_parts(live))?,
            None => live.iter().try_for_each(Tensor::zero_set)?,
        }
        Ok(latest.unwrap_or(0))
    }
}
