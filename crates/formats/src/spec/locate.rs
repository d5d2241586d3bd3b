//! Finds where a model's files keep each of its weights.

use std::ops::Range;

use tare_files::{Error, Result, Role, Tensor, TensorType};
use tare_models::{Weight, names};
use tare_quant::{BlockScales, BlockType};

use crate::spec::{Format, Spec};

const EXPERT: &str = "{expert}";
const SQUARE: u64 = BlockScales::SIDE as u64;

/// A tensor that holds all of a layer's experts, with one or two matrices for each.
struct Fused {
    /// The end of a weight's name, and what stands there in the tensor's.
    ending: &'static str,
    fused_ending: &'static str,
    /// The weight's place among an expert's matrices.
    place: u64,
    matrices: u64,
}

/// Transformers 5's, and those of a GGUF that keeps the first of them whole.
const FUSED: [Fused; 5] = [
    Fused { ending: "{expert}.gate_proj.weight", fused_ending: "gate_up_proj", place: 0, matrices: 2 },
    Fused { ending: "{expert}.up_proj.weight", fused_ending: "gate_up_proj", place: 1, matrices: 2 },
    Fused { ending: "{expert}.down_proj.weight", fused_ending: "down_proj", place: 0, matrices: 1 },
    Fused { ending: "gate_exps.weight", fused_ending: "gate_up_exps.weight", place: 0, matrices: 2 },
    Fused { ending: "up_exps.weight", fused_ending: "gate_up_exps.weight", place: 1, matrices: 2 },
];

/// A matrix's share of a tensor.
pub(crate) struct Share<'a> {
    pub tensor: &'a Tensor,
    /// Counted through all of the tensor's matrices.
    pub rows: Range<u64>,
    pub packing: Packing,
}

/// How a tensor holds a weight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    Whole,
    OneExpert,
    /// All the experts, with this many matrices for each.
    Fused(u64),
    /// With other weights, which have this many rows in all.
    Merged(u64),
    /// Each value counts as a row.
    Values,
}

impl<'a> Share<'a> {
    /// The `index`th of `of` equal runs of rows.
    pub fn part(tensor: &'a Tensor, index: u64, of: u64, packing: Packing) -> Option<Self> {
        let all_rows = tensor.values().checked_div(tensor.shape.last().copied().unwrap_or(1)).unwrap_or(0);
        let rows = all_rows.checked_div(of)?;
        (index < of).then(|| Self { tensor, rows: index * rows..(index + 1) * rows, packing })
    }
}

impl Spec {
    /// The tensor that holds a weight, or one expert of a stack.
    #[doc(hidden)]
    pub fn tensor_of(&self, weight: &Weight, expert: usize) -> Option<&Tensor> {
        let interleaving = || self.tensor(&self.interleaved_tensors(weight)?.values.name);
        self.share(weight, expert).map(|share| share.tensor).or_else(interleaving)
    }

    /// The type in which that is multiplied.
    #[doc(hidden)]
    pub fn type_of(&self, weight: &Weight, expert: usize) -> Option<BlockType> {
        self.interleaved_tensors(weight)
            .map_or_else(|| self.tensor_of(weight, expert)?.kind.block(), |tensors| tensors.kind())
    }

    /// What this model's format calls a weight.
    pub(crate) fn name_of(&self, weight: &Weight, expert: usize) -> String {
        match (self.format, self.interleaving(weight)) {
            (_, Some(interleaving)) => interleaving.name.clone(),
            (Format::Safetensors, _) if weight.interleaving.is_none() => {
                weight.in_checkpoint.replace(EXPERT, &expert.to_string())
            }
            _ => weight.name.clone(),
        }
    }

    /// `None` also for a weight that is interleaved.
    pub(crate) fn share(&self, weight: &Weight, expert: usize) -> Option<Share<'_>> {
        let is_stack = weight.in_checkpoint.contains(EXPERT) && !weight.is_widened();
        let name = self.name_of(weight, expert);
        let merged = weight.merged.as_ref().map(|merged| match self.format {
            Format::Safetensors => (merged, &merged.in_checkpoint),
            Format::Gguf | Format::Config => (merged, &merged.name),
        });
        let own = self.named(&name).filter(|_| merged.is_none_or(|(_, merged)| *merged != name));
        match (own, self.format) {
            _ if self.interleaving(weight).is_some() => None,
            (Some(tensor), Format::Safetensors) if is_stack && weight.interleaving.is_none() => {
                Share::part(tensor, 0, 1, Packing::OneExpert)
            }
            (Some(tensor), _) if is_stack => Share::part(tensor, expert as u64, *tensor.shape.first()?, Packing::Whole),
            (Some(tensor), _) => Share::part(tensor, 0, 1, Packing::Whole),
            (None, _) if is_stack => self.fused_share(weight, expert as u64),
            // Of two tied tensors, a writer may keep either.
            (None, format) if weight.name == names::EMBEDDING.0 => {
                let head = self.tensor(if format == Format::Safetensors { names::HEAD.1 } else { names::HEAD.0 });
                Share::part(head.filter(|head| head.role == Role::Embedding)?, 0, 1, Packing::Whole)
            }
            (None, _) => {
                let (merged, name) = merged?;
                let rows = merged.first_row..merged.first_row + weight.rows() as u64;
                Some(Share { tensor: self.named(name)?, rows, packing: Packing::Merged(merged.all_rows) })
            }
        }
    }

    /// transformers finds a decoder's tensors without their prefix too, and beside an image encoder's under a longer one.
    pub(crate) fn named(&self, name: &str) -> Option<&Tensor> {
        self.tensor(name).or_else(|| {
            let bare = name.strip_prefix("model.")?;
            let prefixes = ["", "model.language_model.", "model.text_model."];
            prefixes.iter().find_map(|prefix| self.tensor(&format!("{prefix}{bare}")))
        })
    }

    fn fused_share(&self, weight: &Weight, expert: u64) -> Option<Share<'_>> {
        let name = if self.format == Format::Safetensors { &weight.in_checkpoint } else { &weight.name };
        let Fused { ending, fused_ending, place, matrices } = *FUSED.iter().find(|it| name.ends_with(it.ending))?;
        let tensor = self.named(&name.replace(ending, fused_ending))?;
        Share::part(tensor, expert * matrices + place, tensor.shape.first()? * matrices, Packing::Fused(matrices))
    }

    /// The type of a weight's block scales, if it has any.
    #[doc(hidden)]
    pub fn scales_type(&self, weight: &Weight) -> Option<BlockType> {
        self.scales(&self.share(weight, 0)?).ok()??.tensor.kind.block()
    }

    /// The tensor whose name is an NVFP4 weight's, with another last word.
    pub(crate) fn beside_nvfp4(&self, tensor: &Tensor, word: &str) -> Option<&Tensor> {
        let is_nvfp4 = tensor.kind == TensorType::Block(BlockType::NVFP4);
        self.tensor(&format!("{}.{word}", tensor.name.strip_suffix(".weight").filter(|_| is_nvfp4)?))
    }

    /// The one number that a share of an NVFP4 tensor is multiplied by. Its share counts values.
    fn matrix_scale<'a>(&self, share: &Share, scales: &'a Tensor) -> Result<Share<'a>> {
        let (matrices, rows) = match share.tensor.shape[..] {
            [experts, rows @ 1..=u64::MAX, _] => (experts, rows),
            _ => (1, u64::MAX),
        };
        if scales.values() != matrices || scales.kind != TensorType::Block(BlockType::F32) {
            let Tensor { name, shape, kind, .. } = scales;
            return Err(Error::invalid(
                &self.origin,
                format!("tensor `{name}` is {shape:?} {kind}, not [{matrices}] F32"),
            ));
        }
        let index = share.rows.start / rows;
        Ok(Share { tensor: scales, rows: index..index + 1, packing: Packing::Values })
    }

    /// The scales of a share of an NVFP4 tensor, or of an FP8 tensor in a checkpoint. A config's tensors stand for both
    /// together.
    pub(crate) fn scales(&self, share: &Share) -> Result<Option<Share<'_>>> {
        let tensor = share.tensor;
        if let Some(scales) = self.beside_nvfp4(tensor, "scale") {
            return self.matrix_scale(share, scales).map(Some);
        }
        if tensor.kind != TensorType::Block(BlockType::F8_E4M3) || self.format == Format::Config {
            return Ok(None);
        }
        let invalid = |cause: String| Err(Error::invalid(&self.origin, cause));
        let (stacked, rows, columns) = match (&tensor.shape[..], share.packing) {
            ([stacked @ .., rows @ 1..=u64::MAX, columns], Packing::Fused(_)) => (stacked, *rows, *columns),
            ([rows @ 1..=u64::MAX, columns], _) => (&[][..], *rows, *columns),
            _ => return invalid(format!("tensor `{}` is FP8, which runs only as a matrix", tensor.name)),
        };
        let first_row = share.rows.start % rows;
        if !first_row.is_multiple_of(SQUARE) {
            return invalid(format!("a square of scales in tensor `{}` reaches across two matrices", tensor.name));
        }
        let name = format!("{}_scale_inv", tensor.name);
        let squares = [stacked, &[rows.div_ceil(SQUARE), columns.div_ceil(SQUARE)]].concat();
        let is_float = |scales: &Tensor| scales.kind.block().is_some_and(|kind| BlockScales::TYPES.contains(&kind));
        match self.tensor(&name) {
            Some(scales) if scales.shape == squares && is_float(scales) => {
                let first = share.rows.start / rows * rows.div_ceil(SQUARE) + first_row / SQUARE;
                let rows = first..first + (share.rows.end - share.rows.start).div_ceil(SQUARE);
                Ok(Some(Share { tensor: scales, rows, packing: share.packing }))
            }
            Some(Tensor { kind, shape, .. }) => {
                invalid(format!("tensor `{name}` is {shape:?} {kind}, not {squares:?} floats"))
            }
            None => invalid(format!("tensor `{name}` is missing, and FP8 weights mean nothing without their scales")),
        }
    }
}
