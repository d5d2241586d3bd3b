//! Each operation alone, by Candle, on any device. With exact products this is the statement of the maths; with stored
//! ones it is a GPU's portable path.

mod attention;
mod delta;
mod experts;
mod index;
mod products;
mod tower;

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Device, Error, Result, Tensor};
use candle_nn::ops::{rms_norm, sigmoid};
use candle_nn::rotary_emb::{rope, rope_i};
use tare_models::{Activation, Channels, Hashing, Linear, Node, Norm, Op, Patches, Position, Value, WeightId};
use tare_plan::steps::Step;

pub use self::products::Products;
use crate::backend::{Backend, Feed, Keep, last_rows};
use crate::matrix::Matrix;
use crate::model::Model;

pub struct Reference {
    model: Arc<Model>,
    device: Device,
    products: Products,
    /// Each is `(rows, width)`.
    values: HashMap<Value, Tensor>,
    /// By rotary: each row's.
    positions: Vec<Vec<Position>>,
    patches: Patches,
    /// By rotary, once it has been used in this pass: cosines and sines, each `(rows, turned pairs)`.
    angles: HashMap<usize, [Tensor; 2]>,
}

impl Reference {
    pub fn new(model: Arc<Model>, device: &Device, products: Products) -> Self {
        let device = device.clone();
        Self {
            model,
            device,
            products,
            values: HashMap::new(),
            positions: Vec::new(),
            patches: Patches::default(),
            angles: HashMap::new(),
        }
    }

    fn compute(&mut self, Node { op, width, .. }: Node, feeds: &mut [Feed]) -> Result<Tensor> {
        match op {
            Op::Embed(table) => self.embed(table, feeds),
            Op::Lookup(table, hashing) => self.lookup(table, &self.model.program().hashings[hashing], feeds),
            Op::Given => unreachable!("the runner writes given rows"),
            Op::Norm(input, norm) => normed(&self.model, self.get(input)?, norm),
            Op::Stretch(table) => tower::stretched(self.model.matrix(table), self.patches),
            Op::LayerNorm(input, norm, bias) => tower::layer_normed(&self.model, self.get(input)?, norm, bias),
            Op::AttendAll([queries, keys, values], heads) => {
                tower::attend_all([self.get(queries)?, self.get(keys)?, self.get(values)?], heads.key_dim)
            }
            Op::Linear(input, linear) => {
                let columns = self.model.matrix(linear.weight).columns();
                self.linear(&self.get(input)?.reshape(((), columns))?, linear)?.reshape(((), width))
            }
            Op::Rotate(input, rotary) => self.rotate(input, rotary),
            Op::Attend(op) => {
                let inputs = [self.get(op.queries)?, self.get(op.keys)?, self.get(op.values)?];
                let chosen = op.focus.chosen.map(|(groups, _)| self.get(groups)).transpose()?;
                attention::attend(&self.model, &op, inputs, chosen, feeds)
            }
            Op::Index(op) => index::choose(&op, self.get(op.queries)?, self.get(op.keys)?, feeds),
            Op::Average(input, state) => delta::average(self.get(input)?, state, feeds),
            Op::Convolve(input, convolution) => delta::convolve(&self.model, self.get(input)?, convolution, feeds),
            Op::Delta(rule) => {
                let inputs = [self.get(rule.mixed)?, self.get(rule.strengths)?, self.get(rule.steps)?];
                delta::rule(&self.model, &rule, inputs, feeds)
            }
            Op::Activate(input, activation) => activated(self.get(input)?, activation),
            Op::Multiply(left, right) => {
                let factors = self.get(right)?;
                in_runs(self.get(left)?, factors.dim(1)?)?.broadcast_mul(&factors.unsqueeze(2)?)?.flatten_from(1)
            }
            Op::Repeat(input) => self.get(input)?.repeat((1, width / self.get(input)?.dim(1)?))?.contiguous(),
            Op::Fold(input) => in_runs(self.get(input)?, self.get(input)?.dim(1)? / width)?.sum(1),
            Op::Total(input) => in_runs(self.get(input)?, width)?.sum(2),
            Op::Select(input, channels) => select(self.get(input)?, channels),
            Op::Join(left, right) => Tensor::cat(&[self.get(left)?, self.get(right)?], 1)?.contiguous(),
            Op::Add(left, right) => self.get(left)? + self.get(right)?,
            Op::Route(input, router) => experts::route(&self.model, self.get(input)?, router),
            Op::Experts { input, choices, experts } => {
                experts::mix(&self.model, self.products, self.get(input)?, self.get(choices)?, experts)
            }
        }
    }

    fn embed(&self, table: WeightId, feeds: &[Feed]) -> Result<Tensor> {
        let table = self.model.matrix(table);
        Tensor::from_vec(embedded(table, feeds), ((), table.columns()), &self.device)
    }

    fn lookup(&self, table: WeightId, hashing: &Hashing, feeds: &[Feed]) -> Result<Tensor> {
        let table = self.model.table(table);
        let mut buffer = vec![0; 4 * table.columns()];
        let mut row = vec![0.0; table.columns()];
        let mut rows = Vec::<f32>::new();
        for Feed { sequence, tokens } in feeds {
            for (token, head) in (0..tokens.len()).flat_map(|token| (0..hashing.heads.len()).map(move |it| (token, it)))
            {
                let number = hashing.row(head, sequence.tokens(), &tokens[..=token]);
                table.read_row(number, &mut buffer, &mut row).map_err(Error::msg)?;
                rows.extend(&row);
            }
        }
        Tensor::from_vec(rows, ((), hashing.heads.len() * table.columns()), &self.device)
    }

    fn linear(&self, x: &Tensor, linear: Linear) -> Result<Tensor> {
        let y = self.products.multiply(x, self.model.matrix(linear.weight))?;
        linear.bias.map_or(Ok(y.clone()), |bias| y.broadcast_add(self.model.vector(bias)))
    }

    fn rotate(&mut self, input: Value, index: usize) -> Result<Tensor> {
        let rotary = &self.model.rotaries[index];
        let turned = rotary.turned();
        if !self.angles.contains_key(&index) {
            let table = Tensor::from_vec(rotary.table(&self.positions[index]), ((), turned), &self.device)?;
            let half = |first| table.narrow(1, first, turned / 2)?.contiguous();
            self.angles.insert(index, [half(0)?, half(turned / 2)?]);
        }
        let [cosines, sines] = &self.angles[&index];
        let x = self.get(input)?;
        let turn = if rotary.interleaved { rope_i } else { rope };
        let given = attention::by_head(x, rotary.head_dim)?;
        let mut heads = turn(&given.narrow(3, 0, turned)?.contiguous()?, cosines, sines)?;
        if turned < rotary.head_dim {
            heads = Tensor::cat(&[heads, given.narrow(3, turned, rotary.head_dim - turned)?], 3)?;
        }
        heads.transpose(1, 2)?.reshape(x.shape())
    }

    fn get(&self, value: Value) -> Result<&Tensor> {
        self.values.get(&value).ok_or_else(|| absent(value))
    }

    pub(crate) fn take(&mut self, value: Value) -> Result<Tensor> {
        self.values.remove(&value).ok_or_else(|| absent(value))
    }

    pub(crate) fn set(&mut self, value: Value, rows: Tensor) {
        self.values.insert(value, rows);
    }
}

/// `(rows, width)` as `(rows, runs, width ÷ runs)`.
fn in_runs(x: &Tensor, runs: usize) -> Result<Tensor> {
    x.reshape((x.dim(0)?, runs, ()))
}

fn activated(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::Sigmoid => sigmoid(x),
        Activation::TanhGelu => x.gelu(),
        Activation::ErfGelu => x.gelu_erf(),
        Activation::Times(factor) => x * f64::from(factor),
        Activation::SignedRoot => x.abs()?.maximum(1e-6)?.sqrt()? * x.sign()?,
    }
}

fn select(x: &Tensor, Channels { period, first, count }: Channels) -> Result<Tensor> {
    let rows = x.dim(0)?;
    x.reshape((rows, (), period))?.narrow(2, first, count)?.force_contiguous()?.reshape((rows, ()))
}

fn absent(value: Value) -> Error {
    Error::Msg(format!("{value:?} has not been computed"))
}

/// The table's row for each token. The table stays in main memory on every path.
pub(crate) fn embedded(table: &Matrix, feeds: &[Feed]) -> Vec<f32> {
    let tokens = || feeds.iter().flat_map(|feed| feed.tokens);
    let mut rows = vec![0.0; tokens().count() * table.columns()];
    for (&token, row) in tokens().zip(rows.chunks_exact_mut(table.columns())) {
        table.embed(token, row);
    }
    rows
}

pub(crate) fn normed(model: &Model, x: &Tensor, norm: Norm) -> Result<Tensor> {
    let weight = model.vector(norm.weight);
    let runs = x.contiguous()?.reshape(((), norm.run))?;
    if weight.elem_count() == norm.run {
        return rms_norm(&runs, weight, norm.eps)?.reshape(x.shape());
    }
    rms_norm(&runs, &weight.narrow(0, 0, norm.run)?.ones_like()?, norm.eps)?.reshape(x.shape())?.broadcast_mul(weight)
}

impl Backend for Reference {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        self.positions = self.model.rotaries.iter().map(|rotary| rotary.all_positions(feeds)).collect();
        self.angles.clear();
        self.values.clear();
        Ok(())
    }

    fn begin_patches(&mut self, patches: Patches) -> Result<()> {
        self.begin(&[])?;
        self.patches = patches;
        self.positions.fill((0..patches.count()).map(|index| patches.position(index)).collect());
        Ok(())
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], _: Keep) -> Result<()> {
        for &value in &step.ops {
            let rows = self.compute(self.model.program().node(value).clone(), feeds)?;
            self.set(value, rows);
        }
        self.values.retain(|value, _| step.live.contains(value) || step.outputs.contains(value));
        Ok(())
    }

    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()> {
        if feeds.iter().all(|feed| feed.tokens.len() == 1) {
            return Ok(());
        }
        for positions in &mut self.positions {
            *positions = last_rows(feeds).map(|row| positions[row]).collect();
        }
        self.angles.clear();
        for &value in live {
            let rows = self.get(value)?;
            let lasts = Tensor::from_iter(last_rows(feeds).map(|row| row as u32), rows.device())?;
            self.set(value, rows.contiguous()?.index_select(&lasts, 0)?);
        }
        Ok(())
    }

    fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()> {
        let head = self.model.program().head();
        let rows = self.get(head.input)?.narrow(0, first, out.len() / self.model.head().rows())?;
        let rows = head.norm.map_or(Ok(rows.clone()), |norm| normed(&self.model, &rows, norm))?;
        let logits = self.products.multiply(&rows, self.model.head())?;
        out.copy_from_slice(&logits.flatten_all()?.to_vec1()?);
        Ok(())
    }

    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()> {
        *rows = self.get(value)?.flatten_all()?.to_vec1()?;
        Ok(())
    }

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()> {
        let width = self.model.program().width(value);
        self.set(value, Tensor::from_slice(rows, (rows.len() / width, width), &self.device)?);
        Ok(())
    }
}
