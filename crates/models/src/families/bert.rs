//! BERT and its kin: embedding models, which are only counted and keep no cache.

use tare_files::Result;

use crate::counted;
use crate::family::Family;
use crate::headers::Config;
use crate::names::{ATTENTION_NORM, DOWN, FEED_FORWARD_NORM, FINAL_NORM, Name, UP};
use crate::shape::{Biases, FeedForward, Shape, layer};
use crate::writer::Writer;

const POSITIONS: Name = Name("position_embd.weight", "embeddings.position_embeddings.weight");
const POOLER: Name = Name("pooler.weight", "pooler.dense.weight");

pub static FAMILY: Family = Family {
    model_types: &["bert", "roberta", "xlm-roberta"],
    class: None,
    architectures: &["bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2"],
    defaults: &[],
    from_config,
    from_gguf: |gguf| Ok(Shape { embeds: true, pooling: None, ..gguf.usual_shape(|_| true)? }),
    write,
    write_predictor: None,
    export: None,
};

fn write(p: &Writer) {
    let Shape { hidden, biases, .. } = *p.shape;
    counted::embedding(p);
    for (p, layer) in p.layers() {
        let heads = p.heads(layer);
        counted::projections(&p, heads);
        counted::attention(&p, heads);
        if let FeedForward::Dense { width } = layer.feed_forward {
            p.weight(FEED_FORWARD_NORM, &[hidden]);
            p.matrix(UP, width, hidden, biases.feed_forward);
            p.matrix(DOWN, hidden, width, biases.feed_forward);
        } else {
            counted::feed_forward(&p, layer.feed_forward);
        }
        p.bias(ATTENTION_NORM, &[hidden]);
        p.bias(FEED_FORWARD_NORM, &[hidden]);
    }
    counted::ending(p);
    p.bias(FINAL_NORM, &[hidden]);
    p.weight(POSITIONS, &[p.shape.position_rows, hidden]);
    p.matrix(POOLER, hidden, hidden, true);
}

fn from_config(config: &Config) -> Result<Shape> {
    let shape = config.shape(|_| Ok(layer(config.attention(None)?, config.dense()?)))?;
    let biases = Biases { feed_forward: true, ..config.attention_biases(true)? };
    Ok(Shape { biases, embeds: true, tied: true, ..shape })
}
