//! Finds the runs of operations that one kernel does.
//!
//! Each fusion starts from one operation, its *anchor*, and takes in neighbours whose results no one else needs. The
//! step stands where its anchor stood.

use tare_models::{Activation, Attention, DeltaRule, Description, Linear, Norm, Op, Program, Value, WeightId};

use super::step::{Gated, Place, Projections, Rotation, Shared, Step, Work};

/// Each makes the [`Work`] of the same name, but for `Streams`, which makes two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    Project,
    Attend,
    Delta,
    Gated,
    Routed,
    Output,
    Streams,
}

impl Fusion {
    /// Where two could take the same operation, the earlier does.
    pub const ALL: [Self; 7] =
        [Self::Gated, Self::Routed, Self::Project, Self::Attend, Self::Delta, Self::Output, Self::Streams];
}

struct Graph<'a> {
    model: &'a Description,
    program: &'a Program,
    /// The operations that read each value, once for each time. The head, or whoever takes an outlet, is `None`.
    readers: Vec<Vec<Option<Value>>>,
}

/// A fused step's work, and its operations other than the anchor.
type Found = (Work, Vec<Value>);

pub(super) fn fuse(model: &Description, program: &Program, fusions: &[Fusion]) -> Vec<Step> {
    let graph = Graph::new(model, program);
    let count = program.nodes.len();
    let mut steps: Vec<Option<Step>> = vec![None; count];
    let mut is_taken = vec![false; count];
    for &fusion in fusions {
        for anchor in (0..count).map(Value) {
            let Some((work, mut ops)) = graph.find(fusion, anchor) else { continue };
            ops.push(anchor);
            if !ops.iter().any(|op| is_taken[op.0]) {
                ops.iter().for_each(|op| is_taken[op.0] = true);
                steps[anchor.0] = Some(graph.step(work, ops));
            }
        }
    }
    for single in (0..count).filter(|&index| !is_taken[index]).map(Value) {
        steps[single.0] = Some(graph.step(Work::Single(graph.op(single)), vec![single]));
    }
    steps.into_iter().flatten().collect()
}

impl<'a> Graph<'a> {
    fn new(model: &'a Description, program: &'a Program) -> Self {
        let mut readers = vec![Vec::new(); program.nodes.len()];
        for (index, node) in program.nodes.iter().enumerate() {
            node.op.inputs().iter().for_each(|input| readers[input.0].push(Some(Value(index))));
        }
        program.results().for_each(|result| readers[result.0].push(None));
        Self { model, program, readers }
    }

    fn op(&self, value: Value) -> Op {
        self.program.node(value).op
    }

    /// The operation behind a value, if the value is read exactly `times` times.
    fn read(&self, value: Value, times: usize) -> Option<Op> {
        (self.readers[value.0].len() == times).then(|| self.op(value))
    }

    fn step(&self, work: Work, mut ops: Vec<Value>) -> Step {
        ops.sort_by_key(|op| op.0);
        let inputs = ops.iter().flat_map(|&op| self.op(op).inputs()).filter(|input| !ops.contains(input)).collect();
        let is_inside = |reader: &Option<Value>| reader.is_some_and(|reader| ops.contains(&reader));
        let leaves = |op: &Value| self.readers[op.0].is_empty() || !self.readers[op.0].iter().all(is_inside);
        let outputs = ops.iter().copied().filter(leaves).collect();
        let layer = self.program.node(ops[0]).layer;
        let mut step = Step { work, ops, layer, inputs, outputs, live: Vec::new(), inner: Place::default() };
        step.inner.width = step.inner_words(self.model);
        step
    }

    fn find(&self, fusion: Fusion, anchor: Value) -> Option<Found> {
        match (fusion, self.op(anchor)) {
            (Fusion::Project, Op::Norm(input, norm)) => self.project(anchor, input, norm),
            (Fusion::Project, Op::Linear(input, _)) => self.project_plain(anchor, input),
            (Fusion::Attend, Op::Attend(attention)) => self.attend(attention),
            (Fusion::Delta, Op::Multiply(normed, activated)) => self.delta(normed, activated),
            (Fusion::Gated, Op::Add(residual, change)) => self.gated(residual, change),
            (Fusion::Routed, Op::Add(residual, change)) => self.routed(residual, change),
            (Fusion::Output, Op::Add(residual, change)) => match self.read(change, 1)? {
                Op::Linear(input, linear) => Some((Work::Output { residual, input, linear }, vec![change])),
                _ => None,
            },
            (Fusion::Streams, Op::Activate(folded, Activation::Times(factor))) => self.blend(folded, factor),
            (Fusion::Streams, Op::Add(streams, scaled)) => self.spread(streams, scaled),
            _ => None,
        }
    }

    fn spans(&self, norm: Norm, width: usize) -> bool {
        norm.run == width && self.model.weight(norm.weight).columns() == width
    }

    fn project(&self, normed: Value, input: Value, norm: Norm) -> Option<Found> {
        let readers: Vec<Value> = self.readers[normed.0].iter().copied().collect::<Option<_>>()?;
        let linear = |&value| if let Op::Linear(_, linear) = self.op(value) { Some(linear) } else { None };
        let products = Projections::new(&readers.iter().map(linear).collect::<Option<Vec<_>>>()?)?;
        let work = Work::Project { input, norm: Some(norm), products };
        self.spans(norm, self.program.width(input)).then_some((work, readers))
    }

    /// The products of `input` that follow one another from `first` on.
    fn project_plain(&self, first: Value, input: Value) -> Option<Found> {
        let linears = self.program.nodes[first.0..].iter().map_while(|node| match node.op {
            Op::Linear(own, linear) if own == input => Some(linear),
            _ => None,
        });
        let products = Projections::new(&Vec::from_iter(linears))?;
        let others = (first.0 + 1..first.0 + products.all().len()).map(Value).collect();
        Some((Work::Project { input, norm: None, products }, others))
    }

    fn blend(&self, folded: Value, factor: f32) -> Option<Found> {
        let Op::Fold(gated) = self.read(folded, 1)? else { return None };
        let Op::Multiply(activated, streams) = self.read(gated, 1)? else { return None };
        let gates = self.activated(activated, Activation::Sigmoid)?;
        let suits = gates != streams && self.program.width(gates) == self.program.width(streams);
        suits.then(|| (Work::Blend { gates, streams, factor }, vec![activated, gated, folded]))
    }

    fn spread(&self, streams: Value, scaled: Value) -> Option<Found> {
        let Op::Multiply(repeated, shares) = self.read(scaled, 1)? else { return None };
        let Op::Repeat(change) = self.read(repeated, 1)? else { return None };
        let [all, one, count] = [streams, change, shares].map(|value| self.program.width(value));
        (all == one * count && streams != change)
            .then(|| (Work::Spread { streams, change, shares }, vec![repeated, scaled]))
    }

    fn attend(&self, attention: Attention) -> Option<Found> {
        let Op::Rotate(queries, rotary) = self.read(attention.queries, 1)? else { return None };
        let Op::Rotate(keys, key_rotary) = self.read(attention.keys, 1)? else { return None };
        let head_dim = attention.heads.key_dim;
        let mut ops = vec![attention.queries, attention.keys];
        let (queries, keys, norms) = match (self.read(queries, 1), self.read(keys, 1)) {
            (Some(Op::Norm(raw_queries, of_queries)), Some(Op::Norm(raw_keys, of_keys)))
                if of_queries.eps == of_keys.eps
                    && self.spans(of_queries, head_dim)
                    && self.spans(of_keys, head_dim) =>
            {
                ops.extend([queries, keys]);
                (raw_queries, raw_keys, Some([of_queries, of_keys]))
            }
            _ => (queries, keys, None),
        };
        // The keys are turned where they lie, so nothing else may need them.
        self.read(keys, 1)?;
        let work = Work::Attend(Attention { queries, keys, ..attention }, Rotation { norms, rotary });
        (rotary == key_rotary && self.program.rotaries[rotary].head_dim == head_dim).then_some((work, ops))
    }

    /// The input of an activation that has one reader.
    fn activated(&self, value: Value, wanted: Activation) -> Option<Value> {
        let Op::Activate(input, activation) = self.read(value, 1)? else { return None };
        (activation == wanted).then_some(input)
    }

    fn delta(&self, normed: Value, activated: Value) -> Option<Found> {
        let Op::Activate(gates, gate @ (Activation::Silu | Activation::Sigmoid)) = self.read(activated, 1)? else {
            return None;
        };
        let Op::Norm(result, norm) = self.read(normed, 1)? else { return None };
        let Op::Delta(rule) = self.read(result, 1)? else { return None };
        let convolved = self.activated(rule.mixed, Activation::Silu)?;
        let Op::Convolve(mixed, convolution) = self.read(convolved, 1)? else { return None };
        // Both are overwritten where they lie, so nothing else may need them.
        self.read(mixed, 1).and(self.read(gates, 1))?;
        let work = Work::Delta { convolution, rule: DeltaRule { mixed, ..rule }, norm, gates, gate };
        let suits = self.spans(norm, rule.heads.value_dim) && self.program.width(gates) == rule.heads.value_width();
        suits.then(|| (work, vec![convolved, rule.mixed, result, normed, activated]))
    }

    /// The norm by which `normed` comes from `residual`, if it has just so many readers.
    fn feed_forward_norm(&self, normed: Value, residual: Value, readers: usize) -> Option<Norm> {
        let Op::Norm(input, norm) = self.read(normed, readers)? else { return None };
        (input == residual && self.spans(norm, self.program.width(input))).then_some(norm)
    }

    /// The input and the matrix of a product that has no bias and one reader.
    fn plain_product(&self, value: Value) -> Option<(Value, WeightId)> {
        let Op::Linear(input, Linear { weight, bias: None }) = self.read(value, 1)? else { return None };
        Some((input, weight))
    }

    /// The input, the weights and the operations of the gated feed-forward that yields `result`.
    fn gated_block(&self, result: Value) -> Option<(Value, Gated, Vec<Value>)> {
        let (inner, down) = self.plain_product(result)?;
        let Op::Multiply(activated, raised) = self.read(inner, 1)? else { return None };
        let gating = self.activated(activated, Activation::Silu)?;
        let (input, gate) = self.plain_product(gating)?;
        let (_, up) = self.plain_product(raised).filter(|&(other, _)| other == input)?;
        Some((input, Gated { gate, up, down }, vec![gating, activated, raised, inner, result]))
    }

    fn gated(&self, residual: Value, change: Value) -> Option<Found> {
        let (normed, weights, mut ops) = self.gated_block(change)?;
        let norm = self.feed_forward_norm(normed, residual, 2)?;
        ops.push(normed);
        Some((Work::Gated { residual, norm, weights }, ops))
    }

    fn routed(&self, residual: Value, change: Value) -> Option<Found> {
        let (chosen, beside) = match self.read(change, 1)? {
            Op::Add(chosen, scaled) => (chosen, Some(scaled)),
            _ => (change, None),
        };
        let Op::Experts { input: normed, choices, experts } = self.read(chosen, 1)? else { return None };
        let Op::Route(scored, router) = self.read(choices, 1)? else { return None };
        let mut ops = vec![normed, choices, chosen];
        let mut shared = None;
        if let Some(scaled) = beside {
            shared = Some(self.shared_expert(scaled, normed, &mut ops)?);
            ops.push(change);
        }
        // A shared expert reads it for its gate, its up and its scale.
        let readers = if shared.is_some() { 5 } else { 2 };
        let norm = self.feed_forward_norm(normed, residual, readers).filter(|_| scored == normed)?;
        Some((Work::Routed { residual, norm, router, experts, shared }, ops))
    }

    /// Adds its operations to `ops`.
    fn shared_expert(&self, scaled: Value, normed: Value, ops: &mut Vec<Value>) -> Option<Shared> {
        let Op::Multiply(result, share) = self.read(scaled, 1)? else { return None };
        let (input, weights, own) = self.gated_block(result)?;
        let score = self.activated(share, Activation::Sigmoid)?;
        let (scored, scale) = self.plain_product(score)?;
        ops.extend(own.into_iter().chain([score, share, scaled]));
        (input == normed && scored == normed && self.program.width(score) == 1).then_some(Shared { weights, scale })
    }
}
