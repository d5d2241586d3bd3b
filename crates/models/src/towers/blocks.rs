//! What the towers have in common: the layers of a vision transformer, and the keys that size them.

use tare_files::limits::{HEADS, HIDDEN, LAYERS, WIDTH};
use tare_files::{Fields, Result};

use crate::names::Name;
use crate::program::Value;
use crate::shape::{Activation, FeedForward, Heads, Layer, Mixer, Shape, derived_head_dim, layer};
use crate::tower_shape::Tower;
use crate::writer::Writer;

/// A tower's tensors have one name, whatever their file calls them.
pub(super) const fn named(name: &'static str) -> Name {
    Name(name, name)
}

/// Files keep it as a convolution's, with more axes than a matrix.
pub const PATCHES: Name = named("patch_embd.weight");
pub const POSITIONS: Name = named("position_embd.weight");
const ATTENTION_NORM: Name = named("ln1.weight");
const QKV: Name = named("attn_qkv.weight");
const PROJECTIONS: [Name; 3] = [named("attn_q.weight"), named("attn_k.weight"), named("attn_v.weight")];
const OUTPUT: Name = named("attn_out.weight");
const FEED_FORWARD_NORM: Name = named("ln2.weight");
const UP: Name = named("ffn_up.weight");
const DOWN: Name = named("ffn_down.weight");

pub(super) const MOST_PATCH_PIXELS: usize = 64;
pub(super) const MOST_MERGED: usize = 8;
pub(super) const MOST_SIDE_PIXELS: usize = 1 << 14;

pub(super) fn transformer_layer(p: &Writer, residual: Value, layer: &Layer) -> Value {
    let heads = p.heads(layer);
    let (FeedForward::Dense { width } | FeedForward::Routed { width, .. }) = layer.feed_forward;
    let hidden = p.shape.hidden;
    let x = p.layer_norm(residual, ATTENTION_NORM, 1);
    let [mut q, mut k, v] = p.linears(x, PROJECTIONS.map(|name| (name, hidden)), QKV, true);
    if p.shape.rope.is_some() {
        q = p.rotate(q, heads.key_dim);
        k = p.rotate(k, heads.key_dim);
    }
    let residual = p.add(residual, p.linear(p.attend_all([q, k, v], heads), OUTPUT, hidden, true));

    let x = p.layer_norm(residual, FEED_FORWARD_NORM, 1);
    let inner = p.activate(p.linear(x, UP, width, true), Activation::TanhGelu);
    p.add(residual, p.linear(inner, DOWN, hidden, true))
}

pub(super) struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub inner: usize,
    pub eps: f64,
}

impl Sizes {
    /// `self` stands in for the keys that are absent.
    pub fn in_config(self, keys: Fields, layers_key: &str, heads_key: &str) -> Result<Self> {
        self.read(keys, [layers_key, "hidden_size", heads_key, "intermediate_size", "layer_norm_eps"])
    }

    pub fn in_gguf(self, keys: Fields) -> Result<Self> {
        let eps = "attention.layer_norm_epsilon";
        self.read(keys, ["block_count", "embedding_length", "attention.head_count", "feed_forward_length", eps])
    }

    fn read(self, keys: Fields, [layers, hidden, heads, inner, eps]: [&str; 5]) -> Result<Self> {
        Ok(Self {
            layers: keys.size(layers, LAYERS)?.unwrap_or(self.layers),
            hidden: keys.size(hidden, HIDDEN)?.unwrap_or(self.hidden),
            heads: keys.size(heads, HEADS)?.unwrap_or(self.heads),
            inner: keys.size(inner, WIDTH)?.unwrap_or(self.inner),
            eps: keys.positive(eps)?.unwrap_or(self.eps),
        })
    }

    pub fn shape(self, keys: Fields, tower: Tower) -> Result<Shape> {
        let size = derived_head_dim(keys.file, self.hidden, self.heads)?;
        let heads = Heads { queries: self.heads, kv: self.heads, key_dim: size, value_dim: size, window: None };
        let mut obstacles = Vec::new();
        if let Some(activation) = keys.text("hidden_act")?.filter(|&name| name != "gelu_pytorch_tanh") {
            obstacles.push(format!("activation `{activation}` is not supported"));
        }
        Ok(Shape {
            hidden: self.hidden,
            layers: vec![layer(Mixer::Attention(heads), FeedForward::Dense { width: self.inner }); self.layers],
            norm_eps: Some(self.eps as f32),
            tower: Some(tower),
            obstacles,
            ..Shape::default()
        })
    }
}

/// A number for each of red, green and blue.
pub(super) fn colours(keys: Fields, key: &str) -> Result<[f32; 3]> {
    let Some(listed) = keys.list(key)? else { return Ok([0.5; 3]) };
    let numbers = listed.iter().map(|number| number.as_f64().filter(|&it| it > 0.0).map(|it| it as f32));
    let three = numbers.collect::<Option<Vec<_>>>().and_then(|all| all.try_into().ok());
    three.ok_or_else(|| keys.wrong(key, "three numbers above 0"))
}
