//! Each CUDA kernel's own source, run on the host against the scalar code.

mod attention;
mod products;
mod queue;

use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cuda::{Matrix, Queue};
use tare_quant::BlockType;
use tare_shim::Shim;

const EPS: f32 = 1e-6;

fn queue() -> Queue {
    Queue::new(Box::new(Shim::default())).unwrap()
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

    /// Quantised blocks are random in every bit but their f16 scales, so that no field of a format goes untried.
    fn weights(&mut self, kind: BlockType, rows: usize, columns: usize) -> Weights {
        let mut bytes = vec![0; kind.bytes(rows * columns)];
        if kind.block_values() == 1 {
            kind.encoder().unwrap()(&self.values(rows * columns), &mut bytes);
        } else {
            self.0.fill(&mut bytes[..]);
            let (places, size): (&[usize], f32) = match kind {
                BlockType::Q4_K | BlockType::Q5_K => (&[0, 2], 1e-3),
                BlockType::Q6_K => (&[208], 3e-4),
                _ => (&[0], 2e-2),
            };
            for block in bytes.chunks_exact_mut(kind.block_bytes()) {
                for &at in places {
                    block[at..at + 2].copy_from_slice(&half::f16::from_f32(size * self.values(1)[0]).to_le_bytes());
                }
            }
        }
        let mut values = vec![0.0; rows * columns];
        kind.decoder().unwrap()(&bytes, &mut values);
        let matrix = Matrix::upload(kind, rows, columns, &bytes, &Device::Cpu).unwrap();
        Weights { matrix, rows: values.chunks(columns).map(<[f32]>::to_vec).collect() }
    }
}

impl Weights {
    fn times(&self, x: &[f32]) -> Vec<f32> {
        self.rows.iter().map(|row| dot(row, x)).collect()
    }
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
