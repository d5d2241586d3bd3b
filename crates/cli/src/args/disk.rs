//! The flags that keep prefixes on disk.

use std::path::PathBuf;

use tare_engine::{CacheDir, Settings};

use crate::args::numbers;

#[derive(clap::Args)]
#[command(next_help_heading = "Prefixes on disk")]
pub struct DiskArgs {
    /// Keep what has been read in this folder too, so that a restart does not cost it again
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the folder holds. What was used longest ago goes first
    #[arg(long, value_name = "SIZE", default_value = "20GB", requires = "cache_dir", value_parser = numbers::parse_memory)]
    cache_disk: u64,
}

impl DiskArgs {
    pub fn apply(&self, settings: &mut Settings) {
        settings.cache_dir = self.cache_dir.clone().map(|folder| CacheDir { folder, limit_bytes: self.cache_disk });
    }
}
