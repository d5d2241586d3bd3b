//! Mixtral, which is only counted.

use tare_files::Result;

use super::llama;
use crate::counted;
use crate::family::Family;
use crate::headers::Config;
use crate::shape::{Shape, layer};
use crate::writer::Writer;

pub static FAMILY: Family = Family {
    model_types: &["mixtral"],
    class: None,
    architectures: &[],
    defaults: &[],
    from_config,
    from_gguf: llama::from_gguf,
    write,
    write_predictor: None,
    export: None,
};

fn write(p: &Writer) {
    counted::embedding(p);
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        counted::projections(&p, heads);
        counted::attention(&p, heads);
        counted::feed_forward(&p, layer.feed_forward);
    }
    counted::ending(p);
}

fn from_config(config: &Config) -> Result<Shape> {
    config.require_experts()?;
    config
        .shape(|index| Ok(layer(config.attention(config.window(index, true, true)?)?, config.experts_or_dense(index)?)))
}
