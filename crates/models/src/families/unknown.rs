//! Any other architecture. Its state is estimated from the keys that known families use, and its tensors are not known.
//!
//! Where the headers do not say which layers slide, none is taken to, so that the estimate errs high.

use tare_files::Result;
use tare_files::limits::{TOKENS, WIDTH};

use super::{deepseek, qwen_hybrid};
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::shape::{FeedForward, Mixer, Shape, layer};
use crate::state::Memory;
use crate::writer::Writer;

pub static FAMILY: Family = Family {
    model_types: &[],
    class: None,
    architectures: &[],
    defaults: &[],
    from_config,
    from_gguf,
    write,
    write_predictor: None,
    export: None,
};

fn write(p: &Writer) {
    for (p, layer) in p.layers() {
        p.keep(Memory::of(layer.mixer));
    }
}

fn from_config(config: &Config) -> Result<Shape> {
    let shape = config.shape(|index| {
        let mixer = mixer_in_config(config, index)?;
        let dense = FeedForward::Dense { width: config.keys.count("intermediate_size", WIDTH)?.unwrap_or(0) };
        Ok(layer(mixer, config.experts(index)?.unwrap_or(dense)))
    })?;
    Ok(Shape { biases: config.attention_biases(false)?, ..shape })
}

fn mixer_in_config(config: &Config, index: usize) -> Result<Mixer> {
    let listed = config.layer_type(index, &["full_attention", "sliding_attention", "linear_attention"])?;
    if let Some(delta) = qwen_hybrid::delta_in_config(config, index, listed)? {
        return Ok(delta);
    } else if let Some(latent) = deepseek::latent_in_config(config)? {
        return Ok(latent);
    }
    let by_pattern = config.is_off_beat("sliding_window_pattern", index)?;
    let slides = config.keys.flag("use_sliding_window")? != Some(false)
        && listed.map(|kind| kind == "sliding_attention").or(by_pattern) == Some(true);
    config.attention(if slides { config.keys.size("sliding_window", TOKENS)? } else { None })
}

fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    gguf.shape(|index| {
        let feed_forward = gguf.feed_forward(index, true)?;
        let mixer = if qwen_hybrid::is_recurrent_in_gguf(gguf, index, 1)? {
            qwen_hybrid::delta_in_gguf(gguf)?
        } else {
            deepseek::latent_in_gguf(gguf, gguf.attention_or_none(index, gguf.window(index, false)?)?)?
        };
        Ok(layer(mixer, feed_forward))
    })
}
