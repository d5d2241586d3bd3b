//! The flags that keep prefixes on disk.

use std::path::PathBuf;

use tare_engine::{Builder, Plan};

use crate::flags::Flags;
use crate::{memory, output};

#[derive(clap::Args)]
#[command(next_help_heading = "Prefixes on disk")]
pub struct DiskArgs {
    /// Keep what has been read in this folder too, so that a restart does not cost it again
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the folder holds. What was used longest ago goes first
    #[arg(long, value_name = "SIZE", default_value = "20GB", requires = "cache_dir", value_parser = memory::parse_memory)]
    cache_disk: u64,
}

impl DiskArgs {
    /// The flags for plans that count the disk's buffers.
    pub fn planned(&self, flags: &Flags) -> Flags {
        flags.with_disk(self.cache_dir.is_some())
    }

    pub fn apply<'a>(&self, builder: Builder<'a>) -> Builder<'a> {
        self.cache_dir.iter().fold(builder, |builder, folder| builder.cache_dir(folder, self.cache_disk))
    }

    pub fn note_if_unused(&self, plan: &Plan) {
        if self.cache_dir.is_some() && plan.has_unsaved_rings() {
            output::note(format!(
                "warning: {} has a sliding window that no snapshot holds, so --cache-dir keeps nothing of it",
                plan.spec().name
            ));
        }
    }
}
