//! One step: what it computes, and what it needs to do so.

use std::ops::Range;

use tare_cpu::attention::padded_head;
use tare_models::{
    Activation, Attention, Convolution, DeltaRule, Description, Experts, Linear, Norm, Op, Router, Value, WeightId,
};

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
    /// From two to four products of one input, after a norm if it has one.
    Project { input: Value, norm: Option<Norm>, products: Projections },
    /// Attention, after its queries and keys are turned. It spoils the keys.
    Attend(Attention, Rotation),
    /// `norm(rule(silu(convolve(mixed)))) × gate(gates)`, where the rule names `mixed`, which it spoils. The gate is a SiLU
    /// or a sigmoid.
    Delta { convolution: Convolution, rule: DeltaRule, norm: Norm, gates: Value, gate: Activation },
    /// `residual + linear(input)`.
    Output { residual: Value, input: Value, linear: Linear },
    /// `residual + down(silu(gate(x)) × up(x))`, where `x` is the normed residual.
    Gated { residual: Value, norm: Norm, weights: Gated },
    /// The same with experts that a router chooses.
    Routed { residual: Value, norm: Norm, router: Router, experts: Experts, shared: Option<Shared> },
    /// `factor × fold(sigmoid(gates) × streams)`.
    Blend { gates: Value, streams: Value, factor: f32 },
    /// `streams + repeat(change) × shares`.
    Spread { streams: Value, change: Value, shares: Value },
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

/// An expert that every token takes beside its chosen ones, times `sigmoid(scale · x)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shared {
    pub weights: Gated,
    pub scale: WeightId,
}

/// In the order of the step's outputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Projections {
    Two([Linear; 2]),
    Three([Linear; 3]),
    Four([Linear; 4]),
}

impl Projections {
    pub(super) fn new(products: &[Linear]) -> Option<Self> {
        match *products {
            [a, b] => Some(Self::Two([a, b])),
            [a, b, c] => Some(Self::Three([a, b, c])),
            [a, b, c, d] => Some(Self::Four([a, b, c, d])),
            _ => None,
        }
    }

    pub fn all(&self) -> &[Linear] {
        match self {
            Self::Two(products) => products,
            Self::Three(products) => products,
            Self::Four(products) => products,
        }
    }
}

/// Matrices that multiply one input, of which a token has `copies`.
pub struct Product {
    pub weights: Vec<WeightId>,
    pub copies: usize,
}

impl Work {
    /// As a profile lists them, in order.
    #[rustfmt::skip]
    pub const NAMES: [&str; 27] = [
        "embed", "project", "attend", "delta rule", "output", "feed-forward", "experts", "unfused norm",
        "unfused linear", "unfused rotate", "unfused attend", "unfused convolve", "unfused delta rule",
        "unfused activate", "unfused multiply", "unfused add", "unfused select", "unfused join", "unfused route",
        "unfused experts", "unfused average", "unfused repeat", "unfused sum", "lookup", "index", "streams",
        "attend to all",
    ];

    /// Its place in [`Self::NAMES`].
    pub fn kind(&self) -> usize {
        match self {
            Self::Single(Op::Embed(_) | Op::Given | Op::Stretch(_)) => 0,
            Self::Project { .. } => 1,
            Self::Attend(..) => 2,
            Self::Delta { .. } => 3,
            Self::Output { .. } => 4,
            Self::Gated { .. } => 5,
            Self::Routed { .. } => 6,
            Self::Single(Op::Norm(..) | Op::LayerNorm(..)) => 7,
            Self::Single(Op::Linear(..)) => 8,
            Self::Single(Op::Rotate(..)) => 9,
            Self::Single(Op::Attend(_)) => 10,
            Self::Single(Op::Convolve(..)) => 11,
            Self::Single(Op::Delta(_)) => 12,
            Self::Single(Op::Activate(..)) => 13,
            Self::Single(Op::Multiply(..)) => 14,
            Self::Single(Op::Add(..)) => 15,
            Self::Single(Op::Select(..)) => 16,
            Self::Single(Op::Join(..)) => 17,
            Self::Single(Op::Route(..)) => 18,
            Self::Single(Op::Experts { .. }) => 19,
            Self::Single(Op::Average(..)) => 20,
            Self::Single(Op::Repeat(_)) => 21,
            Self::Single(Op::Fold(_) | Op::Total(_)) => 22,
            Self::Single(Op::Lookup(..)) => 23,
            Self::Single(Op::Index(_)) => 24,
            Self::Blend { .. } | Self::Spread { .. } => 25,
            Self::Single(Op::AttendAll(..)) => 26,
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
            Self::Delta { gates, .. } => Some(gates),
            Self::Spread { streams, .. } => Some(streams),
            Self::Single(Op::Rotate(input, _) | Op::Activate(input, _)) => Some(input),
            Self::Single(Op::Convolve(input, _)) => Some(input),
            Self::Single(Op::Multiply(left, _) | Op::Add(left, _)) => Some(left),
            Self::Single(Op::AttendAll([queries, ..], _)) => Some(queries),
            Self::Project { .. } | Self::Blend { .. } | Self::Single(Op::Stretch(_) | Op::LayerNorm(..)) => None,
            Self::Single(Op::Embed(_) | Op::Linear(..) | Op::Route(..) | Op::Experts { .. }) => None,
            Self::Single(Op::Given | Op::Delta(_) | Op::Select(..) | Op::Join(..) | Op::Norm(..)) => None,
            Self::Single(
                Op::Lookup(..) | Op::Index(_) | Op::Average(..) | Op::Repeat(_) | Op::Fold(_) | Op::Total(_),
            ) => None,
        }
    }

    /// Whether it takes rows of a table, which is in main memory or on disk wherever the rest of the model is.
    pub fn reads_a_table(&self) -> bool {
        matches!(self, Self::Single(Op::Embed(_) | Op::Lookup(..)))
    }

    /// Whether it reads `value` while it overwrites its result, as `x × x` does.
    pub(super) fn reads_beside(&self, value: Value) -> bool {
        match *self {
            Self::Attend(attention, _) | Self::Single(Op::Attend(attention)) => {
                attention.keys == value || attention.values == value
            }
            Self::Single(Op::AttendAll([_, keys, values], _)) => keys == value || values == value,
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

    pub fn delta_rule(&self) -> Option<DeltaRule> {
        match self.work {
            Work::Delta { rule, .. } | Work::Single(Op::Delta(rule)) => Some(rule),
            _ => None,
        }
    }

    pub fn convolution(&self) -> Option<Convolution> {
        match self.work {
            Work::Delta { convolution, .. } | Work::Single(Op::Convolve(_, convolution)) => Some(convolution),
            _ => None,
        }
    }

    pub fn has_recurrent_state(&self) -> bool {
        self.delta_rule().is_some()
            || self.convolution().is_some()
            || matches!(self.work, Work::Single(Op::Average(..)))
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

    /// The experts that it multiplies.
    pub fn experts(&self) -> Option<Experts> {
        match self.work {
            Work::Routed { experts, .. } | Work::Single(Op::Experts { experts, .. }) => Some(experts),
            _ => None,
        }
    }

    /// Its matrix products, in order.
    pub fn products(&self, model: &Description) -> Vec<Product> {
        let once = |weights: &[WeightId]| Product { weights: weights.into(), copies: 1 };
        let active = self.routing(model).map_or(1, |(_, active)| active);
        let chosen = |weight| Product { weights: vec![weight], copies: active };
        match self.work {
            Work::Project { products, .. } => {
                vec![once(&Vec::from_iter(products.all().iter().map(|linear| linear.weight)))]
            }
            Work::Output { linear, .. } | Work::Single(Op::Linear(_, linear)) => vec![once(&[linear.weight])],
            Work::Gated { weights, .. } => vec![once(&[weights.gate, weights.up]), once(&[weights.down])],
            Work::Routed { router, experts, shared: None, .. } => {
                vec![once(&[router.weight, experts.gate, experts.up]), chosen(experts.down)]
            }
            Work::Routed { router, experts, shared: Some(Shared { weights, scale }), .. } => {
                let first = once(&[router.weight, experts.gate, experts.up, scale, weights.gate, weights.up]);
                vec![first, chosen(experts.down), once(&[weights.down])]
            }
            Work::Single(Op::Route(_, router)) => vec![once(&[router.weight])],
            Work::Single(Op::Experts { experts, .. }) => vec![once(&[experts.gate, experts.up]), chosen(experts.down)],
            Work::Attend(..) | Work::Delta { .. } | Work::Blend { .. } | Work::Spread { .. } | Work::Single(_) => {
                Vec::new()
            }
        }
    }

    /// A token's inner activations: the inputs of the products after the first, and a shared expert's scale. For attention to
    /// all, they are its heads in the form that the kernel reads: the queries in f32, and the keys and values in f16.
    pub(super) fn inner_words(&self, model: &Description) -> usize {
        if let Work::Single(Op::AttendAll(_, heads)) = self.work {
            return 2 * heads.queries * padded_head(heads.key_dim);
        }
        let words = |product: &Product| product.copies * model.weight(product.weights[0]).columns();
        let has_scale = matches!(self.work, Work::Routed { shared: Some(_), .. });
        self.products(model).iter().skip(1).map(words).sum::<usize>() + usize::from(has_scale)
    }
}
