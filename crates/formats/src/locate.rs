//! Finds where a model's files keep each of its weights.

use tare_files::{Error, Result, Role, Tensor, TensorType};
use tare_models::{Weight, names};
use tare_quant::{BlockScales, BlockType};

use crate::released::Slot;
use crate::spec::{Format, Spec};

const EXPERT: &str = "{expert}";
/// Transformers 5 keeps all of a layer's experts in two tensors. For each end of a name: that tensor, the matrix's
/// place within one expert's rows, and how many matrices those rows hold.
const FUSED_EXPERTS: [(&str, &str, u64, u64); 3] = [
    ("{expert}.gate_proj.weight", "gate_up_proj", 0, 2),
    ("{expert}.up_proj.weight", "gate_up_proj", 1, 2),
    ("{expert}.down_proj.weight", "down_proj", 0, 1),
];

/// A matrix's share of a tensor: the `index`th of `of` equal runs of rows.
pub(crate) struct Share<'a> {
    pub tensor: &'a Tensor,
    pub index: u64,
    pub of: u64,
    pub packing: Packing,
}

/// How a tensor holds a weight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    Whole,
    OneExpert,
    /// All the experts, with this many matrices for each.
    Fused(u64),
}

impl Spec {
    /// The tensor that holds a weight, or one expert of a stack.
    #[doc(hidden)]
    pub fn tensor_of(&self, weight: &Weight, expert: usize) -> Option<&Tensor> {
        Some(self.share(weight, expert)?.tensor)
    }

    /// The tensor that holds a slot's weight.
    pub fn holder(&self, slot: Slot) -> Option<&Tensor> {
        let (weight, expert) = slot.weight();
        self.tensor_of(&weight, expert)
    }

    /// The stored type of a slot's weight, if the model has that weight in a ggml type.
    pub fn block_type(&self, slot: Slot) -> Option<BlockType> {
        self.holder(slot)?.kind.block()
    }

    /// What this model's format calls a weight.
    pub(crate) fn name_of(&self, weight: &Weight, expert: usize) -> String {
        match self.format {
            Format::Safetensors => weight.in_checkpoint.replace(EXPERT, &expert.to_string()),
            Format::Gguf | Format::Config => weight.name.clone(),
        }
    }

    pub(crate) fn share(&self, weight: &Weight, expert: usize) -> Option<Share<'_>> {
        let name = self.name_of(weight, expert);
        let is_stack = weight.in_checkpoint.contains(EXPERT);
        // transformers finds a decoder's tensors with or without the prefix.
        let named = self.tensor(&name).or_else(|| self.tensor(name.strip_prefix("model.")?));
        let all_of = |tensor, packing| Share { tensor, index: 0, of: 1, packing };
        let share = match (named, self.format) {
            (Some(tensor), Format::Safetensors) if is_stack => all_of(tensor, Packing::OneExpert),
            (None, Format::Safetensors) if is_stack => self.fused_share(weight, expert as u64)?,
            (Some(tensor), _) if is_stack => {
                Share { tensor, index: expert as u64, of: *tensor.shape.first()?, packing: Packing::Whole }
            }
            // Of two tied tensors, a writer may keep either.
            (None, format) if weight.name == names::EMBEDDING.0 => {
                let head = self.tensor(if format == Format::Safetensors { names::HEAD.1 } else { names::HEAD.0 });
                all_of(head.filter(|head| head.role == Role::Embedding)?, Packing::Whole)
            }
            _ => all_of(named?, Packing::Whole),
        };
        (share.index < share.of).then_some(share)
    }

    fn fused_share(&self, weight: &Weight, expert: u64) -> Option<Share<'_>> {
        let &(end, fused, place, matrices) =
            FUSED_EXPERTS.iter().find(|(end, ..)| weight.in_checkpoint.ends_with(end))?;
        let tensor = self.tensor(&weight.in_checkpoint.replace(end, fused))?;
        let of = tensor.shape.first()? * matrices;
        Some(Share { tensor, index: expert * matrices + place, of, packing: Packing::Fused(matrices) })
    }

    /// The block scales of an FP8 tensor in a checkpoint. A config's tensors stand for both together.
    pub(crate) fn scales(&self, tensor: &Tensor) -> Result<Option<&Tensor>> {
        if tensor.kind != TensorType::Block(BlockType::F8_E4M3) || self.format == Format::Config {
            return Ok(None);
        }
        let name = format!("{}_scale_inv", tensor.name);
        let squares: Vec<u64> = tensor.shape.iter().map(|side| side.div_ceil(BlockScales::SIDE as u64)).collect();
        let is_float = |scales: &Tensor| scales.kind.block().is_some_and(|kind| BlockScales::TYPES.contains(&kind));
        let cause = match self.tensor(&name) {
            _ if squares.len() != 2 => format!("tensor `{}` is FP8, which runs only as a single matrix", tensor.name),
            Some(scales) if scales.shape == squares && is_float(scales) => return Ok(Some(scales)),
            Some(Tensor { kind, shape, .. }) => format!("tensor `{name}` is {shape:?} {kind}, not {squares:?} floats"),
            None => format!("tensor `{name}` is missing, and FP8 weights mean nothing without their scales"),
        };
        Err(Error::invalid(&self.origin, cause))
    }
}
