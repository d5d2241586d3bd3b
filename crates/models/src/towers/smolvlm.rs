//! SmolVLM's tower: SigLIP on tiles of a fixed size, and one matrix from each square of patches to a token.

use tare_files::{Fields, Result};
use tare_images::{Cutting, Layout, Sizing};

use super::blocks::{
    MOST_MERGED, MOST_PATCH_PIXELS, MOST_SIDE_PIXELS, PATCHES, POSITIONS, Sizes, colours, named, transformer_layer,
};
use crate::names::Name;
use crate::shape::Shape;
use crate::tower_shape::{Design, Tower};
use crate::writer::Writer;

pub(super) const MARKER: &str = "<image>";
pub(super) const PROJECTOR_TYPE: &str = "idefics3";
pub(super) const PREFIXES: &[&str] = &["model.vision_model.", "v."];

const AROUND: &str = "<fake_token_around_image>";
const FINAL_NORM: Name = named("post_ln.weight");
const PROJECTOR: Name = named("projector.weight");

const USUAL: Sizes = Sizes { layers: 12, hidden: 1152, heads: 16, inner: 3072, eps: 1e-6 };

pub(super) fn write(p: &Writer, tower: &Tower) {
    let embedded = p.linear(p.given(tower.cutting.patch_values()), PATCHES, p.shape.hidden, true);
    let mut residual = p.add(embedded, p.stretch(POSITIONS, tower.table_rows));
    for (p, layer) in p.layers() {
        residual = transformer_layer(&p, residual, layer);
    }
    let x = p.layer_norm(residual, FINAL_NORM, 1);
    p.outlets(vec![p.linear_of_groups(x, PROJECTOR, tower.out_width, false, tower.group())]);
}

/// Each tile under its row and column, and then the whole picture.
pub(super) fn frame(layout: Layout) -> Vec<String> {
    let mut pieces = Vec::new();
    if let Some((rows, columns)) = layout.tiles {
        for row in 1..=rows {
            for column in 1..=columns {
                pieces.extend([AROUND.into(), format!("<row_{row}_col_{column}>"), MARKER.into()]);
            }
            pieces.push("\n".into());
        }
        pieces.push("\n".into());
    }
    pieces.extend([AROUND, "<global-img>", MARKER, AROUND].map(String::from));
    pieces
}

pub(super) fn respellings() -> Vec<(String, String)> {
    let pairs = [
        ("embeddings.patch_embedding", "patch_embd"),
        ("embeddings.position_embedding", "position_embd"),
        ("encoder.layers.", "blk."),
        ("layer_norm", "ln"),
        ("self_attn.", "attn_"),
        ("mlp.fc1", "ffn_up"),
        ("mlp.fc2", "ffn_down"),
        ("post_layernorm", "post_ln"),
        ("model.connector.modality_projection.proj", "projector"),
        ("mm.model.fc", "projector"),
        ("_proj.", "."),
    ];
    pairs.map(|(theirs, own)| (theirs.into(), own.into())).into()
}

pub(super) fn mmproj_name(own: &str) -> String {
    own.replace("projector", "mm.model.fc")
}

pub(super) fn from_config(config: Fields, keys: Fields, processor: Fields, out_width: usize) -> Result<Shape> {
    let size = processor.section("size")?.unwrap_or(processor);
    let longest_edge = size.size("longest_edge", MOST_SIDE_PIXELS)?;
    let merge = config.size("scale_factor", MOST_MERGED)?.unwrap_or(2);
    let tower = tower(keys, processor, merge, longest_edge, out_width)?;
    let mut shape = USUAL.in_config(keys, "num_hidden_layers", "num_attention_heads")?.shape(keys, tower)?;
    if processor.flag("do_image_splitting")? == Some(false) {
        shape.obstacles.push("`do_image_splitting` false is not supported".into());
    }
    Ok(shape)
}

pub(super) fn from_gguf(keys: Fields, out_width: usize) -> Result<Shape> {
    let merge = keys.required("projector.scale_factor", MOST_MERGED)?;
    let tower = tower(keys, keys, merge, keys.size("preproc_image_size", MOST_SIDE_PIXELS)?, out_width)?;
    USUAL.in_gguf(keys)?.shape(keys, tower)
}

fn tower(
    keys: Fields,
    processor: Fields,
    merge: usize,
    longest_edge: Option<usize>,
    out_width: usize,
) -> Result<Tower> {
    let patch = keys.required("patch_size", MOST_PATCH_PIXELS)?;
    let tile = keys.required("image_size", MOST_SIDE_PIXELS)?;
    if !tile.is_multiple_of(patch * merge) {
        return Err(keys.wrong("image_size", &format!("a multiple of {}", patch * merge)));
    }
    let sizing = Sizing::Tiles { longest_edge: longest_edge.unwrap_or(4 * tile), tile };
    let mean = colours(processor, "image_mean")?;
    Ok(Tower {
        design: Design::SmolVlm,
        cutting: Cutting { patch, merge, mean, std: colours(processor, "image_std")?, sizing },
        table_rows: (tile / patch).pow(2),
        out_width,
        deepstack: Vec::new(),
        has_frames_apart: false,
    })
}
