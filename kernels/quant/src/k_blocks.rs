//! K blocks: 256 values in groups, each group with a small integer scale under the block's f16 one.

use crate::float::half;

/// The 6-bit scale and minimum of one of eight groups, from their 12 packed bytes.
/// Groups 0 to 3 own the low six bits of bytes 0 to 7; groups 4 to 7 own a nibble of bytes 8 to 11
/// and the spare top bits of the first eight.
fn scale_and_minimum(packed: &[u8], group: usize) -> (f32, f32) {
    let (scale, minimum) = if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        (packed[group + 4] & 15 | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4)
    };
    (scale.into(), minimum.into())
}

/// One block that opens with `scale: f16`, `minimum: f16`, `packed: [u8; 12]` and ends with 128 bytes of nibbles.
/// Each run of 32 bytes holds one group in its low nibbles and the next in its high ones.
fn decode_with_minimums(block: &[u8], values: &mut [f32], fifth_bit: impl Fn(usize, usize) -> u8) {
    let nibbles = &block[block.len() - 128..];
    for (group, values) in values.chunks_exact_mut(32).enumerate() {
        let (scale, minimum) = scale_and_minimum(&block[4..16], group);
        let (scale, minimum) = (half(block) * scale, half(&block[2..]) * minimum);
        for (i, value) in values.iter_mut().enumerate() {
            let level = nibbles[group / 2 * 32 + i] >> (group % 2 * 4) & 15 | fifth_bit(group, i) << 4;
            *value = scale * f32::from(level) - minimum;
        }
    }
}

pub(crate) fn decode_q4_k(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.chunks_exact(144).zip(values.chunks_exact_mut(256)) {
        decode_with_minimums(block, values, |_, _| 0);
    }
}

/// As Q4_K, with 32 bytes before the nibbles: bit `g` of byte `i` tops value `i` of group `g`.
pub(crate) fn decode_q5_k(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.chunks_exact(176).zip(values.chunks_exact_mut(256)) {
        decode_with_minimums(block, values, |group, i| block[16 + i] >> group & 1);
    }
}

/// `nibbles: [u8; 128]`, `top pairs: [u8; 64]`, `group scales: [i8; 16]`, `scale: f16`; a value is
/// `scale × group scale × (six bits − 32)`. Each half of the block is four runs of 32 values.
pub(crate) fn decode_q6_k(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in bytes.chunks_exact(210).zip(values.chunks_exact_mut(256)) {
        let scale = half(&block[208..]);
        for (at, value) in values.iter_mut().enumerate() {
            let (side, run, i) = (at / 128, at / 32 % 4, at % 32);
            let low = block[side * 64 + run % 2 * 32 + i] >> (run / 2 * 4) & 15;
            let top = block[128 + side * 32 + i] >> (run * 2) & 3;
            *value = scale * f32::from(block[192 + at / 16] as i8) * (f32::from(low | top << 4) - 32.0);
        }
    }
}
