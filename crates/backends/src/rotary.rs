//! RoPE's angles, on demand.

use tare_models::{Axes, Position, RopeScaling};
use tare_quant::tiers::Pairs;

use crate::backend::Feed;

#[derive(Clone)]
pub struct Rotary {
    /// Radians a position, for each pair of channels.
    frequencies: Vec<f32>,
    /// YaRN's attention factor, which multiplies both cosines and sines.
    gain: f32,
    axes: Axes,
    lag: usize,
    pub interleaved: bool,
    pub head_dim: usize,
}

impl Rotary {
    /// `divisors` is read only for [`RopeScaling::Stored`].
    pub fn new(rotary: &tare_models::Rotary, divisors: &[f32]) -> Self {
        let rope = &rotary.rope;
        let gain = match rope.scaling {
            RopeScaling::Yarn { attention_factor, .. } => attention_factor as f32,
            _ => 1.0,
        };
        let frequencies = match rotary.axes {
            Axes::RowThenColumn => rope.frequencies(rotary.turned / 2, divisors).repeat(2),
            Axes::Index | Axes::Interleaved(_) => rope.frequencies(rotary.turned, divisors),
        };
        Self {
            frequencies,
            gain,
            axes: rotary.axes,
            lag: rotary.lag,
            interleaved: rope.interleaved,
            head_dim: rotary.head_dim,
        }
    }

    /// The channels of a head that are turned, and so the length of a row of angles.
    pub fn turned(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn pairs(&self) -> Pairs {
        Pairs { channels: self.turned(), interleaved: self.interleaved }
    }

    /// What a feed's tokens are turned by, from its `skipped`th on.
    pub fn positions<'a>(&self, feed: &'a Feed, skipped: usize) -> impl Iterator<Item = Position> + use<'a> {
        let held = feed.sequence.tokens();
        let index = held.len() + skipped;
        let before_start = std::iter::repeat_n([0; 3], self.lag.saturating_sub(index));
        let others = self.axes.positions(held, feed.tokens, index.saturating_sub(self.lag));
        before_start.chain(others).take(feed.tokens.len() - skipped)
    }

    /// The position of each row of a pass.
    pub fn all_positions(&self, feeds: &[Feed]) -> Vec<Position> {
        feeds.iter().flat_map(|feed| self.positions(feed, 0)).collect()
    }

    /// A row of [`Self::angles`] for each position.
    pub fn table(&self, positions: &[Position]) -> Vec<f32> {
        let mut table = vec![0.0; positions.len() * self.turned()];
        for (&position, row) in positions.iter().zip(table.chunks_exact_mut(self.turned())) {
            self.angles(position, row);
        }
        table
    }

    /// Writes a cosine for each pair, then a sine for each.
    pub fn angles(&self, position: Position, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for (pair, ((cos, sin), frequency)) in cosines.iter_mut().zip(sines).zip(&self.frequencies).enumerate() {
            let (s, c) = (position[self.axes.of_pair(pair, self.frequencies.len())] as f32 * frequency).sin_cos();
            (*cos, *sin) = (c * self.gain, s * self.gain);
        }
    }
}
