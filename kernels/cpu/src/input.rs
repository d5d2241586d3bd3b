//! Activations in the forms that the matrix kernels multiply.
//!
//! A token's row is cut into *cells* of 64 words. An integer cell holds 256 signed bytes, followed by the sums
//! and scales that the weight formats need. The last cell of a row is padded with zeros.

use crate::Isa;
use crate::simd::{Lanes, Simd};
use bytemuck::cast_slice_mut;
use tare_quant::BlockType;
pub use tare_quant::Form;

pub(crate) const CELL_WORDS: usize = 64;
/// Where a run of products starts, so that it ends about the weights' zero: for each 16 bytes, their products with
/// −[`ZERO_OF_16`]. In [`Form::Int8By32`] they are with −[`ZERO_OF_32`], and an even place includes the next.
pub(crate) const ZERO_POINTS: usize = 64;
/// The largest zeros whose points fit in a narrow run.
pub(crate) const ZERO_OF_16: i32 = 32;
pub(crate) const ZERO_OF_32: i32 = 16;
/// In [`Form::Int8By256`]: the sums of each 16 bytes and of each 32, as 16-bit halves. Of every four sums, one word has the
/// first and the third, and the next word the other two. Then comes the scale.
pub(crate) const SUMS_OF_16: usize = 80;
pub(crate) const SUMS_OF_32: usize = 88;
pub(crate) const SCALE: usize = 92;
/// In [`Form::Int8By32`]: the sum of each 32 values, and their scale.
pub(crate) const TOTALS: usize = 80;
pub(crate) const SCALES: usize = 88;

const FORMS: [Form; 4] = [Form::Int8By256, Form::Int8By32, Form::Bf16, Form::F32];

pub(crate) const fn cell_values(form: Form) -> usize {
    match form {
        Form::Int8By256 | Form::Int8By32 => 256,
        Form::Bf16 => 128,
        Form::F32 => 64,
    }
}

/// Words from one cell to the next.
pub(crate) const fn cell_stride(form: Form) -> usize {
    if form.is_integer() { 96 } else { CELL_WORDS }
}

/// Where each form that some matrix needs sits in a token's row.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    columns: usize,
    starts: [Option<usize>; 4],
    row_words: usize,
}

impl Layout {
    /// A layout that serves matrices of all the given types.
    pub fn new(columns: usize, kinds: impl IntoIterator<Item = BlockType>, bf16: bool) -> Self {
        let mut layout = Self { columns, starts: [None; 4], row_words: 0 };
        for form in kinds.into_iter().filter_map(|kind| Form::of(kind, bf16)) {
            if layout.starts[form as usize].is_none() {
                layout.starts[form as usize] = Some(layout.row_words);
                layout.row_words += columns.div_ceil(cell_values(form)) * cell_stride(form);
            }
        }
        layout
    }

    pub fn row_words(&self) -> usize {
        self.row_words
    }

    /// Writes one token's row.
    pub fn prepare(&self, isa: Isa, values: &[f32], row: &mut [f32]) {
        assert_eq!((values.len(), row.len()), (self.columns, self.row_words));
        for (form, start) in FORMS.into_iter().zip(self.starts) {
            if let Some(start) = start {
                vectorized!(isa, |s| write_cells(s, form, values, &mut row[start..]));
            }
        }
    }
}

/// Prepared rows, one a token.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub layout: Layout,
    pub rows: &'a [f32],
}

impl<'a> Inputs<'a> {
    /// The words from the first token's first cell in a form onwards.
    pub(crate) fn cells(&self, form: Form, columns: usize) -> &'a [f32] {
        assert_eq!(columns, self.layout.columns);
        &self.rows[self.layout.starts[form as usize].expect("the layout was made for this matrix")..]
    }
}

#[inline(always)]
fn write_cells<S: Simd>(s: S, form: Form, values: &[f32], cells: &mut [f32]) {
    for (values, cell) in values.chunks(cell_values(form)).zip(cells.chunks_exact_mut(cell_stride(form))) {
        match form {
            Form::F32 => {
                cell[..values.len()].copy_from_slice(values);
                cell[values.len()..].fill(0.0);
            }
            Form::Bf16 => {
                let halves: &mut [u16] = cast_slice_mut(cell);
                for (half, value) in halves.iter_mut().zip(values) {
                    *half = half::bf16::from_f32(*value).to_bits();
                }
                halves[values.len()..].fill(0);
            }
            Form::Int8By256 | Form::Int8By32 => {
                let mut padded;
                let whole = match values.first_chunk() {
                    Some(whole) => whole,
                    None => {
                        padded = [0.0; 256];
                        padded[..values.len()].copy_from_slice(values);
                        &padded
                    }
                };
                if form == Form::Int8By256 {
                    quantize::<S, 256>(s, whole, cell)
                } else {
                    quantize::<S, 32>(s, whole, cell)
                }
            }
        }
    }
}

#[inline(always)]
fn quantize<S: Simd, const SPAN: usize>(s: S, values: &[f32; 256], cell: &mut [f32]) {
    let bytes: &mut [u8] = cast_slice_mut(&mut cell[..CELL_WORDS]);
    let mut scales = [0.0; 8];
    for (span, values) in values.chunks_exact(SPAN).enumerate() {
        // `poison` is zero unless a value is not finite. Integers cannot carry that on, so the scale does.
        let (mut peak, mut poison) = (s.zero(), s.zero());
        for values in values.chunks_exact(S::LANES) {
            let value = s.load(values);
            (peak, poison) = (s.max(peak, s.abs(value)), s.add(poison, s.sub(value, value)));
        }
        let peak = s.largest(peak);
        scales[span] = peak / 127.0 + s.sum(poison);
        let inverse = s.splat(if peak > 1e-30 { 127.0 / peak } else { 0.0 });
        for at in (0..SPAN).step_by(S::LANES) {
            s.store_i8(s.round(s.mul(s.load(&values[at..]), inverse)), &mut bytes[span * SPAN + at..]);
        }
    }
    let sums = write_zero_points(s, if SPAN == 32 { ZERO_OF_32 } else { ZERO_OF_16 }, cell);
    let sums_of_32: [i32; 8] = std::array::from_fn(|i| sums[2 * i] + sums[2 * i + 1]);
    if SPAN == 32 {
        for i in 0..8 {
            let [front, back] = [s.splat(cell[ZERO_POINTS + 2 * i]), s.splat(cell[ZERO_POINTS + 2 * i + 1])];
            let both = s.add_runs(s.bits(front), s.bits(back));
            cell[ZERO_POINTS + 2 * i] = bytemuck::cast_slice(std::slice::from_ref(&both))[0];
            cell[TOTALS + i] = sums_of_32[i] as f32 * scales[i];
            cell[SCALES + i] = scales[i];
        }
    } else {
        write_halves(&sums, &mut cell[SUMS_OF_16..]);
        write_halves(&sums_of_32, &mut cell[SUMS_OF_32..]);
        cell[SCALE] = scales[0];
    }
}

/// For each 16 of a cell's bytes, writes their products with `−zero`. Returns their sums.
#[inline(always)]
fn write_zero_points<S: Simd>(s: S, zero: i32, cell: &mut [f32]) -> [i32; 16] {
    let (bytes, points) = cell.split_at_mut(ZERO_POINTS);
    let minus_one = s.splat_i(u32::MAX);
    let mut sums = [0.0; 16];
    for first in (0..16).step_by(S::LANES) {
        // −x is the complement of x − 1, in a run of either width.
        let mut run = minus_one;
        for word in Lanes::new(s, bytemuck::cast_slice(&bytes[4 * first..]), 16, 16).words4(0) {
            run = s.dot(false, run, s.splat_i(zero as u32 * 0x0101_0101), word);
        }
        let point = s.xor(run, minus_one);
        s.store(s.float_from_bits(point), &mut points[first..]);
        let product =
            if S::NARROW_DOT { s.dot_i16(s.splat_i(0), point, minus_one) } else { s.add_i(run, s.splat_i(1)) };
        s.store(s.float_from_bits(s.shr_signed(product, zero.ilog2() as usize)), &mut sums[first..]);
    }
    bytemuck::cast(sums)
}

/// In the order of [`SUMS_OF_16`].
#[inline(always)]
fn write_halves(sums: &[i32], words: &mut [f32]) {
    let halves: &mut [i16] = cast_slice_mut(words);
    for (four, halves) in sums.chunks_exact(4).zip(halves.chunks_exact_mut(4)) {
        halves.copy_from_slice(&[four[0] as i16, four[2] as i16, four[1] as i16, four[3] as i16]);
    }
}
