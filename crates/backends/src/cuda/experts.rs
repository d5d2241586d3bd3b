//! The steps that choose experts and run them, on weights that are on the device or on loan to it.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use tare_cuda::{Clamp, Gated, Input, Queue, Router, Rows, Stacks};
use tare_models::{Gating, Op, Value, WeightId};
use tare_plan::steps::{Step, Work};

use super::steps::Cuda;
use crate::matrix::Matrix;
use crate::model::Model;

/// The weights of a step that runs experts, as the kernels take them.
pub(super) struct ExpertLayer {
    experts: Arc<tare_cuda::Experts>,
    /// If the step chooses them too: its router's matrix and bias.
    router: Option<(tare_cuda::Matrix, Option<Tensor>)>,
    /// For one on loan: its number among the loans, and any norm's weights.
    pub loan: Option<usize>,
    norm: Option<Tensor>,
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

impl Cuda {
    /// A routed step adds to `out`, which holds its residual. Experts that an earlier step chose set it.
    pub(super) fn run_experts(&mut self, step: &Step, out: &Tensor) -> Result<()> {
        let layer = self.expert_layers[&step.outputs[0]].clone();
        if let Some(loan) = layer.loan {
            self.receive_loan(loan)?;
        }
        match (step.work, &layer.router) {
            (Work::Routed { norm, router, .. }, Some((matrix, bias))) => {
                let weights = layer.norm.as_ref().unwrap_or(self.model.vector(norm.weight));
                let input = Input { values: out, tokens: self.rows, norm: Some(weights), eps: norm.eps };
                let router = Router { matrix, bias: bias.as_ref(), active: router.active, normalize: router.normalize };
                self.queue.add_routed(input, router, &layer.experts)?;
            }
            (Work::Single(Op::Experts { input, choices, .. }), _) => {
                let input = Input { values: &self.activations[&input], tokens: self.rows, norm: None, eps: 0.0 };
                let chosen = Rows { tensor: &self.activations[&choices], width: self.model.program().width(choices) };
                self.queue.mix(input, chosen, &layer.experts, out)?;
            }
            _ => unreachable!("only these run experts"),
        }
        layer.loan.map_or(Ok(()), |loan| self.request_loan(loan + 1))
    }

    pub(super) fn route(&mut self, input: Value, router: tare_models::Router, result: Value) -> Result<()> {
        let input = Input { values: &self.activations[&input], tokens: self.rows, norm: None, eps: 0.0 };
        let router = Router {
            matrix: self.model.matrix(router.weight).on_device()?,
            bias: router.bias.map(|bias| self.model.vector(bias)),
            active: router.active,
            normalize: router.normalize,
        };
        self.queue.route(input, router, &self.activations[&result])
    }
}
