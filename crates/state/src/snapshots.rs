//! Saved copies of a sequence's *fixed state*: its recurrent layers, and its rings if they are small.
//!
//! That state cannot be cut back as keys and values can. Going back means restoring the nearest copy, and reading on from
//! there. So copies are taken at *forks*: positions where a later prompt is likely to differ from this one.

use candle_core::{Result, Tensor};

use crate::demand::Demand;
use crate::part::Part;

#[derive(Default)]
pub(crate) struct Snapshots {
    /// All that the plan allows, the least recently used first. Their pages become resident when they are first taken.
    saved: Vec<Snapshot>,
    /// The latest prompt's forks that have a snapshot or are to get one.
    forks: Vec<usize>,
}

struct Snapshot {
    /// The tokens that it has read. `None` while it holds nothing.
    position: Option<usize>,
    tensors: Vec<Tensor>,
}

impl Snapshots {
    /// None for a sequence that has no fixed state.
    pub fn new(count: usize, live: &[Tensor]) -> Result<Self> {
        let blank = |_| {
            let tensors = live.iter().map(|tensor| Part::whole(tensor).blank()).collect::<Result<_>>()?;
            Ok(Snapshot { position: None, tensors })
        };
        let count = if live.is_empty() { 0 } else { count };
        Ok(Self { saved: (0..count).map(blank).collect::<Result<_>>()?, forks: Vec::new() })
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.saved.iter().filter_map(|snapshot| snapshot.position)
    }

    /// Each that has been taken, after its position.
    pub fn each(&self) -> impl Iterator<Item = (usize, &[Tensor])> {
        self.saved.iter().filter_map(|snapshot| Some((snapshot.position?, &*snapshot.tensors)))
    }

    fn find(&self, position: usize) -> Option<usize> {
        self.saved.iter().position(|snapshot| snapshot.position == Some(position))
    }

    /// Chooses the forks of a prompt of which `held` tokens have been read.
    pub fn expect(&mut self, demand: &Demand, held: usize) {
        self.forks = demand.choose(&Vec::from_iter(self.positions()), held, self.saved.len());
    }

    pub fn next_fork(&self, held: usize) -> Option<usize> {
        self.forks.iter().copied().filter(|&fork| fork > held).min()
    }

    pub fn is_fork(&self, position: usize) -> bool {
        self.forks.contains(&position)
    }

    pub fn forget_after(&mut self, length: usize) {
        self.saved.iter_mut().for_each(|snapshot| _ = snapshot.position.take_if(|position| *position > length));
        self.forks.retain(|&fork| fork <= length);
    }

    /// Takes the place of an empty one, or else of the least recently used, sparing those at forks if it can.
    pub fn save(&mut self, position: usize, live: &[Tensor]) -> Result<()> {
        let worth = |index: &usize| self.saved[*index].position.map(|position| self.is_fork(position));
        let Some(index) = self.find(position).or((0..self.saved.len()).min_by_key(worth)) else { return Ok(()) };
        let snapshot = self.touch(index);
        snapshot.position = None;
        snapshot.tensors.iter().zip(live).try_for_each(|(copy, live)| copy.slice_set(live, 0, 0))?;
        snapshot.position = Some(position);
        Ok(())
    }

    /// Puts the latest one back, or with none the state before any token. Returns the tokens that the state has then read.
    pub fn restore_latest(&mut self, live: &[Tensor]) -> Result<usize> {
        let Some((position, index)) = self.positions().max().and_then(|latest| Some((latest, self.find(latest)?)))
        else {
            return live.iter().try_for_each(Tensor::zero_set).and(Ok(0));
        };
        live.iter().zip(&self.touch(index).tensors).try_for_each(|(live, copy)| live.slice_set(copy, 0, 0))?;
        Ok(position)
    }

    /// Makes one the most recently used.
    fn touch(&mut self, index: usize) -> &mut Snapshot {
        self.saved[index..].rotate_left(1);
        self.saved.last_mut().expect("it has the one at `index`")
    }
}
