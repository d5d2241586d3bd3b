//! Gemma 3, which is only counted. Five layers in six have a sliding window.

use tare_files::Result;
use tare_files::limits::LAYERS;

use crate::counted;
use crate::family::Family;
use crate::headers::Config;
use crate::names::Name;
use crate::shape::{Shape, layer};
use crate::vision::{Encoder, linear, norm};
use crate::writer::Writer;

const AFTER_ATTENTION: Name = Name("post_attention_norm.weight", "post_attention_layernorm.weight");
const AFTER_FEED_FORWARD: Name = Name("post_ffw_norm.weight", "post_feedforward_layernorm.weight");

pub static FAMILY: Family = Family {
    model_types: &["gemma3"],
    class: None,
    architectures: &["gemma3"],
    defaults: &[
        ("vocab_size", 262_208),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("sliding_window", 4096),
        ("sliding_window_pattern", 6),
    ],
    from_config,
    from_gguf: |gguf| gguf.usual_shape(|index| !(index + 1).is_multiple_of(6)),
    write,
    write_predictor: None,
    export: None,
};

fn write(p: &Writer) {
    counted::embedding(p);
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        counted::projections(&p, heads);
        counted::head_norms(&p, heads);
        counted::attention(&p, heads);
        counted::feed_forward(&p, layer.feed_forward);
        p.weight(AFTER_ATTENTION, &[p.shape.hidden]);
        p.weight(AFTER_FEED_FORWARD, &[p.shape.hidden]);
    }
    counted::ending(p);
}

fn from_config(config: &Config) -> Result<Shape> {
    let mut shape = config.shape(|index| {
        let slides = config.is_off_beat("sliding_window_pattern", index)?.unwrap_or(true);
        Ok(layer(config.attention(config.window(index, true, slides)?)?, config.dense()?))
    })?;
    shape.biases = config.attention_biases(false)?;
    shape.tied |= config.ties()?.is_none();
    if let Some(encoder @ Encoder { hidden, patch, .. }) = Encoder::of(config.outer)? {
        let patches = (encoder.size("image_size", 1 << 14, 224)? / patch).pow(2);
        let embedding = linear(3 * patch * patch, hidden) + patches * hidden;
        let layers = encoder.size("num_hidden_layers", LAYERS, 27)? * encoder.layer;
        let projector = hidden + hidden * shape.hidden as u64;
        shape.vision_parameters = embedding + layers + norm(hidden) + projector;
    }
    Ok(shape)
}
