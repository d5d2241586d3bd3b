//! How large a server is to be. `serve` and `fit --serve` both decide it here.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use tare_engine::{Kernel, Options, Remedy, Split, Stream, Streaming};
use tare_formats::{Source, Spec};
use tare_plan::{Advice, Own, Plan};
use tare_server::{Requested, ServerPlan};

use crate::flags::{self, Flags};
use crate::{admission, cache_choice, memory, streaming};

/// Running replies wait while a chunk of someone's prompt is read, so on the CPU it is shorter than elsewhere.
const CPU_CHUNK_TOKENS: usize = 128;
const QUEUE: u16 = 32;

#[derive(clap::Args)]
#[command(next_help_heading = "The server's size")]
pub struct Sizing {
    /// The cache that all of a model's conversations share; 32k is 32768 [default: a whole --ctx for each slot, or else 32k]
    #[arg(long, value_name = "N", value_parser = flags::positive_tokens)]
    cache_tokens: Option<usize>,
    /// Requests that may wait for each model's slots. More get 429 [default: 32]
    #[arg(long, value_name = "N")]
    queue: Option<u16>,
    /// The largest request body [default: 1MiB, or 16 bytes for each token of context if that is more]
    #[arg(long, value_name = "SIZE", value_parser = body_size)]
    max_body: Option<usize>,
}

/// What a server has to fit in.
pub struct Room {
    pub memory_bytes: u64,
    /// The user has set that memory aside, and it is not just what is free.
    pub is_given: bool,
    pub gpu_memory_bytes: u64,
    pub slots: Option<NonZeroUsize>,
    /// Each model's.
    pub own: Vec<Own>,
}

fn body_size(text: &str) -> Result<usize, String> {
    let bytes = memory::parse_size(text)?;
    if bytes <= 1 << 30 { Ok(bytes as usize) } else { Err("must be at most 1GiB".into()) }
}

impl Sizing {
    pub fn is_given(&self) -> bool {
        self.cache_tokens.is_some() || self.queue.is_some() || self.max_body.is_some()
    }

    /// The plan, whether or not it fits. `options` gains what was chosen.
    pub fn choose(&self, specs: &[Spec], room: Room, flags: &Flags, options: &mut Options) -> Result<ServerPlan> {
        let longest = room.own.iter().filter_map(|own| own.context_tokens.or(flags.ctx)).max();
        if let Some((context, pool)) = longest.zip(self.cache_tokens) {
            ensure!(context <= pool, "a context of {context} tokens does not fit in --cache-tokens {pool}");
        }
        if flags.chunk.is_none() && options.settings.gpu.is_none() {
            options.settings.chunk_tokens = CPU_CHUNK_TOKENS;
        }
        let mut requested = Requested {
            memory_bytes: room.memory_bytes,
            gpu_memory_bytes: room.gpu_memory_bytes,
            fill_memory: room.is_given,
            slots: room.slots.map(NonZeroUsize::get),
            context_tokens: flags.ctx,
            cache_tokens: self.cache_tokens,
            queue: self.queue.unwrap_or(QUEUE).into(),
            body_bytes: self.max_body,
            extras: flags.extras(),
            own: room.own,
            draft: flags.draft.clone(),
            draft_tokens: flags.draft_tokens,
        };
        if flags.kv_is_auto() {
            let usual = ServerPlan::usual(specs, &options.settings, requested.clone())?;
            cache_choice::choose(flags, options, &usual.budget())?;
        }
        let mut chosen = arranged(specs, flags, options, requested.clone())?;
        if !chosen.0.fits() && flags.streaming == Streaming::Auto && options.kernel != Kernel::Reference {
            requested.extras.stream = Some(Stream::least(flags.chunk.is_some()));
            chosen = Some(arranged(specs, flags, options, requested)?).filter(|it| it.0.fits()).unwrap_or(chosen);
        }
        let (plan, split) = chosen;
        if let Some(split) = split {
            admission::note_split(&Vec::from_iter(specs.iter().map(|spec| &*spec.name)).join(" and "), split);
            *options = options.clone().with_split(split);
        }
        plan.models.iter().for_each(|model| streaming::note_choice(model, flags));
        Ok(plan)
    }
}

/// The plan, with the split that it takes where the flags leave that open and the GPU is too small.
fn arranged(
    specs: &[Spec],
    flags: &Flags,
    options: &Options,
    mut requested: Requested,
) -> Result<(ServerPlan, Option<Split>)> {
    let plan = ServerPlan::choose(specs, &options.settings, requested.clone())?;
    if plan.fits() || !flags.options().leave_split_open() {
        return Ok((plan, None));
    }
    // One conversation of a useful length has a claim on the GPU before the last of the weights.
    let fastest = ServerPlan::modest(specs, &options.settings, requested.clone())?.budget().fastest_split();
    let Some(split) = fastest.and_then(|budget| budget.plans.first().map(Plan::split)) else { return Ok((plan, None)) };
    requested.extras.cpu_moe_layers = split.cpu_moe_layers;
    Ok((ServerPlan::choose(specs, &options.clone().with_split(split).settings, requested)?, Some(split)))
}

/// What would make a plan fit.
pub fn remedies(plan: &ServerPlan, sources: &[Source]) -> Vec<Remedy> {
    if plan.fits() {
        return Vec::new();
    }
    // The server's own buffers shrink with the context and the slots, which the models' advice cannot know.
    let smaller = plan.nearest().into_iter().flatten().map(|near| {
        let is_pool = near.requested.cache_tokens != plan.requested.cache_tokens;
        let mut remedy = Remedy::from(Advice {
            context_tokens: near
                .requested
                .context_tokens
                .filter(|&tokens| Some(tokens) != plan.requested.context_tokens),
            cache_type: None,
            slots: Some(near.slots()).filter(|&slots| slots != plan.slots()),
            total_bytes: near.total_bytes() + near.budget().gpu_bytes(),
            gpu_bytes: near.budget().gpu_bytes(),
        });
        remedy.cache_tokens = near.requested.cache_tokens.filter(|_| is_pool);
        remedy
    });
    let others = tare_engine::remedies(sources, &plan.budget());
    let is_known = |it: &Remedy| it.context_tokens.or(it.slots).is_none() || it.only_model.is_some();
    let others = others.into_iter().filter(is_known).map(|mut remedy| {
        remedy.total_bytes += plan.server_bytes();
        remedy
    });
    smaller.chain(others).collect()
}
