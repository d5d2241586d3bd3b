//! The buffers that a step works in. None of them grows with the context.

use crate::Settings;
use tare_cpu::input::Layout;
use tare_cpu::{attention, matmul};
use tare_formats::{DecoderShape, FeedForward, Part, Slot, Spec};
use tare_quant::BlockType;

/// Rows of logits that one pass over the head yields, unless there are more slots than this.
const LOGIT_ROWS: usize = 8;

/// The length of each working buffer, in 4-byte words. The back end allocates exactly these.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scratch {
    /// The most tokens in one step.
    pub rows: usize,
    /// The most rows of logits held at once.
    pub logit_rows: usize,
    /// The residual stream.
    pub hidden: usize,
    /// Queries, keys and values; later in the layer, the feed-forward's inner activations.
    pub inner: usize,
    /// A matrix product's input, in the forms that its weights multiply.
    pub inputs: usize,
    /// Each token's RoPE cosines and sines.
    pub angles: usize,
    /// Attention over each part of a cache, before the parts are merged.
    pub partials: usize,
    /// Router scores, and the tokens sorted by expert.
    pub routing: usize,
    pub logits: usize,
    /// Each thread's own tiles.
    pub per_thread: usize,
    pub threads: usize,
    /// Norm weights and biases, widened to f32.
    pub vectors: usize,
}

impl Scratch {
    pub fn new(shape: &DecoderShape, settings: &Settings, spec: &Spec) -> Self {
        let rows = settings.chunk_tokens.min(settings.context_tokens).max(settings.slots).max(1);
        let logit_rows = LOGIT_ROWS.max(settings.slots).min(rows);
        let (queries, keys) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        // Either form of bf16 input may be the one in use, so the plan holds on every processor.
        let input = |columns, slots: &mut dyn Iterator<Item = Slot>| {
            let kinds: Vec<_> = slots.map(|slot| spec.block_type(slot).unwrap_or(BlockType::F32)).collect();
            let words = |bf16| Layout::new(columns, kinds.iter().copied(), bf16).row_words();
            words(false).max(words(true))
        };

        let head = if shape.tied { Slot::Embedding } else { Slot::Head };
        let (mut inner, mut routing) = (queries + 2 * keys, 0);
        let mut inputs = input(shape.hidden, &mut [head].into_iter());
        for (layer, feed_forward) in shape.layers.iter().enumerate() {
            let own = |parts: &'static [Part]| parts.iter().map(move |&part| Slot::Layer(layer, part));
            inputs = inputs.max(input(shape.hidden, &mut own(&[Part::Query, Part::Key, Part::Value])));
            inputs = inputs.max(input(queries, &mut own(&[Part::Output])));
            match *feed_forward {
                FeedForward::Dense { width } => {
                    inner = inner.max(width);
                    inputs = inputs.max(input(shape.hidden, &mut own(&[Part::Gate, Part::Up])));
                    inputs = inputs.max(input(width, &mut own(&[Part::Down])));
                }
                FeedForward::Routed { width, experts, active, .. } => {
                    // The first stands for all unless the last has a tensor of its own. A config can claim millions.
                    let all = |part| {
                        let slot = move |expert| Slot::Expert { layer, expert, part };
                        let [first, last] = [0, experts.saturating_sub(1)].map(|expert| spec.holder(slot(expert)));
                        let apart = first.zip(last).is_some_and(|(first, last)| first.name != last.name);
                        (0..if apart { experts } else { 1 }).map(slot)
                    };
                    let mut first = own(&[Part::Router]).chain(all(Part::Gate)).chain(all(Part::Up));
                    inner = inner.max(active * width);
                    inputs = inputs.max(input(shape.hidden, &mut first));
                    inputs = inputs.max(active * input(width, &mut all(Part::Down)));
                    routing = routing.max(Self::routing_words(rows, experts, active));
                }
            }
        }

        let head_norms = if shape.head_norms { 2 * shape.head_dim } else { 0 };
        let biases = usize::from(shape.qkv_bias) * (queries + 2 * keys) + usize::from(shape.output_bias) * shape.hidden;
        let group = shape.heads / shape.kv_heads;
        Self {
            rows,
            logit_rows,
            hidden: rows.saturating_mul(shape.hidden),
            inner: rows.saturating_mul(inner),
            inputs: rows.saturating_mul(inputs),
            angles: rows.saturating_mul(shape.head_dim),
            partials: shape.kv_heads * attention::MAX_SPLITS * attention::partial_words(group, shape.head_dim),
            routing,
            logits: logit_rows.saturating_mul(shape.vocab),
            per_thread: matmul::SCRATCH_WORDS.max(attention::scratch_words(group, shape.head_dim)).max(shape.hidden),
            threads: settings.threads.max(1),
            vectors: shape.layers.len() * (2 * shape.hidden + head_norms + biases) + shape.hidden,
        }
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
