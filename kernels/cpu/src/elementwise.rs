//! Norms, rotations and activations on one token's values.

use crate::Isa;
use crate::simd::{Scalar, Simd};

#[inline(always)]
pub(crate) fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let chunks = values.chunks_exact(S::LANES);
    let rest: f32 = chunks.remainder().iter().map(|value| value * value).sum();
    let mut squares = s.zero();
    for chunk in chunks {
        squares = s.mul_add(s.load(chunk), s.load(chunk), squares);
    }
    s.sum(squares) + rest
}

#[inline(always)]
pub(crate) fn inverse_rms<S: Simd>(s: S, values: &[f32], eps: f32) -> f32 {
    1.0 / (sum_of_squares(s, values) / values.len() as f32 + eps).sqrt()
}

/// `numerator × sigmoid(x)`.
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(s: S, numerator: S::F, x: S::F) -> S::F {
    let power = s.min(s.splat(126.0), s.mul(x, s.splat(-std::f32::consts::LOG2_E)));
    s.div(numerator, s.add(s.splat(1.0), s.exp2(power)))
}

pub fn rms_norm(isa: Isa, values: &[f32], weights: &[f32], eps: f32, out: &mut [f32]) {
    vectorized!(isa, |s| {
        let scale = inverse_rms(s, values, eps);
        for ((out, value), weight) in out.iter_mut().zip(values).zip(weights) {
            *out = value * scale * weight;
        }
    });
}

pub fn layer_norm(isa: Isa, values: &[f32], [weights, biases]: [&[f32]; 2], eps: f32, out: &mut [f32]) {
    #[inline(always)]
    fn mean<S: Simd>(s: S, values: &[f32]) -> f32 {
        let chunks = values.chunks_exact(S::LANES);
        let rest: f32 = chunks.remainder().iter().sum();
        let mut sums = s.zero();
        for chunk in chunks {
            sums = s.add(sums, s.load(chunk));
        }
        (s.sum(sums) + rest) / values.len() as f32
    }
    vectorized!(isa, |s| {
        let mean = mean(s, values);
        for (out, value) in out.iter_mut().zip(values) {
            *out = value - mean;
        }
        let scale = inverse_rms(s, out, eps);
        for ((out, weight), bias) in out.iter_mut().zip(weights).zip(biases) {
            *out = *out * scale * weight + bias;
        }
    });
}

/// What is done to each head of a token's queries or keys.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// The weights and epsilon of a per-head RMS norm.
    pub norm: Option<(&'a [f32], f32)>,
    pub head_dim: usize,
    /// A cosine for each pair of channels, then a sine for each. Channels past those pairs are not turned.
    pub angles: &'a [f32],
    /// Pairs are neighbours, rather than half of the turned channels apart.
    pub interleaved: bool,
    pub scale: f32,
}

pub fn rotate(isa: Isa, heads: &mut [f32], rotation: Rotation) {
    let (cosines, sines) = rotation.angles.split_at(rotation.angles.len() / 2);
    vectorized!(isa, |s| {
        for head in heads.chunks_exact_mut(rotation.head_dim) {
            let mut scale = rotation.scale;
            if let Some((weights, eps)) = rotation.norm {
                scale *= inverse_rms(s, head, eps);
                for (value, weight) in head.iter_mut().zip(weights) {
                    *value *= weight;
                }
            }
            let (head, unturned) = head.split_at_mut(rotation.angles.len());
            unturned.iter_mut().for_each(|value| *value *= scale);
            let angles = cosines.iter().zip(sines);
            if rotation.interleaved {
                for ([x, y], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    (*x, *y) = ((*x * cos - *y * sin) * scale, (*x * sin + *y * cos) * scale);
                }
            } else {
                let (front, back) = head.split_at_mut(cosines.len());
                for ((x, y), (cos, sin)) in front.iter_mut().zip(back).zip(angles) {
                    (*x, *y) = ((*x * cos - *y * sin) * scale, (*x * sin + *y * cos) * scale);
                }
            }
        }
    });
}

/// `out = silu(gate) × up`.
pub fn gated(isa: Isa, gate: &[f32], up: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn whole_vectors<S: Simd>(s: S, gate: &[f32], up: &[f32], out: &mut [f32]) -> usize {
        let inputs = gate.chunks_exact(S::LANES).zip(up.chunks_exact(S::LANES));
        for (out, (gate, up)) in out.chunks_exact_mut(S::LANES).zip(inputs) {
            let gate = s.load(gate);
            s.store(times_sigmoid(s, s.mul(gate, s.load(up)), gate), out);
        }
        out.len() - out.len() % S::LANES
    }
    let done = vectorized!(isa, |s| whole_vectors(s, gate, up, out));
    whole_vectors(Scalar, &gate[done..], &up[done..], &mut out[done..]);
}

/// `out = g × sigmoid(slope × g) × (u + 1)`, where `g` is `gate` up to `limit`, and `u` is `up` within ±`limit`.
pub fn gated_within(isa: Isa, slope: f32, limit: f32, gate: &[f32], up: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn whole_vectors<S: Simd>(s: S, slope: f32, limit: f32, gate: &[f32], up: &[f32], out: &mut [f32]) -> usize {
        let inputs = gate.chunks_exact(S::LANES).zip(up.chunks_exact(S::LANES));
        for (out, (gate, up)) in out.chunks_exact_mut(S::LANES).zip(inputs) {
            let gate = s.min(s.splat(limit), s.load(gate));
            let up = s.max(s.splat(-limit), s.min(s.splat(limit), s.load(up)));
            s.store(times_sigmoid(s, s.mul_add(gate, up, gate), s.mul(gate, s.splat(slope))), out);
        }
        out.len() - out.len() % S::LANES
    }
    let done = vectorized!(isa, |s| whole_vectors(s, slope, limit, gate, up, out));
    whole_vectors(Scalar, slope, limit, &gate[done..], &up[done..], &mut out[done..]);
}

/// `out += weight × sigmoid(gates) × values`.
pub fn add_gated(isa: Isa, gates: &[f32], values: &[f32], weight: f32, out: &mut [f32]) {
    #[inline(always)]
    fn whole_vectors<S: Simd>(s: S, gates: &[f32], values: &[f32], weight: f32, out: &mut [f32]) -> usize {
        let inputs = gates.chunks_exact(S::LANES).zip(values.chunks_exact(S::LANES));
        for (out, (gates, values)) in out.chunks_exact_mut(S::LANES).zip(inputs) {
            s.store(s.mul_add(times_sigmoid(s, s.load(values), s.load(gates)), s.splat(weight), s.load(out)), out);
        }
        out.len() - out.len() % S::LANES
    }
    let done = vectorized!(isa, |s| whole_vectors(s, gates, values, weight, out));
    whole_vectors(Scalar, &gates[done..], &values[done..], weight, &mut out[done..]);
}

/// `values = silu(values)`, as [`gated`] has it.
pub fn silu(isa: Isa, values: &mut [f32]) {
    const RUN: usize = 64;
    for run in values.chunks_mut(RUN) {
        let mut gate = [0.0; RUN];
        gate[..run.len()].copy_from_slice(run);
        gated(isa, &gate, &[1.0; RUN], run);
    }
}

pub fn sigmoid(isa: Isa, values: &mut [f32]) {
    #[inline(always)]
    fn whole_vectors<S: Simd>(s: S, values: &mut [f32]) -> usize {
        for vector in values.chunks_exact_mut(S::LANES) {
            s.store(times_sigmoid(s, s.splat(1.0), s.load(vector)), vector);
        }
        values.len() - values.len() % S::LANES
    }
    let done = vectorized!(isa, |s| whole_vectors(s, values));
    whole_vectors(Scalar, &mut values[done..]);
}

/// `x (1 + tanh(u)) ÷ 2`, which is `x sigmoid(2u)`, where `u = √(2 ÷ π) (x + 0.044715 x³)`.
pub fn tanh_gelu(isa: Isa, values: &mut [f32]) {
    #[inline(always)]
    fn whole_vectors<S: Simd>(s: S, values: &mut [f32]) -> usize {
        const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        for vector in values.chunks_exact_mut(S::LANES) {
            let x = s.load(vector);
            let doubled = s.mul(x, s.mul_add(s.mul(x, x), s.splat(0.044715 * SLOPE), s.splat(SLOPE)));
            s.store(times_sigmoid(s, x, doubled), vector);
        }
        values.len() - values.len() % S::LANES
    }
    let done = vectorized!(isa, |s| whole_vectors(s, values));
    whole_vectors(Scalar, &mut values[done..]);
}

/// `out ×= values`.
pub fn multiply(isa: Isa, values: &[f32], out: &mut [f32]) {
    vectorized!(isa, |_s| {
        for (out, value) in out.iter_mut().zip(values) {
            *out *= value;
        }
    });
}

/// `out += weight × values`.
pub fn add_scaled(isa: Isa, values: &[f32], weight: f32, out: &mut [f32]) {
    vectorized!(isa, |_s| {
        for (out, value) in out.iter_mut().zip(values) {
            *out += weight * value;
        }
    });
}

pub fn all_finite(isa: Isa, values: &[f32]) -> bool {
    vectorized!(isa, |_s| values.iter().fold(true, |finite, value| finite & value.is_finite()))
}

/// [`tare_quant::hadamard`] for a head that is a multiple of 32.
pub fn hadamard(isa: Isa, head: &mut [f32]) {
    vectorized!(isa, |s| hadamard_with(s, head));
}

#[inline(always)]
pub(crate) fn hadamard_with<S: Simd>(s: S, head: &mut [f32]) {
    /// Sylvester's matrix, whose corners are the smaller ones.
    static SIGNS: [[f32; 16]; 16] = {
        let (mut signs, mut i) = ([[1.0; 16]; 16], 0u32);
        while i < 256 {
            if ((i / 16) & (i % 16)).count_ones() % 2 == 1 {
                signs[i as usize / 16][i as usize % 16] = -1.0;
            }
            i += 1;
        }
        signs
    };
    let size = tare_quant::rotation_size(head.len());
    let scale = s.splat(1.0 / (size as f32).sqrt());
    // Within a vector it is a small matrix product; across vectors, butterflies.
    for values in head.chunks_exact_mut(S::LANES) {
        let mut mixed = s.zero();
        for lane in 0..S::LANES {
            mixed = s.mul_add(s.splat(values[lane]), s.load(&SIGNS[lane]), mixed);
        }
        s.store(s.mul(mixed, scale), values);
    }
    butterflies(s, head, S::LANES, size);
}

/// The stages of a Hadamard transform that mix values from `first` apart to under `end` apart.
#[inline(always)]
pub(crate) fn butterflies<S: Simd>(s: S, values: &mut [f32], first: usize, end: usize) {
    for stage in first.ilog2()..end.ilog2() {
        for pair in values.chunks_exact_mut(2 << stage) {
            let (front, back) = pair.split_at_mut(1 << stage);
            for (front, back) in front.chunks_exact_mut(S::LANES).zip(back.chunks_exact_mut(S::LANES)) {
                let (a, b) = (s.load(front), s.load(back));
                s.store(s.add(a, b), front);
                s.store(s.sub(a, b), back);
            }
        }
    }
}
