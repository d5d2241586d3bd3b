//! Counts the parameters of the image encoder that a checkpoint may carry beside its decoder.

use tare_files::limits::{HIDDEN, WIDTH};
use tare_files::{Fields, Result};

/// A vision transformer, from a config's `vision_config`.
pub struct Encoder<'a> {
    keys: Fields<'a>,
    pub hidden: u64,
    /// Pixels along a patch's side.
    pub patch: u64,
    /// The parameters of one layer.
    pub layer: u64,
}

impl<'a> Encoder<'a> {
    pub fn of(config: Fields<'a>) -> Result<Option<Self>> {
        let Some(keys) = config.section("vision_config")? else { return Ok(None) };
        let hidden = keys.size("hidden_size", HIDDEN)?.unwrap_or(1152) as u64;
        let width = keys.size("intermediate_size", WIDTH)?.unwrap_or(4304) as u64;
        let patch = keys.size("patch_size", 256)?.unwrap_or(16) as u64;
        let layer = 2 * norm(hidden) + 4 * linear(hidden, hidden) + linear(hidden, width) + linear(width, hidden);
        Ok(Some(Self { keys, hidden, patch, layer }))
    }

    pub fn size(&self, key: &str, most: usize, default: usize) -> Result<u64> {
        Ok(self.keys.size(key, most)?.unwrap_or(default) as u64)
    }
}

/// With its bias.
pub fn linear(inputs: u64, outputs: u64) -> u64 {
    (inputs + 1) * outputs
}

/// A layer norm, with its bias.
pub fn norm(width: u64) -> u64 {
    2 * width
}
