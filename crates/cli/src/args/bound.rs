//! The flags that bound the process and leave experts on disk.

use tare_engine::{Settings, Streaming};

use crate::args::numbers;

#[derive(clap::Args)]
pub struct StreamArgs {
    /// Leave an MoE's experts on disk, with a cache in what is left of --memory or of free memory
    #[arg(long)]
    stream_experts: bool,
}

/// For a command that runs one model.
#[derive(clap::Args)]
#[command(next_help_heading = "Memory")]
pub struct BoundArgs {
    /// The bound on the whole process, such as 8GB or 8GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    pub memory: Option<u64>,
    #[command(flatten)]
    pub stream: StreamArgs,
}

impl StreamArgs {
    pub fn apply(&self, settings: &mut Settings) {
        if self.stream_experts {
            settings.streaming = Streaming::On;
        }
    }
}
