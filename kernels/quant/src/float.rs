//! Plain little-endian floats.

use half::{bf16, f16};

/// The f16 in the first two bytes.
pub(crate) fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

fn decode<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
    for (value, stored) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = read(*stored);
    }
}

fn encode<const N: usize>(values: &[f32], bytes: &mut [u8], write: impl Fn(f32) -> [u8; N]) {
    for (value, stored) in values.iter().zip(bytes.as_chunks_mut().0) {
        *stored = write(*value);
    }
}

pub(crate) fn decode_f32(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, f32::from_le_bytes);
}

pub(crate) fn decode_f16(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |stored| f16::from_le_bytes(stored).to_f32());
}

pub(crate) fn decode_bf16(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |stored| bf16::from_le_bytes(stored).to_f32());
}

pub(crate) fn encode_f32(values: &[f32], bytes: &mut [u8]) {
    encode(values, bytes, f32::to_le_bytes);
}

pub(crate) fn encode_f16(values: &[f32], bytes: &mut [u8]) {
    encode(values, bytes, |value| f16::from_f32(value).to_le_bytes());
}

pub(crate) fn encode_bf16(values: &[f32], bytes: &mut [u8]) {
    encode(values, bytes, |value| bf16::from_f32(value).to_le_bytes());
}
