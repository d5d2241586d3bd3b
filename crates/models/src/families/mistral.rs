//! Mistral: Llama's layers, each of which may see only a sliding window of the last tokens.

use tare_files::Result;

use super::llama;
use crate::family::Family;
use crate::headers::Config;
use crate::shape::{Shape, layer};

pub static FAMILY: Family = Family {
    model_types: &["mistral"],
    class: Some("MistralForCausalLM"),
    architectures: &[],
    defaults: &[("sliding_window", 4096)],
    from_config,
    from_gguf: llama::from_gguf,
    write: llama::write,
    write_predictor: None,
    export: Some(llama::export),
};

fn from_config(config: &Config) -> Result<Shape> {
    config.shape(|index| Ok(layer(config.attention(config.window(index, true, true)?)?, config.dense()?)))
}
