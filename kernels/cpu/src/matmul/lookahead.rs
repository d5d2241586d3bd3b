//! Asking for the weights that come next, at the pace at which those at hand are multiplied.

use super::arithmetic::cell_bytes;
use super::job::Job;
use crate::prefetch::{self, Streams};
use crate::simd::Simd;
use tare_quant::{Form, Format};

/// The requests for a cell's worth of weights are spread over so many turns.
const TURNS: usize = 8;
/// A *window* is fetched into the second-level cache while the one before it is multiplied. It is the fewest rows, a power of
/// two, that hold this much: as one stream, or as one for each turn.
const WINDOW_BYTES: usize = 8 << 10;
const STREAMED_WINDOW_BYTES: usize = 64 << 10;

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
    /// Where each of this cell's turns starts.
    turns: Streams,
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
        let wants_streams = prefetch::wants_far_streams();
        if passes == 1 && !wants_streams {
            let first = job.tile.bytes.as_ptr().wrapping_add(row * job.row_bytes + near_distances::<S, F>().0);
            let cell_step = S::LANES * cell_bytes::<F>();
            return Self { turns: Streams { first, stride: cell_step / TURNS }, cell_step, is_near: true, end, jump };
        }
        let cell_step = (S::LANES * cell_bytes::<F>()).div_ceil(passes);
        let least_bytes = if wants_streams { STREAMED_WINDOW_BYTES } else { WINDOW_BYTES };
        let window_rows = least_bytes.div_ceil(job.row_bytes).next_power_of_two().max(S::LANES);
        let first_row = row & !(window_rows - 1);
        let end_row = job.rows.min(first_row + window_rows);
        let window = job.address(end_row * job.row_bytes);
        let done_bytes = (row - first_row) * job.row_bytes;
        if wants_streams {
            let stride = (end_row - first_row) * job.row_bytes / TURNS;
            let turns = Streams { first: window.wrapping_add(done_bytes / TURNS), stride };
            Self { turns, cell_step: cell_step.div_ceil(TURNS), is_near: false, end, jump }
        } else {
            let turns = Streams { first: window.wrapping_add(done_bytes), stride: cell_step / TURNS };
            Self { turns, cell_step, is_near: false, end, jump }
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
            return self.turns.lines(turn, 0, bytes).for_each(prefetch::far);
        }
        let first = self.turns.first.wrapping_add(turn * bytes);
        self.fetch_near(first, bytes);
        if let (distance, Some(again)) = near_distances::<S, F>() {
            self.fetch_near(first.wrapping_sub(distance - again), bytes);
        }
    }

    #[inline(always)]
    fn fetch_near(&self, first: *const u8, bytes: usize) {
        let first = if first < self.end { first } else { first.wrapping_add(self.jump) };
        Streams { first, stride: 0 }.lines(0, 0, bytes).for_each(prefetch::near);
    }

    #[inline(always)]
    pub fn end_cell(&mut self) {
        self.turns.first = self.turns.first.wrapping_add(self.cell_step);
    }
}
