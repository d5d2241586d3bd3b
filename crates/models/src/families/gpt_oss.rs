//! gpt-oss, which is only counted. Every other layer has a sliding window, and every projection a bias.

use tare_files::Result;

use crate::counted;
use crate::family::Family;
use crate::headers::Config;
use crate::names::Name;
use crate::shape::{Biases, Shape, layer};
use crate::writer::Writer;

const SINKS: Name = Name("attn_sinks.weight", "self_attn.sinks");

pub static FAMILY: Family = Family {
    model_types: &["gpt_oss"],
    class: None,
    architectures: &["gpt-oss", "gptoss"],
    defaults: &[("sliding_window", 128), ("sliding_window_pattern", 2)],
    from_config,
    from_gguf: |gguf| gguf.usual_shape(|index| index.is_multiple_of(2)),
    write,
    write_predictor: None,
    export: None,
};

fn write(p: &Writer) {
    counted::embedding(p);
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        counted::projections(&p, heads);
        p.weight(SINKS, &[heads.queries]);
        counted::attention(&p, heads);
        counted::feed_forward(&p, layer.feed_forward);
    }
    counted::ending(p);
}

fn from_config(config: &Config) -> Result<Shape> {
    config.require_experts()?;
    let shape = config.shape(|index| {
        let slides = config.is_off_beat("sliding_window_pattern", index)?.unwrap_or(true);
        Ok(layer(config.attention(config.window(index, true, slides)?)?, config.experts_or_dense(index)?))
    })?;
    Ok(Shape { biases: Biases { feed_forward: true, ..config.attention_biases(true)? }, ..shape })
}
