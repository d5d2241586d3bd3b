//! Blocks of 32 values behind one f16 scale.
//!
//! In the 4- and 5-bit types, byte `i` holds value `i` in its low nibble and value `i + 16` in its high one.

use crate::float::half;
use half::f16;

fn nibble(packed: &[u8], i: usize) -> u8 {
    packed[i % 16] >> (i / 16 * 4) & 15
}

/// `scale: f16`, `nibbles: [u8; 16]`; a value is `scale × (nibble − 8)`.
pub(crate) fn decode_q4_0(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.chunks_exact(18).zip(values.chunks_exact_mut(32)) {
        let scale = half(block);
        for (i, value) in values.iter_mut().enumerate() {
            *value = scale * (f32::from(nibble(&block[2..], i)) - 8.0);
        }
    }
}

/// `scale: f16`, `fifth bits: u32`, `nibbles: [u8; 16]`; a value is `scale × (five bits − 16)`.
pub(crate) fn decode_q5_0(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.chunks_exact(22).zip(values.chunks_exact_mut(32)) {
        let scale = half(block);
        for (i, value) in values.iter_mut().enumerate() {
            let fifth = block[2 + i / 8] >> (i % 8) & 1;
            *value = scale * (f32::from(nibble(&block[6..], i) | fifth << 4) - 16.0);
        }
    }
}

/// `scale: f16`, `steps: [i8; 32]`; a value is `scale × step`.
pub(crate) fn decode_q8_0(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.chunks_exact(34).zip(values.chunks_exact_mut(32)) {
        let scale = half(block);
        for (value, &step) in values.iter_mut().zip(&block[2..]) {
            *value = scale * f32::from(step as i8);
        }
    }
}

/// Writes the scale and returns its inverse, which is zero for an all-zero block.
fn put_scale(block: &mut [u8], scale: f32) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Writes the scale and the low nibbles, and returns every value's whole level.
/// The value furthest from zero takes level 0, the longer end of the lopsided range.
fn put_levels(values: &[f32], block: &mut [u8], middle: u8) -> [u8; 32] {
    let peak = values.iter().fold(0f32, |peak, &value| if value.abs() > peak.abs() { value } else { peak });
    let inverse = put_scale(block, peak / -f32::from(middle));
    let levels: [u8; 32] =
        std::array::from_fn(|i| ((values[i] * inverse + (f32::from(middle) + 0.5)) as u8).min(2 * middle - 1));
    let nibbles = block.len() - 16;
    for (i, byte) in block[nibbles..].iter_mut().enumerate() {
        *byte = levels[i] & 15 | levels[i + 16] << 4;
    }
    levels
}

pub(crate) fn encode_q4_0(values: &[f32], bytes: &mut [u8]) {
    for (values, block) in values.chunks_exact(32).zip(bytes.chunks_exact_mut(18)) {
        put_levels(values, block, 8);
    }
}

pub(crate) fn encode_q5_0(values: &[f32], bytes: &mut [u8]) {
    for (values, block) in values.chunks_exact(32).zip(bytes.chunks_exact_mut(22)) {
        let levels = put_levels(values, block, 16);
        let fifths = levels.iter().rev().fold(0u32, |bits, level| bits << 1 | u32::from(level >> 4));
        block[2..6].copy_from_slice(&fifths.to_le_bytes());
    }
}

pub(crate) fn encode_q8_0(values: &[f32], bytes: &mut [u8]) {
    for (values, block) in values.chunks_exact(32).zip(bytes.chunks_exact_mut(34)) {
        let peak = values.iter().fold(0f32, |peak, value| peak.max(value.abs()));
        let inverse = put_scale(block, peak / 127.0);
        for (step, value) in block[2..].iter_mut().zip(values) {
            *step = (value * inverse).round() as i8 as u8;
        }
    }
}
