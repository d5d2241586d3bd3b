//! The pen with which a family writes its program. Each call declares the weights and the state that it uses.

mod for_images;

use std::cell::RefCell;

use tare_quant::pages::PAGE_TOKENS;

use crate::names::{self, Name, bias_of};
use crate::ngrams::{Hashing, Ngrams};
use crate::program::{
    Attention, Channels, Convolution, DeltaRule, Experts, Focus, Head, Index, Linear, Node, Norm, Op, Rotary, Router,
    Value, WeightId,
};
use crate::rope::RopeScaling;
use crate::shape::{Activation, DeltaHeads, Heads, IndexHeads, Layer, Mixer, Shape};
use crate::state::{Memory, State};
use crate::weight::{Change, Interleaving, Merged, Weight};

/// Its methods take `&self`, so that calls nest as the formulas do.
pub struct Writer<'a> {
    pub shape: &'a Shape,
    layer: Option<usize>,
    norms: Change,
    page: &'a RefCell<Page>,
}

/// What has been written.
#[derive(Default)]
pub(crate) struct Page {
    pub weights: Vec<Weight>,
    pub states: Vec<State>,
    pub nodes: Vec<Node>,
    pub rotaries: Vec<Rotary>,
    pub hashings: Vec<Hashing>,
    /// A family that is only counted writes none.
    pub head: Option<Head>,
    pub outlets: Vec<Value>,
    pub inlets: Vec<Value>,
    pub obstacles: Vec<String>,
}

impl Page {
    pub fn written_by(write: fn(&Writer), shape: &Shape) -> Self {
        let page = RefCell::default();
        write(&Writer { shape, layer: None, norms: Change::Same, page: &page });
        page.into_inner()
    }
}

/// Declarations, which are all that a family needs to be counted.
impl Writer<'_> {
    /// Each layer, with a writer whose names and state are that layer's.
    pub fn layers(&self) -> impl Iterator<Item = (Self, &Layer)> {
        self.shape.layers.iter().enumerate().map(|(index, layer)| (Self { layer: Some(index), ..*self }, layer))
    }

    /// A writer whose norms' weights need `change` when they come from a checkpoint.
    pub fn with_norms(&self, change: Change) -> Self {
        Self { norms: change, ..*self }
    }

    pub fn weight(&self, name: Name, shape: &[usize]) -> WeightId {
        self.declare(name.in_gguf(self.layer), name.in_checkpoint(self.layer), shape)
    }

    /// The bias that goes with the weight `name`.
    pub fn bias(&self, name: Name, shape: &[usize]) -> WeightId {
        self.declare(bias_of(&name.in_gguf(self.layer)), bias_of(&name.in_checkpoint(self.layer)), shape)
    }

    pub fn matrix(&self, name: Name, rows: usize, columns: usize, has_bias: bool) -> Linear {
        Linear { weight: self.weight(name, &[rows, columns]), bias: has_bias.then(|| self.bias(name, &[rows])) }
    }

    /// Says that a checkpoint has a weight as the `place`th of `count` in the layer's tensor `name`.
    pub fn interleave(&self, id: WeightId, name: &'static str, place: u64, count: u64) -> WeightId {
        let name = Name("", name).in_checkpoint(self.layer);
        self.page.borrow_mut().weights[id.0].interleaving =
            Some(Interleaving { name, place, count, is_in_runs: self.shape.has_transposed_experts });
        id
    }

    /// Declares something that a sequence would remember of this layer. An operation declares its own.
    pub fn keep(&self, memory: Memory) {
        self.declare_state(memory, false);
    }

    /// Keeps the model from running. Writing goes on, so that it can still be counted.
    pub fn refuse(&self, cause: impl Into<String>) {
        self.page.borrow_mut().obstacles.push(cause.into());
    }

    /// The states so far that `is_alike` picks.
    fn count_states(&self, is_alike: fn(Memory) -> bool) -> usize {
        self.page.borrow().states.iter().filter(|state| is_alike(state.memory)).count()
    }

    fn changed_weight(&self, name: Name, width: usize, change: Change) -> WeightId {
        let id = self.weight(name, &[width]);
        self.page.borrow_mut().weights[id.0].from_checkpoint = change;
        id
    }

    fn declare_state(&self, memory: Memory, is_used: bool) {
        self.page.borrow_mut().states.push(State { layer: self.layer.unwrap_or(0), memory, is_used });
    }

    fn declare(&self, name: String, in_checkpoint: String, shape: &[usize]) -> WeightId {
        let shape = shape.iter().map(|&side| side as u64).collect();
        let weights = &mut self.page.borrow_mut().weights;
        weights.push(Weight::new(name, in_checkpoint, shape));
        WeightId(weights.len() - 1)
    }
}

/// Operations. [`Op`] says what each computes.
impl Writer<'_> {
    pub fn embed(&self) -> Value {
        if self.shape.vocab == 0 {
            self.refuse("tensor `token_embd.weight` is missing");
        }
        let table = self.weight(names::EMBEDDING, &[self.shape.vocab, self.shape.hidden]);
        self.inlet(self.push(Op::Embed(table), self.shape.hidden))
    }

    pub fn lookup(&self, ngrams: &Ngrams) -> Value {
        let Ngrams { hashing, rows, row_width, .. } = ngrams;
        if hashing.heads.iter().any(|head| head.is_empty() || head.end > *rows as u64) {
            self.refuse(format!("a head of its n-gram hash has no rows, or some beyond the table's {rows}"));
        }
        let number = self.page.borrow().hashings.len();
        self.page.borrow_mut().hashings.push(hashing.clone());
        let name = names::NGRAM_TABLE.in_gguf(self.layer.filter(|_| number > 0));
        let table = self.declare(name, names::NGRAM_TABLE.in_checkpoint(self.layer), &[*rows, *row_width]);
        self.push(Op::Lookup(table, number), hashing.heads.len() * row_width)
    }

    pub fn given(&self, width: usize) -> Value {
        self.push(Op::Given, width)
    }

    pub fn norm(&self, input: Value, name: Name) -> Value {
        self.norm_heads(input, name, self.width(input))
    }

    pub fn norm_heads(&self, input: Value, name: Name, head_dim: usize) -> Value {
        self.push(Op::Norm(input, self.norm_of(name, head_dim)), self.width(input))
    }

    /// Each run of so many channels by itself, and with weights of its own.
    pub fn norm_runs(&self, input: Value, name: Name, run: usize) -> Value {
        self.push(Op::Norm(input, Norm { run, ..self.norm_of(name, self.width(input)) }), self.width(input))
    }

    pub fn linear(&self, input: Value, name: Name, rows: usize, has_bias: bool) -> Value {
        self.push(Op::Linear(input, self.matrix(name, rows, self.width(input), has_bias)), rows)
    }

    /// Products of one input, each with its name and rows. A file may keep their matrices as one tensor, `merged`, and
    /// their biases as its bias.
    pub fn linears<const N: usize>(
        &self,
        input: Value,
        parts: [(Name, usize); N],
        merged: Name,
        has_bias: bool,
    ) -> [Value; N] {
        let all_rows = parts.iter().map(|&(_, rows)| rows as u64).sum();
        let mut first_row = 0;
        parts.map(|(name, rows)| {
            let linear = self.matrix(name, rows, self.width(input), has_bias);
            let in_checkpoint = merged.in_checkpoint(self.layer);
            let place = Merged { name: merged.in_gguf(self.layer), in_checkpoint, first_row, all_rows };
            if let Some(bias) = linear.bias {
                let name = bias_of(&place.name);
                let in_checkpoint = bias_of(&place.in_checkpoint);
                self.page.borrow_mut().weights[bias.0].merged = Some(Merged { name, in_checkpoint, ..place });
            }
            self.page.borrow_mut().weights[linear.weight.0].merged = Some(place);
            first_row += rows as u64;
            self.push(Op::Linear(input, linear), rows)
        })
    }

    /// By the model's RoPE.
    pub fn rotate(&self, input: Value, head_dim: usize) -> Value {
        self.rotate_back(input, head_dim, 0)
    }

    /// As at the position `lag` tokens back.
    pub fn rotate_back(&self, input: Value, head_dim: usize, lag: usize) -> Value {
        let Some(rope) = self.shape.rope.clone() else {
            self.refuse("RoPE's base (`rope_theta`, or a GGUF's `rope.freq_base`) is missing");
            return input;
        };
        let turned = self.shape.turned_channels.unwrap_or(head_dim);
        if turned != head_dim && !((2..head_dim).contains(&turned) && turned.is_multiple_of(2)) {
            self.refuse(format!("RoPE is to turn {turned} of a head's {head_dim} channels, which is not whole pairs"));
        }
        let rotary = Rotary { rope, axes: self.shape.axes, head_dim, turned, lag, divisors: None };
        let mut page = self.page.borrow_mut();
        let index = page.rotaries.iter().position(|known| *known == rotary).unwrap_or_else(|| {
            page.rotaries.push(rotary);
            page.rotaries.len() - 1
        });
        drop(page);
        self.push(Op::Rotate(input, index), self.width(input))
    }

    /// The geometry of a layer that must be attention.
    pub fn heads(&self, layer: &Layer) -> Heads {
        layer.mixer.heads().unwrap_or_else(|| {
            self.refuse("a layer has another kind of attention than its architecture's");
            Heads { queries: 1, kv: 1, key_dim: 2, value_dim: 2, window: None }
        })
    }

    pub fn attend(&self, queries: Value, keys: Value, values: Value, heads: Heads) -> Value {
        self.attend_with(Focus::default(), [queries, keys, values], heads)
    }

    pub fn attend_with(&self, focus: Focus, [queries, keys, values]: [Value; 3], heads: Heads) -> Value {
        let Heads { key_dim, value_dim, .. } = heads;
        if key_dim != value_dim || !key_dim.is_multiple_of(2) {
            self.refuse(format!("head_dim must be even and the same for keys ({key_dim}) and values ({value_dim})"));
        } else if heads.queries == 0 || !heads.queries.is_multiple_of(heads.kv) {
            self.refuse(format!("{} heads are not a multiple of {} KV heads", heads.queries, heads.kv));
        }
        let cache = self.count_states(|memory| matches!(memory, Memory::KeysAndValues(_)));
        self.declare_state(Memory::KeysAndValues(heads), true);
        self.push(Op::Attend(Attention { queries, keys, values, heads, cache, focus }), heads.output_width())
    }

    pub fn index(&self, queries: Value, keys: Value, heads: IndexHeads) -> Value {
        if heads.group_tokens < 2 || !PAGE_TOKENS.is_multiple_of(heads.group_tokens) {
            self.refuse(format!("an index needs groups of 2, 4, 8 … {PAGE_TOKENS} tokens, not {}", heads.group_tokens));
        }
        let store = self.count_states(|memory| matches!(memory, Memory::IndexKeys(_)));
        self.declare_state(Memory::IndexKeys(heads), true);
        self.push(Op::Index(Index { queries, keys, heads, store }), heads.groups)
    }

    /// Declares the layer's recurrent state, and returns its number for the two operations that keep it.
    pub fn recurrent_state(&self, mixer: Mixer) -> usize {
        self.declare_recurrent(Memory::of(mixer))
    }

    fn declare_recurrent(&self, memory: Memory) -> usize {
        let state = self.count_states(|memory| matches!(memory, Memory::Recurrent(_)));
        self.declare_state(memory, true);
        state
    }

    /// A Gated DeltaNet's, in its recurrent state.
    pub fn convolve(&self, input: Value, taps: usize, state: usize) -> Value {
        self.convolution(input, names::CONVOLUTION, taps, 1, state)
    }

    /// With a state of its own.
    pub fn convolve_dilated(&self, input: Value, name: Name, taps: usize, dilation: usize) -> Value {
        let state = self.declare_recurrent(Memory::inputs((taps - 1) * dilation, self.width(input)));
        self.convolution(input, name, taps, dilation, state)
    }

    fn convolution(&self, input: Value, name: Name, taps: usize, dilation: usize, state: usize) -> Value {
        if taps < 2 {
            self.refuse("a convolution needs 2 taps or more");
        }
        let weight = self.weight(name, &[self.width(input), taps]);
        self.push(Op::Convolve(input, Convolution { weight, dilation, state }), self.width(input))
    }

    pub fn average(&self, input: Value, tokens: usize) -> Value {
        let state = self.declare_recurrent(Memory::inputs(tokens - 1, self.width(input)));
        self.push(Op::Average(input, state), self.width(input))
    }

    pub fn delta_rule(&self, mixed: Value, strengths: Value, steps: Value, heads: DeltaHeads, state: usize) -> Value {
        if !heads.values.is_multiple_of(heads.keys) || heads.value_dim == 0 {
            self.refuse(format!("{} value heads cannot be shared among {} key heads", heads.values, heads.keys));
        }
        let step_bias = self.weight(names::STEP_BIAS, &[heads.values]);
        let decay = self.changed_weight(names::DECAY, heads.values, Change::NegatedExp);
        self.push(Op::Delta(DeltaRule { mixed, strengths, steps, step_bias, decay, heads, state }), heads.value_width())
    }

    pub fn activate(&self, input: Value, activation: Activation) -> Value {
        self.push(Op::Activate(input, activation), self.width(input))
    }

    pub fn silu(&self, input: Value) -> Value {
        self.activate(input, Activation::Silu)
    }

    pub fn sigmoid(&self, input: Value) -> Value {
        self.activate(input, Activation::Sigmoid)
    }

    pub fn times(&self, input: Value, factor: f32) -> Value {
        self.activate(input, Activation::Times(factor))
    }

    pub fn multiply(&self, left: Value, right: Value) -> Value {
        let is_in_runs = self.width(left).is_multiple_of(self.width(right));
        self.push(Op::Multiply(left, right), if is_in_runs { self.width(left) } else { self.common_width(left, right) })
    }

    pub fn repeat(&self, input: Value, times: usize) -> Value {
        self.push(Op::Repeat(input), times * self.width(input))
    }

    pub fn fold(&self, input: Value, runs: usize) -> Value {
        self.push(Op::Fold(input), self.width(input) / runs)
    }

    pub fn total(&self, input: Value, runs: usize) -> Value {
        self.push(Op::Total(input), runs)
    }

    /// Takes apart a row that is `runs` runs, each made of parts of these widths. A result has its part of every run.
    pub fn deal<const N: usize>(&self, input: Value, runs: usize, widths: [usize; N]) -> [Value; N] {
        let period = widths.iter().sum();
        let mut first = 0;
        widths.map(|count| {
            let channels = Channels { period, first, count };
            first += count;
            self.push(Op::Select(input, channels), runs * count)
        })
    }

    pub fn join(&self, left: Value, right: Value) -> Value {
        self.push(Op::Join(left, right), self.width(left) + self.width(right))
    }

    pub fn add(&self, left: Value, right: Value) -> Value {
        self.push(Op::Add(left, right), self.common_width(left, right))
    }

    pub fn route(&self, input: Value, router: Router) -> Value {
        self.push(Op::Route(input, router), 2 * router.active)
    }

    /// The matrices of `count` experts, each `width` wide.
    pub fn stacks(&self, count: usize, width: usize) -> Experts {
        let hidden = self.shape.hidden;
        let experts = Experts {
            gate: self.weight(names::EXPERT_GATE, &[count, width, hidden]),
            up: self.weight(names::EXPERT_UP, &[count, width, hidden]),
            down: self.weight(names::EXPERT_DOWN, &[count, hidden, width]),
            biases: None,
            gating: self.shape.gating,
        };
        if self.shape.has_transposed_experts {
            self.interleave(experts.gate, names::ALL_GATES_AND_UPS.1, 0, 2);
            self.interleave(experts.up, names::ALL_GATES_AND_UPS.1, 1, 2);
            self.interleave(experts.down, names::ALL_DOWNS.1, 0, 1);
        }
        experts
    }

    pub fn experts(&self, input: Value, choices: Value, experts: Experts) -> Value {
        self.push(Op::Experts { input, choices, experts }, self.width(input))
    }

    /// Ends the program with the final norm and the head.
    pub fn logits(&self, input: Value) {
        self.end(input, Some(self.norm_of(names::FINAL_NORM, self.width(input))));
    }

    /// Ends it with the head alone.
    pub fn logits_without_norm(&self, input: Value) {
        self.end(input, None);
    }

    fn end(&self, input: Value, norm: Option<Norm>) {
        let embedding = self.page.borrow().nodes.iter().find_map(|node| match node.op {
            Op::Embed(table) => Some(table),
            _ => None,
        });
        let own = || self.weight(names::HEAD, &[self.shape.vocab, self.width(input)]);
        let weight = embedding.filter(|_| self.shape.tied).unwrap_or_else(own);
        let mut rotaries = std::mem::take(&mut self.page.borrow_mut().rotaries);
        if rotaries.len() > 1 && rotaries[0].rope.scaling == RopeScaling::Stored {
            self.refuse("one `rope_freqs.weight` cannot serve heads of different sizes");
        }
        if let Some(rotary) = rotaries.first_mut().filter(|rotary| rotary.rope.scaling == RopeScaling::Stored) {
            rotary.divisors = Some(self.weight(names::ROPE_DIVISORS, &[rotary.turned / 2]));
        }
        let mut page = self.page.borrow_mut();
        page.rotaries = rotaries;
        page.head = Some(Head { input, norm, weight });
    }

    pub fn width(&self, value: Value) -> usize {
        self.page.borrow().nodes[value.0].width
    }

    fn common_width(&self, left: Value, right: Value) -> usize {
        if self.width(left) != self.width(right) {
            self.refuse("its sizes make rows of different widths meet");
        }
        self.width(left)
    }

    fn norm_of(&self, name: Name, width: usize) -> Norm {
        if self.shape.norm_eps.is_none() {
            self.refuse("the RMS norm's epsilon is missing");
        }
        Norm {
            weight: self.changed_weight(name, width, self.norms),
            run: width,
            eps: self.shape.norm_eps.unwrap_or_default(),
        }
    }

    fn push(&self, op: Op, width: usize) -> Value {
        let nodes = &mut self.page.borrow_mut().nodes;
        nodes.push(Node { op, width, layer: self.layer });
        Value(nodes.len() - 1)
    }
}
