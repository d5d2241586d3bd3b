//! The arithmetic that every path shares, so that a token's result has the same bits alone as among others.

use crate::input::{CELL_WORDS, Form, NEGATED_SUMS, SCALES, TOTALS};
use crate::simd::{Lanes, MAX_LANES, Simd};
use tare_quant::{Block, Format, Sink};

/// Bytes of a row that one cell of input multiplies.
pub(super) const fn cell_bytes<F: Format>() -> usize {
    CELL_WORDS / F::WORDS / F::GROUPS * F::BYTES
}

/// Unpacks the bytes of each row that go with one cell, and returns how many groups they hold.
#[inline(always)]
pub(super) fn unpack_cell<S: Simd, F: Format, K: Positioned<S>>(
    s: S,
    rows: &[u8],
    stride: usize,
    at: usize,
    sink: &mut K,
) -> usize {
    let length = cell_bytes::<F>().min(stride - at);
    let lanes = Lanes::new(s, &rows[at..], stride, length);
    let blocks = if cell_bytes::<F>() == F::BYTES { 1 } else { length / F::BYTES };
    for block in 0..blocks {
        sink.start_at(block * F::GROUPS);
        F::unpack(s, lanes.part(block * F::BYTES, F::BYTES), sink);
    }
    // Only rows of plain floats can end inside a block.
    let rest = length - blocks * F::BYTES;
    if const { F::FORM.is_integer() } || rest == 0 {
        return blocks * F::GROUPS;
    }
    let mut padded = [[0; 64]; MAX_LANES];
    for lane in 0..S::LANES {
        padded[lane][..rest].copy_from_slice(&rows[lane * stride + at + length - rest..][..rest]);
    }
    sink.start_at(blocks);
    F::unpack(s, Lanes::new(s, padded.as_flattened(), 64, F::BYTES), sink);
    blocks + 1
}

/// A sink that is told where in the cell the next block starts.
pub(super) trait Positioned<S: Simd>: Sink<S> {
    fn start_at(&mut self, group: usize);
}

/// Adds a word's products to a sum of floats, which travels as its bits.
#[inline(always)]
pub(super) fn float_step<S: Simd, F: Format>(s: S, sum: S::I, weight: S::I, input: S::F) -> S::I {
    s.bits(match F::FORM {
        Form::Bf16 => s.dot_bf16(s.float_from_bits(sum), weight, s.bits(input)),
        _ => s.mul_add(s.float_from_bits(weight), input, s.float_from_bits(sum)),
    })
}

/// Minus the sum of the input bytes that a group multiplies.
#[inline(always)]
fn negated_sum<S: Simd, F: Format>(s: S, cell: &[f32], group: usize) -> S::I {
    if matches!(F::FORM, Form::Int8By256) && F::WORDS == 8 {
        s.add_i(s.bits(s.splat(cell[NEGATED_SUMS + 2 * group])), s.bits(s.splat(cell[NEGATED_SUMS + 2 * group + 1])))
    } else {
        s.bits(s.splat(cell[NEGATED_SUMS + group]))
    }
}

/// For each group of a cell, minus its products with the weights' zero, in the 16-bit halves that a narrow run has.
pub(super) type ZeroPoints = [f32; 16];

/// Whether a group's narrow run fits in 16 bits only once the weights' zero is taken off: 4 × 2 × 32 × 127 does. The
/// sums wrap on the way and end right, so the run is widened once.
pub(super) const fn fits_about_zero<S: Simd, F: Format>() -> bool {
    S::NARROW_DOT && F::BITS == 6 && F::ZERO == 32 && F::WORDS == 4
}

#[inline(always)]
pub(super) fn zero_points<S: Simd, F: Format>(s: S, cell: &[f32]) -> ZeroPoints {
    let (zero, ones) = (s.splat_i(F::ZERO as u32 * 0x0101_0101), s.splat_i(u32::MAX));
    let mut points = [0.0; 16];
    for group in (0..16).step_by(S::LANES) {
        // In each half, −x is the complement of x − 1.
        let mut run = ones;
        for word in Lanes::new(s, bytemuck::cast_slice(&cell[4 * group..]), 16, 16).words4(0) {
            run = s.dot(NARROW_BITS, run, zero, word);
        }
        s.store(s.float_from_bits(s.xor(run, ones)), &mut points[group..]);
    }
    points
}

/// The width of weights for which [`Simd::dot`] keeps a narrow run in 16 bits.
const NARROW_BITS: u32 = 4;

/// Adds one group's products to the totals of `V` vectors of rows for `T` tokens.
#[inline(always)]
pub(super) fn add_group<S: Simd, F: Format, const V: usize, const T: usize>(
    s: S,
    totals: &mut [[S::F; V]; T],
    cells: &[&[f32]; T],
    zero_points: Option<&[ZeroPoints; T]>,
    group: usize,
    word: impl Fn(usize, usize) -> S::I,
    scale_and_shift: impl Fn(usize) -> (S::F, S::F),
) {
    let group = group % (CELL_WORDS / F::WORDS);
    let zero = if F::BITS == 8 { S::SIGNED_BIAS } else { F::ZERO };
    let mut starts = [s.splat_i(0); T];
    let mut runs = [[s.splat_i(0); V]; T];
    let bits = if zero_points.is_some() { NARROW_BITS } else { F::BITS };
    if const { fits_about_zero::<S, F>() }
        && let Some(zero_points) = zero_points
    {
        each!(t < T, {
            runs[t] = [s.bits(s.splat(zero_points[t][group])); V];
        });
    } else if F::FORM.is_integer() {
        each!(t < T, {
            if zero != 0 {
                starts[t] = s.shl(negated_sum::<S, F>(s, cells[t], group), zero.ilog2() as usize);
            }
            runs[t] = [s.dot_open(bits, starts[t]); V];
        });
    }
    let twice = S::NARROW_DOT && matches!(bits, 5 | 6);
    for step in 0..F::WORDS >> usize::from(twice) {
        let i = step << usize::from(twice);
        let last = i + usize::from(twice);
        let mut weights = [[s.splat_i(0); 2]; V];
        each!(v < V, {
            weights[v] = [word(i, v), word(last, v)];
        });
        each!(t < T, {
            let (input, second) = (s.splat(cells[t][group * F::WORDS + i]), s.splat(cells[t][group * F::WORDS + last]));
            each!(v < V, {
                let (run, weight) = (runs[t][v], weights[v][0]);
                runs[t][v] = if const { !F::FORM.is_integer() } {
                    float_step::<S, F>(s, run, weight, input)
                } else if S::NARROW_DOT && twice {
                    s.dot_twice(bits, run, weights[v], [s.bits(input), s.bits(second)])
                } else {
                    s.dot(bits, run, weight, s.bits(input))
                };
                // Left to reorder these, the compiler runs out of registers.
                if const { F::FORM.is_integer() && (S::NARROW_DOT && V * T > 1 || F::SHIFTED && V > 1) } {
                    runs[t][v] = s.pin(runs[t][v]);
                }
            });
        });
    }
    each!(v < V, {
        let (scale, shift) = scale_and_shift(v);
        each!(t < T, {
            let total = &mut totals[t][v];
            if const { !F::FORM.is_integer() } {
                *total = s.add(*total, s.float_from_bits(runs[t][v]));
            } else {
                let narrow = matches!(F::FORM, Form::Int8By32);
                let scale = if narrow { s.mul(scale, s.splat(cells[t][SCALES + group])) } else { scale };
                *total = s.mul_add(s.to_float(s.dot_close(bits, runs[t][v], starts[t])), scale, *total);
                if F::SHIFTED && F::WORDS == 4 {
                    *total = s.sub(*total, s.mul(shift, s.to_float(negated_sum::<S, F>(s, cells[t], group))));
                } else if F::SHIFTED {
                    *total = s.mul_add(shift, s.splat(cells[t][TOTALS + group]), *total);
                }
            }
        });
    });
}

/// `out` plus a cell's total. `factor` is from [`Job::factor`].
#[inline(always)]
pub(super) fn add_cell<S: Simd, F: Format>(s: S, out: S::F, total: S::F, cell: &[f32], factor: f32) -> S::F {
    match F::FORM {
        Form::Int8By256 => s.mul_add(total, s.splat(cell[SCALES]), out),
        _ if F::SCALED_APART => s.mul_add(total, s.splat(factor), out),
        _ => s.add(out, total),
    }
}
