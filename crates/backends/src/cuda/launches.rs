//! The launches that make up each step.

use candle_core::{Result, Tensor};
use tare_cuda::{Gated, Input, Operation, Product, Rows, RunNorm};
use tare_models::{Activation, Channels, Linear, Norm, Op, Value};
use tare_plan::steps::{Step, Work};

use super::steps::Cuda;
use crate::backend::{Backend, Feed};
use crate::model::Model;
use crate::reference::embedded;

fn product<'a>(model: &'a Model, linear: Linear, out: &'a Tensor) -> Result<Product<'a>> {
    let bias = linear.bias.map(|bias| model.vector(bias));
    Ok(Product { matrix: model.matrix(linear.weight).on_device()?, bias, out })
}

fn input<'a>(model: &'a Model, values: &'a Tensor, tokens: usize, norm: Option<Norm>) -> Input<'a> {
    Input { values, tokens, norm: norm.map(|norm| model.vector(norm.weight)), eps: norm.map_or(0.0, |norm| norm.eps) }
}

fn gate_of(activation: Activation) -> tare_cuda::Activation {
    match activation {
        Activation::Silu => tare_cuda::Activation::Silu,
        Activation::Sigmoid => tare_cuda::Activation::Sigmoid,
        Activation::Times(_) | Activation::SignedRoot | Activation::TanhGelu | Activation::ErfGelu => {
            unreachable!("no kernel is given these as a gate")
        }
    }
}

impl Cuda {
    /// For a step that [has a kernel](tare_plan::steps::Steps::gpu_kernel_for).
    pub(super) fn queue_step(&mut self, step: &Step, feeds: &mut [Feed]) -> Result<()> {
        let model = &*self.model.clone();
        let result = step.outputs[0];
        match step.work {
            Work::Single(Op::Embed(table)) => self.write(result, &embedded(model.matrix(table), feeds)),
            Work::Project { input, norm, products } => self.project(input, norm, products.all(), &step.outputs),
            Work::Single(Op::Linear(input, linear)) => self.project(input, None, &[linear], &step.outputs),
            Work::Attend(attention, rotation) => self.attend(attention, rotation, result, feeds),
            Work::Delta { convolution, rule, norm, gates, gate } => {
                self.delta(convolution, &rule, norm, gate_of(gate), [gates, result], feeds)
            }
            Work::Output { residual, input, linear } => {
                let residual = self.accumulator(step, residual)?;
                self.queue.accumulate(&self.activations[&input], self.rows, product(model, linear, &residual)?)
            }
            Work::Gated { residual, norm, weights } => {
                let residual = self.accumulator(step, residual)?;
                let own = |id| model.matrix(id).on_device().cloned();
                let weights = Gated { gate: own(weights.gate)?, up: own(weights.up)?, down: own(weights.down)? };
                self.queue.feed_forward(input(model, &residual, self.rows, Some(norm)), &weights)
            }
            Work::Routed { residual, .. } => {
                let residual = self.accumulator(step, residual)?;
                self.run_experts(step, &residual)
            }
            Work::Single(Op::Route(input, router)) => self.route(input, router, result),
            Work::Single(Op::Experts { .. }) => self.run_experts(step, &self.activations[&result].clone()),
            Work::Single(Op::Norm(input, Norm { weight, run, eps })) => {
                let norm = RunNorm { weights: model.vector(weight), run_width: run, eps };
                let input = Rows { tensor: &self.activations[&input], width: model.program().width(input) };
                self.queue.norm(norm, input, self.rows, &self.activations[&result])
            }
            Work::Single(_) | Work::Blend { .. } | Work::Spread { .. } => self.elementwise(step.work, result),
        }
    }

    fn project(&mut self, source: Value, norm: Option<Norm>, linears: &[Linear], outputs: &[Value]) -> Result<()> {
        let model = &*self.model;
        let outs = outputs.iter().map(|output| &self.activations[output]);
        let products = linears.iter().zip(outs).map(|(&linear, out)| product(model, linear, out));
        self.queue
            .project(input(model, &self.activations[&source], self.rows, norm), &products.collect::<Result<Vec<_>>>()?)
    }

    /// The tensor of a step's result, holding the residual that the step adds to.
    fn accumulator(&mut self, step: &Step, residual: Value) -> Result<Tensor> {
        let result = self.activations[&step.outputs[0]].clone();
        if result.id() != self.activations[&residual].id() {
            self.queue.flush()?;
            result.slice_set(&self.rows_of(residual)?, 0, 0)?;
        }
        Ok(result)
    }

    fn elementwise(&mut self, work: Work, result: Value) -> Result<()> {
        let rows = |value| Rows { tensor: &self.activations[&value], width: self.model.program().width(value) };
        let (input, operation) = match work {
            Work::Single(Op::Select(input, Channels { period, first, count })) => {
                (input, Operation::Select { period, first, count })
            }
            Work::Single(Op::Activate(input, Activation::Times(factor))) => (input, Operation::Times(factor)),
            Work::Single(Op::Activate(input, activation)) => (input, Operation::Activate(gate_of(activation))),
            Work::Single(Op::Multiply(left, right)) => (left, Operation::Multiply(rows(right))),
            Work::Single(Op::Add(left, right)) => (left, Operation::Add(rows(right))),
            Work::Single(Op::Join(left, right)) => (left, Operation::Join(rows(right))),
            Work::Single(Op::Repeat(input)) => (input, Operation::Repeat),
            Work::Blend { gates, streams, factor } => (gates, Operation::Blend { streams: rows(streams), factor }),
            Work::Spread { streams, change, shares } => {
                (streams, Operation::Spread { change: rows(change), shares: rows(shares) })
            }
            _ => unreachable!("no kernel takes {work:?}"),
        };
        self.queue.elementwise(operation, rows(input), self.rows, rows(result))
    }

    /// Leaves the logits of some of the pass's rows at the start of their buffer.
    pub(super) fn queue_head(&mut self, first: usize, tokens: usize) -> Result<()> {
        let model = &*self.model;
        let head = model.program().head();
        let product = Product { matrix: model.head().on_device()?, bias: None, out: &self.logits };
        let rows = self.activations[&head.input].narrow(0, first, tokens)?;
        self.queue.project(input(model, &rows, tokens, head.norm), &[product])?;
        self.has_logits = tokens == self.rows;
        Ok(())
    }
}
