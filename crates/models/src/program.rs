//! What a model computes: a list of operations over activations, weights and a sequence's state.
//!
//! Every activation is a row of f32 for each token. Only [`Op::Attend`] lets one token see another.

use tare_files::Role;

use crate::rope::Rope;
use crate::shape::Heads;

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
    Norm(Value, Norm),
    Linear(Value, Linear),
    /// Turns each head by its token's position. The number is an index into [`Program::rotaries`].
    Rotate(Value, usize),
    Attend(Attention),
    /// SiLU.
    Activate(Value),
    Multiply(Value, Value),
    Add(Value, Value),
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
    /// For [`crate::RopeScaling::Stored`].
    pub divisors: Option<WeightId>,
}

/// A tensor that a model must have.
#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    /// As in a GGUF, where a layer's experts are one tensor.
    pub name: String,
    /// For a stack of experts, `{expert}` stands for the number of each.
    pub in_checkpoint: String,
    /// Outermost first. A stack of experts is `[experts, rows, columns]`.
    pub shape: Vec<u64>,
    pub role: Role,
    pub layer: Option<usize>,
}

impl Weight {
    pub fn values(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().nth(1).map_or(1, |&rows| rows as usize)
    }

    pub fn columns(&self) -> usize {
        self.shape.last().map_or(1, |&columns| columns as usize)
    }

    /// How many matrices it is, if it is a stack of experts.
    pub fn experts(&self) -> Option<usize> {
        (self.shape.len() == 3).then(|| self.shape[0] as usize)
    }
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(_) => vec![],
            Self::Norm(input, _) | Self::Linear(input, _) | Self::Rotate(input, _) => vec![input],
            Self::Activate(input) | Self::Route(input, _) => vec![input],
            Self::Multiply(left, right) | Self::Add(left, right) => vec![left, right],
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
            Self::Rotate(..) | Self::Attend(_) | Self::Activate(_) | Self::Multiply(..) | Self::Add(..) => vec![],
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
