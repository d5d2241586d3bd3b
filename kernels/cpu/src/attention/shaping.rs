//! Rounds a block of rows so that the error falls where the queries will not see it.
//!
//! An error `e` in a stored row costs `eᵀHe`, where `H` is the queries' power in the stored basis. With `H = LᵀDL` and `L`
//! lower triangular, that is `Σ Dᵢ (Le)ᵢ²`. So the channels are rounded in turn, and each makes up for those before it, as
//! in Babai's nearest plane. Each row tries several scales and keeps the cheapest.

use tare_quant::levels;
use tare_quant::tiers::BLOCK_TOKENS;

use crate::elementwise::hadamard_with;
use crate::simd::Simd;

/// A number for each row of the block.
type Lanes = [f32; BLOCK_TOKENS];

/// The scales that a row tries, and their range as a share of its spread.
const TRIES: usize = 16;
const RANGE: f32 = 0.3;
/// Making up for earlier channels pushes later ones past the outermost of only four levels, so those stand wider.
const TWO_BIT_STRETCH: f32 = 1.13;
/// Added to each channel's power, as a share of the mean, so that no direction is free.
const DAMPING: f32 = 0.02;

pub(super) fn scratch_words(head_dim: usize) -> usize {
    (BLOCK_TOKENS + head_dim) * head_dim
}

/// `L` under the diagonal of a square, and `D` on it. With none, every direction costs the same.
#[derive(Clone, Copy)]
struct Cost<'a>(Option<&'a [f32]>);

/// What one pass has found, in the measure of `H`.
struct Fit {
    /// Of each row with its levels.
    overlap: Lanes,
    /// Of the levels with themselves.
    energy: Lanes,
}

/// Replaces `rows`, which are `[token][channel]`, with their levels as `[channel][token]`, and returns each token's scale.
/// `powers` is the queries' power in each channel before the rotation; values have none.
#[inline(always)]
pub(super) fn round<S: Simd>(
    s: S,
    bits: usize,
    rows: &mut [f32],
    powers: Option<&[f32]>,
    scratch: &mut [f32],
) -> Lanes {
    let dim = rows.len() / BLOCK_TOKENS;
    let (targets, square) = scratch[..scratch_words(dim)].split_at_mut(rows.len());
    let targets: &mut [Lanes] = targets.as_chunks_mut().0;
    let mut spreads = [0.0; BLOCK_TOKENS];
    for (token, row) in rows.chunks_exact(dim).enumerate() {
        spreads[token] = (row.iter().map(|value| value * value).sum::<f32>() / dim as f32).sqrt();
        targets.iter_mut().zip(row).for_each(|(channel, &value)| channel[token] = value);
    }
    if let Some(powers) = powers {
        factor(s, powers, square);
    }
    let cost = Cost(powers.and(Some(square)));
    let energy = cost.transform(targets);

    let chosen: &mut [Lanes] = rows.as_chunks_mut().0;
    let mut least = [f32::INFINITY; BLOCK_TOKENS];
    let mut best = spreads;
    let centre = if bits == 2 && powers.is_some() { TWO_BIT_STRETCH } else { 1.0 };
    for attempt in 0..TRIES {
        let factor = centre * (1.0 + RANGE * ((attempt as f32 + 0.5) / TRIES as f32 - 0.5));
        let steps = spreads.map(|spread| spread * factor);
        let fit = cost.pass(bits, targets, &steps, chosen);
        for token in 0..BLOCK_TOKENS {
            // It grows with the error that is left once the row has its scale.
            let error = fit.energy[token] / fit.overlap[token] / fit.overlap[token];
            if error < least[token] {
                least[token] = error;
                best[token] = steps[token];
            }
        }
    }
    let fit = cost.pass(bits, targets, &best, chosen);
    // As in the plain rounding, a row keeps its product with itself, so that old tokens' scores do not shrink.
    std::array::from_fn(|token| if energy[token] == 0.0 { 0.0 } else { energy[token] / fit.overlap[token] })
}

/// Writes the factors of the rotated `powers` into `square`.
#[inline(always)]
fn factor<S: Simd>(s: S, powers: &[f32], square: &mut [f32]) {
    let dim = powers.len();
    let total: f32 = powers.iter().sum();
    let weight = |power: f32| DAMPING + if total > 0.0 { power / total * dim as f32 } else { 0.0 };
    for (channel, row) in square.chunks_exact_mut(dim).enumerate() {
        row.fill(0.0);
        row[channel] = 1.0;
        hadamard_with(s, row);
        row.iter_mut().zip(powers).for_each(|(value, &power)| *value *= weight(power));
        hadamard_with(s, row);
    }
    for last in (1..dim).rev() {
        let (above, pivot) = square[..(last + 1) * dim].split_at_mut(last * dim);
        for (channel, row) in above.chunks_exact_mut(dim).enumerate().rev() {
            let share = pivot[channel] / pivot[last];
            row[..=channel].iter_mut().zip(&*pivot).for_each(|(value, other)| *value -= share * other);
            pivot[channel] = share;
        }
    }
}

impl Cost<'_> {
    /// A channel's row of `L`, without the diagonal, and its entry of `D`.
    #[inline(always)]
    fn of(&self, channel: usize, dim: usize) -> (&[f32], f32) {
        self.0.map_or((&[], 1.0), |square| (&square[channel * dim..][..channel], square[channel * dim + channel]))
    }

    /// Multiplies each row by `L`, and returns its product with itself.
    #[inline(always)]
    fn transform(&self, channels: &mut [Lanes]) -> Lanes {
        let mut energy = [0.0; BLOCK_TOKENS];
        for channel in (0..channels.len()).rev() {
            let (shares, weight) = self.of(channel, channels.len());
            let earlier = mixed(shares, channels);
            for token in 0..BLOCK_TOKENS {
                channels[channel][token] += earlier[token];
                energy[token] += weight * channels[channel][token] * channels[channel][token];
            }
        }
        energy
    }

    /// Chooses levels for the transformed rows, each in units of its step.
    #[inline(always)]
    fn pass(&self, bits: usize, targets: &[Lanes], steps: &Lanes, chosen: &mut [Lanes]) -> Fit {
        let table = levels(bits);
        let positive = &table[1 << (bits - 1)..1 << bits];
        let inverses = steps.map(|step| if step > 0.0 { 1.0 / step } else { 0.0 });
        let mut fit = Fit { overlap: [0.0; BLOCK_TOKENS], energy: [0.0; BLOCK_TOKENS] };
        for (channel, target) in targets.iter().enumerate() {
            let (shares, weight) = self.of(channel, targets.len());
            let earlier = mixed(shares, chosen);
            let mut wanted = [0.0; BLOCK_TOKENS];
            for token in 0..BLOCK_TOKENS {
                wanted[token] = target[token] * inverses[token] - earlier[token];
            }
            let mut sizes = [positive[0]; BLOCK_TOKENS];
            for pair in positive.windows(2) {
                let edge = (pair[0] + pair[1]) / 2.0;
                for token in 0..BLOCK_TOKENS {
                    sizes[token] = if wanted[token].abs() > edge { pair[1] } else { sizes[token] };
                }
            }
            for token in 0..BLOCK_TOKENS {
                let level = sizes[token].copysign(wanted[token]);
                let reached = level + earlier[token];
                chosen[channel][token] = level;
                fit.overlap[token] += weight * reached * target[token];
                fit.energy[token] += weight * reached * reached;
            }
        }
        fit
    }
}

/// The first channels, each times its share, added up.
#[inline(always)]
fn mixed(shares: &[f32], channels: &[Lanes]) -> Lanes {
    let mut sum = [0.0; BLOCK_TOKENS];
    for (share, channel) in shares.iter().zip(channels) {
        for token in 0..BLOCK_TOKENS {
            sum[token] += share * channel[token];
        }
    }
    sum
}
