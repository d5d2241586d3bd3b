//! What a model computes: a list of operations over activations, weights and a sequence's state.
//!
//! Every activation is a row of f32 for each token. Only the operations with state let one token see another:
//! [`Op::Attend`], [`Op::Convolve`] and [`Op::Delta`].

use crate::rope::Rope;
use crate::shape::{DeltaHeads, Heads};

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// In order. Node `n` yields `Value(n)`.
    pub nodes: Vec<Node>,
    pub head: Head,
    pub rotaries: Vec<Rotary>,
}

/// An activation, named by the node that yields it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// An index into [`crate::Description::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    /// Values in a token's row of the result.
    pub width: usize,
    pub layer: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// The table's row for each token.
    Embed(WeightId),
    /// A row for each token, which comes with the pass.
    Given,
    Norm(Value, Norm),
    Linear(Value, Linear),
    /// Turns each head by its token's position. The number is an index into [`Program::rotaries`].
    Rotate(Value, usize),
    Attend(Attention),
    Convolve(Value, Convolution),
    Delta(DeltaRule),
    Activate(Value, Activation),
    /// Channel by channel, unless the right side has one channel, which then scales the whole row.
    Multiply(Value, Value),
    Add(Value, Value),
    Select(Value, Channels),
    /// The left side's channels, then the right side's.
    Join(Value, Value),
    /// Chooses experts. A row of the result is a pair for each choice: the expert, and its weight.
    Route(Value, Router),
    /// The weighted sum of the chosen experts' gated feed-forwards.
    Experts {
        input: Value,
        choices: Value,
        experts: Experts,
    },
}

/// RMS norm of each run of channels that is as long as the weight: a whole row, or a head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: WeightId,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
}

/// Stores the keys and values, and attends causally over all that are stored, with scores over √(head size).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub queries: Value,
    pub keys: Value,
    pub values: Value,
    pub heads: Heads,
    /// Which of a sequence's caches of keys and values, counting from 0.
    pub cache: usize,
}

/// Each channel by itself, over this token and the few before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    /// `[channels, taps]`. The last tap is the current token's.
    pub weight: WeightId,
    /// Which of a sequence's recurrent states holds the earlier inputs, counting from 0.
    pub state: usize,
}

/// The gated delta rule. Each value head has a matrix S, which starts at zero. For each token in turn:
///
/// ```text
/// q ← q ÷ (‖q‖ √key_dim)    k ← k ÷ ‖k‖    where ‖x‖ = √(Σx² + 10⁻⁶)
/// S ← exp(decay × softplus(step + step_bias)) S
/// S ← S + sigmoid(strength) k (v − Sᵀk)ᵀ
/// result = Sᵀq
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    /// All the queries, then the keys, then the values.
    pub mixed: Value,
    /// These four have a number for each value head.
    pub strengths: Value,
    pub steps: Value,
    pub step_bias: WeightId,
    pub decay: WeightId,
    pub heads: DeltaHeads,
    /// Which of a sequence's recurrent states holds the matrices.
    pub state: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Sigmoid,
}

/// From each run of `period` channels, `count` of them from `first` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channels {
    pub period: usize,
    pub first: usize,
    pub count: usize,
}

/// A softmax over the experts' scores, of which a token takes the `active` highest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub weight: WeightId,
    pub active: usize,
    /// The chosen weights are scaled to sum to one.
    pub normalize: bool,
}

/// Three stacks of matrices. An expert computes `down(silu(gate(x)) × up(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
}

/// The logits are `weight × norm(input)`. They are apart from the nodes, since only some tokens need them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    pub input: Value,
    pub norm: Norm,
    pub weight: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    pub rope: Rope,
    pub head_dim: usize,
    /// The channels at the start of each head that are turned. The others pass as they are.
    pub turned: usize,
    /// For [`crate::RopeScaling::Stored`].
    pub divisors: Option<WeightId>,
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(_) | Self::Given => vec![],
            Self::Norm(input, _) | Self::Linear(input, _) | Self::Rotate(input, _) => vec![input],
            Self::Activate(input, _) | Self::Route(input, _) => vec![input],
            Self::Convolve(input, _) | Self::Select(input, _) => vec![input],
            Self::Multiply(left, right) | Self::Add(left, right) | Self::Join(left, right) => vec![left, right],
            Self::Delta(rule) => vec![rule.mixed, rule.strengths, rule.steps],
            Self::Attend(attention) => vec![attention.queries, attention.keys, attention.values],
            Self::Experts { input, choices, .. } => vec![input, choices],
        }
    }

    pub fn weights(&self) -> Vec<WeightId> {
        match *self {
            Self::Embed(table) => vec![table],
            Self::Norm(_, norm) => vec![norm.weight],
            Self::Linear(_, linear) => [linear.weight].into_iter().chain(linear.bias).collect(),
            Self::Route(_, router) => vec![router.weight],
            Self::Experts { experts, .. } => vec![experts.gate, experts.up, experts.down],
            Self::Convolve(_, convolution) => vec![convolution.weight],
            Self::Delta(rule) => vec![rule.step_bias, rule.decay],
            Self::Rotate(..) | Self::Attend(_) | Self::Activate(..) | Self::Multiply(..) | Self::Add(..) => vec![],
            Self::Given | Self::Select(..) | Self::Join(..) => vec![],
        }
    }
}

impl Program {
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    pub fn width(&self, value: Value) -> usize {
        self.node(value).width
    }
}
