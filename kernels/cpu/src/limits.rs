//! Loops that do nothing but read memory or multiply: the limits that the real kernels are measured against.

use crate::simd::Simd;
use crate::{Isa, prefetch};
use std::hint::black_box;

/// Reads every cache line of `words` as `streams` interleaved runs, and returns a value that depends on them.
pub fn read_lines(words: &[u64], streams: usize) -> u64 {
    let lines = words.as_chunks::<8>().0;
    let length = lines.len() / streams;
    let mut total = 0u64;
    for at in 0..length {
        for stream in 0..streams {
            let line = &lines[stream * length + at];
            prefetch::near(line.as_ptr().wrapping_add(1024 / streams).cast());
            total = total.wrapping_add(line[0]);
        }
    }
    total
}

/// Runs independent products in registers, of bytes or of f32, and returns how many multiply-adds that was.
pub fn multiply_in_registers(isa: Isa, integer: bool, rounds: usize) -> u64 {
    #[inline(always)]
    fn run<S: Simd>(s: S, integer: bool, rounds: usize) -> u64 {
        const CHAINS: usize = 12;
        let mut totals = black_box([s.zero(); CHAINS]);
        let factor = black_box(s.zero());
        if integer {
            for _ in 0..rounds {
                for total in &mut totals {
                    *total = s.float_from_bits(s.dot(false, s.bits(*total), s.bits(factor), s.bits(*total)));
                }
            }
        } else {
            for _ in 0..rounds {
                for total in &mut totals {
                    *total = s.mul_add(factor, factor, *total);
                }
            }
        }
        for total in totals {
            black_box(total);
        }
        (rounds * CHAINS * S::LANES * if integer { 4 } else { 1 }) as u64
    }
    vectorized!(isa, |s| run(s, integer, rounds))
}
