//! Qwen2 and 2.5: Llama's layers, with biases on the queries, keys and values.

use tare_files::Result;
use tare_files::limits::LAYERS;

use super::llama;
use crate::export::Export;
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::shape::{Biases, Shape, layer};

pub static FAMILY: Family = Family {
    model_types: &["qwen2"],
    class: Some("Qwen2ForCausalLM"),
    architectures: &["qwen2"],
    defaults: &[("sliding_window", 4096), ("max_window_layers", 28)],
    from_config,
    from_gguf,
    write: llama::write,
    write_predictor: None,
    export: Some(export),
};

fn from_config(config: &Config) -> Result<Shape> {
    let shape = config.shape(|index| Ok(layer(config.attention(window(config, index)?)?, config.dense()?)))?;
    Ok(Shape { biases: Biases { qkv: true, ..Biases::default() }, ..shape })
}

/// Where a window is in use, the layers from `max_window_layers` on have it.
pub(super) fn window(config: &Config, index: usize) -> Result<Option<usize>> {
    config.window(index, false, Some(index) >= config.keys.count("max_window_layers", LAYERS)?)
}

pub(super) fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    let mut shape = llama::without_experts(gguf.usual_shape(|_| true)?);
    if gguf.window(0, true)?.is_some() && gguf.keys.get("attention.sliding_window_pattern").is_none() {
        shape.obstacles.push("it has a sliding window, and does not say in which layers".into());
    }
    Ok(shape)
}

fn export(shape: &Shape) -> Result<Export, &'static str> {
    let mut heads = shape.layers.iter().filter_map(|layer| layer.mixer.heads());
    if heads.any(|heads| heads.query_width() != shape.hidden) {
        return Err("Qwen2 with its own `head_dim`");
    }
    Ok(Export::renamed("qwen2", shape))
}
