//! The parts of a layer that several families have in common.

use crate::names::{self, Name};
use crate::program::{Router, Value};
use crate::shape::{FeedForward, Heads};
use crate::writer::Writer;

/// A layer's queries, keys and values.
pub fn attention_inputs(p: &Writer, x: Value, heads: Heads) -> [Value; 3] {
    let parts =
        [(names::QUERY, heads.query_width()), (names::KEY, heads.key_width()), (names::VALUE, heads.value_width())];
    p.linears(x, parts, names::QKV, p.shape.biases.qkv)
}

/// A gated feed-forward, or experts that are each one.
pub fn feed_forward(p: &Writer, x: Value, kind: FeedForward) -> Value {
    let (FeedForward::Dense { width } | FeedForward::Routed { width, .. }) = kind;
    if width == 0 {
        p.refuse("the feed-forward width is missing or 0");
    }
    match kind {
        FeedForward::Dense { .. } => gated(p, x, [names::GATE, names::UP, names::DOWN], width),
        FeedForward::Routed { experts, active, normalize, .. } => {
            let weight = p.weight(names::ROUTER, &[experts, p.width(x)]);
            p.experts(x, p.route(x, Router { weight, bias: None, active, normalize }), p.stacks(experts, width))
        }
    }
}

pub fn gated(p: &Writer, x: Value, [gate, up, down]: [Name; 3], width: usize) -> Value {
    let has_bias = p.shape.biases.feed_forward;
    let gate = p.silu(p.linear(x, gate, width, has_bias));
    let inner = p.multiply(gate, p.linear(x, up, width, has_bias));
    p.linear(inner, down, p.width(x), has_bias)
}
