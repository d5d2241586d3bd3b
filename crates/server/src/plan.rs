//! The server's memory plan: the models' own, and the buffers that requests pass through.

use tare_formats::Spec;
use tare_plan::{Budget, Draft, Extras, Own, Plan, PoolPlan, Settings};

use crate::{Result, limits};

const USUAL_SLOTS: usize = 4;
const MOST_SLOTS: usize = 16;
/// Slots are given up before each one's share of the pool falls below this.
const USEFUL_TOKENS: usize = 4096;
/// Without a stated amount of memory, the pool has this much for each slot, and for no fewer than the usual slots.
const MODEST_TOKENS: usize = 8192;
/// A chosen share is a multiple of this.
const TOKEN_STEP: usize = 256;

const CONNECTION_BYTES: u64 = 2 * limits::HEAD_BYTES as u64 + (8 << 10);
/// A reply's unsent tokens, each with its text and log probabilities.
const UNSENT_BYTES: u64 = 512 * limits::UNSENT_TOKENS as u64;
/// Reading one request: its JSON values, the copies of its text, and the tokenizer's work.
const READING_BYTES: u64 = 8_000_000;
const READING_BYTES_PER_BODY_BYTE: u64 = 11;
const READING_BYTES_PER_VALUE: u64 = 500;
/// The helper process's own data and stack. Its code is the same pages as the server's.
const HELPER_BYTES: usize = 2_000_000 + tare_confine::STACK_BYTES;
/// The tries that grammars are matched against, at the peak of building them.
const TRIE_BYTES_PER_TOKEN: u64 = 320;
/// A slot's row of logits, and its sampler's candidates.
const SLOT_BYTES_PER_TOKEN: u64 = 4 + 16;
/// A running reply's tokens, text, penalties and parser rows.
const REPLY_BYTES_PER_TOKEN: u64 = 128;

/// What the user has fixed. The plan chooses the rest.
#[derive(Clone, Debug)]
pub struct Requested {
    pub memory_bytes: u64,
    pub gpu_memory_bytes: u64,
    /// The memory was set aside for this server, so the plan may use all of it.
    pub fill_memory: bool,
    pub slots: Option<usize>,
    pub context_tokens: Option<usize>,
    /// The size of each model's pool.
    pub cache_tokens: Option<usize>,
    /// Requests that may wait for a slot, for each model.
    pub queue: usize,
    pub body_bytes: Option<usize>,
    pub extras: Extras,
    /// What each of the first models has in place of the common settings.
    pub own: Vec<Own>,
    pub draft: Draft,
    pub draft_tokens: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct ServerPlan {
    pub models: Vec<Plan>,
    pub requested: Requested,
}

impl ServerPlan {
    /// Every model gets the same slots, and the same pool as far as its window has use for it. Where nothing fits, this
    /// is the smallest plan that the requested limits allow.
    pub fn choose(specs: &[Spec], settings: &Settings, requested: Requested) -> Result<Self> {
        let smallest = || Self::unsized_for(specs, settings, requested.clone())?.with(1, TOKEN_STEP);
        let smallest = requested.extras.stream.map(|_| smallest()).transpose()?;
        let Some(smallest) = smallest.filter(|it| it.models.iter().any(|plan| plan.stream().is_some())) else {
            return Self::within(specs, settings, requested);
        };
        // Streamed experts have the first claim on what is left.
        let beside_experts = smallest.server_bytes() + smallest.budget().memory_beside_experts();
        let memory_bytes = beside_experts.min(requested.memory_bytes);
        let sized = Self::within(specs, settings, Requested { memory_bytes, fill_memory: false, ..requested.clone() })?;
        let mut plan = Self { requested, ..sized };
        plan.models = plan.budget().with_full_expert_caches(plan.requested.fill_memory).plans;
        Ok(plan)
    }

    fn within(specs: &[Spec], settings: &Settings, requested: Requested) -> Result<Self> {
        // A guesser has no claim on memory before a server of the usual size, but it has before a larger one.
        let plain = Self::unsized_for(specs, settings, Requested { fill_memory: false, ..requested.clone() })?;
        let models = plain.largest()?.budget().with_fitting_drafts().plans;
        let plan = Self { models, requested };
        if plan.requested.fill_memory { plan.largest() } else { Ok(plan) }
    }

    fn largest(&self) -> Result<Self> {
        let requested = &self.requested;
        let fits = |slots, share| self.with(slots, share).is_ok_and(|plan| plan.fits());
        let most_slots = |most: usize, share| {
            requested.slots.or_else(|| (1..=most).rev().find(|&slots| fits(slots, share))).unwrap_or(1)
        };
        let window = self.models.iter().map(window_tokens).max().unwrap_or(USEFUL_TOKENS);
        let slots = most_slots(USUAL_SLOTS, window.min(USEFUL_TOKENS));
        let modest = MODEST_TOKENS * USUAL_SLOTS / slots.min(USUAL_SLOTS);
        let largest = if requested.fill_memory { window } else { window.min(modest) };
        let steps: Vec<_> = (1..=largest.div_ceil(TOKEN_STEP)).map(|step| step * TOKEN_STEP).collect();
        let share = TOKEN_STEP * steps.partition_point(|&share| fits(slots, share)).max(1);
        self.with(if requested.fill_memory { most_slots(MOST_SLOTS, share) } else { slots }, share)
    }

    /// The plan for the requested limits where memory is no object, whether or not it fits.
    pub fn usual(specs: &[Spec], settings: &Settings, requested: Requested) -> Result<Self> {
        let ample =
            Requested { memory_bytes: u64::MAX, gpu_memory_bytes: u64::MAX, fill_memory: false, ..requested.clone() };
        Ok(Self { requested, ..Self::within(specs, settings, ample)? })
    }

    /// The plan for one conversation of a modest length, as far as the requested limits leave that open.
    pub fn modest(specs: &[Spec], settings: &Settings, requested: Requested) -> Result<Self> {
        let slots = requested.slots.unwrap_or(1);
        Self::unsized_for(specs, settings, requested)?.with(slots, MODEST_TOKENS)
    }

    fn unsized_for(specs: &[Spec], settings: &Settings, requested: Requested) -> Result<Self> {
        let plan = |(index, spec): (usize, &Spec)| {
            let own = requested.own.get(index).copied().unwrap_or_default();
            let plan = Plan::new(spec, &own.over(settings))?.with_own(own)?;
            plan.with_draft(&requested.draft, requested.draft_tokens)
        };
        let models = specs.iter().enumerate().map(plan).collect::<Result<_, _>>()?;
        Ok(Self { models, requested })
    }

    /// `share` is each slot's part of a pool whose size the requested limits leave open.
    fn with(&self, slots: usize, share: usize) -> Result<Self> {
        let Requested { context_tokens, cache_tokens, mut extras, .. } = self.requested;
        let sized = |plan: &Plan| {
            let window = window_tokens(plan);
            let context_tokens = plan.own().context_tokens.or(context_tokens);
            // An embedding model holds a text only while it reads it.
            let chosen = if plan.spec().embeds() {
                MODEST_TOKENS.min(slots * share).min(window)
            } else {
                slots * share.min(window)
            };
            extras.is_pooled = true;
            extras.cache_tokens = cache_tokens.or(context_tokens.is_none().then_some(chosen));
            let context_tokens = context_tokens.unwrap_or(window.min(cache_tokens.unwrap_or(chosen)));
            plan.with(&Settings { slots, context_tokens, ..plan.settings.clone() })?.with_extras(extras)
        };
        Ok(Self { models: self.models.iter().map(sized).collect::<Result<_, _>>()?, requested: self.requested.clone() })
    }

    /// The largest plans that fit with a smaller pool or a shorter context, whichever was asked for, and with fewer slots.
    pub fn nearest(&self) -> [Option<Self>; 2] {
        let fitting =
            |slots, requested| Self { requested, ..self.clone() }.with(slots, TOKEN_STEP).ok().filter(Self::fits);
        let smaller = |tokens: usize| {
            let mut requested = self.requested.clone();
            requested.cache_tokens = requested.cache_tokens.and(Some(tokens));
            requested.context_tokens = requested.context_tokens.map(|context| context.min(tokens));
            fitting(self.slots(), requested)
        };
        let fewer = |slots: usize| fitting(slots, self.requested.clone());
        let largest = |steps: Vec<usize>, attempt: &dyn Fn(usize) -> Option<Self>| {
            steps[..steps.partition_point(|&step| attempt(step).is_some())].last().copied().and_then(attempt)
        };
        let asked = self.requested.cache_tokens.or(self.requested.context_tokens).unwrap_or(0);
        [
            largest((TOKEN_STEP..asked).step_by(TOKEN_STEP).collect(), &smaller),
            largest((1..self.slots()).collect(), &fewer),
        ]
    }

    /// Of each model.
    pub fn slots(&self) -> usize {
        self.models.first().map_or(0, |plan| plan.settings.slots)
    }

    pub fn fits(&self) -> bool {
        self.budget().fits()
    }

    /// The models against the memory that the server's own buffers leave them.
    pub fn budget(&self) -> Budget {
        let memory_bytes = self.requested.memory_bytes.saturating_sub(self.server_bytes());
        Budget { plans: self.models.clone(), memory_bytes, gpu_memory_bytes: self.requested.gpu_memory_bytes }
    }

    /// In main memory.
    pub fn total_bytes(&self) -> u64 {
        self.models.iter().map(Plan::total_bytes).fold(self.server_bytes(), u64::saturating_add)
    }

    pub fn server_bytes(&self) -> u64 {
        self.server_parts().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }

    /// The request buffers and the helper's heap are caps that are enforced. The others are estimates, from the limits.
    pub fn server_parts(&self) -> [(&'static str, u64); 5] {
        let replies = self.models.iter().map(|plan| {
            let vocab = plan.spec().vocab() as u64;
            let reply = REPLY_BYTES_PER_TOKEN * plan.settings.context_tokens as u64;
            let slot = limits::GRAMMAR_BYTES as u64 + SLOT_BYTES_PER_TOKEN * vocab + reply;
            TRIE_BYTES_PER_TOKEN * vocab + slot.saturating_mul(plan.settings.slots as u64)
        });
        let places: u64 = self.models.iter().map(|plan| self.places(plan) as u64).sum();
        let reading = READING_BYTES
            + READING_BYTES_PER_BODY_BYTE * self.body_bytes() as u64
            + READING_BYTES_PER_VALUE * self.json_values() as u64;
        [
            ("connections", CONNECTION_BYTES * limits::CONNECTIONS as u64 + UNSENT_BYTES * places),
            ("request_buffers", self.pool_bytes() as u64),
            ("reading", reading),
            // One grammar at a time may be past its slot's share: while it is compiled, or in the step that ends it.
            ("sampling", replies.fold((limits::COMPILE_BYTES - limits::GRAMMAR_BYTES) as u64, u64::saturating_add)),
            ("helper", (HELPER_BYTES + self.render_bytes().max(limits::COMPILE_BYTES) + self.body_bytes()) as u64),
        ]
    }

    /// The largest request body.
    pub fn body_bytes(&self) -> usize {
        self.requested.body_bytes.unwrap_or((1 << 20).max(16 * self.longest_context()))
    }

    /// The most JSON values in a body, and as many whole numbers again. Each value of a history or of a tool costs the prompt
    /// a token or more, so a conversation that fits the context is within this. A prompt's token ids are not counted.
    pub(crate) fn json_values(&self) -> usize {
        self.longest_context().max(self.body_bytes() / 64).max(16_384)
    }

    /// The heap in which the largest body is rendered.
    pub(crate) fn render_bytes(&self) -> usize {
        tare_confine::render_bytes(self.body_bytes(), self.json_values())
    }

    pub fn longest_context(&self) -> usize {
        self.models.iter().map(|plan| plan.settings.context_tokens).max().unwrap_or(0)
    }

    pub fn largest_pool_tokens(&self) -> usize {
        self.models.iter().filter_map(Plan::pool).map(PoolPlan::tokens).max().unwrap_or(0)
    }

    /// Requests that a model holds at once, running or waiting.
    pub(crate) fn places(&self, plan: &Plan) -> usize {
        plan.settings.slots + self.requested.queue
    }

    /// Room for every place to hold a full context as ids and as text, and for several of the largest bodies.
    pub(crate) fn pool_bytes(&self) -> usize {
        let held = |plan: &Plan| self.places(plan).saturating_mul(32 * plan.settings.context_tokens);
        self.models.iter().map(held).fold((16 << 20).max(4 * self.body_bytes()), usize::saturating_add)
    }
}

fn window_tokens(plan: &Plan) -> usize {
    plan.spec().window_tokens().unwrap_or(USEFUL_TOKENS)
}
