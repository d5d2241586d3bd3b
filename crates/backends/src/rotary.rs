//! RoPE's angles, on demand.

use tare_models::RopeScaling;
use tare_quant::tiers::Pairs;

#[derive(Clone)]
pub struct Rotary {
    /// Radians a position, for each pair of channels.
    frequencies: Vec<f32>,
    /// YaRN's attention factor, which multiplies both cosines and sines.
    gain: f32,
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
        let frequencies = rope.frequencies(rotary.turned, divisors);
        Self { frequencies, gain, lag: rotary.lag, interleaved: rope.interleaved, head_dim: rotary.head_dim }
    }

    /// The channels of a head that are turned, and so the length of a row of angles.
    pub fn turned(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn pairs(&self) -> Pairs {
        Pairs { channels: self.turned(), interleaved: self.interleaved }
    }

    /// A row of [`Self::angles`] for each position.
    pub fn table(&self, positions: &[usize]) -> Vec<f32> {
        let mut table = vec![0.0; positions.len() * self.turned()];
        for (&position, row) in positions.iter().zip(table.chunks_exact_mut(self.turned())) {
            self.angles(position, row);
        }
        table
    }

    /// Writes a cosine for each pair, then a sine for each.
    pub fn angles(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies) {
            let (s, c) = (position.saturating_sub(self.lag) as f32 * frequency).sin_cos();
            (*cos, *sin) = (c * self.gain, s * self.gain);
        }
    }
}
