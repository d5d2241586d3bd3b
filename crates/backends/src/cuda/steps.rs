//! The back end's buffers, and the launches that make up each step.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use candle_core::{DType, Error, Result, Tensor};
use tare_cuda::{Driver, FEW_TOKENS, Fresh, Input, Product, Queue, Routing, Run, Side, Tiers};
use tare_models::{Attention, Experts, Linear, Norm, Op, Router, Value, WeightId};
use tare_plan::GpuScratch;
use tare_plan::steps::{Projections, Rotation, Step, Steps, Work};
use tare_state::Store;

use crate::backend::{Backend, Feed, Keep, last_rows, positions};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::reference::{Products, Reference, embedded, normed};

const _: () = assert!(FEW_TOKENS == GpuScratch::FEW_TOKENS && tare_cuda::SPLITS == GpuScratch::SPLITS);
const _: () = assert!(tare_cuda::MOST_GROUPED_TOKENS == GpuScratch::GROUPED_TOKENS);

pub struct Cuda {
    pub(super) model: Arc<Model>,
    pub(super) queue: Queue,
    portable: Reference,
    /// Rows in the current pass.
    rows: usize,
    /// These have a row for each token of the longest pass: one for each value and each rotary.
    /// Values share tensors.
    activations: HashMap<Value, Tensor>,
    angles: Vec<Tensor>,
    pub(super) positions: Tensor,
    /// These are as long as the plan says.
    inner: Tensor,
    partials: Tensor,
    scores: Tensor,
    chosen: Tensor,
    results: Tensor,
    logits: Tensor,
    /// By a layer's stack of gates.
    experts: HashMap<WeightId, Arc<tare_cuda::Experts>>,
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

fn side(store: &Store) -> Side<'_> {
    let tiers = store.tiers.as_ref().map(|own| Tiers { window: &own.window, means: &own.means, balance: &own.balance });
    Side { format: store.kind.row_format(), rows: &store.rows, tiers }
}

impl Cuda {
    /// What the kernels need that these steps lack, if anything.
    pub fn lacks(steps: &Steps) -> Option<String> {
        use tare_cuda::{HEAD_SIZES, MOST_EXPERTS, UNIT};
        let model = &*steps.model;
        let mut head_dims = steps.list.iter().filter_map(Step::attention).map(|attention| attention.heads.key_dim);
        let suits = |step: &Step| {
            let columns = |product: &tare_plan::steps::Product| model.weight(product.weights[0]).columns();
            step.products(model).iter().all(|product| columns(product).is_multiple_of(UNIT))
                && step.routing(model).is_none_or(|(experts, _)| experts <= MOST_EXPERTS)
        };
        let turns_part = steps.program().rotaries.iter().any(|rotary| rotary.turned != rotary.head_dim);
        if steps.list.iter().any(Step::has_recurrent_state) {
            Some("attention in every layer, and this model is a hybrid with Gated DeltaNet layers".into())
        } else if turns_part {
            Some("RoPE on whole heads".into())
        } else if let Some(head_dim) = head_dims.find(|head_dim| !HEAD_SIZES.contains(head_dim)) {
            Some(format!("a head size among {HEAD_SIZES:?}, not {head_dim}"))
        } else if !steps.list.iter().all(suits) {
            Some(format!("widths that are multiples of {UNIT}, and at most {MOST_EXPERTS} experts"))
        } else {
            None
        }
    }

    pub fn new(model: Arc<Model>, driver: Box<dyn Driver>, scratch: &GpuScratch) -> Result<Self> {
        let device = driver.device().clone();
        let rows = |width: usize| Tensor::zeros((scratch.rows, width), DType::F32, &device);
        // CUDA refuses an allocation of no bytes.
        let words = |count: usize| Tensor::zeros(count.max(1), DType::F32, &device);
        let mut activations = HashMap::new();
        for values in model.steps.separate_buffers() {
            let tensor = rows(model.program().width(values[0]))?;
            activations.extend(values.into_iter().map(|value| (value, tensor.clone())));
        }
        Ok(Self {
            queue: Queue::new(driver)?,
            portable: Reference::new(model.clone(), &device, Products::Stored),
            rows: 0,
            activations,
            angles: model.rotaries.iter().map(|rotary| rows(rotary.turned())).collect::<Result<_>>()?,
            positions: Tensor::zeros(scratch.rows, DType::U32, &device)?,
            inner: words(scratch.inner)?,
            partials: words(scratch.partials)?,
            scores: words(scratch.scores)?,
            chosen: words(scratch.choices)?,
            results: words(scratch.results)?,
            logits: words(scratch.logits)?,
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

    fn attend(&mut self, attention: Attention, rotation: Rotation, result: Value, feeds: &mut [Feed]) -> Result<()> {
        let pairs = self.model.rotaries[rotation.rotary].pairs();
        let fresh = Fresh {
            keys: &self.activations[&attention.keys],
            values: &self.activations[&attention.values],
            norms: rotation.norms.map(|norms| norms.map(|norm| self.model.vector(norm.weight))),
            eps: rotation.norms.map_or(0.0, |[of_queries, _]| of_queries.eps),
            angles: &self.angles[rotation.rotary],
            interleaved: pairs.interleaved,
        };
        let mut row = 0;
        for feed in feeds {
            let mut position = feed.sequence.tokens().len();
            let end = position + feed.tokens.len();
            let cache = feed.sequence.layer_mut(attention.cache);
            while position < end {
                if cache.must_move(position) {
                    self.queue.flush()?;
                }
                let count = cache.ready(position, pairs)?.min(end - position);
                let run = Run {
                    sides: [side(&cache.keys), side(&cache.values)],
                    retired: cache.retired_tokens(),
                    rows: row..row + count,
                    queries: &self.activations[&attention.queries],
                    positions: &self.positions,
                    heads: attention.heads.queries,
                    head_dim: attention.heads.key_dim,
                };
                self.queue.attend(&run, fresh, &self.partials, &self.activations[&result])?;
                row += count;
                position += count;
            }
        }
        Ok(())
    }

    fn add_routed(&mut self, residual: &Tensor, norm: Norm, router: Router, stacks: Experts) -> Result<()> {
        let model = &*self.model;
        let experts = match self.experts.entry(stacks.gate) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let own = |stack, expert: usize| resident(&model.stack(stack)[expert]).cloned();
                let one = |expert| Ok([own(stacks.gate, expert)?, own(stacks.up, expert)?, own(stacks.down, expert)?]);
                place.insert(self.queue.experts((0..model.stack(stacks.gate).len()).map(one).collect::<Result<_>>()?)?)
            }
        };
        let routing = Routing {
            router: resident(model.matrix(router.weight))?,
            experts,
            scores: &self.scores,
            chosen: &self.chosen,
            inner: &self.inner,
            active: router.active,
            normalize: router.normalize,
        };
        if self.rows <= FEW_TOKENS {
            return self.queue.add_routed(input(model, residual, self.rows, norm), routing);
        }
        self.queue.flush()?;
        for first in (0..self.rows).step_by(GpuScratch::GROUPED_TOKENS) {
            let tokens = GpuScratch::GROUPED_TOKENS.min(self.rows - first);
            let rows = residual.narrow(0, first, tokens)?;
            let normed = normed(model, &rows, norm)?;
            self.queue.add_grouped(input(model, &rows, tokens, norm), routing, &normed, &self.results)?;
            self.queue.flush_once()?;
        }
        Ok(())
    }
}

impl Backend for Cuda {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        let positions: Vec<usize> = positions(feeds).collect();
        self.rows = positions.len();
        self.queue.write(&self.positions, &Vec::from_iter(positions.iter().map(|&position| position as u32)))?;
        for (rotary, angles) in self.model.rotaries.iter().zip(&self.angles) {
            self.queue.write(angles, &rotary.table(&positions))?;
        }
        self.portable.begin(feeds)
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let model = &*self.model.clone();
        let is_short = self.rows <= FEW_TOKENS;
        let has_ring = |cache: usize| feeds.iter().any(|feed| feed.sequence.layers()[cache].is_ring());
        match step.work {
            Work::Single(Op::Embed(table)) => self.write(step.outputs[0], &embedded(model.matrix(table), feeds)),
            Work::Project { input: source, norm, products: Projections::Three(products) } if is_short => {
                let own = |which: usize| product(model, products[which], &self.activations[&step.outputs[which]]);
                let normed = input(model, &self.activations[&source], self.rows, norm);
                self.queue.project(normed, &[own(0)?, own(1)?, own(2)?])
            }
            Work::Attend(attention, rotation) if !has_ring(attention.cache) => {
                self.attend(attention, rotation, step.outputs[0], feeds)
            }
            Work::Output { residual, input, linear } if is_short => {
                let residual = self.accumulator(step, residual)?;
                self.queue.accumulate(&self.activations[&input], self.rows, product(model, linear, &residual)?)
            }
            Work::Gated { residual, norm, weights } if is_short => {
                let residual = self.accumulator(step, residual)?;
                let [gate, up, down] = [weights.gate, weights.up, weights.down].map(|id| resident(model.matrix(id)));
                self.queue.gate(input(model, &residual, self.rows, norm), gate?, up?, &self.inner)?;
                self.queue.accumulate(&self.inner, self.rows, Product { matrix: down?, bias: None, out: &residual })
            }
            Work::Routed { residual, norm, router, experts, shared: None } => {
                let residual = self.accumulator(step, residual)?;
                self.add_routed(&residual, norm, router, experts)
            }
            _ => self.by_portable_path(step, feeds, keep),
        }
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
        let model = &*self.model;
        let head = model.program().head;
        let tokens = out.len() / model.head().rows();
        let rows = self.activations[&head.input].narrow(0, first, tokens)?;
        if tokens > FEW_TOKENS {
            self.queue.flush()?;
            return self.queue.read(&Products::Stored.multiply(&normed(model, &rows, head.norm)?, model.head())?, out);
        }
        let product = Product { matrix: resident(model.head())?, bias: None, out: &self.logits };
        self.queue.project(input(model, &rows, tokens, head.norm), &[product])?;
        self.queue.read(&self.logits, out)
    }

    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()> {
        rows.resize(self.rows * self.model.program().width(value), 0.0);
        self.queue.read(&self.activations[&value], rows)
    }

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()> {
        self.queue.write(&self.activations[&value], rows)
    }
}
