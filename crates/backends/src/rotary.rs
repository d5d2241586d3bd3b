//! RoPE's angles, on demand.

use tare_models::{Rope, RopeScaling};

pub struct Rotary {
    /// Radians a position, for each pair of channels.
    frequencies: Vec<f32>,
    /// YaRN's attention factor, which multiplies both cosines and sines.
    gain: f32,
    pub interleaved: bool,
}

impl Rotary {
    /// `divisors` is read only for [`RopeScaling::Stored`].
    pub fn new(rope: &Rope, head_dim: usize, divisors: &[f32]) -> Self {
        let gain = match rope.scaling {
            RopeScaling::Yarn { attention_factor, .. } => attention_factor as f32,
            _ => 1.0,
        };
        Self { frequencies: rope.frequencies(head_dim, divisors), gain, interleaved: rope.interleaved }
    }

    pub fn head_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// A row of [`Self::angles`] for each position.
    pub fn table(&self, positions: &[usize]) -> Vec<f32> {
        let mut table = vec![0.0; positions.len() * self.head_dim()];
        for (&position, row) in positions.iter().zip(table.chunks_exact_mut(self.head_dim())) {
            self.angles(position, row);
        }
        table
    }

    /// Writes a cosine for each pair, then a sine for each.
    pub fn angles(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies) {
            let (s, c) = (position as f32 * frequency).sin_cos();
            (*cos, *sin) = (c * self.gain, s * self.gain);
        }
    }
}
