//! The one description of a model, from which it is counted, planned and run.

use tare_files::Role;

use crate::families::{llama, qwen3};
use crate::family::Family;
use crate::names;
use crate::program::{Program, WeightId};
use crate::rope::{Rope, RopeScaling};
use crate::shape::{Biases, Heads, Layer, Mixer, Shape};
use crate::state::{Memory, State};
use crate::weight::Weight;
use crate::writer::{Page, Writer};

#[derive(Debug)]
pub struct Description {
    pub family: &'static Family,
    pub shape: Shape,
    /// In the order that a token meets them. Empty for an unknown family.
    pub weights: Vec<Weight>,
    pub states: Vec<State>,
    /// `None` for a family that is only counted.
    pub program: Option<Program>,
    /// Why the program would compute something other than this model.
    pub obstacle: Option<String>,
}

impl Description {
    pub fn new(family: &'static Family, shape: Shape) -> Self {
        Self::written_by(family.write, family, shape)
    }

    /// The family's prediction layer, whether or not a file holds it. It has the geometry of the model's last attention.
    pub fn predictor(&self) -> Option<Self> {
        let layer = self.shape.layers.iter().rfind(|layer| matches!(layer.mixer, Mixer::Attention(_)))?;
        let shape = Shape { layers: vec![*layer], vision_parameters: 0, ..self.shape.clone() };
        Some(Self::written_by(self.family.write_predictor?, self.family, shape))
    }

    fn written_by(write: fn(&Writer), family: &'static Family, shape: Shape) -> Self {
        let Page { weights, mut states, nodes, rotaries, hashings, head, outlets, inlets, obstacles } =
            Page::written_by(write, &shape);
        let is_only_counted = shape.embeds && shape.pooling.is_none();
        let embeds = is_only_counted.then(|| "it is an embedding model, and not of Qwen3-Embedding's sort".to_owned());
        let no_window = (shape.window_tokens.is_none() && shape.tower.is_none())
            .then(|| "the context length is missing".to_owned());
        let obstacle = shape.obstacles.first().cloned().or(embeds).or(obstacles.into_iter().next()).or(no_window);
        states.retain(|_| !is_only_counted);
        let has_ending = head.is_some() || !outlets.is_empty();
        let program = has_ending.then_some(Program { nodes, head, outlets, inlets, rotaries, hashings });
        Self { family, shape, weights, states, program, obstacle }
    }

    pub fn weight(&self, id: WeightId) -> &Weight {
        &self.weights[id.0]
    }

    /// The layer and the geometry of each cache of keys and values, as [`crate::Attention::cache`] counts them.
    pub fn caches(&self) -> impl Iterator<Item = (usize, Heads)> {
        self.states.iter().filter_map(|state| match state.memory {
            Memory::KeysAndValues(heads) => Some((state.layer, heads)),
            _ => None,
        })
    }

    /// Those that generating text needs.
    pub fn used_weights(&self) -> impl Iterator<Item = &Weight> {
        self.weights.iter().filter(|weight| weight.role.is_resident() || weight.role == Role::Lookup)
    }

    fn has_head_norms(&self) -> bool {
        self.weights.iter().any(|weight| weight.name.ends_with(names::QUERY_NORM.0))
    }

    /// A plain decoder as wide as this model. Its buffers are an estimate of those of a model that does not run.
    pub fn stand_in(&self) -> Self {
        let geometries = self.shape.layers.iter().map(|layer| match layer.mixer {
            Mixer::Attention(heads) => (heads.queries, heads.key_dim.max(heads.value_dim)),
            Mixer::Latent { heads, rope_dim, plain_dim, .. } => (heads, rope_dim + plain_dim),
            Mixer::Linear { value_heads, value_dim, .. } => (value_heads, value_dim),
        });
        let (heads, head_dim) = geometries.max_by_key(|&(heads, head_dim)| heads * head_dim).unwrap_or((1, 2));
        let heads = heads.max(1);
        let mixer =
            Mixer::Attention(Heads { queries: heads, kv: heads, key_dim: head_dim, value_dim: head_dim, window: None });
        let shape = Shape {
            layers: self.shape.layers.iter().map(|&layer| Layer { mixer, ..layer }).collect(),
            biases: Biases { feed_forward: false, ..self.shape.biases },
            rope: Some(Rope { theta: 1.0, interleaved: false, scaling: RopeScaling::None }),
            ..self.shape.clone()
        };
        Self::new(if self.has_head_norms() { &qwen3::DENSE } else { &llama::FAMILY }, shape)
    }
}
