//! Each CUDA kernel's own source, run on the host against the scalar code.

mod attention;
mod delta;
mod elementwise;
mod experts;
mod loans;
mod products;
mod queue;
mod tiers;

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cuda::{Driver, Gated, Matrix, Queue, Stored, Workspace};
use tare_quant::{BlockScales, BlockType};
use tare_shim::Shim;

const EPS: f32 = 1e-6;
/// The relative error that rounding weights and activations to bf16 may add to a row.
const ROUNDING: f32 = 0.015;

fn queue() -> Queue {
    queue_on(&Shim::default())
}

/// `unpacked` is small, so that a matrix goes in several slabs and a cache in several stretches.
fn queue_on(shim: &Shim) -> Queue {
    let [rounded, inner, partials, scores, choices, results] = [1 << 18; 6].map(blank);
    let workspace = Workspace {
        rounded,
        inner,
        unpacked: blank(10_000),
        partials,
        scores,
        choices,
        results,
        ones: tensor(&[1.0; 4096]),
    };
    Queue::new(Arc::new(shim.clone()), workspace).unwrap()
}

fn weight_types() -> impl Iterator<Item = BlockType> {
    BlockType::ALL.iter().copied().filter(|kind| kind.decoder().is_some())
}

struct Random(StdRng);

/// A matrix, and its values as the scalar decoder reads them.
struct Weights {
    matrix: Matrix,
    rows: Vec<Vec<f32>>,
}

impl Random {
    fn new() -> Self {
        Self(StdRng::seed_from_u64(6))
    }

    fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.0.random_range(-1.0..1.0)).collect()
    }

    /// Quantised blocks are random in every bit, so that no field of a format goes untried. One whose values are too
    /// large or too small is drawn again.
    fn block(&mut self, kind: BlockType, block: &mut [u8]) {
        let mut values = vec![0.0; kind.block_values()];
        loop {
            self.0.fill(&mut *block);
            kind.decoder().unwrap()(block, &mut values);
            let size = (dot(&values, &values) / values.len() as f32).sqrt();
            if if kind == BlockType::F8_E4M3 { size.is_finite() } else { (0.05..1.0).contains(&size) } {
                return;
            }
        }
    }

    fn weights(&mut self, kind: BlockType, rows: usize, columns: usize) -> Weights {
        let mut bytes = vec![0; kind.bytes(rows * columns)];
        match kind.encoder().filter(|_| kind.block_values() == 1) {
            Some(encode) => encode(&self.values(rows * columns), &mut bytes),
            None => bytes.chunks_exact_mut(kind.block_bytes()).for_each(|block| self.block(kind, block)),
        }
        let mut values = vec![0.0; rows * columns];
        kind.decoder().unwrap()(&bytes, &mut values);

        let counts = BlockScales::counts(kind, rows, columns);
        let [down, across] = counts.unwrap_or([rows, columns].map(|size| size.div_ceil(BlockScales::SIDE)));
        let largest = if kind == BlockType::F8_E4M3 { 1.0 / 128.0 } else { 1.0 };
        let factors = Vec::from_iter(self.values(down * across).iter().map(|it| it * largest));
        let scale_kind = BlockScales::TYPES[self.0.random_range(0..3)];
        let mut scale_bytes = vec![0; scale_kind.bytes(factors.len())];
        scale_kind.encoder().unwrap()(&factors, &mut scale_bytes);
        let scales = BlockScales { kind: scale_kind, bytes: &scale_bytes, across, first_row: 0 };
        let scales = counts.and(Some(scales));
        if let Some(scales) = scales {
            values.chunks_mut(columns).enumerate().for_each(|(row, values)| scales.apply(row, values));
        }
        Weights::of(Stored { kind, rows, columns, bytes: &bytes, scales }, &values)
    }

    fn feed_forward(&mut self, [gate, up, down]: [BlockType; 3], hidden: usize, width: usize) -> FeedForward {
        FeedForward {
            gate: self.weights(gate, width, hidden),
            up: self.weights(up, width, hidden),
            down: self.weights(down, hidden, width),
        }
    }
}

impl Weights {
    fn of(stored: Stored, values: &[f32]) -> Self {
        let driver: Arc<dyn Driver> = Arc::new(Shim::default());
        let rows = values.chunks(stored.columns).map(<[f32]>::to_vec).collect();
        Self { matrix: Matrix::upload(stored, Some(&driver)).unwrap(), rows }
    }

    fn times(&self, x: &[f32]) -> Vec<f32> {
        self.rows.iter().map(|row| dot(row, x)).collect()
    }
}

struct FeedForward {
    gate: Weights,
    up: Weights,
    down: Weights,
}

impl FeedForward {
    fn matrices(&self) -> Gated {
        Gated { gate: self.gate.matrix.clone(), up: self.up.matrix.clone(), down: self.down.matrix.clone() }
    }

    fn apply(&self, x: &[f32]) -> Vec<f32> {
        let inner = self.gate.times(x).into_iter().zip(self.up.times(x)).map(|(gate, up)| silu(gate) * up);
        self.down.times(&inner.collect::<Vec<_>>())
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn normed(x: &[f32], weights: &[f32]) -> Vec<f32> {
    let size = (dot(x, x) / x.len() as f32 + EPS).sqrt();
    x.iter().zip(weights).map(|(x, weight)| x / size * weight).collect()
}

fn tensor(values: &[f32]) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

/// Filled with NaN, so that a value that is read but was never written shows.
fn blank(count: usize) -> Tensor {
    tensor(&vec![f32::NAN; count])
}

fn zeros(shape: impl Into<candle_core::Shape>, dtype: DType) -> Tensor {
    Tensor::zeros(shape, dtype, &Device::Cpu).unwrap()
}

#[track_caller]
fn assert_holds(queue: &mut Queue, tensor: &Tensor, expected: &[f32], case: &str) {
    let mut found = vec![0.0; expected.len()];
    queue.read(tensor, &mut found).unwrap();
    let size = (dot(expected, expected) / expected.len() as f32).sqrt();
    assert!(size > 1e-3, "{case}: nothing is expected");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= 1e-4 * size, "{case}, value {at}: {found} for {expected}");
    }
}

/// The relative error of each row, for work on the tensor cores.
#[track_caller]
fn assert_near(queue: &mut Queue, tensor: &Tensor, expected: &[f32], width: usize, case: &str) {
    let mut found = vec![0.0; expected.len()];
    queue.read(tensor, &mut found).unwrap();
    for (row, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
        let difference: Vec<f32> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
        let error = (dot(&difference, &difference) / dot(expected, expected)).sqrt();
        assert!(error < ROUNDING, "{case}, row {row}: {error}");
    }
}
