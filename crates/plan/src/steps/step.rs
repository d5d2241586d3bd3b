//! One step: what it computes, and what it needs to do so.

use std::ops::Range;

use tare_models::{Attention, Description, Experts, Linear, Norm, Op, Router, Value, WeightId};

/// Words of a token's row. In a pass of `n` tokens, the value's rows lie together from word `start × n` of the buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub start: usize,
    pub width: usize,
}

impl Place {
    pub(super) fn words(self) -> Range<usize> {
        self.start..self.start + self.width
    }
}

#[derive(Clone, Debug)]
pub struct Step {
    pub work: Work,
    /// The operations that it stands for, by what each yields, in the program's order.
    pub ops: Vec<Value>,
    pub layer: Option<usize>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The values that later steps or the head still need once this one is done.
    pub live: Vec<Value>,
    /// Where a feed-forward keeps its inner activations.
    pub inner: Place,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// Three products of one normed input.
    Project { input: Value, norm: Norm, products: [Linear; 3] },
    /// Attention, after its queries and keys are turned. It spoils the keys.
    Attend(Attention, Rotation),
    /// `residual + linear(input)`.
    Output { residual: Value, input: Value, linear: Linear },
    /// `residual + down(silu(gate(x)) × up(x))`, where `x` is the normed residual.
    Gated { residual: Value, norm: Norm, weights: Gated },
    /// The same with experts that a router chooses.
    Routed { residual: Value, norm: Norm, router: Router, experts: Experts },
    /// An operation that no fusion covers.
    Single(Op),
}

/// What is done to each head of the queries and of the keys before attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotation {
    /// The queries' and the keys', with one epsilon.
    pub norms: Option<[Norm; 2]>,
    /// An index into the program's rotaries.
    pub rotary: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gated {
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
}

/// Matrices that multiply one input, of which a token has `copies`.
pub struct Product {
    pub weights: Vec<WeightId>,
    pub copies: usize,
}

impl Work {
    /// As a profile lists them, in order.
    #[rustfmt::skip]
    pub const NAMES: [&str; 15] = [
        "embed", "project", "attend", "output", "feed-forward", "experts", "unfused norm", "unfused linear",
        "unfused rotate", "unfused attend", "unfused activate", "unfused multiply", "unfused add", "unfused route",
        "unfused experts",
    ];

    /// Its place in [`Self::NAMES`].
    pub fn kind(&self) -> usize {
        match self {
            Self::Single(Op::Embed(_)) => 0,
            Self::Project { .. } => 1,
            Self::Attend(..) => 2,
            Self::Output { .. } => 3,
            Self::Gated { .. } => 4,
            Self::Routed { .. } => 5,
            Self::Single(Op::Norm(..)) => 6,
            Self::Single(Op::Linear(..)) => 7,
            Self::Single(Op::Rotate(..)) => 8,
            Self::Single(Op::Attend(_)) => 9,
            Self::Single(Op::Activate(_)) => 10,
            Self::Single(Op::Multiply(..)) => 11,
            Self::Single(Op::Add(..)) => 12,
            Self::Single(Op::Route(..)) => 13,
            Self::Single(Op::Experts { .. }) => 14,
        }
    }

    /// The input that the result is worked out on top of. It has the result's place if no later step needs it, and is
    /// otherwise copied there first.
    pub fn overwritten(&self) -> Option<Value> {
        match *self {
            Self::Attend(attention, _) | Self::Single(Op::Attend(attention)) => Some(attention.queries),
            Self::Output { residual, .. } | Self::Gated { residual, .. } | Self::Routed { residual, .. } => {
                Some(residual)
            }
            Self::Single(Op::Norm(input, _) | Op::Rotate(input, _) | Op::Activate(input)) => Some(input),
            Self::Single(Op::Multiply(left, _) | Op::Add(left, _)) => Some(left),
            Self::Project { .. } | Self::Single(Op::Embed(_) | Op::Linear(..) | Op::Route(..) | Op::Experts { .. }) => {
                None
            }
        }
    }

    /// Whether it reads `value` while it overwrites its result, as `x × x` does.
    pub(super) fn reads_beside(&self, value: Value) -> bool {
        match *self {
            Self::Attend(attention, _) | Self::Single(Op::Attend(attention)) => {
                attention.keys == value || attention.values == value
            }
            Self::Output { input, .. } | Self::Single(Op::Multiply(_, input) | Op::Add(_, input)) => input == value,
            _ => false,
        }
    }
}

impl Step {
    pub fn attention(&self) -> Option<Attention> {
        match self.work {
            Work::Attend(attention, _) | Work::Single(Op::Attend(attention)) => Some(attention),
            _ => None,
        }
    }

    /// How many experts there are, and how many a token takes, if it chooses or runs any.
    pub fn routing(&self, model: &Description) -> Option<(usize, usize)> {
        match self.work {
            Work::Routed { router, .. } | Work::Single(Op::Route(_, router)) => {
                Some((model.weight(router.weight).rows(), router.active))
            }
            Work::Single(Op::Experts { choices, experts, .. }) => {
                Some((model.weight(experts.gate).experts()?, model.program.as_ref()?.width(choices) / 2))
            }
            _ => None,
        }
    }

    /// Its matrix products, in order.
    pub fn products(&self, model: &Description) -> Vec<Product> {
        let once = |weights: &[WeightId]| Product { weights: weights.into(), copies: 1 };
        let active = self.routing(model).map_or(1, |(_, active)| active);
        let chosen = |weight| Product { weights: vec![weight], copies: active };
        match self.work {
            Work::Project { products, .. } => vec![once(&products.map(|linear| linear.weight))],
            Work::Output { linear, .. } | Work::Single(Op::Linear(_, linear)) => vec![once(&[linear.weight])],
            Work::Gated { weights, .. } => vec![once(&[weights.gate, weights.up]), once(&[weights.down])],
            Work::Routed { router, experts, .. } => {
                vec![once(&[router.weight, experts.gate, experts.up]), chosen(experts.down)]
            }
            Work::Single(Op::Route(_, router)) => vec![once(&[router.weight])],
            Work::Single(Op::Experts { experts, .. }) => vec![once(&[experts.gate, experts.up]), chosen(experts.down)],
            Work::Attend(..) | Work::Single(_) => Vec::new(),
        }
    }

    /// A token's inner activations: the input of the second of two products.
    pub(super) fn inner_words(&self, model: &Description) -> usize {
        let words = |product: &Product| product.copies * model.weight(product.weights[0]).columns();
        self.products(model).get(1).map_or(0, words)
    }
}
