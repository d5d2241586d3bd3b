//! Writing the rows of a cache.

use super::rows::{F16, Levels, decode_row};
use super::shaping;
use crate::Isa;
use crate::elementwise::hadamard;
use crate::simd::Simd;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, MEAN, Pairs, WINDOW_TOKENS, flip};
use tare_quant::{BlockType, RowFormat, store_levels};

const HALVES: RowFormat = RowFormat::Blocks(BlockType::F16);
const TILT: f32 = 0.1;

pub(super) fn scratch_words(head_dim: usize) -> usize {
    (BLOCK_TOKENS + 1) * head_dim + shaping::scratch_words(head_dim)
}

/// Writes `values` as one stored row.
pub fn encode_row(isa: Isa, format: RowFormat, values: &[f32], row: &mut [u8]) {
    match format {
        HALVES if values.len().is_multiple_of(32) => vectorized!(isa, |s| encode_f16(s, values, row)),
        RowFormat::Blocks(BlockType::Q8_0) => vectorized!(isa, |s| encode_q8_0(s, values, row)),
        _ => format.encode(values, row),
    }
}

#[inline(always)]
fn encode_f16<S: Simd>(s: S, values: &[f32], row: &mut [u8]) {
    for (values, halves) in values.chunks_exact(S::LANES).zip(row.chunks_exact_mut(2 * S::LANES)) {
        s.store_f16(s.load(values), halves);
    }
}

#[inline(always)]
fn encode_q8_0<S: Simd>(s: S, values: &[f32], row: &mut [u8]) {
    for (values, block) in values.chunks_exact(32).zip(row.chunks_exact_mut(34)) {
        let mut peak = s.zero();
        for values in values.chunks_exact(S::LANES) {
            peak = s.max(peak, s.abs(s.load(values)));
        }
        let scale = s.largest(peak) / 127.0;
        // The first lane is the scale, and the steps then overwrite the other lanes.
        s.store_f16(s.splat(scale), block);
        let inverse = s.splat(if scale > 1e-30 { 1.0 / scale } else { 0.0 });
        for (values, steps) in values.chunks_exact(S::LANES).zip(block[2..].chunks_exact_mut(S::LANES)) {
            s.store_i8(s.round(s.mul(s.load(values), inverse)), steps);
        }
    }
}

/// One head's keys or values in a tiered cache, whose layout [`tare_quant::tiers`] gives.
pub struct TieredHead<'a> {
    pub format: RowFormat,
    pub head_dim: usize,
    pub window: &'a mut [u8],
    /// These two start at the block that moves.
    pub rows: &'a mut [u8],
    pub means: &'a mut [u8],
    /// For keys, each channel's power in the queries and then its divisor. Empty for values.
    pub balance: &'a mut [f32],
    pub pairs: Pairs,
    /// Its rows, of 4 bits or fewer, are flipped and then rounded by a search.
    pub is_shaped: bool,
}

impl TieredHead<'_> {
    /// Moves the oldest recent tokens of a full window into the block, to make room for `position`.
    pub fn retire(&mut self, isa: Isa, position: usize, scratch: &mut [f32]) {
        let dim = self.head_dim;
        let (mean, rest) = scratch[..scratch_words(dim)].split_at_mut(dim);
        let balancing = position == WINDOW_TOKENS && !self.balance.is_empty();
        let tokens = &mut rest[..if balancing { 2 } else { 1 } * BLOCK_TOKENS * dim];
        for (halves, token) in self.window.chunks_exact(2 * dim).skip(FIRST_TOKENS).zip(tokens.chunks_exact_mut(dim)) {
            vectorized!(isa, |s| decode_row::<_, F16, 32>(s, halves, token));
        }
        if balancing {
            self.choose_divisors(tokens);
        }

        let (tokens, scratch) = rest.split_at_mut(BLOCK_TOKENS * dim);
        mean.fill(0.0);
        for token in tokens.chunks_exact_mut(dim) {
            token.iter_mut().zip(self.divisors()).for_each(|(value, divisor)| *value /= divisor);
            if self.is_shaped {
                flip(position - WINDOW_TOKENS, token, 1);
            }
            hadamard(isa, token);
            mean.iter_mut().zip(&*token).for_each(|(mean, value)| *mean += value / BLOCK_TOKENS as f32);
        }
        // Rows are centred on the mean as stored, so its rounding costs nothing.
        let stored = &mut self.means[..MEAN.bytes(dim)];
        MEAN.encode(mean, stored);
        vectorized!(isa, |s| decode_row::<_, Levels<8>, 32>(s, stored, mean));
        for token in tokens.chunks_exact_mut(dim) {
            token.iter_mut().zip(&*mean).for_each(|(value, mean)| *value -= mean);
        }
        self.round(isa, tokens, mean, scratch);
        let kept = (FIRST_TOKENS + BLOCK_TOKENS) * 2 * dim..WINDOW_TOKENS * 2 * dim;
        self.window.copy_within(kept, FIRST_TOKENS * 2 * dim);
    }

    /// Stores a block's centred tokens. `powers` is room for a head.
    fn round(&mut self, isa: Isa, tokens: &mut [f32], powers: &mut [f32], scratch: &mut [f32]) {
        let dim = self.head_dim;
        for (channel, divisor) in self.divisors().iter().enumerate() {
            powers[channel] = (self.balance[channel] + self.balance[self.pairs.partner(channel)]) * divisor * divisor;
        }
        let powers = (!self.balance.is_empty()).then_some(&*powers);
        let rows = self.rows.chunks_exact_mut(self.format.bytes(dim));
        match self.format {
            RowFormat::Levels(bits) if self.is_shaped => {
                let scales = vectorized!(isa, |s| shaping::round(s, bits, tokens, powers, scratch));
                for (token, (scale, row)) in scales.into_iter().zip(rows).enumerate() {
                    store_levels(bits, scale, |channel| tokens[channel * BLOCK_TOKENS + token], row);
                }
            }
            format => tokens.chunks_exact(dim).zip(rows).for_each(|(token, row)| format.encode(token, row)),
        }
    }

    /// Brings the block's tokens before `position` back into the window, as they were quantised, after a cut.
    pub fn recall(&mut self, isa: Isa, position: usize, scratch: &mut [f32]) {
        let (dim, row_bytes) = (self.head_dim, self.format.bytes(self.head_dim));
        let (mean, token) = scratch[..2 * dim].split_at_mut(dim);
        MEAN.decode(self.means, mean);
        let row = position.saturating_sub(FIRST_TOKENS);
        for index in 0..row % BLOCK_TOKENS {
            self.format.decode(&self.rows[index * row_bytes..], token);
            token.iter_mut().zip(&*mean).for_each(|(value, mean)| *value += mean);
            hadamard(isa, token);
            if self.is_shaped {
                flip(row, token, 1);
            }
            token.iter_mut().zip(self.divisors()).for_each(|(value, divisor)| *value *= divisor);
            encode_row(isa, HALVES, token, &mut self.window[(FIRST_TOKENS + index) * 2 * dim..][..2 * dim]);
        }
    }

    fn divisors(&self) -> &[f32] {
        &self.balance[self.balance.len() / 2..]
    }

    /// After the rotation a key's error is spread evenly, so a score's error goes as the product of the keys' total
    /// variance and the queries' total power. Dividing a channel by (variance ÷ power)^¼ makes that least.
    /// Shaping moves error into the channels that matter little, and needs room there, so it tilts the divisors.
    fn choose_divisors(&mut self, keys: &[f32]) {
        let dim = self.head_dim;
        let (powers, divisors) = self.balance.split_at_mut(dim);
        let variance = |channel: usize| -> f32 {
            let of_block = |block: &[f32]| {
                let values = block[channel..].iter().step_by(dim);
                let mean = values.clone().sum::<f32>() / BLOCK_TOKENS as f32;
                values.map(|value| (value - mean).powi(2)).sum::<f32>()
            };
            keys.chunks_exact(BLOCK_TOKENS * dim).map(of_block).sum()
        };
        // Each is taken as a share of its total. The floor keeps a silent channel's divisor within bounds.
        let totals = [(0..dim).map(variance).sum::<f32>(), powers.iter().sum()];
        let share = |value: f32, total: f32| 1e-8 + if total > 0.0 { value / total } else { 0.0 };
        for (a, b) in (0..dim).map(|channel| (channel, self.pairs.partner(channel))).filter(|(a, b)| a <= b) {
            let variance = share(variance(a) + variance(b), totals[0]);
            let power = share(powers[a] + powers[b], totals[1]);
            let tilt = if self.is_shaped { (variance * power * (dim * dim / 4) as f32).powf(TILT) } else { 1.0 };
            divisors[a] = (variance / power).powf(0.25) * tilt;
            divisors[b] = divisors[a];
        }
    }
}
