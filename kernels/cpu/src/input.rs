//! Activations in the forms that the matrix kernels multiply.
//!
//! A token's row is cut into *cells* of 64 words. An integer cell holds 256 signed bytes, followed by the sums
//! and scales that the weight formats need. The last cell of a row is padded with zeros.

use crate::Isa;
use crate::simd::{MAX_LANES, Simd};
use bytemuck::cast_slice_mut;
use tare_quant::BlockType;
pub use tare_quant::Form;

pub(crate) const CELL_WORDS: usize = 64;
/// Negated sums of the bytes: of each 16 in [`Form::Int8By256`], of each 32 in [`Form::Int8By32`].
pub(crate) const NEGATED_SUMS: usize = 64;
/// Sums of each 32 bytes, as floats; in [`Form::Int8By32`], times their scale.
pub(crate) const TOTALS: usize = 80;
/// The scale of each 32 bytes.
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
    let (bytes, rest) = cell.split_at_mut(CELL_WORDS);
    let bytes: &mut [u8] = cast_slice_mut(bytes);
    let mut partial = [s.zero(); 16 + MAX_LANES];
    for (span, values) in values.chunks_exact(SPAN).enumerate() {
        // `poison` is zero unless a value is not finite. Integers cannot carry that on, so the scale does.
        let (mut peak, mut poison) = (s.zero(), s.zero());
        for values in values.chunks_exact(S::LANES) {
            let value = s.load(values);
            (peak, poison) = (s.max(peak, s.abs(value)), s.add(poison, s.sub(value, value)));
        }
        let peak = s.largest(peak);
        rest[SCALES - CELL_WORDS + span * SPAN / 32..][..SPAN / 32].fill(peak / 127.0 + s.sum(poison));
        let inverse = s.splat(if peak > 1e-30 { 127.0 / peak } else { 0.0 });
        for at in (0..SPAN).step_by(S::LANES) {
            let steps = s.round(s.mul(s.load(&values[at..]), inverse));
            let at = span * SPAN + at;
            s.store_i8(steps, &mut bytes[at..]);
            partial[at / 16] = s.add(partial[at / 16], s.to_float(steps));
        }
    }
    let mut sums = [0.0; 16];
    for at in (0..16).step_by(S::LANES) {
        s.store(s.sums(partial[at..].first_chunk().expect("padded")), &mut sums[at..]);
    }
    for i in 0..8 {
        rest[TOTALS - CELL_WORDS + i] = sums[2 * i] + sums[2 * i + 1];
    }
    if SPAN == 32 {
        for i in 0..8 {
            sums[i] = rest[TOTALS - CELL_WORDS + i];
            rest[TOTALS - CELL_WORDS + i] *= rest[SCALES - CELL_WORDS + i];
        }
    }
    for at in (0..16).step_by(S::LANES) {
        let negated = s.round(s.sub(s.zero(), s.load(&sums[at..])));
        s.store(s.float_from_bits(negated), &mut rest[NEGATED_SUMS - CELL_WORDS + at..]);
    }
}
