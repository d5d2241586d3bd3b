//! A layer's experts, on the device or on loan to it.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use tare_cuda::{Clamp, Gated, Loans, Queue, Stacks};
use tare_models::{Gating, WeightId};
use tare_plan::steps::{Step, Work};

use crate::matrix::Matrix;
use crate::model::Model;

pub(super) struct Borrowing {
    pub loans: Loans,
    /// Of the first loans, how many come before the pass is cut down to the rows that need logits.
    pub before_cut: usize,
    /// In a pass that borrows.
    pub fewest_tokens: usize,
}

/// The weights of a step that runs experts, as the kernels take them.
pub(super) struct ExpertLayer {
    pub experts: Arc<tare_cuda::Experts>,
    /// If the step chooses them too: its router's matrix and bias.
    pub router: Option<(tare_cuda::Matrix, Option<Tensor>)>,
    /// For one on loan: its number among the loans, and any norm's weights.
    pub loan: Option<usize>,
    pub norm: Option<Tensor>,
}

/// All of a step's, in the order in which [`ExpertLayer::new`] takes them.
pub(super) fn matrices<'a>(model: &'a Model, step: &Step) -> Vec<&'a Matrix> {
    let Some(experts) = step.experts() else { return Vec::new() };
    let stacks = [experts.gate, experts.up, experts.down].map(|id| model.stack(id));
    let mut all = Vec::from_iter((0..stacks[0].len()).flat_map(|expert| stacks.map(|stack| &stack[expert])));
    if let Work::Routed { router, shared, .. } = step.work {
        let of_shared = shared.into_iter().flat_map(|it| [it.weights.gate, it.weights.up, it.weights.down, it.scale]);
        all.extend([router.weight].into_iter().chain(of_shared).map(|id| model.matrix(id)));
    }
    all
}

fn gated(matrices: &[tare_cuda::Matrix]) -> Gated {
    Gated { gate: matrices[0].clone(), up: matrices[1].clone(), down: matrices[2].clone() }
}

impl ExpertLayer {
    /// `on_device` are the step's [`matrices`]. Its vectors are copied to the device if they are not there.
    pub fn new(
        queue: &mut Queue,
        model: &Model,
        step: &Step,
        on_device: &[tare_cuda::Matrix],
        loan: Option<usize>,
    ) -> Result<Self> {
        let ids = step.experts().expect("the step runs experts");
        let device = queue.device().clone();
        let vector = |id: WeightId| model.vector(id).to_device(&device);
        let (of_experts, others) = on_device.split_at(3 * model.stack(ids.gate).len());
        let mut stacks =
            Stacks { all: of_experts.chunks(3).map(gated).collect(), biases: None, clamp: None, shared: None };
        if let Some([gate, up, down]) = ids.biases {
            stacks.biases = Some([vector(gate)?, vector(up)?, vector(down)?]);
        }
        if let Gating::Clamped { slope, limit } = ids.gating {
            stacks.clamp = Some(Clamp { slope, limit });
        }
        if let [_, shared @ .., scale] = others {
            stacks.shared = Some((gated(shared), scale.clone()));
        }
        let mut layer = Self { experts: queue.experts(stacks)?, router: None, loan, norm: None };
        if let Work::Routed { norm, router, .. } = step.work {
            layer.router = Some((others[0].clone(), router.bias.map(vector).transpose()?));
            layer.norm = loan.map(|_| vector(norm.weight)).transpose()?;
        }
        Ok(layer)
    }
}
