//! The buffers that a pass works in. Only an index's scores grow with the context, by two words a group.

use tare_cpu::input::Layout;
use tare_cpu::{attention, delta, matmul};
use tare_formats::{Role, Spec};
use tare_models::{DeltaRule, Description, Heads, Index, Op, WeightId};
use tare_quant::BlockType;

use crate::config::settings::Settings;
use crate::steps::{Product, Steps, Work};

/// Rows of logits that one pass over the head yields, unless there are more slots than this.
const LOGIT_ROWS: usize = 8;

/// The length of each working buffer, in 4-byte words. The back end allocates exactly these.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scratch {
    /// The most tokens in one pass: a chunk of one prompt, and a token of each other slot's reply.
    pub rows: usize,
    /// The most rows of logits held at once.
    pub logit_rows: usize,
    /// The residual stream.
    pub hidden: usize,
    /// All other activations, which follow the stream in one buffer and share their places.
    pub inner: usize,
    /// A matrix product's input, in the forms that its weights multiply.
    pub inputs: usize,
    /// Each token's RoPE cosines and sines.
    pub angles: usize,
    /// Attention over each part of a cache, before the parts are merged; an index's scores; or the rows that a prompt
    /// overwrites in a ring.
    pub partials: usize,
    /// Router scores, and the tokens sorted by expert.
    pub routing: usize,
    pub logits: usize,
    /// Each thread's own tiles.
    pub per_thread: usize,
    pub threads: usize,
    /// Norm weights, biases and convolutions' taps, widened to f32.
    pub vectors: usize,
}

/// The most that any of a model's steps needs of each buffer, whatever the settings. Widths are a token's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Needs {
    pub hidden: usize,
    pub vocab: usize,
    /// All activations, where they share one buffer, and where they have separate ones.
    pub activations: usize,
    pub activations_apart: usize,
    /// The widest result of any operation.
    pub widest: usize,
    pub inputs: usize,
    /// The inputs of experts' first and second products, which streamed experts need at once.
    pub expert_inputs: usize,
    pub angles: usize,
    /// The longest run of channels that is normed, or that is read from a table on disk.
    pub normed: usize,
    /// The fewest tokens in a group of an index, and the most channels that one has.
    pub index_group: Option<usize>,
    pub index_dim: usize,
    /// The widest head of attention to all, as its kernel has it.
    pub padded_head: usize,
    /// The widest inner activations of a dense feed-forward, and of a token's experts together.
    pub dense_inner: usize,
    pub routed_inner: usize,
    /// Each geometry of attention, and each count of experts with how many a token takes.
    pub heads: Vec<Heads>,
    pub routings: Vec<(usize, usize)>,
    /// A thread's scratch for a convolution or the delta rule.
    pub recurring: usize,
    /// The values in one layer's matrices of the delta rule.
    pub delta_matrices: usize,
    /// The values of all weights that are widened.
    pub vectors: usize,
}

impl Needs {
    pub fn of(steps: &Steps, spec: &Spec) -> Self {
        let model = &*steps.model;
        let program = steps.program();
        let head = program.head.map(|head| Product { weights: vec![head.weight], copies: 1 });
        let vectors = model.used_weights().filter(|weight| weight.is_widened() && weight.role != Role::Constants);
        let runs = program.nodes.iter().filter_map(|node| match node.op {
            Op::Norm(_, norm) => Some(norm.run),
            Op::Lookup(table, _) | Op::Stretch(table) => Some(model.weight(table).columns()),
            _ => None,
        });
        let mut needs = Self {
            hidden: model.shape.hidden,
            vocab: model.shape.vocab,
            activations: steps.row_words,
            activations_apart: steps.separate_buffers().iter().map(|values| program.width(values[0])).sum(),
            widest: program.nodes.iter().map(|node| node.width).max().unwrap_or(0),
            inputs: head.map_or(0, |head| input_words(&head, model, spec)),
            angles: program.rotaries.iter().map(|rotary| rotary.turned).sum(),
            normed: runs.chain(program.head.and_then(|head| head.norm).map(|norm| norm.run)).max().unwrap_or(0),
            vectors: vectors.map(|weight| weight.values() as usize).sum(),
            ..Self::default()
        };
        for step in &steps.list {
            let products = step.products(model);
            let rows_together = match step.work {
                Work::Single(Op::Linear(input, it)) => model.weight(it.weight).columns() / program.width(input),
                _ => 1,
            };
            let each_row = products.iter().map(|it| input_words(it, model, spec).div_ceil(rows_together));
            needs.inputs = each_row.fold(needs.inputs, usize::max);
            if let Work::Single(Op::AttendAll(_, heads)) = step.work {
                needs.padded_head = needs.padded_head.max(attention::padded_head(heads.key_dim));
            }
            if step.experts().is_some() {
                let both = products.iter().take(2).map(|it| input_words(it, model, spec));
                needs.expert_inputs = needs.expert_inputs.max(both.sum());
            }
            let past = step.convolution().map(|it| (model.weight(it.weight).columns() - 1) * it.dilation);
            // A verification works on a copy of a head's matrix.
            let rule = step.delta_rule().map(|DeltaRule { heads, .. }| {
                delta::scratch_words(heads.key_dim, heads.value_dim) + heads.key_dim * heads.value_dim
            });
            needs.recurring =
                past.map(delta::convolution_words).into_iter().chain(rule).fold(needs.recurring, usize::max);
            let matrices = step.delta_rule().map_or(0, |rule| rule.heads.value_width() * rule.heads.key_dim);
            needs.delta_matrices = needs.delta_matrices.max(matrices);
            if let Work::Single(Op::Index(Index { heads, .. })) = step.work {
                needs.index_group = needs.index_group.into_iter().chain([heads.group_tokens]).min();
                needs.index_dim = needs.index_dim.max(heads.dim);
            }
            let routing = step.routing(model);
            let inner = if routing.is_some() { &mut needs.routed_inner } else { &mut needs.dense_inner };
            *inner = step.inner.width.max(*inner);
            needs.routings.extend(routing.filter(|routing| !needs.routings.contains(routing)));
            needs.heads.extend(step.attention().map(|it| it.heads).filter(|heads| !needs.heads.contains(heads)));
        }
        needs
    }

    /// The largest of a figure over the geometries of attention.
    pub fn most(&self, figure: impl Fn(Heads) -> usize) -> usize {
        self.heads.iter().copied().map(figure).max().unwrap_or(0)
    }
}

/// A token's input to a product, in every form that its matrices multiply.
fn input_words(product: &Product, model: &Description, spec: &Spec) -> usize {
    let kinds: Vec<_> = product.weights.iter().flat_map(|&id| stored_types(id, model, spec)).collect();
    let columns = model.weight(product.weights[0]).columns();
    // Either form of bf16 input may be the one in use, so the plan holds on every processor.
    let words = |bf16| Layout::new(columns, kinds.iter().copied(), bf16).row_words();
    product.copies * words(false).max(words(true))
}

pub(crate) fn stored_types(id: WeightId, model: &Description, spec: &Spec) -> impl Iterator<Item = BlockType> {
    let weight = model.weight(id);
    let experts = weight.experts().unwrap_or(1);
    // The first stands for all unless the last has a tensor of its own. A config can claim millions.
    let [first, last] = [0, experts.saturating_sub(1)].map(|expert| spec.tensor_of(weight, expert));
    let is_apart = first.zip(last).is_some_and(|(first, last)| first.name != last.name);
    let kind = move |expert| spec.type_of(weight, expert).unwrap_or(BlockType::F32);
    (0..if is_apart { experts } else { 1 }).map(kind)
}

impl Scratch {
    pub(crate) fn new(needs: &Needs, settings: &Settings) -> Self {
        let rows = settings.chunk_tokens.min(settings.context_tokens) + settings.slots - 1;
        let logit_rows = LOGIT_ROWS.max(settings.slots).min(rows);
        let partials = |it: Heads| it.kv * attention::MAX_SPLITS * attention::partial_words(it.group(), it.key_dim);
        // In f32, the widest type that a ring can have.
        let set_aside = |it: Heads| {
            let rows = settings.ring_tokens(it.window).unwrap_or(0).min(attention::PANEL_TOKENS);
            rows * (it.key_width() + it.value_width())
        };
        let attending = needs.most(|heads| attention::scratch_words(heads.group(), heads.key_dim));
        let attending = attending.max(attention::scratch_words(1, needs.index_dim.max(needs.padded_head)));
        let scores = needs.index_group.map_or(0, |tokens| 2 * (settings.context_tokens / tokens));
        let routings = needs.routings.iter().map(|&(experts, active)| Self::routing_words(rows, experts, active));
        Self {
            rows,
            logit_rows,
            hidden: rows.saturating_mul(needs.hidden),
            inner: rows.saturating_mul(needs.activations - needs.hidden),
            inputs: rows.saturating_mul(needs.inputs),
            angles: rows.saturating_mul(needs.angles),
            partials: needs.most(partials).max(needs.most(set_aside)).max(scores),
            routing: routings.max().unwrap_or(0),
            logits: logit_rows.saturating_mul(needs.vocab),
            per_thread: matmul::SCRATCH_WORDS.max(attending).max(needs.normed).max(needs.recurring),
            threads: settings.threads,
            vectors: needs.vectors,
        }
    }

    /// For streamed experts, and passes of `pass_tokens`.
    pub(crate) fn streamed(needs: &Needs, settings: &Settings, pass_tokens: usize) -> Self {
        let scratch = Self::new(needs, &Settings { chunk_tokens: pass_tokens, ..settings.clone() });
        Self { inputs: scratch.inputs.max(scratch.rows.saturating_mul(needs.expert_inputs)), ..scratch }
    }

    /// A score for each token and expert, four words for each choice, and three for each band of sorted choices.
    fn routing_words(rows: usize, experts: usize, active: usize) -> usize {
        let choices = rows.saturating_mul(active);
        let bands = experts + choices / matmul::TILE_TOKENS + 1;
        rows.saturating_mul(experts).saturating_add(choices.saturating_mul(4)).saturating_add(3 * bands)
    }

    /// Each buffer's name and bytes.
    pub fn buffers(&self) -> Vec<(&'static str, u64)> {
        [
            ("residual stream", self.hidden),
            ("inner activations", self.inner),
            ("product inputs", self.inputs),
            ("RoPE angles", self.angles),
            ("attention partials", self.partials),
            ("routing", self.routing),
            ("logits", self.logits),
            ("thread tiles", self.per_thread.saturating_mul(self.threads)),
            ("norms and biases", self.vectors),
        ]
        .map(|(name, words)| (name, (words as u64).saturating_mul(4)))
        .into()
    }

    pub fn total_bytes(&self) -> u64 {
        self.buffers().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }
}
