//! The flags that say how a model is served, which `serve` and `batch` share.

use std::num::NonZeroUsize;

use anyhow::Result;
use tare_engine::{Machine, Settings};
use tare_server::{Defaults, KeepAlive};

use crate::args::bound::StreamArgs;
use crate::args::disk::DiskArgs;
use crate::args::draft::DraftArgs;
use crate::args::flags::Flags;
use crate::args::images::ImageArgs;
use crate::args::numbers;
use crate::args::quant::QuantArg;
use crate::args::server_size::ServerSize;

#[derive(clap::Args)]
pub struct ServingArgs {
    /// Main memory for everything, such as 8GB or 8GiB. The plan turns it into cache and slots
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    memory: Option<u64>,
    /// Replies that each model writes at once
    #[arg(long, value_name = "N")]
    pub slots: Option<NonZeroUsize>,
    /// Close a reply's thinking after this many tokens, where the request gives no budget
    #[arg(long, visible_alias = "thinking-budget", value_name = "N", value_parser = numbers::tokens)]
    reasoning_budget: Option<usize>,
    #[command(flatten)]
    pub quant: QuantArg,
    #[command(flatten)]
    stream: StreamArgs,
    #[command(flatten)]
    pub size: ServerSize,
    #[command(flatten)]
    pub draft: DraftArgs,
    #[command(flatten)]
    disk: DiskArgs,
    #[command(flatten)]
    pub images: ImageArgs,
}

impl ServingArgs {
    /// This machine, without the server's own needs, and the settings that all models start from.
    pub fn resolve(&self, flags: &Flags) -> Result<(Machine, Settings)> {
        let mut options = flags.options();
        self.stream.apply(&mut options.settings);
        self.disk.apply(&mut options.settings);
        self.images.apply(&mut options.settings);
        self.draft.apply(&mut options.settings)?;
        Ok((Machine::here(&options, self.memory)?, options.settings))
    }

    pub fn defaults(&self, keep_alive: KeepAlive) -> Defaults {
        Defaults { thinking_tokens: self.reasoning_budget, ..Defaults::kept(keep_alive) }
    }
}
