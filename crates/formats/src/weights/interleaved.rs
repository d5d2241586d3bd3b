//! Experts that a checkpoint keeps in an order that no kernel multiplies: see [`Interleaving`].
//!
//! They are gathered as they are read, into the layout and under the names of a GGUF, and take the same bytes.

use safetensors::Dtype;
use tare_files::{CODE_BYTES, Error, Map, Result, Stored, Strides, Tensor, TensorType};
use tare_models::{Interleaving, Weight};
use tare_quant::BlockType;

use crate::spec::{Format, Spec};

const FLOATS: [BlockType; 3] = [BlockType::F32, BlockType::F16, BlockType::BF16];

/// The tensors that a weight is interleaved in.
pub(crate) struct InterleavedTensors<'a> {
    weight: &'a Weight,
    interleaving: &'a Interleaving,
    pub values: &'a Tensor,
    /// For MXFP4.
    scales: Option<&'a Tensor>,
}

impl Spec {
    /// The name of the tensor that a weight is to be interleaved in. `None` once it has been gathered.
    pub(crate) fn interleaving<'a>(&self, weight: &'a Weight) -> Option<&'a Interleaving> {
        weight
            .interleaving
            .as_ref()
            .filter(|_| self.format == Format::Safetensors && self.tensor(&weight.name).is_none())
    }

    pub(crate) fn interleaved_tensors<'a>(&'a self, weight: &'a Weight) -> Option<InterleavedTensors<'a>> {
        let interleaving = self.interleaving(weight)?;
        let part = |ending: &str| self.named(&format!("{}{ending}", interleaving.name));
        let (values, scales) = match part("_blocks").zip(part("_scales")).filter(|_| !weight.is_widened()) {
            Some((blocks, scales)) => (blocks, Some(scales)),
            None => (part("")?, None),
        };
        Some(InterleavedTensors { weight, interleaving, values, scales })
    }
}

impl<'a> InterleavedTensors<'a> {
    pub fn tensors(&self) -> impl Iterator<Item = &'a Tensor> + use<'a> {
        [self.values].into_iter().chain(self.scales)
    }

    /// Once it is gathered.
    pub fn kind(&self) -> Option<BlockType> {
        self.scales.map_or(self.values.kind.block(), |_| Some(BlockType::MXFP4))
    }

    /// Fails unless the tensors have the types and the shapes that the weight needs.
    pub fn check(&self, file: &str) -> Result<BlockType> {
        let Self { weight, interleaving, values, .. } = *self;
        let wrong = |Tensor { name, kind, shape, .. }: &Tensor, wanted: String| {
            Err(Error::invalid(file, format!("tensor `{name}` is {shape:?} {kind}, but the model needs {wanted}")))
        };
        let experts = weight.shape[0];
        let outputs = weight.shape[1] * interleaving.count;
        let inputs = weight.columns() as u64;
        let Some(scales) = self.scales else {
            let wanted = if weight.is_widened() { vec![experts, outputs] } else { vec![experts, inputs, outputs] };
            return match self.kind().filter(|kind| FLOATS.contains(kind) && values.shape == wanted) {
                Some(kind) => Ok(kind),
                None => wrong(values, format!("{wanted:?} floats")),
            };
        };
        let block_values = BlockType::MXFP4.block_values() as u64;
        let blocks = [experts, outputs, inputs / block_values, CODE_BYTES as u64];
        for (tensor, wanted) in [(values, &blocks[..]), (scales, &blocks[..3])] {
            if !inputs.is_multiple_of(block_values) {
                return wrong(tensor, format!("rows of {inputs} values, which are not whole blocks"));
            } else if tensor.kind != TensorType::Plain(Dtype::U8) || tensor.shape != wanted {
                return wrong(tensor, format!("{wanted:?} U8"));
            }
        }
        Ok(BlockType::MXFP4)
    }

    /// The tensor that it is gathered into, in no file as yet.
    pub fn gathered(&self, file: &str) -> Result<Tensor> {
        let kind = self.check(file)?;
        let Weight { name, shape, .. } = self.weight.clone();
        let bytes = kind.bytes(self.weight.values() as usize) as u64;
        Ok(Tensor { name, shape, kind: TensorType::Block(kind), bytes, ..self.values.clone() })
    }

    /// One expert's matrix, or all the biases.
    pub fn stored(&self, file: &str, maps: &[Map], expert: usize) -> Result<Stored> {
        let kind = self.check(file)?;
        let [rows, columns] = [self.weight.rows(), self.weight.columns()];
        let [place, count] = [self.interleaving.place as usize, self.interleaving.count as usize];
        // From steps in a tensor's units.
        let strides = |tensor: &Tensor, unit_bytes: usize, [start, row, column]: [usize; 3]| Strides {
            start: tensor.offset as usize + start * unit_bytes,
            row: row * unit_bytes,
            column: column * unit_bytes,
        };
        let blocks = columns / kind.block_values();
        let first = expert * rows * count * blocks;
        let steps = match self.scales {
            Some(_) => [first + place * blocks, count * blocks, 1],
            None if self.weight.is_widened() => [place, count * columns, count],
            None if self.interleaving.is_in_runs => [first + place * rows, 1, count * rows],
            None => [first + place, count, count * rows],
        };
        let unit_bytes = self.scales.map_or(kind.block_bytes(), |_| CODE_BYTES);
        let scales = self.scales.map(|scales| (maps[scales.file].clone(), strides(scales, 1, steps)));
        Ok(maps[self.values.file].scattered(kind, [rows, columns], strides(self.values, unit_bytes, steps), scales))
    }
}
