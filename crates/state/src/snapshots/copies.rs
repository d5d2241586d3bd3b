//! A fixed number of saved copies of some tensors. Every snapshot is stored and restored here, a pool's and a lone sequence's.

use candle_core::{Result, Tensor};

use crate::part::Part;

/// `K` says what it is a copy of, and `N` is whatever else its owner notes.
pub(crate) struct Saved<K, N> {
    /// `None` while it holds nothing.
    pub key: Option<K>,
    /// Their pages become resident when they are first written.
    pub tensors: Vec<Tensor>,
    pub note: N,
}

/// The least recently used come first.
pub(crate) struct Copies<K, N = ()> {
    pub saved: Vec<Saved<K, N>>,
}

impl<K, N> Default for Copies<K, N> {
    fn default() -> Self {
        Self { saved: Vec::new() }
    }
}

impl<K: Copy + PartialEq, N: Default> Copies<K, N> {
    /// It has no places if there are no parts to save.
    pub fn new(count: usize, parts: &[Part]) -> Result<Self> {
        let blank = |_| {
            let tensors = parts.iter().map(Part::blank).collect::<Result<_>>()?;
            Ok(Saved { key: None, tensors, note: N::default() })
        };
        let count = if parts.is_empty() { 0 } else { count };
        Ok(Self { saved: (0..count).map(blank).collect::<Result<_>>()? })
    }

    pub fn capacity(&self) -> usize {
        self.saved.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.saved.iter().filter_map(|saved| saved.key)
    }

    fn find(&self, key: K) -> Option<usize> {
        self.saved.iter().position(|saved| saved.key == Some(key))
    }

    pub fn note_mut(&mut self, key: K) -> Option<&mut N> {
        self.find(key).map(|index| &mut self.saved[index].note)
    }

    /// Makes a copy the most recently used, if it is there.
    pub fn touch(&mut self, key: K) -> Option<&Saved<K, N>> {
        let index = self.find(key)?;
        self.saved[index..].rotate_left(1);
        self.saved.last()
    }

    /// Takes the place of an earlier copy under `key`, or of an empty one, or else of the least recently used. It spares
    /// those that are dear if it can.
    pub fn save(&mut self, key: K, parts: &[Part], is_dear: impl Fn(K) -> bool) -> Result<()> {
        let cheapest = (0..self.capacity()).min_by_key(|&index| self.saved[index].key.map(&is_dear));
        let Some(index) = self.find(key).or(cheapest) else { return Ok(()) };
        let saved = &mut self.saved[index];
        saved.key = None;
        parts.iter().zip(&saved.tensors).try_for_each(|(part, copy)| part.copy_to(copy))?;
        saved.key = Some(key);
        self.touch(key);
        Ok(())
    }

    pub fn restore(&mut self, key: K, parts: &[Part]) -> Result<()> {
        let Some(saved) = self.touch(key) else { candle_core::bail!("a saved state has gone") };
        parts.iter().zip(&saved.tensors).try_for_each(|(part, copy)| part.set(copy))
    }

    pub fn forget(&mut self, is_gone: impl Fn(K) -> bool) {
        for saved in &mut self.saved {
            saved.key.take_if(|key| is_gone(*key));
        }
    }
}
