//! A GGUF's `{architecture}.*` keys, and what its tensors show.

use serde_json::Value;
use tare_files::gguf::header::TOKENS;
use tare_files::limits::{EXPERTS, HEAD_DIM, HEADS, HIDDEN, LAYERS, TOKENS as MOST_TOKENS, VOCAB, WIDTH};
use tare_files::{Fields, Result, Tensor};

use super::config_rope::three_counts;
use crate::names::{self, Name, bias_of};
use crate::positions::Axes;
use crate::rope::{Rope, RopeScaling, yarn_scale};
use crate::shape::{Biases, FeedForward, Heads, Layer, Mixer, Pooling, Shape, derived_head_dim, routed};

/// What an architecture means by a RoPE factor, where the file's other keys do not say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UsualScaling {
    Linear,
    UnroundedYarn,
}

pub struct GgufHeader<'a> {
    pub keys: Fields<'a>,
    pub tensors: &'a [Tensor],
    /// Finds one of them by its name.
    pub find: &'a dyn Fn(&str) -> Option<&'a Tensor>,
    pub(crate) usual_scaling: UsualScaling,
}

impl<'a> GgufHeader<'a> {
    pub fn new(keys: Fields<'a>, tensors: &'a [Tensor], find: &'a dyn Fn(&str) -> Option<&'a Tensor>) -> Self {
        Self { keys, tensors, find, usual_scaling: UsualScaling::Linear }
    }

    /// A decoder whose layers are what `layer` makes of each index.
    pub(crate) fn shape(&self, layer: impl Fn(usize) -> Result<Layer>) -> Result<Shape> {
        let mut shape = self.partly_turned_shape(layer)?;
        if let Some(turned) = shape.turned_channels.take() {
            let mut sizes = shape.layers.iter().filter_map(|layer| Some(layer.mixer.heads()?.key_dim));
            if let Some(size) = sizes.find(|&size| size != turned) {
                shape
                    .obstacles
                    .push(format!("partial rotary embedding ({turned} of {size} channels) is not supported"));
            }
        }
        Ok(shape)
    }

    /// The same for a family whose RoPE may turn only the start of each head.
    pub(crate) fn partly_turned_shape(&self, layer: impl Fn(usize) -> Result<Layer>) -> Result<Shape> {
        let keys = self.keys;
        let blocks = keys.required("block_count", LAYERS)?;
        let count = blocks - keys.count("nextn_predict_layers", blocks - 1)?.unwrap_or(0);
        let hidden = keys.required("embedding_length", HIDDEN)?;
        let layers: Vec<Layer> = (0..count).map(layer).collect::<Result<_>>()?;

        let mut obstacles = Vec::new();
        let declared = keys.size("context_length", MOST_TOKENS)?;
        let rope = self.rope(declared, &mut obstacles)?;
        if keys.number("attention.scale")?.is_some_and(|scale| scale != 0.0) {
            obstacles.push("a custom `attention.scale` is not supported".into());
        }
        if keys.size("embedding_length_out", WIDTH)?.is_some_and(|width| width != hidden) {
            obstacles.push("an `embedding_length_out` other than the hidden size is not supported".into());
        }
        if count == blocks && self.tensors.iter().any(|tensor| tensor.layer >= Some(blocks)) {
            obstacles.push(format!("it has tensors beyond its {blocks} layers"));
        }
        let rows = self.tensor(names::EMBEDDING, None).and_then(|table| table.shape.first().copied());
        let listed = keys.count("vocab_size", VOCAB)?.map(|vocab| vocab as u64);
        let tokens = keys.map.get(TOKENS).and_then(|tokens| tokens["length"].as_u64());
        let is_causal = keys.flag("attention.causal")? != Some(false);
        let pooling_type = keys.number("pooling_type")?.unwrap_or(0.0);
        let labels = keys.list("classifier.output_labels")?;
        if pooling_type == 4.0 && labels.is_some_and(|labels| labels != ["yes", "no"]) {
            obstacles.push("a reranker's `classifier.output_labels` must be \"yes\" and \"no\"".into());
        }
        let has_bias = |name: Name| (self.find)(&bias_of(&name.in_gguf(Some(0)))).is_some();
        Ok(Shape {
            hidden,
            vocab: rows.or(listed).or(tokens).filter(|&vocab| vocab <= VOCAB as u64).unwrap_or(0) as usize,
            window_tokens: declared.map(|declared| rope.as_ref().map_or(declared, |rope| rope.window_tokens(declared))),
            tied: self.tensor(names::HEAD, None).is_none(),
            embeds: !is_causal || pooling_type > 0.0,
            // llama.cpp's numbers.
            pooling: match pooling_type {
                3.0 if is_causal => Some(Pooling::Embedding),
                4.0 if is_causal => Some(Pooling::Rank),
                _ => None,
            },
            biases: Biases {
                qkv: has_bias(names::QUERY) || has_bias(names::QKV),
                output: has_bias(names::OUTPUT),
                feed_forward: has_bias(names::DOWN),
            },
            layers,
            norm_eps: keys.number("attention.layer_norm_rms_epsilon")?.filter(|&eps| eps >= 0.0).map(|eps| eps as f32),
            rope,
            turned_channels: keys.count("rope.dimension_count", HEAD_DIM)?,
            obstacles,
            ..Shape::default()
        })
    }

    /// For a decoder whose positions have three axes. `usual` stands in for llama.cpp's key and for Ollama's two.
    pub(crate) fn axes(&self, usual: [usize; 3]) -> Result<Axes> {
        let mut names = ["rope.dimension_sections", "rope.mrope_section", "mrope_sections"].into_iter();
        let given = names.find_map(|key| three_counts(self.keys, key).transpose()).transpose()?;
        Ok(Axes::Interleaved(given.unwrap_or(usual)))
    }

    /// A decoder with attention in every layer. `slides` is the architecture's rule for [`Self::window`].
    pub(crate) fn usual_shape(&self, slides: impl Fn(usize) -> bool) -> Result<Shape> {
        self.shape(|index| {
            let feed_forward = self.feed_forward(index, true)?;
            Ok(crate::shape::layer(self.attention(index, self.window(index, slides(index))?)?, feed_forward))
        })
    }

    /// A layer's sliding window. `slides` stands in where the file does not say which layers do.
    pub(crate) fn window(&self, layer: usize, slides: bool) -> Result<Option<usize>> {
        let key = "attention.sliding_window_pattern";
        let slides = match self.keys.get(key) {
            Some(Value::Array(_)) => self.layer_flag(key, layer)?.unwrap_or(false),
            Some(_) => !(layer + 1).is_multiple_of(self.keys.count(key, LAYERS)?.unwrap_or(1)),
            None => slides,
        };
        Ok(self.keys.count("attention.sliding_window", MOST_TOKENS)?.filter(|&window| slides && window > 0))
    }

    /// A layer's entry in a list of flags, if there is such a list and it is that long.
    pub(crate) fn layer_flag(&self, key: &str, layer: usize) -> Result<Option<bool>> {
        Ok(self.keys.list(key)?.and_then(|each| each.get(layer)).map(|flag| *flag == true || *flag == 1))
    }

    pub(crate) fn attention(&self, layer: usize, window: Option<usize>) -> Result<Mixer> {
        match self.attention_or_none(layer, window)? {
            Mixer::Attention(Heads { queries: 0, .. }) => Err(self.keys.wrong("attention.head_count", "above 0")),
            Mixer::Attention(Heads { kv: 0, .. }) => Err(self.keys.wrong("attention.head_count_kv", "above 0")),
            mixer => Ok(mixer),
        }
    }

    /// Some architectures give no heads to a layer that has no attention.
    pub(crate) fn attention_or_none(&self, layer: usize, window: Option<usize>) -> Result<Mixer> {
        let keys = self.keys;
        let heads = self.per_layer("attention.head_count", HEADS, layer)?;
        let heads = heads.ok_or_else(|| keys.absent("attention.head_count"))?;
        let kv_heads = self.per_layer("attention.head_count_kv", HEADS, layer)?.unwrap_or(heads);
        let key_dim = match keys.size("attention.key_length", HEAD_DIM)? {
            Some(length) => length,
            None => derived_head_dim(keys.file, keys.required("embedding_length", HIDDEN)?, heads)?,
        };
        let value_dim = keys.size("attention.value_length", HEAD_DIM)?.unwrap_or(key_dim);
        Ok(Mixer::Attention(Heads { queries: heads, kv: kv_heads, key_dim, value_dim, window }))
    }

    /// `normalizes` stands in for `expert_weights_norm`, or Ollama's `norm_top_k_prob`, which most files leave to the
    /// architecture.
    pub(crate) fn feed_forward(&self, layer: usize, normalizes: bool) -> Result<FeedForward> {
        let keys = self.keys;
        let dense_width = self.per_layer("feed_forward_length", WIDTH, layer)?.unwrap_or(0);
        let experts = keys.count("expert_count", EXPERTS)?.unwrap_or(0);
        let leading = keys.count("leading_dense_block_count", LAYERS)?.unwrap_or(0);
        if experts == 0 || layer < leading || self.tensor(names::GATE, Some(layer)).is_some() {
            return Ok(FeedForward::Dense { width: dense_width });
        }
        let stored_rows = self.tensor(names::EXPERT_UP, Some(layer)).and_then(|stack| stack.shape.get(1));
        let stored = stored_rows.map(|&rows| rows.min(WIDTH as u64) as usize);
        let width = self.per_layer("expert_feed_forward_length", WIDTH, layer)?.or(stored).unwrap_or(dense_width);
        let normalize = keys.flag("expert_weights_norm")?.or(keys.flag("norm_top_k_prob")?).unwrap_or(normalizes);
        match self.per_layer("expert_used_count", EXPERTS, layer)? {
            None => Err(keys.absent("expert_used_count")),
            Some(0) => Err(keys.wrong("expert_used_count", "above 0")),
            Some(active) => routed(keys.file, width, experts, active, normalize),
        }
    }

    pub(crate) fn tensor(&self, name: Name, layer: Option<usize>) -> Option<&Tensor> {
        (self.find)(&name.in_gguf(layer))
    }

    /// A key that holds one number for all layers, or a list with one for each.
    pub(crate) fn per_layer(&self, key: &str, most: usize, layer: usize) -> Result<Option<usize>> {
        let too_short = || self.keys.wrong(key, "a list as long as the layers");
        match self.keys.counts(key, most)?.as_deref() {
            None => Ok(None),
            Some(&[all]) => Ok(Some(all)),
            Some(each) => each.get(layer).copied().map(Some).ok_or_else(too_short),
        }
    }

    fn rope(&self, declared: Option<usize>, obstacles: &mut Vec<String>) -> Result<Option<Rope>> {
        let keys = self.keys;
        let factor = keys.number("rope.scaling.factor")?.or(keys.number("rope.scale_linear")?).filter(|&n| n > 0.0);
        let multiplier = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let is_usually_yarn = self.usual_scaling == UsualScaling::UnroundedYarn;
        let mut kind = keys.text("rope.scaling.type")?;
        if kind.is_none() && factor.is_some() && is_usually_yarn {
            kind = Some("yarn");
        }
        let mut scaling = match (kind, factor) {
            (Some("none"), _) | (None | Some("linear"), None | Some(1.0)) => RopeScaling::None,
            (None | Some("linear"), Some(factor)) => RopeScaling::Linear { factor },
            (Some("yarn"), _) => {
                let factor = factor.ok_or_else(|| keys.absent("rope.scaling.factor"))?;
                let original = keys.size("rope.scaling.original_context_length", MOST_TOKENS)?.or(declared);
                // The converter writes a config's `attention_factor` here, or else its `attn_factor`, which neither
                // transformers nor llama.cpp applies. Publishers set that one to the inverse of YaRN's own scale.
                let is_inverse = |stated: f64| factor > 1.0 && (stated * yarn_scale(factor, 1.0) - 1.0).abs() < 1e-3;
                let stated = keys.positive("rope.scaling.yarn_attn_factor")?.filter(|&stated| !is_inverse(stated));
                RopeScaling::Yarn {
                    factor,
                    original_tokens: original.ok_or_else(|| keys.absent("rope.scaling.original_context_length"))?,
                    beta_fast: keys.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    beta_slow: keys.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                    attention_factor: stated.unwrap_or(yarn_scale(factor, 1.0) * multiplier),
                    truncate: keys.flag("rope.scaling.yarn_truncate")?.unwrap_or(!is_usually_yarn),
                }
            }
            (Some(other), _) => {
                obstacles.push(format!("RoPE type `{other}` is not supported"));
                RopeScaling::None
            }
        };
        if multiplier != 1.0 && !matches!(scaling, RopeScaling::Yarn { .. }) {
            obstacles.push("`rope.scaling.attn_factor` without YaRN is not supported".into());
        }
        if self.tensor(names::ROPE_DIVISORS, None).is_some() {
            if scaling != RopeScaling::None {
                obstacles.push("`rope_freqs.weight` together with RoPE scaling is not supported".into());
            }
            scaling = RopeScaling::Stored;
        }
        let theta = keys.positive("rope.freq_base")?;
        if keys.positive("rope.freq_base_swa")?.is_some_and(|in_windows| Some(in_windows) != theta) {
            obstacles.push("another RoPE base in sliding windows (`rope.freq_base_swa`) is not supported".into());
        }
        Ok(theta.map(|theta| Rope { theta, interleaved: false, scaling }))
    }
}
