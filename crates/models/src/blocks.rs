//! The parts of a layer that several families have in common.

use crate::names;
use crate::program::Value;
use crate::shape::FeedForward;
use crate::writer::Writer;

/// A gated feed-forward, or experts that are each one.
pub fn feed_forward(p: &Writer, x: Value, kind: FeedForward) -> Value {
    let (FeedForward::Dense { width } | FeedForward::Routed { width, .. }) = kind;
    if width == 0 {
        p.refuse("the feed-forward width is missing or 0");
    }
    let has_bias = p.shape.biases.feed_forward;
    match kind {
        FeedForward::Dense { .. } => {
            let gate = p.silu(p.linear(x, names::GATE, width, has_bias));
            let inner = p.multiply(gate, p.linear(x, names::UP, width, has_bias));
            p.linear(inner, names::DOWN, p.width(x), has_bias)
        }
        FeedForward::Routed { experts, active, normalize, .. } => {
            p.experts(x, p.route(x, experts, active, normalize), experts, width)
        }
    }
}
