//! The flags for a server's size, which `serve`, `batch` and `fit --serve` share.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use tare_engine::{Machine, Settings, Streaming};
use tare_server::Intake;

use crate::args::flags::Flags;
use crate::args::numbers;

/// Running replies wait while a chunk of someone's prompt is read, so on the CPU it is shorter than elsewhere.
const CPU_CHUNK_TOKENS: usize = 128;
const QUEUE: u16 = 32;

#[derive(clap::Args)]
#[command(next_help_heading = "The server's size")]
pub struct ServerSize {
    /// The cache that all of a model's conversations share; 32k is 32768 [default: a whole --ctx for each slot, or else 32k]
    #[arg(long, value_name = "N", value_parser = numbers::positive_tokens)]
    cache_tokens: Option<usize>,
    /// Requests that may wait for each model's slots. More get 429 [default: 32]
    #[arg(long, value_name = "N")]
    queue: Option<u16>,
    /// The largest request body [default: 1MiB, or 16 bytes for each token of context if that is more]
    #[arg(long, value_name = "SIZE", value_parser = body_size)]
    max_body: Option<usize>,
}

fn body_size(text: &str) -> Result<usize, String> {
    let bytes = numbers::parse_size(text)?;
    if bytes <= 1 << 30 { Ok(bytes as usize) } else { Err("must be at most 1GiB".into()) }
}

impl ServerSize {
    pub fn is_given(&self) -> bool {
        self.cache_tokens.is_some() || self.queue.is_some() || self.max_body.is_some()
    }

    pub fn intake(&self) -> Intake {
        Intake {
            queue: self.queue.unwrap_or(QUEUE).into(),
            body_bytes: self.max_body,
            swapped_tokens: None,
            swaps_towers: false,
        }
    }

    /// Leaves to the planner each size of a model that no flag gives.
    pub fn apply(
        &self,
        flags: &Flags,
        slots: Option<NonZeroUsize>,
        machine: &Machine,
        settings: &mut Settings,
    ) -> Result<()> {
        // The server's own needs have a larger helper.
        settings.helper_bytes = 0;
        settings.helper_bytes_per_token = 0;
        settings.is_pooled = true;
        settings.slots = slots.map_or(1, NonZeroUsize::get);
        settings.cache_tokens = self.cache_tokens;
        settings.auto.slots = slots.is_none();
        settings.auto.cache_tokens = self.cache_tokens.is_none();
        settings.auto.context = flags.ctx.is_none() && !settings.has_own_context;
        if settings.streaming == Streaming::Off {
            settings.streaming = Streaming::Auto;
        }
        if flags.chunk.is_none() && machine.gpu_origin.is_none() {
            settings.chunk_tokens = CPU_CHUNK_TOKENS;
        }
        if let Some(pool) = self.cache_tokens
            && !settings.auto.context
        {
            let context = settings.context_tokens;
            ensure!(context <= pool, "a context of {context} tokens does not fit in --cache-tokens {pool}");
        }
        Ok(())
    }
}

/// A copy of `machine` whose limits count a server's own buffers.
pub fn with_server(machine: &Machine, intake: Intake) -> Machine {
    let mut machine = machine.clone();
    machine.limits.add(move |plans| intake.needs(plans).total_bytes());
    machine.limits.may_page = false;
    machine
}
