//! A model's image tower, written as the mmproj that llama.cpp's converter would make.

use std::fmt::Display;
use std::io::Write;

use tare_files::gguf::{ALIGNMENT, Writer};
use tare_files::{Error, Result};
use tare_images::Sizing;
use tare_models::towers::{PATCHES, POSITIONS};
use tare_models::{Description, Design, FeedForward, Tower, Weight};
use tare_quant::BlockType;

use super::recipe::LARGEST_HALF;
use crate::mix::Mix;
use crate::spec::Spec;
use crate::weights::Weights;

/// Its matrices stay in floats under any mix.
pub struct Mmproj {
    spec: Spec,
    header: Vec<u8>,
    tensors: Vec<Output>,
}

struct Output {
    name: String,
    shape: Vec<u64>,
    kind: BlockType,
    /// One under another.
    sources: Vec<Weight>,
    /// Of a source that has both frames of each colour, the one that is taken.
    frame: Option<usize>,
}

impl Output {
    fn bytes(&self) -> u64 {
        self.kind.bytes(self.shape.iter().product::<u64>() as usize) as u64
    }
}

impl Mmproj {
    /// `None` for a model with no tower that runs. It reads no weight.
    pub fn of(model: &Spec, mix: Mix) -> Option<Self> {
        let spec = model.tower().ok()?.clone();
        let description = spec.description()?;
        let tower = description.shape.tower.as_ref()?;
        let tensors = outputs(&spec, &description, tower, mix);
        let mut writer = Writer::default();
        put_keys(&description, tower, &mut writer);
        tensors.iter().for_each(|it| writer.list(&it.name, &it.shape, it.kind, it.bytes()));
        Some(Self { spec, header: writer.finish(), tensors })
    }

    /// Writes the file from front to back. `name` is for errors.
    pub fn write(&self, out: &mut dyn Write, name: impl Display) -> Result<()> {
        let weights = Weights::map(&self.spec)?;
        let mut emit = |bytes: &[u8]| out.write_all(bytes).map_err(|cause| Error::io(&name, cause));
        emit(&self.header)?;
        for output in &self.tensors {
            let mut bytes = Vec::new();
            for source in &output.sources {
                self.append(&weights, source, output, &mut bytes)?;
            }
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT as usize), 0);
            emit(&bytes)?;
        }
        Ok(())
    }

    fn append(&self, weights: &Weights, source: &Weight, output: &Output, bytes: &mut Vec<u8>) -> Result<()> {
        let stored = weights.stored(source, 0)?.copied()?;
        let mut row = vec![0.0; stored.columns];
        let largest = if output.kind == BlockType::F16 { LARGEST_HALF } else { f32::MAX };
        for number in 0..stored.rows {
            stored.decode_row(number, &mut row);
            if let Some(value) = row.iter().find(|value| value.is_nan() || value.abs() > largest) {
                return Err(Error::invalid(&self.spec.origin, format!("tensor `{}` holds {value}", source.name)));
            }
            let taken = match output.frame {
                Some(frame) => &row.chunks(row.len() / 6).skip(frame).step_by(2).flatten().copied().collect(),
                None => &row,
            };
            let start = bytes.len();
            bytes.resize(start + output.kind.bytes(taken.len()), 0);
            output.kind.encoder().expect("floats encode")(taken, &mut bytes[start..]);
        }
        Ok(())
    }
}

fn outputs(spec: &Spec, model: &Description, tower: &Tower, mix: Mix) -> Vec<Output> {
    let mut all: Vec<Output> = Vec::new();
    for weight in &model.weights {
        let is_convolution = weight.name.starts_with(PATCHES.0);
        let kind = match spec.type_of(weight, 0) {
            // llama.cpp takes these in no other type on every device.
            _ if weight.is_widened() || is_convolution || weight.name == POSITIONS.0 => BlockType::F32,
            _ if mix.bulk.block_values() == 1 => mix.bulk,
            Some(BlockType::BF16) => BlockType::BF16,
            _ => BlockType::F16,
        };
        let name = match &weight.merged {
            Some(merged) if tower.design == Design::Qwen => tower.mmproj_name(&merged.name),
            _ => tower.mmproj_name(&weight.name),
        };
        let output = |name, shape, frame| Output { name, shape, kind, sources: vec![weight.clone()], frame };
        let patch = tower.cutting.patch as u64;
        let of_convolution = vec![weight.shape[0], 3, patch, patch];
        if let Some(above) = all.iter_mut().find(|output| output.name == name) {
            above.shape[0] += weight.shape[0];
            above.sources.push(weight.clone());
        } else if is_convolution && weight.columns() > tower.cutting.patch_values() {
            all.push(output(name.clone(), of_convolution.clone(), Some(0)));
            all.push(output(format!("{name}.1"), of_convolution, Some(1)));
        } else {
            all.push(output(name, if is_convolution { of_convolution } else { weight.shape.clone() }, None));
        }
    }
    all
}

fn put_keys(model: &Description, tower: &Tower, writer: &mut Writer) {
    let shape = &model.shape;
    let cutting = &tower.cutting;
    writer.put("general.architecture", "clip");
    writer.put("general.type", "mmproj");
    writer.put("clip.projector_type", tower.projector());
    writer.put("clip.has_vision_encoder", &true);
    writer.put("clip.use_gelu", &true);
    let (FeedForward::Dense { width } | FeedForward::Routed { width, .. }) = shape.layers[0].feed_forward;
    let mut counts = vec![
        ("projection_dim", tower.out_width),
        ("image_size", tower.table_rows.isqrt() * cutting.patch),
        ("patch_size", cutting.patch),
        ("embedding_length", shape.hidden),
        ("feed_forward_length", width),
        ("block_count", shape.layers.len()),
        ("attention.head_count", shape.first_heads().map_or(0, |heads| heads.queries)),
    ];
    match cutting.sizing {
        Sizing::Area { min_pixels, max_pixels } => {
            counts.push(("spatial_merge_size", cutting.merge));
            counts.extend([("image_min_pixels", min_pixels), ("image_max_pixels", max_pixels)]);
            let has_merger = Vec::from_iter((0..shape.layers.len()).map(|layer| tower.deepstack.contains(&layer)));
            writer.put("clip.vision.is_deepstack_layers", &has_merger);
        }
        Sizing::Tiles { longest_edge, .. } => {
            counts.extend([("projector.scale_factor", cutting.merge), ("preproc_image_size", longest_edge)]);
        }
    }
    counts.into_iter().for_each(|(key, count)| writer.put(&format!("clip.vision.{key}"), &(count as u32)));
    writer.put("clip.vision.attention.layer_norm_epsilon", &shape.norm_eps.unwrap_or_default());
    writer.put("clip.vision.image_mean", &cutting.mean.to_vec());
    writer.put("clip.vision.image_std", &cutting.std.to_vec());
}
