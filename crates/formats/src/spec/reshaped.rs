//! A model with another shape than its headers give it.

use tare_files::{Error, Result, limits};
use tare_models::{Description, FeedForward, Layer, Rope, RopeScaling, Shape, Streams, yarn_scale};
use tare_quant::BlockType;

use crate::spec::Spec;

/// Qwen3's configs declare room for a prompt of 8,192 beside the 32,768 tokens that it was trained on.
const QWEN3_DECLARED_TOKENS: usize = 40_960;
const QWEN3_TRAINED_TOKENS: usize = 32_768;
/// Of a narrowed model's residual stream, feed-forward and vocabulary.
const NARROW: usize = 64;

impl Spec {
    /// The window that YaRN would stretch. `None` for a model that has no RoPE, or has scaled it in another way.
    pub fn yarn_original_tokens(&self) -> Option<usize> {
        let model = self.description()?;
        match (&model.shape.rope.as_ref()?.scaling, model.shape.window_tokens?) {
            (RopeScaling::Yarn { original_tokens, .. }, _) => Some(*original_tokens),
            (RopeScaling::None, QWEN3_DECLARED_TOKENS) => Some(QWEN3_TRAINED_TOKENS),
            (RopeScaling::None, declared) => Some(declared),
            _ => None,
        }
    }

    /// The same model with YaRN, as if its config gave this `factor` and `original_max_position_embeddings`.
    pub fn with_yarn(&self, factor: f64, original_tokens: Option<usize>) -> Result<Self> {
        let unscalable =
            || Error::unsupported(&self.origin, "YaRN needs a model with plain RoPE, or with YaRN already");
        let usual_tokens = self.yarn_original_tokens().ok_or_else(unscalable)?;
        let original_tokens = original_tokens.unwrap_or(usual_tokens);
        let window = factor * original_tokens as f64;
        if !(factor >= 1.0 && (1.0..=limits::TOKENS as f64).contains(&window)) {
            let cause = format!("YaRN's factor must be at least 1, and give at most {} tokens", limits::TOKENS);
            return Err(Error::invalid(&self.origin, cause));
        }
        let attention_factor = yarn_scale(factor, 1.0);
        let scaling = RopeScaling::Yarn {
            factor,
            original_tokens,
            beta_fast: 32.0,
            beta_slow: 1.0,
            attention_factor,
            truncate: true,
        };
        let model = self.description().ok_or_else(unscalable)?;
        let rope = model.shape.rope.clone().map(|rope| Rope { scaling, ..rope });
        let mut spec = self.clone();
        spec.describe(Description::new(
            model.family,
            Shape { rope, window_tokens: Some(window as usize), ..model.shape.clone() },
        ));
        Ok(spec)
    }

    /// Every layer with its own heads, and so its own cache, but with all else narrowed until the weights are small. It has
    /// no files and no tokenizer.
    #[doc(hidden)]
    pub fn narrowed(&self) -> Result<Self> {
        let mut spec = self.with_only(BlockType::F16)?;
        let model = spec.runnable()?;
        let narrow = |layer: &Layer| Layer {
            feed_forward: match layer.feed_forward {
                FeedForward::Dense { .. } => FeedForward::Dense { width: NARROW },
                FeedForward::Routed { normalize, .. } => {
                    FeedForward::Routed { width: NARROW, experts: 2, active: 1, normalize }
                }
            },
            shared_width: layer.shared_width.min(NARROW),
            ..*layer
        };
        let layers = model.shape.layers.iter().map(narrow).collect();
        // The n-grams' state is as wide as all the streams, so there are more of them as they get narrower.
        let hidden = if model.shape.streams.is_some() && !model.shape.hidden.is_multiple_of(NARROW) {
            model.shape.hidden
        } else {
            NARROW
        };
        let streams = model.shape.streams.map(|it| Streams { count: it.count * model.shape.hidden / hidden, rank: 1 });
        let shape = Shape { hidden, vocab: NARROW, layers, streams, vision_parameters: 0, ..model.shape.clone() };
        spec.describe(Description::new(model.family, shape));
        let mut spec = spec.with_only(BlockType::F16)?;
        spec.name.clone_from(&self.name);
        spec.tokenizer_size = Some((0, 0));
        Ok(spec)
    }
}
