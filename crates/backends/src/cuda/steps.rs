//! The back end's buffers, and the launches that make up each step.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Error, Result, Tensor};
use tare_cuda::{BATCH_TOKENS, Driver, FEW_TOKENS, Input, Operation, Product, Queue, Routing, Rows, Workspace};
use tare_models::{Activation, Channels, Experts, Linear, Norm, Op, Router, Value, WeightId};
use tare_plan::GpuScratch;
use tare_plan::steps::{Gated, Shared, Step, Work};

use crate::backend::{Backend, Feed, Keep, last_rows, positions};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::reference::{Products, Reference, embedded};

const _: () = assert!(FEW_TOKENS == GpuScratch::FEW_TOKENS && BATCH_TOKENS == GpuScratch::BATCH_TOKENS);
const _: () = assert!(tare_cuda::SPLITS == GpuScratch::SPLITS && Queue::OWN_BYTES == GpuScratch::QUEUE_BYTES);

pub struct Cuda {
    pub(super) model: Arc<Model>,
    pub(super) queue: Queue,
    portable: Reference,
    /// In the current pass, and in the longest.
    rows: usize,
    pub(super) most_rows: usize,
    /// These have a row for each token of the longest pass: one for each value and each rotary.
    /// Values share tensors.
    pub(super) activations: HashMap<Value, Tensor>,
    pub(super) angles: Vec<Tensor>,
    logits: Tensor,
    /// Whether `logits` holds those of all the pass's rows.
    has_logits: bool,
    /// By a layer's stack of gates.
    experts: HashMap<WeightId, Arc<tare_cuda::Experts>>,
}

/// A routed step's weights.
#[derive(Clone, Copy)]
struct RoutedLayer {
    norm: Norm,
    router: Router,
    stacks: Experts,
    shared: Option<Shared>,
}

fn resident(matrix: &Matrix) -> Result<&tare_cuda::Matrix> {
    matrix.resident().ok_or_else(|| Error::Msg("a weight in main memory reached the GPU's kernels".into()))
}

fn product<'a>(model: &'a Model, linear: Linear, out: &'a Tensor) -> Result<Product<'a>> {
    let bias = linear.bias.map(|bias| model.vector(bias));
    Ok(Product { matrix: resident(model.matrix(linear.weight))?, bias, out })
}

fn input<'a>(model: &'a Model, values: &'a Tensor, tokens: usize, norm: Norm) -> Input<'a> {
    Input { values, tokens, norm: model.vector(norm.weight), eps: norm.eps }
}

/// A dense feed-forward's matrices, or one expert's, on the device.
fn gated(model: &Model, weights: Gated, expert: usize) -> Result<tare_cuda::Gated> {
    let own = |id| model.on_device(&model.stack(id)[expert]);
    Ok(tare_cuda::Gated { gate: own(weights.gate)?, up: own(weights.up)?, down: own(weights.down)? })
}

impl Cuda {
    pub fn new(model: Arc<Model>, driver: Arc<dyn Driver>, scratch: &GpuScratch) -> Result<Self> {
        let device = driver.device().clone();
        let rows = |width: usize| Tensor::zeros((scratch.rows, width), DType::F32, &device);
        // CUDA refuses an allocation of no bytes.
        let words = |count: usize| Tensor::zeros(count.max(1), DType::F32, &device);
        let mut activations = HashMap::new();
        for values in model.steps.separate_buffers() {
            let tensor = rows(model.program().width(values[0]))?;
            activations.extend(values.into_iter().map(|value| (value, tensor.clone())));
        }
        let workspace = Workspace {
            rounded: words(scratch.rounded)?,
            inner: words(scratch.inner)?,
            unpacked: words(scratch.unpacked)?,
            partials: words(scratch.partials)?,
            scores: words(scratch.scores)?,
            choices: words(scratch.choices)?,
            results: words(scratch.results)?,
        };
        Ok(Self {
            queue: Queue::new(driver, workspace)?,
            portable: Reference::new(model.clone(), &device, Products::Stored),
            rows: 0,
            most_rows: scratch.rows,
            activations,
            angles: model.rotaries.iter().map(|rotary| rows(rotary.turned())).collect::<Result<_>>()?,
            logits: words(scratch.logits)?,
            has_logits: false,
            experts: HashMap::new(),
            model,
        })
    }

    /// The pass's rows of a value.
    fn rows_of(&self, value: Value) -> Result<Tensor> {
        self.activations[&value].narrow(0, 0, self.rows)
    }

    fn by_portable_path(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.queue.flush()?;
        for &input in &step.inputs {
            self.portable.set(input, self.rows_of(input)?);
        }
        self.portable.run(step, feeds, keep)?;
        for output in &step.outputs {
            let rows = self.portable.take(*output)?.to_device(self.queue.device())?;
            self.activations[output].slice_set(&rows.contiguous()?, 0, 0)?;
        }
        Ok(())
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

    /// Experts whose home is main memory are copied over for this step alone.
    fn add_routed(&mut self, residual: &Tensor, layer: RoutedLayer) -> Result<()> {
        let RoutedLayer { norm, router, stacks, .. } = layer;
        let is_borrowed = self.model.matrix(router.weight).resident().is_none();
        let experts = match self.experts.get(&stacks.gate) {
            Some(known) => known.clone(),
            None => self.table_of(layer)?,
        };
        let weights = &self.model.vector(norm.weight).to_device(self.queue.device())?;
        let input = Input { values: residual, tokens: self.rows, norm: weights, eps: norm.eps };
        let routing = Routing { experts: &experts, active: router.active, normalize: router.normalize };
        self.queue.add_routed(input, routing)?;
        if is_borrowed {
            return self.queue.flush_once();
        }
        self.experts.insert(stacks.gate, experts);
        Ok(())
    }

    fn table_of(&mut self, RoutedLayer { router, stacks, shared, .. }: RoutedLayer) -> Result<Arc<tare_cuda::Experts>> {
        let model = &*self.model;
        let stacks = Gated { gate: stacks.gate, up: stacks.up, down: stacks.down };
        let all = (0..model.stack(stacks.gate).len()).map(|expert| gated(model, stacks, expert));
        let with_scale = |shared: Shared| {
            Result::Ok((gated(model, shared.weights, 0)?, model.on_device(model.matrix(shared.scale))?))
        };
        let router = model.on_device(model.matrix(router.weight))?;
        self.queue.experts(router, all.collect::<Result<_>>()?, shared.map(with_scale).transpose()?)
    }

    /// Whether a kernel took the operation.
    fn elementwise(&mut self, op: Op, result: Value) -> Result<bool> {
        let rows = |value| Rows { tensor: &self.activations[&value], width: self.model.program().width(value) };
        let (input, operation) = match op {
            Op::Select(input, Channels { period, first, count }) => (input, Operation::Select { period, first, count }),
            Op::Activate(input, Activation::Silu) => (input, Operation::Silu),
            Op::Activate(input, Activation::Sigmoid) => (input, Operation::Sigmoid),
            Op::Multiply(left, right) if [1, rows(left).width].contains(&rows(right).width) => {
                (left, Operation::Multiply(rows(right)))
            }
            Op::Add(left, right) => (left, Operation::Add(rows(right))),
            Op::Join(left, right) => (left, Operation::Join(rows(right))),
            _ => return Ok(false),
        };
        self.queue.elementwise(operation, rows(input), self.rows, &self.activations[&result]).and(Ok(true))
    }

    /// Leaves the logits of some of the pass's rows at the start of their buffer.
    fn queue_head(&mut self, first: usize, tokens: usize) -> Result<()> {
        let model = &*self.model;
        let head = model.program().head;
        let norm = head.norm.expect("the tuned kernels take no model without one");
        let product = Product { matrix: resident(model.head())?, bias: None, out: &self.logits };
        let rows = self.activations[&head.input].narrow(0, first, tokens)?;
        self.queue.project(input(model, &rows, tokens, norm), &[product])?;
        self.has_logits = tokens == self.rows;
        Ok(())
    }

    fn queue_step(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let model = &*self.model.clone();
        let result = step.outputs[0];
        match step.work {
            Work::Single(Op::Embed(table)) => self.write(result, &embedded(model.matrix(table), feeds)),
            Work::Project { input: source, norm: Some(norm), products } => {
                let outs = step.outputs.iter().map(|output| &self.activations[output]);
                let products = products.all().iter().zip(outs).map(|(&linear, out)| product(model, linear, out));
                let normed = input(model, &self.activations[&source], self.rows, norm);
                self.queue.project(normed, &products.collect::<Result<Vec<_>>>()?)
            }
            Work::Attend(attention, rotation) => self.attend(attention, rotation, result, feeds),
            Work::Delta { convolution, rule, norm, gates, .. } => {
                self.delta(convolution, &rule, norm, [gates, result], feeds)
            }
            Work::Output { residual, input, linear } => {
                let residual = self.accumulator(step, residual)?;
                self.queue.accumulate(&self.activations[&input], self.rows, product(model, linear, &residual)?)
            }
            Work::Gated { residual, norm, weights } => {
                let residual = self.accumulator(step, residual)?;
                self.queue.feed_forward(input(model, &residual, self.rows, norm), &gated(model, weights, 0)?)
            }
            Work::Routed { residual, norm, router, experts, shared } => {
                let residual = self.accumulator(step, residual)?;
                self.add_routed(&residual, RoutedLayer { norm, router, stacks: experts, shared })
            }
            Work::Single(op) if self.elementwise(op, result)? => Ok(()),
            Work::Single(_) | Work::Project { .. } | Work::Blend { .. } | Work::Spread { .. } => {
                self.by_portable_path(step, feeds, keep)
            }
        }
    }
}

impl Backend for Cuda {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        self.has_logits = false;
        let positions: Vec<usize> = positions(feeds).collect();
        self.rows = positions.len();
        for (rotary, angles) in self.model.rotaries.iter().zip(&self.angles) {
            self.queue.write(angles, &rotary.table(&positions))?;
        }
        self.portable.begin(feeds)
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.queue_step(step, feeds, keep)?;
        if self.rows > BATCH_TOKENS { self.queue.flush_once() } else { Ok(()) }
    }

    fn end(&mut self, feeds: &[Feed]) -> Result<()> {
        // A decode step's logits are nearly always wanted, and queuing the head now keeps it in the step's graph.
        let is_decode = feeds.iter().all(|feed| feed.tokens.len() == 1);
        if is_decode && self.rows * self.model.head().rows() <= self.logits.elem_count() {
            self.queue_head(0, self.rows)?;
        }
        self.queue.flush()
    }

    fn abandon(&mut self) {
        self.has_logits = false;
        self.queue.clear();
    }

    fn borrows(&self, step: &Step) -> bool {
        matches!(step.work, Work::Routed { .. }) && self.rows >= GpuScratch::BORROWING_TOKENS
    }

    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()> {
        if self.rows > feeds.len() {
            self.queue.flush()?;
            let lasts = Tensor::from_iter(last_rows(feeds).map(|row| row as u32), self.queue.device())?;
            for tensor in live.iter().map(|value| &self.activations[value]) {
                tensor.slice_set(&tensor.index_select(&lasts, 0)?, 0, 0)?;
            }
            self.rows = feeds.len();
        }
        self.portable.keep_last(feeds, &[])
    }

    fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()> {
        if self.has_logits && first == 0 {
            return self.queue.read(&self.logits, out);
        }
        let vocab = self.model.head().rows();
        for (first, out) in (first..).step_by(BATCH_TOKENS).zip(out.chunks_mut(BATCH_TOKENS * vocab)) {
            self.queue_head(first, out.len() / vocab)?;
            self.queue.read(&self.logits, out)?;
        }
        Ok(())
    }

    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()> {
        rows.resize(self.rows * self.model.program().width(value), 0.0);
        self.queue.read(&self.activations[&value], rows)
    }

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()> {
        self.queue.write(&self.activations[&value], rows)
    }
}
