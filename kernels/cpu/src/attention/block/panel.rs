//! Some tokens of the cache, in the form that blocks multiply.

use super::pairs::{VALUE_STEPS, length_step, pair};
use crate::attention::rows::{Rows, Stored, decode_row, with_stored};
use crate::attention::{Segment, TOKENS, cut};
use crate::prefetch::{self, Streams};
use crate::simd::{MAX_LANES, Scalar, Simd};
use std::ops::Range;

/// A panel starts at a multiple of this in its segment.
pub const PANEL_TOKENS: usize = 128;

pub(super) struct Panel<'a> {
    pub head_dim: usize,
    channels: usize,
    /// `[token][word]`. In pairs, a word holds channels half a head apart.
    pub keys: &'a mut [f32],
    /// `[token][channel]`, in rows of [`Self::value_stride`]. In pairs, a word holds two neighbouring tokens.
    pub values: &'a mut [f32],
    /// In pairs: what one step of each key is worth.
    pub key_steps: [f32; PANEL_TOKENS],
    /// In pairs: a token's values were multiplied by its inverse, `2^−power`, which leaves them within ±1. The power is added to
    /// its score, so that its weight makes up for that.
    pub value_powers: [f32; PANEL_TOKENS],
    pub value_inverses: [f32; PANEL_TOKENS],
    /// One tile's rows, as they are decoded.
    decoded: &'a mut [f32],
    mean: &'a mut [f32],
}

impl<'a> Panel<'a> {
    pub fn words(channels: usize) -> usize {
        PANEL_TOKENS * (2 * channels + MAX_LANES) + (TOKENS + 1) * channels
    }

    pub fn new(head_dim: usize, channels: usize, room: &'a mut [f32]) -> Self {
        let (keys, rest) = room.split_at_mut(PANEL_TOKENS * channels);
        let (values, rest) = rest.split_at_mut(PANEL_TOKENS * (channels + MAX_LANES));
        let (decoded, mean) = rest.split_at_mut(TOKENS * channels);
        decoded.fill(0.0);
        Self {
            head_dim,
            channels,
            keys,
            values,
            key_steps: [0.0; PANEL_TOKENS],
            value_powers: [0.0; PANEL_TOKENS],
            value_inverses: [0.0; PANEL_TOKENS],
            decoded,
            mean: &mut mean[..head_dim],
        }
    }

    /// Rows a power of two apart would compete for a few places in the first-level cache.
    #[inline(always)]
    pub fn value_stride(&self) -> usize {
        self.channels + MAX_LANES
    }

    /// The tokens after `rows`, to the end of a tile, become zeros.
    pub fn fill<S: Simd, const PAIRS: bool>(&mut self, s: S, segment: &Segment, rows: Range<usize>) {
        for tile in cut(rows.clone(), TOKENS) {
            let first = tile.start - rows.start;
            self.decode(s, &segment.keys, &tile);
            if PAIRS {
                compiled!(s, self.pair_keys(s, first));
            } else {
                self.keys[first * self.channels..][..self.decoded.len()].copy_from_slice(self.decoded);
            }
            self.decode(s, &segment.values, &tile);
            if PAIRS {
                compiled!(s, self.pair_values(s, first));
            } else {
                let stride = self.value_stride();
                for (out, row) in
                    self.values[first * stride..].chunks_mut(stride).zip(self.decoded.chunks(self.channels))
                {
                    out[..row.len()].copy_from_slice(row);
                }
            }
        }
    }

    fn decode<S: Simd>(&mut self, s: S, rows: &Rows, range: &Range<usize>) {
        with_stored!(rows.format, |R| match self.head_dim % 32 {
            0 => compiled!(s, self.decode_units::<S, R, 32>(s, rows, range)),
            _ => compiled!(Scalar, self.decode_units::<Scalar, R, 1>(Scalar, rows, range)),
        });
    }

    #[inline(always)]
    fn decode_units<S: Simd, R: Stored, const UNIT: usize>(&mut self, s: S, rows: &Rows, range: &Range<usize>) {
        let stride = R::FORMAT.bytes(self.head_dim);
        let mean = if R::PREFIX > 0 { rows.mean(s, range.start, self.mean) } else { None };
        let (filled, rest) = self.decoded.split_at_mut(range.len() * self.channels);
        let stored = &rows.bytes[rows.paging.place(range.start) * stride..];
        for (row, out) in stored.chunks_exact(stride).zip(filled.chunks_exact_mut(self.channels)) {
            Streams { first: row.as_ptr(), stride }.lines(TOKENS, 0, stride).for_each(prefetch::near);
            decode_row::<S, R, UNIT>(s, row, &mut out[..self.head_dim]);
            for (out, mean) in out.chunks_exact_mut(S::LANES).zip(mean.unwrap_or(&[]).chunks_exact(S::LANES)) {
                s.store(s.add(s.load(out), s.load(mean)), out);
            }
        }
        rest.fill(0.0);
    }

    /// Each decoded row's sum of squares.
    #[inline(always)]
    fn squares<S: Simd>(&self, s: S) -> [f32; TOKENS] {
        let mut vectors = [s.zero(); TOKENS + MAX_LANES];
        for (row, squares) in self.decoded.chunks_exact(self.head_dim).zip(&mut vectors) {
            for values in row.chunks_exact(S::LANES) {
                *squares = s.mul_add(s.load(values), s.load(values), *squares);
            }
        }
        let mut sums = [0.0; TOKENS];
        for at in (0..TOKENS).step_by(S::LANES) {
            s.store(s.sums(vectors[at..].first_chunk().expect("padded")), &mut sums[at..]);
        }
        sums
    }

    #[inline(always)]
    fn pair_keys<S: Simd>(&mut self, s: S, first: usize) {
        let words = self.head_dim / 2;
        let mut scales = self.squares(s);
        for (scale, step) in scales.iter_mut().zip(&mut self.key_steps[first..][..TOKENS]) {
            *step = length_step(*scale);
            *scale = 1.0 / *step;
        }
        let rows = self.decoded.chunks_exact(self.head_dim).zip(self.keys[first * words..].chunks_exact_mut(words));
        for ((key, out), scale) in rows.zip(scales) {
            let (front, back) = key.split_at(words);
            pair_rows(s, [front, back], [scale; 2], out);
        }
    }

    #[inline(always)]
    fn pair_values<S: Simd>(&mut self, s: S, first: usize) {
        /// Keeps the powers of values near zero from drowning the scores that they are added to.
        const LEAST_PEAK: f32 = 1e-9;
        /// Read as an integer, a float is a logarithm that is at most this much too low.
        const SHORTFALL: f32 = 0.087;

        let squares = self.squares(s);
        let mut peaks = [0.0; TOKENS];
        for (peak, row) in peaks.iter_mut().zip(self.decoded.chunks_exact(self.head_dim)) {
            let mut largest = s.splat(LEAST_PEAK);
            for values in row.chunks_exact(S::LANES) {
                largest = s.max(largest, s.abs(s.load(values)));
            }
            *peak = s.largest(largest);
        }
        for at in (0..TOKENS).step_by(S::LANES) {
            let bits = s.to_float(s.bits(s.load(&peaks[at..])));
            let power = s.mul_add(bits, s.splat(1.0 / (1 << 23) as f32), s.splat(SHORTFALL - 127.0));
            // Integers cannot carry on a value that is not finite, so the power does.
            let power = s.mul_add(s.load(&squares[at..]), s.zero(), power);
            s.store(power, &mut self.value_powers[first + at..]);
            s.store(s.exp2(s.sub(s.zero(), power)), &mut self.value_inverses[first + at..]);
        }
        let stride = self.value_stride();
        let outs = self.values[first / 2 * stride..].chunks_exact_mut(stride);
        let inverses = self.value_inverses[first..].as_chunks().0;
        for ((two, out), [low, high]) in self.decoded.chunks_exact(2 * self.head_dim).zip(outs).zip(inverses) {
            let (front, back) = two.split_at(self.head_dim);
            pair_rows(s, [front, back], [low * VALUE_STEPS, high * VALUE_STEPS], out);
        }
    }
}

#[inline(always)]
fn pair_rows<S: Simd>(s: S, [low, high]: [&[f32]; 2], [low_scale, high_scale]: [f32; 2], out: &mut [f32]) {
    let scales = [s.splat(low_scale), s.splat(high_scale)];
    for ((low, high), out) in
        low.chunks_exact(S::LANES).zip(high.chunks_exact(S::LANES)).zip(out.chunks_exact_mut(S::LANES))
    {
        s.store(pair(s, [s.load(low), s.load(high)], scales), out);
    }
}
