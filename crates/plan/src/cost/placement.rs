//! Which steps, and so which weights, go on the GPU.

use std::collections::{HashMap, HashSet};

use tare_formats::{Role, Spec, Tensor};
use tare_models::{Op, Shape, WeightId};

use crate::config::split::{CpuExperts, Split};
use crate::cost::parameters::routed_share;
use crate::steps::{Step, Steps};

/// A [`Split`], for one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    first_layer: usize,
    /// The first layer whose experts may be on the GPU.
    first_with_experts: usize,
}

/// The bytes of a model's matrices, by where they go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shares {
    /// Those that leave main memory.
    pub moved_bytes: u64,
    /// Those on the GPU, which has its own copy of a tied head.
    pub offloaded_bytes: u64,
    /// Of those, what a token reads.
    pub read_bytes: u64,
    /// The GPU's layers that leave their experts in main memory.
    pub layers_without_experts: u64,
    /// The most that one of the GPU's layers leaves in main memory with its experts.
    pub borrowed_bytes: u64,
}

impl Placement {
    pub(crate) fn new(split: Split, layers: usize) -> Self {
        let first_with_experts = match split.cpu_experts {
            CpuExperts::None => 0,
            CpuExperts::FirstLayers(first) => first,
            CpuExperts::All => layers,
        };
        Self { first_layer: split.first_layer(layers), first_with_experts }
    }

    /// Whether a resident tensor leaves main memory. Its role and shape tell, unless the model has `steps` of its own that
    /// know better.
    pub(crate) fn moves<'a>(self, spec: &'a Spec, steps: Option<&Steps>) -> impl Fn(&Tensor) -> bool + use<'a> {
        let known = steps.map(|steps| self.goes_as_a_matrix(steps, spec)).unwrap_or_default();
        move |tensor| {
            let is_matrix = tensor.shape.len() > 1;
            match tensor.layer {
                Some(layer) if layer >= self.first_layer => {
                    known.get(tensor.name.as_str()).copied().unwrap_or(is_matrix && !self.stays_with_experts(tensor))
                }
                None if tensor.role == Role::Other => known.get(tensor.name.as_str()) == Some(&true),
                _ => tensor.role == Role::Head && is_matrix,
            }
        }
    }

    fn stays_with_experts(self, tensor: &Tensor) -> bool {
        tensor.layer.is_some_and(|layer| layer < self.first_with_experts)
            && matches!(tensor.role, Role::Experts | Role::Router)
    }

    pub(crate) fn shares(self, spec: &Spec, shape: &Shape, steps: Option<&Steps>) -> Shares {
        let moves = self.moves(spec, steps);
        let resident = || spec.tensors.iter().filter(|tensor| tensor.role.is_resident());
        let of_role = |role| {
            resident().filter(|tensor| tensor.role == role && tensor.shape.len() > 1).map(|it| it.bytes).sum::<u64>()
        };
        let mut moved_bytes = resident().filter(|it| it.layer.is_none() && moves(it)).map(|it| it.bytes).sum();
        let mut read_bytes = moved_bytes;
        let mut left: HashMap<usize, u64> = HashMap::new();
        let mut with_experts = HashSet::new();
        for tensor in resident() {
            let Some(layer) = tensor.layer.filter(|&layer| layer >= self.first_layer) else { continue };
            if moves(tensor) {
                moved_bytes += tensor.bytes;
                let routed =
                    if tensor.role == Role::Experts { routed_share(shape, tensor.layer, tensor.bytes) } else { None };
                read_bytes += routed.unwrap_or(tensor.bytes);
            } else {
                *left.entry(layer).or_default() += tensor.bytes;
                with_experts.extend(self.stays_with_experts(tensor).then_some(layer));
            }
        }
        let tied_bytes = if of_role(Role::Head) == 0 { of_role(Role::Embedding) } else { 0 };
        Shares {
            moved_bytes,
            offloaded_bytes: moved_bytes + tied_bytes,
            read_bytes: read_bytes + tied_bytes,
            layers_without_experts: with_experts.len() as u64,
            borrowed_bytes: with_experts.iter().map(|layer| left[layer]).max().unwrap_or(0),
        }
    }

    /// For the tensor of each weight, or of its first expert.
    fn goes_as_a_matrix<'a>(self, steps: &Steps, spec: &'a Spec) -> HashMap<&'a str, bool> {
        let offloaded: HashSet<WeightId> = steps.offloaded_weights(self).into_iter().collect();
        let weights = steps.model.weights.iter().enumerate().filter_map(|(index, weight)| {
            let goes = !weight.is_widened() && offloaded.contains(&WeightId(index));
            Some((spec.tensor_of(weight, 0)?.name.as_str(), goes))
        });
        weights.collect()
    }
}

impl Steps {
    /// Whether a step is in one of the GPU's layers, or in none.
    pub fn is_in_offloaded_layer(&self, step: &Step, placement: Placement) -> bool {
        step.layer.is_none_or(|layer| layer >= placement.first_layer)
    }

    /// Whether a step runs on the GPU, and so has its weights there.
    pub fn is_offloaded(&self, step: &Step, placement: Placement) -> bool {
        let keeps_experts = step.layer.is_some_and(|layer| layer < placement.first_with_experts);
        self.is_in_offloaded_layer(step, placement) && !(keeps_experts && step.routing(&self.model).is_some())
    }

    /// The weights on the GPU, in order. An embedding is among them only if it is also the head.
    pub fn offloaded_weights(&self, placement: Placement) -> Vec<WeightId> {
        let program = self.program();
        let offloaded = self.list.iter().filter(|step| self.is_offloaded(step, placement));
        let ops = offloaded.flat_map(|step| &step.ops).map(|&op| program.node(op).op);
        let of_steps = ops.filter(|op| !matches!(op, Op::Embed(_) | Op::Lookup(..))).flat_map(|op| op.weights());
        let of_head = program.head().norm.map(|norm| norm.weight).into_iter().chain([program.head().weight]);
        let mut weights: Vec<_> = of_steps.chain(of_head).collect();
        weights.sort_by_key(|weight| weight.0);
        weights
    }
}
