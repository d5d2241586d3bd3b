//! The tower of Qwen3-VL, and of Qwen3.5 and its successors. Only Qwen3-VL's has mergers within it.

use tare_files::limits::{LAYERS, WIDTH};
use tare_files::{Fields, Result, Tensor};
use tare_images::{Cutting, Sizing};

use super::blocks::{MOST_MERGED, MOST_PATCH_PIXELS, PATCHES, POSITIONS, Sizes, colours, named, transformer_layer};
use crate::names::Name;
use crate::positions::Axes;
use crate::program::Value;
use crate::rope::{Rope, RopeScaling};
use crate::shape::{Activation, Shape};
use crate::tower_shape::{Design, Tower};
use crate::writer::Writer;

pub(super) const MARKER: &str = "<|image_pad|>";
pub(super) const PROJECTOR_TYPE: &str = "qwen3vl_merger";
pub(super) const PREFIXES: &[&str] = &["model.visual.", "visual.", "v."];

const SECOND_FRAME: Name = named("patch_embd.weight.1");
const MERGER: [Name; 3] = [named("merger.norm.weight"), named("merger.fc1.weight"), named("merger.fc2.weight")];
const DEEPSTACK: [Name; 3] = [named("stack.norm.weight"), named("stack.fc1.weight"), named("stack.fc2.weight")];
const IN_MMPROJ: [(&str, &str); 3] = [("post_ln", "merger.norm"), ("mm.0", "merger.fc1"), ("mm.2", "merger.fc2")];

const USUAL: Sizes = Sizes { layers: 27, hidden: 1152, heads: 16, inner: 4304, eps: 1e-6 };
const USUAL_THETA: f64 = 10_000.0;
const USUAL_TABLE_ROWS: usize = 48 * 48;
const USUAL_PIXELS: [usize; 2] = [1 << 16, 1 << 24];
const MOST_PIXELS: usize = 1 << 30;

pub(super) fn write(p: &Writer, tower: &Tower) {
    let mut residual = p.add(embedded(p, tower), p.stretch(POSITIONS, tower.table_rows));
    let mut deepstack = Vec::new();
    for (index, (p, layer)) in p.layers().enumerate() {
        residual = transformer_layer(&p, residual, layer);
        if tower.deepstack.contains(&index) {
            deepstack.push(merged(&p, residual, DEEPSTACK, tower, tower.group()));
        }
    }
    p.outlets([vec![merged(p, residual, MERGER, tower, 1)], deepstack].concat());
}

/// An image is fed as two equal frames of a video.
fn embedded(p: &Writer, tower: &Tower) -> Value {
    let hidden = p.shape.hidden;
    let patch = p.given(tower.cutting.patch_values());
    if tower.has_frames_apart {
        return p.add(p.linear(patch, PATCHES, hidden, true), p.linear(patch, SECOND_FRAME, hidden, false));
    }
    let [red, green, blue] = p.deal(patch, 1, [p.width(patch) / 3; 3]).map(|colour| p.repeat(colour, 2));
    p.linear(p.join(p.join(red, green), blue), PATCHES, hidden, true)
}

/// `normed_together` patches share a norm.
fn merged(p: &Writer, x: Value, [norm, up, down]: [Name; 3], tower: &Tower, normed_together: usize) -> Value {
    let group = tower.group();
    let x = p.linear_of_groups(p.layer_norm(x, norm, normed_together), up, group * p.shape.hidden, true, group);
    p.linear_of_groups(p.activate(x, Activation::ErfGelu), down, tower.out_width, true, group)
}

/// From a checkpoint's, llama.cpp's and Ollama's.
pub(super) fn respellings(tower: &Tower) -> Vec<(String, String)> {
    let mut all = Vec::new();
    for (number, layer) in tower.deepstack.iter().enumerate() {
        let theirs = [
            format!("deepstack_merger_list.{number}."),
            format!("deepstack_merger.{number}."),
            format!("deepstack.{layer}."),
        ];
        all.extend(theirs.map(|theirs| (theirs, format!("blk.{layer}.stack."))));
    }
    let pairs = [
        ("blocks.", "blk."),
        ("patch_embed.proj", "patch_embd"),
        ("patch_embed", "patch_embd"),
        ("pos_embed", "position_embd"),
        ("norm1", "ln1"),
        ("norm2", "ln2"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
        ("linear_fc", "fc"),
    ];
    all.extend(pairs.into_iter().chain(IN_MMPROJ).map(|(theirs, own)| (theirs.into(), own.into())));
    all
}

pub(super) fn mmproj_name(own: &str) -> String {
    if own.contains(".stack.") {
        return own.replace("blk.", "deepstack.").replace(".stack.", ".");
    }
    IN_MMPROJ.iter().fold(own.into(), |name: String, (theirs, own)| name.replace(own, theirs))
}

pub(super) fn from_config(keys: Fields, processor: Fields, out_width: usize) -> Result<Shape> {
    let size = processor.section("size")?.unwrap_or(processor);
    let area = |key, edge, usual| -> Result<usize> {
        Ok(processor.size(key, MOST_PIXELS)?.or(size.size(edge, MOST_PIXELS)?).unwrap_or(usual))
    };
    let pixels =
        [area("min_pixels", "shortest_edge", USUAL_PIXELS[0])?, area("max_pixels", "longest_edge", USUAL_PIXELS[1])?];
    let tower = Tower {
        design: Design::Qwen,
        cutting: cutting(keys, processor, pixels)?,
        table_rows: keys.size("num_position_embeddings", WIDTH)?.unwrap_or(USUAL_TABLE_ROWS),
        out_width,
        deepstack: keys.counts("deepstack_visual_indexes", LAYERS)?.unwrap_or_default(),
        has_frames_apart: false,
    };
    let theta = keys.section("rope_parameters")?.unwrap_or(keys).positive("rope_theta")?;
    shape(USUAL.in_config(keys, "depth", "num_heads")?, keys, tower, theta.unwrap_or(USUAL_THETA))
}

/// Ollama leaves out keys, so the tensors tell what they can.
pub(super) fn from_gguf(keys: Fields, tensors: &[Tensor], out_width: usize) -> Result<Shape> {
    let ending_in = |ends: &[&str]| tensors.iter().find(|it| ends.iter().any(|end| it.name.ends_with(end)));
    let rows = |ends: &[&str]| Some((*ending_in(ends)?.shape.first()?).min(WIDTH as u64) as usize);
    let area = |names: &[&str], usual| keys.count_of(names, MOST_PIXELS).map(|given| given.unwrap_or(usual).max(1));
    let pixels = [
        area(&["image_min_pixels", "shortest_edge"], USUAL_PIXELS[0])?,
        area(&["image_max_pixels", "longest_edge"], USUAL_PIXELS[1])?,
    ];
    let flags = keys.list("is_deepstack_layers")?.unwrap_or_default();
    let flagged = (0..flags.len()).filter(|&layer| flags[layer] == true).collect();
    let tower = Tower {
        design: Design::Qwen,
        cutting: cutting(keys, keys, pixels)?,
        table_rows: rows(&[POSITIONS.0, "pos_embed.weight"]).unwrap_or(USUAL_TABLE_ROWS),
        out_width,
        deepstack: keys.counts("deepstack_visual_indexes", LAYERS)?.unwrap_or(flagged),
        has_frames_apart: ending_in(&[SECOND_FRAME.0]).is_some(),
    };
    let usual = Sizes { inner: rows(&["mlp.linear_fc1.weight"]).unwrap_or(USUAL.inner), ..USUAL };
    shape(usual.in_gguf(keys)?, keys, tower, USUAL_THETA)
}

fn cutting(keys: Fields, processor: Fields, [min_pixels, max_pixels]: [usize; 2]) -> Result<Cutting> {
    Ok(Cutting {
        patch: keys.size("patch_size", MOST_PATCH_PIXELS)?.unwrap_or(16),
        merge: keys.size("spatial_merge_size", MOST_MERGED)?.unwrap_or(2),
        mean: colours(processor, "image_mean")?,
        std: colours(processor, "image_std")?,
        sizing: Sizing::Area { min_pixels, max_pixels },
    })
}

fn shape(sizes: Sizes, keys: Fields, mut tower: Tower, theta: f64) -> Result<Shape> {
    // transformers takes them in the order of the layers, and passes over any that is past the last.
    tower.deepstack.retain(|&layer| layer < sizes.layers);
    tower.deepstack.sort_unstable();
    tower.deepstack.dedup();
    let mut shape = sizes.shape(keys, tower)?;
    if shape.first_heads().is_some_and(|heads| !heads.key_dim.is_multiple_of(4)) {
        shape.obstacles.push("a head's channels cannot be shared between rows and columns in pairs".into());
    }
    let rope = Rope { theta, interleaved: false, scaling: RopeScaling::None };
    Ok(Shape { rope: Some(rope), axes: Axes::RowThenColumn, ..shape })
}
