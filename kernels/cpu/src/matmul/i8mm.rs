//! Block types on ARM's i8mm, whose instruction multiplies eight bytes of two tokens by eight bytes of two rows. Its sums are whole
//! numbers, so they give the bits that the dot product gives.

use super::arithmetic::{add_cell, cell_groups, close_group, run_start};
use super::by_panel::{Panel, Step, Unit};
use super::job::TileRow;
use crate::simd::{Neon, Simd};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use tare_quant::{Format, Vector};

/// The vectors that work beside the unit.
pub(crate) type Beside = Neon<true>;

/// Proof that the instruction is present.
#[derive(Clone, Copy)]
pub(crate) struct I8mm(());

impl I8mm {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("i8mm").then_some(Self(()))
    }

    /// The lanes of `sums` are the first token's with each row, and then the second's.
    #[inline(always)]
    fn add_square(self, mut sums: int32x4_t, tokens: int32x4_t, rows: int32x4_t) -> int32x4_t {
        // SAFETY: registers only, and `self` proves the instruction present.
        unsafe {
            asm!(
                ".arch_extension i8mm",
                "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums, in(vreg) tokens, in(vreg) rows, options(pure, nomem, nostack)
            );
        }
        sums
    }
}

/// The low halves of two vectors, and their high halves.
#[inline(always)]
fn zip_halves(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    // SAFETY: every aarch64 processor has NEON.
    unsafe { [vcombine_s32(vget_low_s32(a), vget_low_s32(b)), vcombine_s32(vget_high_s32(a), vget_high_s32(b))] }
}

impl Unit<Beside> for I8mm {
    const TOKENS: usize = 4;

    /// Two words of four rows become eight bytes of the first two rows, and eight of the other two.
    #[inline(always)]
    fn arrange<F: Format>(&mut self, s: Beside, panel: &mut Panel, rows: usize) {
        for [first, second] in panel.words.as_chunks_mut().0 {
            for row in (0..rows).step_by(Beside::LANES) {
                let (a, b) = (s.load(&first[row..]), s.load(&second[row..]));
                // SAFETY: every aarch64 processor has NEON.
                let (front, back) = unsafe { (vzip1q_f32(a, b), vzip2q_f32(a, b)) };
                s.store(front, &mut first[row..]);
                s.store(back, &mut second[row..]);
            }
        }
    }

    #[inline(always)]
    fn multiply<F: Format>(&mut self, s: Beside, step: &Step, out: &mut [TileRow]) {
        self.run::<F, 2, 2>(s, step, out);
    }
}

impl I8mm {
    /// The sums of `V` vectors of rows and so many pairs of tokens stay in registers. If the tokens are too few, the last is
    /// multiplied again.
    #[inline(always)]
    fn run<F: Format, const V: usize, const PAIRS: usize>(self, s: Beside, step: &Step, out: &mut [TileRow]) {
        let panel = step.panel;
        let cells: [_; Self::TOKENS] = std::array::from_fn(|token| step.cell::<F>(token.min(out.len() - 1)));
        for row in (0..step.rows).step_by(V * Beside::LANES) {
            let at = |v: usize| row + v * Beside::LANES;
            let mut totals = [[s.splat_i(0); V]; Self::TOKENS];
            for group in 0..step.groups.min(cell_groups::<F>()) {
                let mut squares = [[[s.splat_i(0); 2]; V]; PAIRS];
                for (squares, two) in squares.iter_mut().zip(cells.as_chunks::<2>().0) {
                    *squares =
                        [zip_halves(run_start::<_, F>(s, two[0], group), run_start::<_, F>(s, two[1], group)); V];
                }
                for first in (group * F::WORDS..(group + 1) * F::WORDS).step_by(4) {
                    unroll!(pair < PAIRS, {
                        let [a, b] = cells.as_chunks::<2>().0[pair].map(|cell| s.bits(s.load(&cell[first..])));
                        for (word, tokens) in [first, first + 2].into_iter().zip(zip_halves(a, b)) {
                            unroll!(v < V, {
                                for half in 0..2 {
                                    let rows = s.bits(s.load(&panel.words[word + half][at(v)..]));
                                    squares[pair][v][half] = self.add_square(squares[pair][v][half], tokens, rows);
                                }
                            });
                        }
                    });
                }
                unroll!(v < V, {
                    let (scale, shift) = panel.scale_and_shift(s, group, at(v));
                    unroll!(pair < PAIRS, {
                        for (t, sum) in (2 * pair..).zip(zip_halves(squares[pair][v][0], squares[pair][v][1])) {
                            totals[t][v] = close_group::<_, F>(s, totals[t][v], sum, scale, shift, cells[t], group);
                        }
                    });
                });
            }
            unroll!(v < V, {
                let scales = panel.cell_scales::<_, F>(s, at(v));
                for ((out, totals), cell) in out.iter_mut().zip(totals).zip(cells) {
                    let out = &mut out[at(v)..];
                    s.store(add_cell::<_, F>(s, s.load(out), totals[v], &scales, cell, step.factor), out);
                }
            });
        }
    }
}
