//! The usual parts of a family that is only counted: their tensors and state, with no operations.

use crate::names::{self, Name};
use crate::shape::{FeedForward, Heads};
use crate::state::Memory;
use crate::writer::Writer;

pub fn embedding(p: &Writer) {
    p.weight(names::EMBEDDING, &[p.shape.vocab, p.shape.hidden]);
}

/// The norm and the three projections before attention.
pub fn projections(p: &Writer, heads: Heads) {
    p.weight(names::ATTENTION_NORM, &[p.shape.hidden]);
    let widths =
        [(names::QUERY, heads.query_width()), (names::KEY, heads.key_width()), (names::VALUE, heads.value_width())];
    for (name, rows) in widths {
        p.matrix(name, rows, p.shape.hidden, p.shape.biases.qkv);
    }
}

pub fn head_norms(p: &Writer, heads: Heads) {
    p.weight(names::QUERY_NORM, &[heads.key_dim]);
    p.weight(names::KEY_NORM, &[heads.key_dim]);
}

/// The cache, and the projection after attention.
pub fn attention(p: &Writer, heads: Heads) {
    p.keep(Memory::KeysAndValues(heads));
    p.matrix(names::OUTPUT, p.shape.hidden, heads.output_width(), p.shape.biases.output);
}

pub fn gated(p: &Writer, [gate, up, down]: [Name; 3], width: usize) {
    let has_bias = p.shape.biases.feed_forward;
    p.matrix(gate, width, p.shape.hidden, has_bias);
    p.matrix(up, width, p.shape.hidden, has_bias);
    p.matrix(down, p.shape.hidden, width, has_bias);
}

/// With the norm before it.
pub fn feed_forward(p: &Writer, kind: FeedForward) {
    let hidden = p.shape.hidden;
    p.weight(names::FEED_FORWARD_NORM, &[hidden]);
    match kind {
        FeedForward::Dense { width } => gated(p, [names::GATE, names::UP, names::DOWN], width),
        FeedForward::Routed { width, experts, .. } => {
            p.weight(names::ROUTER, &[experts, hidden]);
            p.weight(names::EXPERT_GATE, &[experts, width, hidden]);
            p.weight(names::EXPERT_UP, &[experts, width, hidden]);
            p.weight(names::EXPERT_DOWN, &[experts, hidden, width]);
        }
    }
}

/// The final norm, the head, and any image encoder.
pub fn ending(p: &Writer) {
    p.weight(names::FINAL_NORM, &[p.shape.hidden]);
    if !p.shape.tied {
        p.weight(names::HEAD, &[p.shape.vocab, p.shape.hidden]);
    }
    image_encoder(p);
}

/// One that a checkpoint carries beside its decoder, and that text never reaches.
pub fn image_encoder(p: &Writer) {
    if p.shape.vision_parameters > 0 {
        p.weight(Name("vision_encoder", "vision_encoder"), &[p.shape.vision_parameters as usize]);
    }
}
