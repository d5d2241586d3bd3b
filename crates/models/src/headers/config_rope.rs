//! A config's rotary embedding: `rope_theta` with `rope_scaling`, or `rope_parameters`.

use tare_files::limits::{HEAD_DIM, TOKENS};
use tare_files::{Fields, Result};

use crate::rope::{Rope, RopeScaling, yarn_scale};

/// `None` where theta is not given: a wrong guess would run, and be wrong.
pub(super) fn read(config: Fields, declared: Option<usize>, obstacles: &mut Vec<String>) -> Result<Option<Rope>> {
    let sections = sections(config)?;
    let mut theta = None;
    for keys in sections.into_iter().flatten().chain([config]) {
        theta = theta.or(keys.positive("rope_theta")?);
    }
    let scaling = match sections.into_iter().flatten().find(|keys| !keys.map.is_empty()) {
        Some(keys) => scaling(keys, declared, obstacles)?,
        None => RopeScaling::None,
    };
    Ok(theta.map(|theta| Rope { theta, interleaved: false, scaling }))
}

/// Each share of a head that the config says is turned. The first is the one that counts.
pub(super) fn turned_shares(config: Fields) -> Result<Vec<f64>> {
    let places = sections(config)?.into_iter().flatten().chain([config]);
    places.filter_map(|keys| keys.number("partial_rotary_factor").transpose()).collect()
}

/// The pairs that each of a position's three axes turns, if the config says.
pub(super) fn axis_pairs(config: Fields) -> Result<Option<[usize; 3]>> {
    let mut places = sections(config)?.into_iter().flatten();
    places.find_map(|keys| three_counts(keys, "mrope_section").transpose()).transpose()
}

/// A GGUF lists a fourth, which is 0.
pub(super) fn three_counts(keys: Fields, key: &str) -> Result<Option<[usize; 3]>> {
    let Some(counts) = keys.counts(key, HEAD_DIM)? else { return Ok(None) };
    counts.first_chunk().copied().map(Some).ok_or_else(|| keys.wrong(key, "three whole numbers"))
}

/// Where a user has added `rope_scaling` to a config of the new layout, it wins, as in transformers.
fn sections(config: Fields) -> Result<[Option<Fields>; 2]> {
    Ok([config.section("rope_scaling")?, config.section("rope_parameters")?])
}

fn scaling(keys: Fields, declared: Option<usize>, obstacles: &mut Vec<String>) -> Result<RopeScaling> {
    let required = |key| keys.positive(key)?.ok_or_else(|| keys.absent(key));
    let original = || {
        let key = "original_max_position_embeddings";
        keys.size(key, TOKENS)?.or(declared).ok_or_else(|| keys.absent(key))
    };
    Ok(match keys.text("rope_type")?.or(keys.text("type")?) {
        None if keys.get("factor").is_some() => return Err(keys.absent("rope_type")),
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: required("factor")? },
        Some("llama3") => {
            let low_freq_factor = required("low_freq_factor")?;
            let high_freq_factor = required("high_freq_factor")?;
            if high_freq_factor <= low_freq_factor {
                obstacles.push("RoPE's `high_freq_factor` must be above its `low_freq_factor`".into());
            }
            RopeScaling::Llama3 {
                factor: required("factor")?,
                original_tokens: original()?,
                low_freq_factor,
                high_freq_factor,
            }
        }
        Some("yarn") => {
            // Without a factor, transformers takes the ratio of the two windows.
            let factor = match (declared, keys.size("original_max_position_embeddings", TOKENS)?) {
                (Some(window), Some(original)) if keys.get("factor").is_none() => window as f64 / original as f64,
                _ => required("factor")?,
            };
            let derived = match (keys.number("mscale")?, keys.number("mscale_all_dim")?) {
                (Some(over), Some(under)) if over > 0.0 && under > 0.0 => {
                    yarn_scale(factor, over) / yarn_scale(factor, under)
                }
                _ => yarn_scale(factor, 1.0),
            };
            RopeScaling::Yarn {
                factor,
                original_tokens: original()?,
                beta_fast: keys.positive("beta_fast")?.unwrap_or(32.0),
                beta_slow: keys.positive("beta_slow")?.unwrap_or(1.0),
                attention_factor: keys.positive("attention_factor")?.unwrap_or(derived),
                truncate: keys.flag("truncate")?.unwrap_or(true),
            }
        }
        Some(other) => {
            obstacles.push(format!("RoPE type `{other}` is not supported"));
            RopeScaling::None
        }
    })
}
