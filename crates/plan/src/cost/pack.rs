//! Which weights move from the mapped file into memory of the process's own, packed. They take the same bytes in either.

use tare_formats::{Role, Spec, Tensor};
use tare_models::{Description, Weight, WeightId};
use tare_quant::{BlockScales, BlockType};

use crate::cost::scratch::stored_types;

/// A model's matrices, of those whose tensors are `held` in main memory.
pub(crate) fn matrices(model: &Description, spec: &Spec, held: impl Fn(&Tensor) -> bool) -> Vec<WeightId> {
    let is_packed = |&id: &WeightId| {
        let weight = model.weight(id);
        let is_matrix = weight.role.is_resident() && weight.role != Role::Lookup && !weight.is_widened();
        is_matrix && spec.tensor_of(weight, 0).is_some_and(&held)
    };
    (0..model.weights.len()).map(WeightId).filter(is_packed).collect()
}

/// How many scales one of a weight's matrices may keep apart, if it is of this type.
pub(crate) fn scales_count(kind: BlockType, weight: &Weight) -> usize {
    BlockScales::counts(kind, weight.rows(), weight.columns()).map_or(0, |[down, across]| down * across)
}

/// Of all a weight's experts, with any scales.
pub(crate) fn bytes(id: WeightId, model: &Description, spec: &Spec) -> u64 {
    let weight = model.weight(id);
    let scales_type = spec.scales_type(weight);
    let of_one = |kind: BlockType| {
        let scales_bytes = scales_type.map_or(0, |own| own.bytes(scales_count(kind, weight)));
        (kind.bytes(weight.rows() * weight.columns()) + scales_bytes) as u64
    };
    let kinds: Vec<BlockType> = stored_types(id, model, spec).collect();
    let alike = weight.experts().unwrap_or(1) / kinds.len().max(1);
    kinds.into_iter().map(of_one).fold(0, u64::saturating_add).saturating_mul(alike as u64)
}
