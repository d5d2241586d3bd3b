//! Counts the image encoder that a Gemma 3 or Qwen3.5 checkpoint carries beside its decoder.

use crate::blueprint::Family;
use crate::error::Result;
use crate::fields::Fields;
use crate::limits::{HIDDEN, LAYERS, WIDTH};

pub(super) fn parameters(family: Family, config: Fields, text_hidden: usize) -> Result<u64> {
    let Some(keys) = config.section("vision_config")?.filter(|_| matches!(family, Family::Gemma3 | Family::QwenHybrid))
    else {
        return Ok(0);
    };
    let size = |key, most, default| keys.size(key, most).map(|size| size.unwrap_or(default) as u64);
    let linear = |inputs: u64, outputs: u64| (inputs + 1) * outputs;
    let (hidden, width) = (size("hidden_size", HIDDEN, 1152)?, size("intermediate_size", WIDTH, 4304)?);
    let norm = 2 * hidden;
    let block = 2 * norm + 4 * linear(hidden, hidden) + linear(hidden, width) + linear(width, hidden);
    let patch = size("patch_size", 256, 16)?;
    Ok(if family == Family::Gemma3 {
        let embedding = linear(3 * patch * patch, hidden) + (size("image_size", 1 << 14, 224)? / patch).pow(2) * hidden;
        let projector = hidden + hidden * text_hidden as u64;
        embedding + size("num_hidden_layers", LAYERS, 27)? * block + norm + projector
    } else {
        let pixels = 3 * size("temporal_patch_size", 64, 2)? * patch * patch;
        let embedding = linear(pixels, hidden) + size("num_position_embeddings", WIDTH, 2304)? * hidden;
        let merged = hidden * size("spatial_merge_size", 16, 2)?.pow(2);
        let merger = norm + linear(merged, merged) + linear(merged, text_hidden as u64);
        embedding + size("depth", LAYERS, 27)? * block + merger
    })
}
