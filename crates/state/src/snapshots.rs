//! Saved copies of a sequence's recurrent state.
//!
//! That state cannot be cut back as keys and values can. Going back means restoring the nearest copy, and reading on from
//! there. So copies are taken at *forks*: positions where a later prompt is likely to differ from this one.

use candle_core::Result;

use crate::recurrent::RecurrentLayer;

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
    layers: Vec<RecurrentLayer>,
}

impl Snapshots {
    /// None for a sequence that has no recurrent layer.
    pub fn new(count: usize, live: &[RecurrentLayer]) -> Result<Self> {
        let blank = |_| {
            let layers = live.iter().map(RecurrentLayer::blank).collect::<Result<_>>()?;
            Ok(Snapshot { position: None, layers })
        };
        let count = if live.is_empty() { 0 } else { count };
        Ok(Self { saved: (0..count).map(blank).collect::<Result<_>>()?, forks: Vec::new() })
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.saved.iter().filter_map(|snapshot| snapshot.position)
    }

    /// The layers of all that have been taken.
    pub fn taken(&self) -> impl Iterator<Item = &RecurrentLayer> {
        self.saved.iter().filter(|snapshot| snapshot.position.is_some()).flat_map(|snapshot| &snapshot.layers)
    }

    /// Each that has been taken, after its position.
    pub fn each(&self) -> impl Iterator<Item = (usize, &[RecurrentLayer])> {
        self.saved.iter().filter_map(|snapshot| Some((snapshot.position?, &*snapshot.layers)))
    }

    fn find(&self, position: usize) -> Option<usize> {
        self.saved.iter().position(|snapshot| snapshot.position == Some(position))
    }

    /// Chooses among `forks`, the most useful first, for a sequence that has read `held` tokens.
    pub fn expect(&mut self, forks: impl Iterator<Item = usize>, held: usize) {
        self.forks.clear();
        for fork in forks {
            let is_within_reach = fork > held || self.find(fork).is_some();
            if is_within_reach && !self.forks.contains(&fork) && self.forks.len() < self.saved.len() {
                self.forks.push(fork);
            }
        }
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
    pub fn save(&mut self, position: usize, live: &[RecurrentLayer]) -> Result<()> {
        let worth = |index: &usize| self.saved[*index].position.map(|position| self.is_fork(position));
        let Some(index) = self.find(position).or((0..self.saved.len()).min_by_key(worth)) else { return Ok(()) };
        let snapshot = self.touch(index);
        snapshot.position = None;
        snapshot.layers.iter_mut().zip(live).try_for_each(|(copy, live)| copy.copy_from(live))?;
        snapshot.position = Some(position);
        Ok(())
    }

    /// Puts the latest one back, or with none the state before any token. Returns the tokens that the state has then read.
    pub fn restore_latest(&mut self, live: &mut [RecurrentLayer]) -> Result<usize> {
        let Some((position, index)) = self.positions().max().and_then(|latest| Some((latest, self.find(latest)?)))
        else {
            return live.iter_mut().try_for_each(RecurrentLayer::clear).and(Ok(0));
        };
        live.iter_mut().zip(&self.touch(index).layers).try_for_each(|(live, copy)| live.copy_from(copy))?;
        Ok(position)
    }

    /// Makes one the most recently used.
    fn touch(&mut self, index: usize) -> &mut Snapshot {
        self.saved[index..].rotate_left(1);
        self.saved.last_mut().expect("it has the one at `index`")
    }
}
