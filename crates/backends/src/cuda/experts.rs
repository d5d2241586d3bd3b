//! The steps that choose experts and run them, on weights that are on the device or on loan to it.

use candle_core::{Result, Tensor};
use tare_cuda::{Input, Router, Rows};
use tare_models::{Op, Value};
use tare_plan::steps::{Step, Work};

use super::steps::Cuda;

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
