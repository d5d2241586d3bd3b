//! What follows from a RoPE's settings.

use std::f64::consts::TAU;

use crate::decoder::{Rope, RopeScaling};
use crate::limits;

impl Rope {
    /// The window that this scaling gives a model which declares `declared` positions.
    pub(crate) fn window_tokens(&self, declared: usize) -> usize {
        match self.scaling {
            RopeScaling::Yarn { factor, original_tokens, .. } => {
                declared.max((factor * original_tokens as f64) as usize).min(limits::TOKENS)
            }
            _ => declared,
        }
    }

    /// Radians a position, for each pair of channels. `divisors` is read only for [`RopeScaling::Stored`].
    pub fn frequencies(&self, head_dim: usize, divisors: &[f32]) -> Vec<f32> {
        let frequency = |pair: usize| {
            // Rounded where transformers rounds, so that far positions get the angles that the model was trained on.
            let period = self.theta.powf(f64::from((2 * pair) as f32 / head_dim as f32)) as f32;
            let plain = f64::from(1.0 / period);
            let stretched = |factor: f64, share: f64| plain * (1.0 - share) + plain / factor * share;
            match self.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear { factor } => plain / factor,
                RopeScaling::Stored => plain / f64::from(divisors[pair]),
                RopeScaling::Llama3 { factor, original_tokens, low_freq_factor: low, high_freq_factor: high } => {
                    let turns = original_tokens as f64 * plain / TAU;
                    stretched(factor, 1.0 - ((turns - low) / (high - low)).clamp(0.0, 1.0))
                }
                RopeScaling::Yarn { factor, original_tokens, beta_fast, beta_slow, truncate, .. } => {
                    // The pair that makes this many turns over the original window.
                    let pair_of =
                        |turns: f64| head_dim as f64 / 2.0 * (original_tokens as f64 / (turns * TAU)).log(self.theta);
                    let (mut low, mut high) = (pair_of(beta_fast), pair_of(beta_slow));
                    if truncate {
                        (low, high) = (low.floor(), high.ceil());
                    }
                    let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
                    let width = if high == low { 0.001 } else { high - low };
                    stretched(factor, ((pair as f64 - low) / width).clamp(0.0, 1.0))
                }
            }
        };
        (0..head_dim / 2).map(|pair| frequency(pair) as f32).collect()
    }
}
