//! A rotary embedding's settings, and what follows from them.

use std::f64::consts::TAU;

use tare_files::limits;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    /// Channel `2i` pairs with `2i + 1`, as in a `llama` GGUF, rather than `i` with `i + head_dim / 2`.
    pub interleaved: bool,
    pub scaling: RopeScaling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// `attention_factor` is final: the reader has already derived it where the file does not give it.
    Yarn {
        factor: f64,
        original_tokens: usize,
        beta_fast: f64,
        beta_slow: f64,
        attention_factor: f64,
        truncate: bool,
    },
    Llama3 {
        factor: f64,
        original_tokens: usize,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    /// Each frequency is divided by its entry of the tensor `rope_freqs.weight`.
    Stored,
}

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
                    let mut low = pair_of(beta_fast);
                    let mut high = pair_of(beta_slow);
                    if truncate {
                        (low, high) = (low.floor(), high.ceil());
                    }
                    let low = low.max(0.0);
                    let high = high.min(head_dim as f64 - 1.0);
                    let width = if high == low { 0.001 } else { high - low };
                    stretched(factor, ((pair as f64 - low) / width).clamp(0.0, 1.0))
                }
            }
        };
        (0..head_dim / 2).map(|pair| frequency(pair) as f32).collect()
    }
}

/// YaRN's scale on attention, as transformers derives it.
pub fn yarn_scale(factor: f64, weight: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}
