//! The arithmetic that every path shares, so that a token's result has the same bits alone as among others.
//!
//! A group's products add up in a *run*. Runs, times their groups' scales, add up in a cell's *total*, and each total is
//! then added to the result. With [`Simd::WHOLE_TOTALS`], a block of 256's total is a whole number. Any other is a float's bits.

use crate::input::{
    CELL_WORDS, Form, SCALE, SCALES, SUMS_OF_16, SUMS_OF_32, TOTALS, ZERO_OF_16, ZERO_OF_32, ZERO_POINTS,
};
use crate::simd::Simd;
use tare_quant::{Format, Scales};

#[inline(always)]
pub(super) const fn cell_groups<F: Format>() -> usize {
    CELL_WORDS / F::WORDS
}

/// Bytes of a row that one cell of input multiplies.
#[inline(always)]
pub(super) const fn cell_bytes<F: Format>() -> usize {
    cell_groups::<F>() / F::GROUPS * F::BYTES
}

#[inline(always)]
pub(super) const fn has_group_scales<F: Format>() -> bool {
    matches!(F::FORM, Form::Int8By256)
}

/// Whether two groups share each of the input's scales.
#[inline(always)]
pub(super) const fn has_half_groups<F: Format>() -> bool {
    matches!(F::FORM, Form::Int8By32) && F::WORDS == 4
}

/// The most that one word adds to a half of a narrow run, for each unit of its weights.
const WORD_GAIN: i32 = 2 * 127;

/// Whether all of a group is one run. A narrow one starts from the zero point: it may wrap on the way, and ends right.
#[inline(always)]
const fn is_one_run<S: Simd, F: Format>() -> bool {
    !S::NARROW_DOT || WORD_GAIN * F::LARGEST * F::WORDS as i32 <= i16::MAX as i32
}

#[inline(always)]
const fn run_words<S: Simd, F: Format>() -> usize {
    if is_one_run::<S, F>() { F::WORDS } else { 1 << (i16::MAX as i32 / (WORD_GAIN * (F::ZERO + F::LARGEST))).ilog2() }
}

#[inline(always)]
fn splat_word<S: Simd>(s: S, cell: &[f32], at: usize) -> S::I {
    s.bits(s.splat(cell[at]))
}

/// A group's products with the zero that its form has tabled, negated.
#[inline(always)]
fn tabled_zero_point<S: Simd, F: Format>(s: S, cell: &[f32], group: usize) -> S::I {
    let first = splat_word(s, cell, ZERO_POINTS + group * F::WORDS / 4);
    if const { has_group_scales::<F>() && F::WORDS == 8 } {
        s.add_runs(first, splat_word(s, cell, ZERO_POINTS + 2 * group + 1))
    } else if const { has_half_groups::<F>() } && group.is_multiple_of(2) {
        // Less the next group's: −x is the complement of x, plus 1.
        let complement = s.xor(splat_word(s, cell, ZERO_POINTS + group + 1), s.splat_i(u32::MAX));
        s.add_runs(s.add_runs(first, complement), s.splat_i(if S::NARROW_DOT { 0x0001_0001 } else { 1 }))
    } else {
        first
    }
}

/// Where a group that is one run starts.
#[inline(always)]
pub(super) fn run_start<S: Simd, F: Format>(s: S, cell: &[f32], group: usize) -> S::I {
    let zero = if F::SIGNED { S::SIGNED_BIAS } else { F::ZERO };
    let tabled = if has_group_scales::<F>() { ZERO_OF_16 } else { ZERO_OF_32 };
    // The sum of two narrow points may have wrapped, and so cannot be halved.
    const { assert!(!has_group_scales::<F>() || F::WORDS == 4 || F::ZERO == 0 || F::ZERO >= ZERO_OF_16) };
    if zero == 0 || const { !is_one_run::<S, F>() } {
        return s.splat_i(0);
    }
    let mut point = tabled_zero_point::<S, F>(s, cell, group);
    if zero < tabled {
        return s.halve_run(point, (tabled / zero).ilog2() as usize);
    }
    for _ in 0..(zero / tabled).ilog2() {
        point = s.add_runs(point, point);
    }
    point
}

/// Adds one group's products to the totals of `V` vectors of rows for `T` tokens. `scale_and_shift` gives a vector's group
/// scale from [`Simd::widen_scale`], or the bits of [`Format::group_scale`], and its shift.
#[inline(always)]
pub(super) fn add_group<S: Simd, F: Format, const V: usize, const T: usize>(
    s: S,
    totals: &mut [[S::I; V]; T],
    cells: &[&[f32]; T],
    group: usize,
    word: impl Fn(usize, usize) -> S::I,
    scale_and_shift: impl Fn(usize) -> (S::I, S::F),
) {
    let group = group % cell_groups::<F>();
    let zeros = [[s.splat_i(0); V]; T];
    let mut sums = GroupSums { runs: zeros, widened: zeros, totals };
    if const { F::FORM.is_integer() } {
        unroll!(t < T <= 8, {
            sums.runs[t] = [run_start::<S, F>(s, cells[t], group); V];
        });
    }
    unroll!(i < (F::WORDS) <= 16, {
        sums.add_words::<F>(s, cells, group, i, &word, &scale_and_shift);
    });
    let GroupSums { runs, widened, totals } = sums;
    unroll!(v < V, {
        let (scale, shift) = scale_and_shift(v);
        unroll!(t < T <= 8, {
            let sum = if const { S::NARROW_DOT && F::FORM.is_integer() } { widened[t][v] } else { runs[t][v] };
            totals[t][v] = close_group::<S, F>(s, totals[t][v], sum, scale, shift, cells[t], group);
        });
    });
}

struct GroupSums<'a, S: Simd, const V: usize, const T: usize> {
    runs: [[S::I; V]; T],
    /// Narrow runs end here under a block of 32, and in the totals under a block of 256.
    widened: [[S::I; V]; T],
    totals: &'a mut [[S::I; V]; T],
}

impl<S: Simd, const V: usize, const T: usize> GroupSums<'_, S, V, T> {
    /// Adds the products of a group's word `i`. Left to reorder these sums, the compiler runs out of registers.
    #[inline(always)]
    fn add_words<F: Format>(
        &mut self,
        s: S,
        cells: &[&[f32]; T],
        group: usize,
        i: usize,
        word: &impl Fn(usize, usize) -> S::I,
        scale_and_shift: &impl Fn(usize) -> (S::I, S::F),
    ) {
        let mut weights = [s.splat_i(0); V];
        unroll!(v < V, {
            weights[v] = word(i, v);
        });
        let ends_run = (i + 1).is_multiple_of(const { run_words::<S, F>() });
        unroll!(t < T <= 8, {
            let input = s.splat(cells[t][group * F::WORDS + i]);
            unroll!(v < V, {
                let run = add_word::<S, F>(s, self.runs[t][v], weights[v], input);
                if const { S::NARROW_DOT && F::FORM.is_integer() } && ends_run {
                    if const { has_group_scales::<F>() } {
                        self.totals[t][v] = s.pin(s.dot_i16(self.totals[t][v], run, scale_and_shift(v).0));
                    } else {
                        self.widened[t][v] = s.pin(s.dot_i16(self.widened[t][v], run, s.splat_i(0x0001_0001)));
                    }
                    self.runs[t][v] = s.splat_i(0);
                } else {
                    self.runs[t][v] = if const { V * T > 1 && (V == 1 || F::FORM.is_integer()) } { s.pin(run) } else { run };
                }
            });
        });
    }
}

/// A run of floats travels as its bits.
#[inline(always)]
fn add_word<S: Simd, F: Format>(s: S, run: S::I, weights: S::I, input: S::F) -> S::I {
    match F::FORM {
        Form::Int8By256 | Form::Int8By32 => s.dot(F::SIGNED, run, weights, s.bits(input)),
        Form::Bf16 => s.bits(s.dot_bf16(s.float_from_bits(run), weights, s.bits(input))),
        Form::F32 => s.bits(s.mul_add(s.float_from_bits(weights), input, s.float_from_bits(run))),
    }
}

/// Adds to a total what a group has not yet given it.
#[inline(always)]
pub(super) fn close_group<S: Simd, F: Format>(
    s: S,
    mut total: S::I,
    sum: S::I,
    scale: S::I,
    shift: S::F,
    cell: &[f32],
    group: usize,
) -> S::I {
    let float_total = s.float_from_bits(total);
    match F::FORM {
        Form::Int8By256 if S::NARROW_DOT => {
            if const { !is_one_run::<S, F>() && F::ZERO > 0 } {
                // Such a format's scales are small and positive, so neither half carries into the other.
                let scale = s.shl(scale, (F::ZERO / ZERO_OF_16).ilog2() as usize);
                for sixteen in 0..F::WORDS / 4 {
                    total = s.dot_i16(total, splat_word(s, cell, ZERO_POINTS + group * F::WORDS / 4 + sixteen), scale);
                }
            }
            total
        }
        Form::Int8By256 if S::WHOLE_TOTALS => s.add_i(total, s.mul_i(sum, scale)),
        Form::Int8By256 => s.bits(s.mul_add(s.to_float(sum), s.float_from_bits(scale), float_total)),
        Form::Int8By32 => {
            const { assert!(has_group_scales::<F>() || is_one_run::<S, F>() || F::ZERO == 0) };
            let scale = s.mul(s.float_from_bits(scale), s.splat(cell[SCALES + group * F::WORDS / 8]));
            let scaled = s.mul_add(s.to_float(sum), scale, float_total);
            s.bits(if F::SHIFTED { s.mul_add(shift, s.splat(cell[TOTALS + group]), scaled) } else { scaled })
        }
        Form::Bf16 | Form::F32 => s.bits(s.add(float_total, s.float_from_bits(sum))),
    }
}

/// What multiplies the total of a block of 256.
#[derive(Clone, Copy)]
pub(super) struct CellScales<S: Simd> {
    pub scale: S::F,
    pub shift: S::F,
    /// As 16-bit halves, in the order of the input's sums.
    pub minimums: [S::I; 8],
}

impl<S: Simd> CellScales<S> {
    #[inline(always)]
    pub fn new(s: S, Scales { scale, shift, minimums: bytes }: Scales<S>) -> Self {
        let mut minimums = [s.splat_i(0); 8];
        for i in 0..8 {
            minimums[i] = s.masked(s.shr(bytes[i / 2], i % 2 * 8), 0x00ff_00ff);
        }
        Self { scale, shift, minimums }
    }
}

/// `out` plus a cell's total. `factor` is from [`super::job::Job::factor`].
#[inline(always)]
pub(super) fn add_cell<S: Simd, F: Format>(
    s: S,
    out: S::F,
    total: S::I,
    scales: &CellScales<S>,
    cell: &[f32],
    factor: f32,
) -> S::F {
    let float_total = s.float_from_bits(total);
    if F::SCALED_APART {
        return s.mul_add(float_total, s.splat(factor), out);
    } else if const { !has_group_scales::<F>() } {
        return s.add(out, float_total);
    }
    let mut scaled = s.mul(if S::WHOLE_TOTALS { s.to_float(total) } else { float_total }, scales.scale);
    if F::SHIFTED {
        let sums = if F::WORDS == 8 { SUMS_OF_32 } else { SUMS_OF_16 };
        let mut shifts = s.splat_i(0);
        for pair in 0..F::GROUPS / 2 {
            shifts = s.dot_i16(shifts, scales.minimums[pair], splat_word(s, cell, sums + pair));
        }
        scaled = s.mul_add(s.to_float(shifts), scales.shift, scaled);
    }
    s.mul_add(scaled, s.splat(cell[SCALE]), out)
}
