//! One token times plain floats, with a vector's lanes along a row instead of across rows.
//!
//! A vector of float rows is too large to fetch into the first-level cache ahead of its use, and reading it crosswise
//! from further out defeats the processor's own prefetcher. Here lanes are consecutive groups, so memory is read in
//! order. The groups' sums are then added as the other paths add them, and the result is the same to the bit.

use super::groups::float_step;
use super::{Job, TileRow};
use crate::prefetch::{self, NEAR_BYTES};
use crate::simd::{Lanes, MAX_LANES, Simd};
use bytemuck::{Pod, Zeroable, cast_slice};
use tare_quant::{Block, F32, Format, Sink};

const GROUP_WORDS: usize = 16;
/// The longest row that takes this path.
const MOST_GROUPS: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tables {
    /// The input: for each vector of groups, each word of theirs.
    inputs: [f32; MOST_GROUPS * GROUP_WORDS],
    /// `[row][group]`, for one vector of rows.
    sums: [f32; MAX_LANES * MOST_GROUPS],
}

/// Whether rows of this many bytes are whole vectors of groups, and whole cells. With fewer lanes the transposes cost more
/// than the order saves.
pub(super) fn suits<S: Simd, F: Format>(row_bytes: usize) -> bool {
    S::LANES == 16 && row_bytes.is_multiple_of(S::LANES * F::BYTES) && row_bytes / F::BYTES <= MOST_GROUPS
}

struct Keeper<'a, S>(S, &'a mut [f32]);

impl<S: Simd> Sink<S> for Keeper<'_, S> {
    #[inline(always)]
    fn group(&mut self, _: usize, words: &[S::I], _: S::F, _: S::F) {
        for i in 0..GROUP_WORDS {
            self.0.store(self.0.float_from_bits(words[i]), &mut self.1[i * S::LANES..]);
        }
    }
}

struct Collector<S: Simd>([S::I; GROUP_WORDS]);

impl<S: Simd> Sink<S> for Collector<S> {
    #[inline(always)]
    fn group(&mut self, _: usize, words: &[S::I], _: S::F, _: S::F) {
        self.0.copy_from_slice(words);
    }
}

#[inline(always)]
pub(super) fn multiply<S: Simd, F: Format>(s: S, job: Job, rows: usize, tables: &mut Tables, out: &mut TileRow) {
    let (stride, run_bytes, run_words) = (job.tile.row_bytes(), S::LANES * F::BYTES, S::LANES * GROUP_WORDS);
    let groups = stride / F::BYTES;
    let inputs = &mut tables.inputs[..groups * GROUP_WORDS];
    for (table, input) in inputs.chunks_exact_mut(run_words).zip(job.cells::<F>(0).chunks_exact(run_words)) {
        F32::unpack(s, Lanes::new(s, cast_slice(input), F32::BYTES, F32::BYTES), &mut Keeper(s, table));
    }
    for first in (0..rows).step_by(S::LANES) {
        for (row, sums) in tables.sums.chunks_exact_mut(groups).take(S::LANES).enumerate() {
            let mut at = (first + row) * stride;
            for (inputs, sums) in inputs.chunks_exact(run_words).zip(sums.chunks_exact_mut(S::LANES)) {
                let mut words = Collector([s.splat_i(0); GROUP_WORDS]);
                let (near, far) = (job.address(at + NEAR_BYTES), job.address(prefetch::in_turns(at, run_bytes)));
                F::unpack(s, Lanes::new(s, &job.tile.bytes[at..], F::BYTES, F::BYTES), &mut words);
                let mut sum = s.splat_i(0);
                for i in 0..GROUP_WORDS {
                    if (i * run_bytes / GROUP_WORDS).is_multiple_of(64) {
                        prefetch::far(far.wrapping_add(i * run_bytes / GROUP_WORDS));
                        prefetch::near(near.wrapping_add(i * run_bytes / GROUP_WORDS));
                    }
                    sum = s.pin(float_step::<S, F>(s, sum, words.0[i], s.load(&inputs[i * S::LANES..])));
                }
                s.store(s.float_from_bits(sum), sums);
                at += run_bytes;
            }
        }
        let (sums, mut total) = (Lanes::new(s, cast_slice(&tables.sums), 4 * groups, 4 * groups), s.zero());
        for cell in 0..groups / 4 {
            let mut of_cell = s.zero();
            for sum in sums.words4(16 * cell) {
                of_cell = s.add(of_cell, s.float_from_bits(sum));
            }
            total = s.add(total, of_cell);
        }
        s.store(total, &mut out[first..]);
    }
}
