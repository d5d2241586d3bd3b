//! Asking for the weights that come next, at the pace at which those at hand are multiplied.

use super::arithmetic::cell_bytes;
use super::job::Job;
use crate::prefetch;
use crate::simd::Simd;
use tare_quant::{Form, Format};

/// The requests for a cell's worth of weights are spread over so many turns.
const TURNS: usize = 8;
/// A *window* is fetched into the second-level cache while the one before it is multiplied. It is the fewest rows, a power of
/// two, that hold this much, by the number of streams that it is fetched in.
#[inline(always)]
const fn window_bytes(streams: usize) -> usize {
    match streams {
        1 => 8 << 10,
        2 => 32 << 10,
        _ => 64 << 10,
    }
}

/// How far ahead a packed tile is fetched into the first-level cache, and how far ahead it is asked for again, if it is.
///
/// A kernel of sixteen lanes is much faster than memory. It takes lines in bursts, and some of its requests then seem to be
/// dropped. Blocks of 32 do best with fewer under way, and the others gain up to a fifth from a second request.
#[inline(always)]
const fn near_distances<S: Simd, F: Format>() -> (usize, Option<usize>) {
    match F::FORM {
        _ if S::LANES < 16 => (10 << 10, None),
        Form::Int8By32 => (7 << 10, None),
        _ => (10 << 10, Some(5 << 10)),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    /// Where this cell's first turn starts, and how much further a turn starts for each bit that is set in its number.
    first: *const u8,
    strides: [usize; TURNS.ilog2() as usize],
    cell_step: usize,
    is_near: bool,
    /// Near requests from the tile's end on move by `jump`, to what is read next.
    end: *const u8,
    jump: usize,
}

impl Lookahead {
    /// For the band from `row` on, which is gone through `passes` times.
    #[inline(always)]
    pub fn new<S: Simd, F: Format>(job: &Job, row: usize, passes: usize) -> Self {
        let end = job.tile.bytes.as_ptr_range().end;
        let jump = job.address(job.tile.bytes.len()).addr().wrapping_sub(end.addr());
        let streams = prefetch::far_streams();
        if passes == 1 && streams == 1 {
            let first = job.tile.bytes.as_ptr().wrapping_add(row * job.row_bytes + near_distances::<S, F>().0);
            let cell_step = S::LANES * cell_bytes::<F>();
            return Self { first, strides: [0; 3], cell_step, is_near: true, end, jump };
        }
        let cell_bytes = (S::LANES * cell_bytes::<F>()).div_ceil(passes);
        let window_rows = window_bytes(streams).div_ceil(job.row_bytes).next_power_of_two().max(S::LANES);
        let first_row = row & !(window_rows - 1);
        let end_row = job.rows.min(first_row + window_rows);
        let done_bytes = (row - first_row) * job.row_bytes;
        let first = job.address(end_row * job.row_bytes).wrapping_add(done_bytes >> streams.ilog2());
        // A turn's low bits choose its stream, and the others its place among the cell's turns in that stream.
        let stream_bytes = ((end_row - first_row) * job.row_bytes) >> streams.ilog2();
        let stride = |bit: u32| match bit.checked_sub(streams.ilog2()) {
            None => stream_bytes << bit,
            Some(higher) => (cell_bytes / TURNS) << higher,
        };
        Self {
            first,
            strides: [0, 1, 2].map(stride),
            cell_step: cell_bytes.div_ceil(streams),
            is_near: false,
            end,
            jump,
        }
    }

    /// Takes the turns that go with one of a cell's equal parts.
    #[inline(always)]
    pub fn take_share<S: Simd, F: Format>(&self, part: usize, parts: usize) {
        if parts <= TURNS {
            for turn in 0..TURNS / parts {
                self.take_turn::<S, F>(part * (TURNS / parts) + turn);
            }
        } else if part.is_multiple_of(parts / TURNS) {
            self.take_turn::<S, F>(part / (parts / TURNS));
        }
    }

    #[inline(always)]
    fn take_turn<S: Simd, F: Format>(&self, turn: usize) {
        let bytes = S::LANES * cell_bytes::<F>() / TURNS;
        if !self.is_near {
            let [low, middle, high] = self.strides;
            let offset = (turn & 1) * low + (turn >> 1 & 1) * middle + (turn >> 2) * high;
            return prefetch::lines(self.first.wrapping_add(offset), bytes).for_each(prefetch::far);
        }
        let first = self.first.wrapping_add(turn * bytes);
        self.fetch_near(first, bytes);
        if let (distance, Some(again)) = near_distances::<S, F>() {
            self.fetch_near(first.wrapping_sub(distance - again), bytes);
        }
    }

    #[inline(always)]
    fn fetch_near(&self, first: *const u8, bytes: usize) {
        let first = if first < self.end { first } else { first.wrapping_add(self.jump) };
        prefetch::lines(first, bytes).for_each(prefetch::near);
    }

    #[inline(always)]
    pub fn end_cell(&mut self) {
        self.first = self.first.wrapping_add(self.cell_step);
    }
}
