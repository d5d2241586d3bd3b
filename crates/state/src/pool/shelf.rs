//! A fixed number of saved copies of what sequences have beside their pages, each tied to a place in the index.

use candle_core::{Result, Tensor};

use super::interest::Interest;
use crate::part::Part;

/// The copy is of a sequence that had read `position` tokens, the last of them in `page`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Anchor {
    pub page: u32,
    pub position: usize,
}

pub(super) struct Saved {
    /// `None` while it holds nothing.
    pub anchor: Option<Anchor>,
    pub tensors: Vec<Tensor>,
    /// A snapshot's. Openings go by their last use alone.
    pub interest: Interest,
}

/// The least recently used come first.
pub(super) struct Shelf(pub Vec<Saved>);

impl Shelf {
    /// It is empty if there are no parts to save.
    pub fn new(count: usize, parts: &[Part]) -> Result<Self> {
        let blank = |_| {
            let tensors = parts.iter().map(Part::blank).collect::<Result<_>>()?;
            Ok(Saved { anchor: None, tensors, interest: Interest::default() })
        };
        (0..if parts.is_empty() { 0 } else { count }).map(blank).collect::<Result<_>>().map(Self)
    }

    pub fn anchors(&self) -> impl Iterator<Item = Anchor> {
        self.0.iter().filter_map(|saved| saved.anchor)
    }

    /// Makes it the most recently used, if it is there.
    fn touch(&mut self, anchor: Anchor) -> Option<&Saved> {
        let index = self.0.iter().position(|saved| saved.anchor == Some(anchor))?;
        self.0[index..].rotate_left(1);
        self.0.last()
    }

    /// Takes the place of an empty one, or else of the least recently used.
    pub fn save<'a>(&mut self, anchor: Anchor, parts: impl FnOnce() -> Vec<Part<'a>>) -> Result<()> {
        if self.0.is_empty() || self.touch(anchor).is_some() {
            return Ok(());
        }
        let index = self.0.iter().position(|saved| saved.anchor.is_none()).unwrap_or(0);
        let saved = &mut self.0[index];
        saved.anchor = None;
        parts().iter().zip(&saved.tensors).try_for_each(|(part, copy)| Part::whole(copy).set(&part.copied()?))?;
        saved.anchor = Some(anchor);
        self.touch(anchor);
        Ok(())
    }

    pub fn set_interest(&mut self, anchor: Anchor, interest: Interest) {
        if let Some(saved) = self.0.iter_mut().find(|saved| saved.anchor == Some(anchor)) {
            saved.interest = interest;
        }
    }

    pub fn restore(&mut self, anchor: Anchor, parts: &[Part]) -> Result<()> {
        let Some(saved) = self.touch(anchor) else { candle_core::bail!("a saved state has gone from the pool") };
        parts.iter().zip(&saved.tensors).try_for_each(|(part, copy)| part.set(copy))
    }

    pub fn forget(&mut self, is_gone: impl Fn(Anchor) -> bool) {
        self.0.iter_mut().for_each(|saved| _ = saved.anchor.take_if(|anchor| is_gone(*anchor)));
    }
}
