//! The memory that the server takes beside its models: the buffers that requests pass through.

use tare_confine::{TryGrammar, helper_bytes, render_bytes};
use tare_engine::Plan;
use tare_plan::{GRAMMAR_BYTES, GRAMMAR_COMPILE_BYTES, grammars_bytes};

use crate::limits;

const CONNECTION_BYTES: u64 = 2 * limits::HEAD_BYTES as u64 + (8 << 10);
/// A reply's unsent tokens, each with its text and log probabilities.
const UNSENT_BYTES: u64 = 512 * limits::UNSENT_TOKENS as u64;
/// Reading one request: its JSON values, the copies of its text, and the tokenizer's work.
const READING_BYTES: u64 = 8_000_000;
const READING_BYTES_PER_BODY_BYTE: u64 = 11;
/// Base64 as a JSON value, without its line ends, and decoded.
const READING_BYTES_PER_MEDIA_BYTE: u64 = 3;
/// A body that is arriving, and the images of the requests before it.
const BUFFERS_PER_MEDIA_BYTE: usize = 3;
const READING_BYTES_PER_VALUE: u64 = 500;
/// A slot's row of logits, and its sampler's candidates.
const SLOT_BYTES_PER_TOKEN: u64 = 4 + 16;
/// A running reply's tokens, text, penalties and parser rows.
const REPLY_BYTES_PER_TOKEN: u64 = 128;
/// A waiting request's share of the buffers, for each token of context: its ids, and its text.
const PLACE_BYTES_PER_TOKEN: usize = 32;
/// The slots that the buffers are sized for, where models come and go.
const SWAPPED_SLOTS: usize = 4;

/// How many requests the server takes in, and how large.
#[derive(Clone, Copy, Debug)]
pub struct Intake {
    /// Requests that may wait for a slot, for each model.
    pub queue: usize,
    /// The largest body. Without it, that follows from the context.
    pub body_bytes: Option<usize>,
    /// Where models come and go, the limits on a request and the buffers are for one model with this context.
    pub swapped_tokens: Option<usize>,
    /// Where they do, whether one may be shown images.
    pub swaps_towers: bool,
}

/// The sizes that an [`Intake`] comes to beside some models.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub(crate) body_bytes: usize,
    /// What a conversation's body may have of base64 beyond that. 0 where no model can be shown an image.
    pub(crate) media_bytes: usize,
    /// The most JSON values in a body, and as many whole numbers again. Each value of a history or of a tool costs the prompt
    /// a token or more, so a conversation that fits the context is within this. A prompt's token ids are not counted.
    pub(crate) json_values: usize,
    /// The heap in which the largest body is rendered.
    pub(crate) render_bytes: usize,
    /// Room for every place to hold a full context as ids and as text, and for several of the largest bodies.
    pub(crate) buffer_bytes: usize,
    /// The request buffers and the helper's heap are caps that are enforced. The others are estimates, from the limits.
    pub parts: [(&'static str, u64); 5],
}

impl Intake {
    pub fn needs(self, plans: &[Plan]) -> Needs {
        // The requests that a model holds at once, running or waiting.
        let places = |slots: usize| slots + self.queue;
        let buffered = match self.swapped_tokens {
            Some(tokens) => vec![(SWAPPED_SLOTS, tokens)],
            None => plans.iter().map(|plan| (plan.settings.slots, plan.settings.context_tokens)).collect(),
        };
        let longest_context = buffered.iter().map(|&(_, tokens)| tokens).max().unwrap_or(0);
        let body_bytes = self.body_bytes.unwrap_or((1 << 20).max(16 * longest_context));
        let json_values = longest_context.max(body_bytes / 64).max(16_384);
        let render_bytes = render_bytes(body_bytes, json_values);
        let mut connections = CONNECTION_BYTES * limits::CONNECTIONS as u64;
        let sees = if self.swapped_tokens.is_some() {
            self.swaps_towers
        } else {
            plans.iter().any(|plan| plan.image_tokens() > 0)
        };
        let media_bytes = if sees { limits::IMAGES_BYTES.max(body_bytes) } else { 0 };
        let mut buffer_bytes = (16 << 20).max(4 * body_bytes) + BUFFERS_PER_MEDIA_BYTE * media_bytes;
        for (slots, tokens) in buffered {
            buffer_bytes = buffer_bytes.saturating_add(places(slots).saturating_mul(PLACE_BYTES_PER_TOKEN * tokens));
        }
        // One grammar at a time may be past its slot's share: while it is compiled, or in the step that ends it.
        let mut sampling = (GRAMMAR_COMPILE_BYTES - GRAMMAR_BYTES) as u64;
        for plan in plans {
            connections += UNSENT_BYTES * places(plan.settings.slots) as u64;
            sampling = sampling.saturating_add(sampling_bytes(plan));
        }
        let reading = READING_BYTES
            + READING_BYTES_PER_BODY_BYTE * body_bytes as u64
            + READING_BYTES_PER_MEDIA_BYTE * media_bytes as u64
            + READING_BYTES_PER_VALUE * json_values as u64;
        // A schema takes a larger stack than a template.
        let helper = helper_bytes::<TryGrammar>(render_bytes.max(GRAMMAR_COMPILE_BYTES) + body_bytes);
        let parts = [
            ("connections", connections),
            ("request_buffers", buffer_bytes as u64),
            ("reading", reading),
            ("sampling", sampling),
            ("helper", helper as u64),
        ];
        Needs { body_bytes, media_bytes, json_values, render_bytes, buffer_bytes, parts }
    }
}

impl Needs {
    pub fn total_bytes(&self) -> u64 {
        self.parts.iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }

    /// Each part's bytes, under the key that the server's and the command line's JSON give it.
    pub fn json(&self) -> serde_json::Value {
        self.parts.into_iter().map(|(name, bytes)| (format!("{name}_bytes"), bytes)).collect()
    }
}

fn sampling_bytes(plan: &Plan) -> u64 {
    let vocab = plan.spec().vocab() as u64;
    let reply = REPLY_BYTES_PER_TOKEN * plan.settings.context_tokens as u64;
    let slot = SLOT_BYTES_PER_TOKEN * vocab + reply;
    grammars_bytes(plan.spec().vocab(), plan.settings.slots) + slot.saturating_mul(plan.settings.slots as u64)
}
