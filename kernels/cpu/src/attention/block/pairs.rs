//! Rounding to pairs of 16-bit integers, with scales under which no sum of products overflows 32 bits.

use crate::simd::Simd;

/// The length of a query or a key.
const LENGTH_STEPS: f32 = 32_700.0;
/// The peak of a token's values.
pub(super) const VALUE_STEPS: f32 = 8_191.0;
/// A query's largest weight in a panel, unless its weights would then add up to more than [`TOTAL_STEPS`].
pub(super) const WEIGHT_STEPS: f32 = 32_700.0;
pub(super) const TOTAL_STEPS: f32 = 261_000.0;

/// Two vectors, multiplied by their scales and rounded, as the halves of one.
#[inline(always)]
pub(super) fn pair<S: Simd>(s: S, [low, high]: [S::F; 2], [low_scale, high_scale]: [S::F; 2]) -> S::F {
    // A float this large has no fraction, so the sum's low bits are the nearest integer.
    let rounder = s.splat(1.5 * (1 << 23) as f32);
    let low = s.bits(s.mul_add(low, low_scale, rounder));
    let high = s.bits(s.mul_add(high, high_scale, rounder));
    s.float_from_bits(s.or(s.masked(low, 0xffff), s.shl(high, 16)))
}

/// The step that gives a vector with these summed squares its fixed length. A NaN stays one.
#[inline(always)]
pub(super) fn length_step(squares: f32) -> f32 {
    squares.sqrt() * (1.0 / LENGTH_STEPS) + 1e-30
}
