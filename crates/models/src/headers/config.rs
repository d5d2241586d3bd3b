//! A `config.json`, in the layout of transformers 4 or 5.

use serde_json::Value;
use tare_files::limits::{EXPERTS, HEAD_DIM, HEADS, HIDDEN, LAYERS, TOKENS, VOCAB, WIDTH};
use tare_files::{Fields, Result};

use super::config_rope;
use crate::positions::Axes;
use crate::shape::{Biases, FeedForward, Heads, Layer, Mixer, Shape, derived_head_dim, routed};

pub struct Config<'a> {
    /// The decoder's keys, with the family's defaults: those of `text_config`, if there is one.
    pub keys: Fields<'a>,
    /// The whole file's.
    pub outer: Fields<'a>,
    /// The weights are at hand, and hold no head.
    pub lacks_head: bool,
}

impl Config<'_> {
    /// A decoder with no biases, whose layers are what `layer` makes of each index.
    pub(crate) fn shape(&self, layer: impl Fn(usize) -> Result<Layer>) -> Result<Shape> {
        let mut shape = self.decoder(layer)?;
        if let Some(share) = config_rope::turned_shares(self.keys)?.into_iter().find(|&share| share != 1.0) {
            shape
                .obstacles
                .push(format!("partial rotary embedding (`partial_rotary_factor` {share}) is not supported"));
        }
        Ok(shape)
    }

    /// The same for a family whose RoPE turns a share of each head: `usual_share`, unless the config gives one.
    pub(crate) fn partly_turned_shape(
        &self,
        usual_share: f64,
        layer: impl Fn(usize) -> Result<Layer>,
    ) -> Result<Shape> {
        let shape = self.decoder(layer)?;
        let share = config_rope::turned_shares(self.keys)?.first().copied().unwrap_or(usual_share);
        let turned_channels = shape.first_heads().map(|heads| (heads.key_dim as f64 * share) as usize);
        Ok(Shape { turned_channels, ..shape })
    }

    fn decoder(&self, layer: impl Fn(usize) -> Result<Layer>) -> Result<Shape> {
        let keys = self.keys;
        let hidden = self.hidden()?;
        let layers = (0..keys.required("num_hidden_layers", LAYERS)?).map(layer).collect::<Result<_>>()?;
        let mut obstacles = Vec::new();
        if let Some(activation) = keys.text("hidden_act")?.filter(|name| !matches!(*name, "silu" | "swish")) {
            obstacles.push(format!("activation `{activation}` is not supported"));
        }
        if keys.flag("is_causal")? == Some(false) {
            obstacles.push("attention that looks ahead (`is_causal` false) is not supported".into());
        }
        if keys.get("dual_chunk_attention_config").is_some() {
            obstacles.push("dual chunk attention is not supported".into());
        }
        let declared = keys.size("max_position_embeddings", TOKENS)?;
        let rope = config_rope::read(keys, declared, &mut obstacles)?;
        let class = self.outer.list("architectures")?.and_then(|classes| classes.first()?.as_str()).unwrap_or_default();
        // A class without a head, such as `Qwen3Model`, yields hidden states.
        let embeds = class.ends_with("Model") && !class.ends_with("LMHeadModel") || class.ends_with("Classification");
        let norm_eps = match keys.number("rms_norm_eps")? {
            Some(eps) if eps < 0.0 => return Err(keys.wrong("rms_norm_eps", "0 or more")),
            eps => eps.unwrap_or(1e-6) as f32,
        };
        Ok(Shape {
            hidden,
            vocab: keys.required("vocab_size", VOCAB)?,
            window_tokens: declared.map(|declared| rope.as_ref().map_or(declared, |rope| rope.window_tokens(declared))),
            tied: embeds || self.ties()?.unwrap_or(self.lacks_head),
            embeds,
            layers,
            position_rows: declared.unwrap_or(0) + keys.count("type_vocab_size", VOCAB)?.unwrap_or(2),
            norm_eps: Some(norm_eps),
            rope,
            obstacles,
            ..Shape::default()
        })
    }

    /// For a decoder whose positions have three axes. `usual` stands in for `mrope_section`.
    pub(crate) fn axes(&self, usual: [usize; 3]) -> Result<Axes> {
        Ok(Axes::Interleaved(config_rope::axis_pairs(self.keys)?.unwrap_or(usual)))
    }

    pub(crate) fn hidden(&self) -> Result<usize> {
        self.keys.required("hidden_size", HIDDEN)
    }

    pub(crate) fn ties(&self) -> Result<Option<bool>> {
        Ok(self.outer.flag("tie_word_embeddings")?.or(self.keys.flag("tie_word_embeddings")?))
    }

    /// `attention_bias` is for all four projections.
    pub(crate) fn attention_biases(&self, default: bool) -> Result<Biases> {
        let has_bias = self.keys.flag("attention_bias")?.unwrap_or(default);
        Ok(Biases { qkv: has_bias, output: has_bias, feed_forward: false })
    }

    /// A layer's entry in `layer_types`, which must be one of `kinds`.
    pub(crate) fn layer_type(&self, layer: usize, kinds: &[&str]) -> Result<Option<&str>> {
        let Some(listed) = self.keys.list("layer_types")? else { return Ok(None) };
        let kind = listed.get(layer).and_then(Value::as_str).filter(|kind| kinds.contains(kind));
        kind.map(Some).ok_or_else(|| self.keys.wrong("layer_types", &format!("{} for each layer", kinds.join(" or "))))
    }

    /// Whether a layer is other than the last of each run of `key` layers.
    pub(crate) fn is_off_beat(&self, key: &str, layer: usize) -> Result<Option<bool>> {
        Ok(self.keys.size(key, LAYERS)?.map(|period| !(layer + 1).is_multiple_of(period)))
    }

    /// A layer's sliding window. `in_use` stands in for `use_sliding_window`, and `slides` for `layer_types`.
    pub(crate) fn window(&self, layer: usize, in_use: bool, slides: bool) -> Result<Option<usize>> {
        let listed = self.layer_type(layer, &["full_attention", "sliding_attention"])?;
        let in_use = self.keys.flag("use_sliding_window")?.unwrap_or(in_use);
        let slides = in_use && listed.map_or(slides, |kind| kind == "sliding_attention");
        if slides { self.keys.size("sliding_window", TOKENS) } else { Ok(None) }
    }

    pub(crate) fn attention(&self, window: Option<usize>) -> Result<Mixer> {
        let heads = self.keys.required("num_attention_heads", HEADS)?;
        let head_dim = match self.keys.size("head_dim", HEAD_DIM)? {
            Some(head_dim) => head_dim,
            None => derived_head_dim(self.keys.file, self.hidden()?, heads)?,
        };
        let kv_heads = self.keys.size("num_key_value_heads", HEADS)?.unwrap_or(heads);
        Ok(Mixer::Attention(Heads { queries: heads, kv: kv_heads, key_dim: head_dim, value_dim: head_dim, window }))
    }

    pub(crate) fn dense(&self) -> Result<FeedForward> {
        Ok(FeedForward::Dense { width: self.keys.required("intermediate_size", WIDTH)? })
    }

    /// Fails if the config does not count its experts.
    pub(crate) fn require_experts(&self) -> Result<()> {
        self.expert_count()?.map(drop).ok_or_else(|| self.keys.absent("num_experts"))
    }

    /// A layer's experts, if it has any.
    pub(crate) fn experts(&self, layer: usize) -> Result<Option<FeedForward>> {
        let keys = self.keys;
        let is_routed = layer >= keys.count("first_k_dense_replace", LAYERS)?.unwrap_or(0)
            && (layer + 1).is_multiple_of(keys.size("decoder_sparse_step", LAYERS)?.unwrap_or(1))
            && !keys.counts("mlp_only_layers", LAYERS)?.unwrap_or_default().contains(&layer);
        let Some(experts) = self.expert_count()?.filter(|&experts| experts > 0 && is_routed) else { return Ok(None) };
        let width = match keys.size("moe_intermediate_size", WIDTH)? {
            Some(width) => width,
            None => keys.required("intermediate_size", WIDTH)?,
        };
        let active = keys.required("num_experts_per_tok", EXPERTS)?;
        routed(keys.file, width, experts, active, keys.flag("norm_topk_prob")?.unwrap_or(false)).map(Some)
    }

    pub(crate) fn experts_or_dense(&self, layer: usize) -> Result<FeedForward> {
        self.experts(layer)?.map_or_else(|| self.dense(), Ok)
    }

    fn expert_count(&self) -> Result<Option<usize>> {
        self.keys.count_of(&["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS)
    }
}
