//! The types in which 0.1.0 described a model. Each is a view of a [`Description`], and nothing in tare reads them.
#![allow(deprecated)]

use tare_files::Role;
use tare_models::families::{
    self, bert, deepseek, gemma3, gpt_oss, llama, mistral, mixtral, qwen_hybrid, qwen2, qwen3,
};
use tare_models::names::{self, Name, bias_of};
use tare_models::{Biases, Description, FeedForward, Layer, Mixer, Rope, RopeScaling, Shape, State, Weight};

#[deprecated = "later families are all `Unknown` here; use `Spec::architecture`"]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Qwen3,
    Qwen3Moe,
    Qwen2,
    Llama,
    Mistral,
    Mixtral,
    Gemma3,
    GptOss,
    DeepSeek,
    /// Qwen3-Next and Qwen3.5: linear attention with a few full layers.
    QwenHybrid,
    Bert,
    /// The usual keys are there, but not every rule behind them is known: figures are estimates.
    Unknown,
}

static FAMILIES: [(Family, &tare_models::Family); 13] = [
    (Family::Qwen3, &qwen3::DENSE),
    (Family::Qwen3Moe, &qwen3::MOE),
    (Family::Qwen2, &qwen2::FAMILY),
    (Family::Llama, &llama::FAMILY),
    (Family::Mistral, &mistral::FAMILY),
    (Family::Mixtral, &mixtral::FAMILY),
    (Family::Gemma3, &gemma3::FAMILY),
    (Family::GptOss, &gpt_oss::FAMILY),
    (Family::DeepSeek, &deepseek::FAMILY),
    (Family::QwenHybrid, &qwen_hybrid::DENSE),
    (Family::QwenHybrid, &qwen_hybrid::MOE),
    (Family::QwenHybrid, &qwen_hybrid::NEXT),
    (Family::Bert, &bert::FAMILY),
];

impl Family {
    /// Whether a [`DecoderShape`] describes it. More families run than these.
    pub const fn runs(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3Moe | Self::Qwen2 | Self::Llama)
    }
}

#[deprecated = "use the methods of `Spec` and `Plan`"]
#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub family: Family,
    pub hidden: usize,
    /// 0 where a GGUF does not say.
    pub vocab: usize,
    /// The window that the model supports, RoPE scaling included, where the file gives it.
    pub window_tokens: Option<usize>,
    pub tied: bool,
    /// An embedding model reads a text in one pass and keeps no cache.
    pub embeds: bool,
    pub head_norms: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub feed_forward_bias: bool,
    pub layers: Vec<Layer>,
    /// Parameters outside the decoder: an image encoder with its projector.
    pub vision_parameters: u64,
    /// Rows of an encoder's position and token-type tables.
    pub position_rows: usize,
    pub norm_eps: Option<f32>,
    pub rope: Option<Rope>,
    /// Why the decoder would compute this model wrongly, though it can be counted.
    pub obstacles: Vec<String>,
}

impl Blueprint {
    pub(crate) fn of(model: &Description) -> Self {
        let known = FAMILIES.iter().find(|(_, family)| family.is(model.family));
        let shape = model.shape.clone();
        Self {
            family: known.map_or(Family::Unknown, |&(family, _)| family),
            hidden: shape.hidden,
            vocab: shape.vocab,
            window_tokens: shape.window_tokens,
            tied: shape.tied,
            embeds: shape.embeds,
            head_norms: model.has_head_norms(),
            qkv_bias: shape.biases.qkv,
            output_bias: shape.biases.output,
            feed_forward_bias: shape.biases.feed_forward,
            layers: shape.layers,
            vision_parameters: shape.vision_parameters,
            position_rows: shape.position_rows,
            norm_eps: shape.norm_eps,
            rope: shape.rope,
            obstacles: shape.obstacles,
        }
    }

    /// The way back, for a blueprint that a program has built or changed. What a blueprint cannot say comes from
    /// `earlier`, the description that it was made from.
    pub(crate) fn described(&self, earlier: Option<&Description>) -> Description {
        let alike = || FAMILIES.iter().filter(|(family, _)| *family == self.family);
        let earlier = earlier.filter(|earlier| alike().any(|(_, family)| family.is(earlier.family)));
        let family = earlier.map(|earlier| earlier.family).or(alike().next().map(|&(_, family)| family));
        let shape = Shape {
            hidden: self.hidden,
            vocab: self.vocab,
            window_tokens: self.window_tokens,
            tied: self.tied,
            embeds: self.embeds,
            pooling: earlier.and_then(|earlier| earlier.shape.pooling).filter(|_| self.embeds),
            biases: Biases { qkv: self.qkv_bias, output: self.output_bias, feed_forward: self.feed_forward_bias },
            layers: self.layers.clone(),
            vision_parameters: self.vision_parameters,
            position_rows: self.position_rows,
            norm_eps: self.norm_eps,
            rope: self.rope.clone(),
            obstacles: self.obstacles.clone(),
            ..earlier.map(|earlier| earlier.shape.clone()).unwrap_or_default()
        };
        Description::new(family.unwrap_or(&families::unknown::FAMILY), shape)
    }

    /// Every tensor, in the order that a token meets them. `None` for an unknown family.
    pub fn expected(&self) -> Option<Vec<Expected>> {
        let view = |Weight { name, shape, role, layer, .. }| {
            let is_latent = |layer: usize| matches!(self.layers[layer].mixer, Mixer::Latent { .. });
            let slot = Slot::named(&name, layer).filter(|_| role != Role::Attention || !layer.is_some_and(is_latent));
            Expected { name, shape, role, layer, slot }
        };
        (self.family != Family::Unknown).then(|| self.described(None).weights.into_iter().map(view).collect())
    }

    /// What keeps a [`DecoderShape`] from describing a model of a family that it does describe.
    pub(crate) fn beyond_a_decoder_shape(&self) -> Option<&'static str> {
        let mixers = || self.layers.iter().map(|layer| layer.mixer);
        if mixers().any(|mixer| matches!(mixer, Mixer::Attention { window: Some(_), .. })) {
            Some("sliding window attention")
        } else if mixers().any(|mixer| mixer != self.layers[0].mixer) {
            Some("layers that differ in their attention")
        } else {
            self.feed_forward_bias.then_some("feed-forward biases (`mlp_bias`)")
        }
    }
}

impl From<&Blueprint> for Vec<State> {
    fn from(blueprint: &Blueprint) -> Self {
        blueprint.described(None).states
    }
}

/// A tensor that a model must have, named and stacked as in a GGUF.
#[deprecated = "use `Spec::tensors`"]
#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    pub name: String,
    /// Outermost first. Experts are `[experts, rows, columns]`.
    pub shape: Vec<u64>,
    pub role: Role,
    pub layer: Option<usize>,
    /// Its place in the decoder, if it has one. A stack of experts has that of its first.
    pub slot: Option<Slot>,
}

impl Expected {
    pub fn values(&self) -> u64 {
        self.shape.iter().product()
    }
}

/// A decoder whose layers all have the same full attention.
#[deprecated = "it has one geometry for all layers; use `Spec::check_runs`, `Spec::vocab` and `Spec::window_tokens`"]
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderShape {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    /// The window that the model supports, in tokens; not the capacity of any cache.
    pub window_tokens: usize,
    pub norm_eps: f32,
    pub rope: Rope,
    /// Queries and keys pass through a per-head RMS norm.
    pub head_norms: bool,
    /// The query, key and value projections have biases.
    pub qkv_bias: bool,
    /// The attention output projection has a bias.
    pub output_bias: bool,
    /// The embedding also serves as the head.
    pub tied: bool,
    pub layers: Vec<FeedForward>,
}

impl DecoderShape {
    /// The heads are those of the first layer that has any. What the headers lack is zero.
    #[doc(hidden)]
    pub fn of(model: &Description) -> Self {
        let shape = &model.shape;
        let heads = shape.first_heads();
        Self {
            hidden: shape.hidden,
            heads: heads.map_or(0, |heads| heads.queries),
            kv_heads: heads.map_or(0, |heads| heads.kv),
            head_dim: heads.map_or(0, |heads| heads.key_dim),
            vocab: shape.vocab,
            window_tokens: shape.window_tokens.unwrap_or(0),
            norm_eps: shape.norm_eps.unwrap_or(0.0),
            rope: shape.rope.clone().unwrap_or(Rope { theta: 0.0, interleaved: false, scaling: RopeScaling::None }),
            head_norms: model.has_head_norms(),
            qkv_bias: shape.biases.qkv,
            output_bias: shape.biases.output,
            tied: shape.tied,
            layers: shape.layers.iter().map(|layer| layer.feed_forward).collect(),
        }
    }
}

/// A weight's place in the decoder, whatever its file calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Slot {
    Embedding,
    FinalNorm,
    Head,
    RopeDivisors,
    Layer(usize, Part),
    /// One expert's [`Part::Gate`], [`Part::Up`] or [`Part::Down`].
    Expert {
        layer: usize,
        expert: usize,
        part: Part,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    Output,
    QueryBias,
    KeyBias,
    ValueBias,
    OutputBias,
    QueryNorm,
    KeyNorm,
    FeedForwardNorm,
    Router,
    Gate,
    Up,
    Down,
}

/// Each part's name, and whether it is the bias of that weight.
const PARTS: [(Part, Name, bool); 16] = [
    (Part::AttentionNorm, names::ATTENTION_NORM, false),
    (Part::Query, names::QUERY, false),
    (Part::Key, names::KEY, false),
    (Part::Value, names::VALUE, false),
    (Part::Output, names::OUTPUT, false),
    (Part::QueryBias, names::QUERY, true),
    (Part::KeyBias, names::KEY, true),
    (Part::ValueBias, names::VALUE, true),
    (Part::OutputBias, names::OUTPUT, true),
    (Part::QueryNorm, names::QUERY_NORM, false),
    (Part::KeyNorm, names::KEY_NORM, false),
    (Part::FeedForwardNorm, names::FEED_FORWARD_NORM, false),
    (Part::Router, names::ROUTER, false),
    (Part::Gate, names::GATE, false),
    (Part::Up, names::UP, false),
    (Part::Down, names::DOWN, false),
];

impl Slot {
    /// Its weight's names, with no shape, and which expert of a stack it is.
    pub(crate) fn weight(self) -> (Weight, usize) {
        let (name, layer, is_bias, expert) = match self {
            Self::Embedding => (names::EMBEDDING, None, false, 0),
            Self::FinalNorm => (names::FINAL_NORM, None, false, 0),
            Self::Head => (names::HEAD, None, false, 0),
            Self::RopeDivisors => (names::ROPE_DIVISORS, None, false, 0),
            Self::Layer(layer, part) => (PARTS[part as usize].1, Some(layer), PARTS[part as usize].2, 0),
            Self::Expert { layer, expert, part: Part::Gate } => (names::EXPERT_GATE, Some(layer), false, expert),
            Self::Expert { layer, expert, part: Part::Up } => (names::EXPERT_UP, Some(layer), false, expert),
            Self::Expert { layer, expert, part: Part::Down } => (names::EXPERT_DOWN, Some(layer), false, expert),
            Self::Expert { layer, .. } => (Name("experts", "experts"), Some(layer), false, 0),
        };
        let names = [name.in_gguf(layer), name.in_checkpoint(layer)];
        let [name, in_checkpoint] = names.map(|name| if is_bias { bias_of(&name) } else { name });
        (Weight::new(name, in_checkpoint, Vec::new()), expert)
    }

    fn named(name: &str, layer: Option<usize>) -> Option<Self> {
        let outer = [Self::Embedding, Self::FinalNorm, Self::Head, Self::RopeDivisors];
        let inner = layer.into_iter().flat_map(|layer| {
            let stacks = [Part::Gate, Part::Up, Part::Down].map(|part| Self::Expert { layer, expert: 0, part });
            PARTS.map(|(part, ..)| Self::Layer(layer, part)).into_iter().chain(stacks)
        });
        outer.into_iter().chain(inner).find(|slot| slot.weight().0.name == name)
    }
}
