//! What a model computes: a list of operations over activations, weights and a sequence's state.
//!
//! Every activation is a row of f32 for each token. Only the operations with state let one token see another:
//! [`Op::Attend`], [`Op::Index`], [`Op::Convolve`], [`Op::Average`] and [`Op::Delta`]. [`Op::Lookup`] sees earlier ids.
//!
//! An image tower's rows are patches. It has no state, and they see each other through [`Op::AttendAll`].

use crate::ngrams::Hashing;
use crate::positions::Axes;
use crate::rope::Rope;
use crate::shape::{Activation, DeltaHeads, Gating, Heads, IndexHeads};

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// In order. Node `n` yields `Value(n)`.
    pub nodes: Vec<Node>,
    /// A decoder's.
    pub head: Option<Head>,
    /// A tower's results. An image's rows of each are added to the decoder's inlet of the same number.
    pub outlets: Vec<Value>,
    pub inlets: Vec<Value>,
    pub rotaries: Vec<Rotary>,
    pub hashings: Vec<Hashing>,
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
    /// The table's row for each token, and zeros for a row of an image.
    Embed(WeightId),
    /// The table's row for each head of a hashing, one after another. The number is an index into [`Program::hashings`].
    Lookup(WeightId, usize),
    /// A row for each token, which comes with the pass.
    Given,
    /// The rows of a square table, stretched bilinearly over the patches.
    Stretch(WeightId),
    Norm(Value, Norm),
    /// The same after each run's mean is taken away, and then a bias is added. A run may take in several rows.
    LayerNorm(Value, Norm, WeightId),
    /// A matrix that is `n` times as wide as the input takes `n` rows together, and each gets its part of the result.
    Linear(Value, Linear),
    /// Turns each head by its token's position. The number is an index into [`Program::rotaries`].
    Rotate(Value, usize),
    Attend(Attention),
    /// Attention from the queries to all of the pass's keys and values, with scores over √(head size).
    AttendAll([Value; 3], Heads),
    Index(Index),
    Convolve(Value, Convolution),
    /// The mean of this token's row and the few before it, which the recurrent state of this number holds.
    Average(Value, usize),
    Delta(DeltaRule),
    Activate(Value, Activation),
    /// Each channel of the right side scales an equal run of the left side's.
    Multiply(Value, Value),
    Add(Value, Value),
    Select(Value, Channels),
    /// The left side's channels, then the right side's.
    Join(Value, Value),
    /// Copies of the row, as many as fill the result.
    Repeat(Value),
    /// Adds together the runs that are each as wide as the result.
    Fold(Value),
    /// The sum of each run, of which there are as many as the result has channels.
    Total(Value),
    /// Chooses experts. A row of the result is a pair for each choice: the expert, and its weight.
    Route(Value, Router),
    /// The weighted sum of the chosen experts' gated feed-forwards.
    Experts {
        input: Value,
        choices: Value,
        experts: Experts,
    },
}

/// RMS norm of each run of channels: a whole row, a head or a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// As long as a run, or as the row.
    pub weight: WeightId,
    pub run: usize,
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
    pub focus: Focus,
}

/// How attention departs from a softmax over every token that it sees.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Focus {
    /// A score for each query head, which joins the softmax unscaled and has no value.
    pub sinks: Option<WeightId>,
    /// The result of an [`Index`]. A token then sees only the groups that were chosen, and the unfinished one.
    pub chosen: Option<(Value, IndexHeads)>,
}

/// Chooses groups of tokens for attention. The key of each token that ends a group is stored as the group's. A group
/// scores Σ max(0, query · key) over the heads, and on a tie the earlier one wins.
///
/// A row of the result has the numbers of the best groups, in rising order. It means nothing for a token that
/// [`IndexHeads::sees_all`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Index {
    pub queries: Value,
    pub keys: Value,
    pub heads: IndexHeads,
    /// Which of a sequence's stores of index keys, counting from 0.
    pub store: usize,
}

/// Each channel by itself, over this token and the few before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    /// `[channels, taps]`. The last tap is the current token's.
    pub weight: WeightId,
    /// The tokens from one tap to the next.
    pub dilation: usize,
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
    pub bias: Option<WeightId>,
    pub active: usize,
    /// The chosen weights are scaled to sum to one.
    pub normalize: bool,
}

/// Three stacks of matrices. An expert computes `down(gating(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
    /// In the same order. Each is `[experts, rows]`.
    pub biases: Option<[WeightId; 3]>,
    pub gating: Gating,
}

/// The logits are `weight × norm(input)`. They are apart from the nodes, since only some tokens need them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    pub input: Value,
    pub norm: Option<Norm>,
    pub weight: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    pub rope: Rope,
    pub axes: Axes,
    pub head_dim: usize,
    /// The channels at the start of each head that are turned. The others pass as they are.
    pub turned: usize,
    /// A head is turned as the token so many places back would be.
    pub lag: usize,
    /// For [`crate::RopeScaling::Stored`].
    pub divisors: Option<WeightId>,
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(_) | Self::Lookup(..) | Self::Given | Self::Stretch(_) => vec![],
            Self::LayerNorm(input, ..) => vec![input],
            Self::AttendAll(inputs, _) => inputs.into(),
            Self::Norm(input, _) | Self::Linear(input, _) | Self::Rotate(input, _) => vec![input],
            Self::Activate(input, _) | Self::Route(input, _) => vec![input],
            Self::Convolve(input, _) | Self::Average(input, _) | Self::Select(input, _) => vec![input],
            Self::Repeat(input) | Self::Fold(input) | Self::Total(input) => vec![input],
            Self::Multiply(left, right) | Self::Add(left, right) | Self::Join(left, right) => vec![left, right],
            Self::Delta(rule) => vec![rule.mixed, rule.strengths, rule.steps],
            Self::Attend(Attention { queries, keys, values, focus, .. }) => {
                [queries, keys, values].into_iter().chain(focus.chosen.map(|(groups, _)| groups)).collect()
            }
            Self::Index(index) => vec![index.queries, index.keys],
            Self::Experts { input, choices, .. } => vec![input, choices],
        }
    }

    pub fn weights(&self) -> Vec<WeightId> {
        match *self {
            Self::Embed(table) | Self::Lookup(table, _) | Self::Stretch(table) => vec![table],
            Self::LayerNorm(_, norm, bias) => vec![norm.weight, bias],
            Self::Norm(_, norm) => vec![norm.weight],
            Self::Linear(_, linear) => [linear.weight].into_iter().chain(linear.bias).collect(),
            Self::Route(_, router) => [router.weight].into_iter().chain(router.bias).collect(),
            Self::Experts { experts: Experts { gate, up, down, biases, .. }, .. } => {
                [gate, up, down].into_iter().chain(biases.into_iter().flatten()).collect()
            }
            Self::Attend(attention) => attention.focus.sinks.into_iter().collect(),
            Self::Convolve(_, convolution) => vec![convolution.weight],
            Self::Delta(rule) => vec![rule.step_bias, rule.decay],
            Self::Rotate(..)
            | Self::AttendAll(..)
            | Self::Index(_)
            | Self::Average(..)
            | Self::Activate(..)
            | Self::Multiply(..)
            | Self::Add(..) => vec![],
            Self::Given | Self::Select(..) | Self::Join(..) | Self::Repeat(_) | Self::Fold(_) | Self::Total(_) => {
                vec![]
            }
        }
    }
}

impl Program {
    pub fn head(&self) -> Head {
        self.head.expect("only a decoder is asked for logits")
    }

    /// The values that are needed after the last operation.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        self.head.map(|head| head.input).into_iter().chain(self.outlets.iter().copied())
    }

    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    pub fn width(&self, value: Value) -> usize {
        self.node(value).width
    }
}
