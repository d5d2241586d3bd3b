//! Norms, rotations and activations on one token's values.

use crate::Isa;
use crate::simd::{Scalar, Simd};

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, values: &[f32], eps: f32) -> f32 {
    let chunks = values.chunks_exact(S::LANES);
    let rest: f32 = chunks.remainder().iter().map(|value| value * value).sum();
    let mut squares = s.zero();
    for chunk in chunks {
        squares = s.mul_add(s.load(chunk), s.load(chunk), squares);
    }
    1.0 / ((s.sum(squares) + rest) / values.len() as f32 + eps).sqrt()
}

pub fn rms_norm(isa: Isa, values: &[f32], weights: &[f32], eps: f32, out: &mut [f32]) {
    vectorized!(isa, |s| {
        let scale = inverse_rms(s, values, eps);
        for ((out, value), weight) in out.iter_mut().zip(values).zip(weights) {
            *out = value * scale * weight;
        }
    });
}

/// What is done to each head of a token's queries or keys.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// The weights and epsilon of a per-head RMS norm.
    pub norm: Option<(&'a [f32], f32)>,
    /// A cosine for each pair of channels, then a sine for each.
    pub angles: &'a [f32],
    /// Pairs are neighbours, rather than half a head apart.
    pub interleaved: bool,
    pub scale: f32,
}

pub fn rotate(isa: Isa, heads: &mut [f32], rotation: Rotation) {
    let (cosines, sines) = rotation.angles.split_at(rotation.angles.len() / 2);
    vectorized!(isa, |s| {
        for head in heads.chunks_exact_mut(rotation.angles.len()) {
            let mut scale = rotation.scale;
            if let Some((weights, eps)) = rotation.norm {
                scale *= inverse_rms(s, head, eps);
                for (value, weight) in head.iter_mut().zip(weights) {
                    *value *= weight;
                }
            }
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
            let power = s.min(s.splat(126.0), s.mul(gate, s.splat(-std::f32::consts::LOG2_E)));
            s.store(s.div(s.mul(gate, s.load(up)), s.add(s.splat(1.0), s.exp2(power))), out);
        }
        out.len() - out.len() % S::LANES
    }
    let done = vectorized!(isa, |s| whole_vectors(s, gate, up, out));
    whole_vectors(Scalar, &gate[done..], &up[done..], &mut out[done..]);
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
