//! Gated DeltaNet: a short convolution over tokens, and the gated delta rule.
//!
//! Both go a token at a time, in prefill too, so no bit depends on how a text is cut into passes. The rule's chunked form
//! needs three multiply-adds for each value of the state and token, and about one more inside each chunk. This form needs
//! four, on a band of the state that stays in the first-level cache.

use crate::elementwise::{inverse_rms, sum_of_squares, times_sigmoid};
use crate::parts::Tile;
use crate::simd::{Scalar, Simd};
use crate::{ALIGNMENT_WORDS, Isa, aligned, prefetch};

/// The channels in one thread's part of a convolution.
pub const CONVOLVED_CHANNELS: usize = 96;
/// Every instruction set's bands divide this, so a head can be cut at its multiples among threads.
pub const WIDEST_BAND: usize = 32;
/// Tokens that pass over one band of the state before the next band's turn.
const BLOCK_TOKENS: usize = 16;
/// A part's rows lie far apart, so each is fetched this many tokens before its turn.
const TOKENS_AHEAD: usize = 8;
/// Added to a query's or a key's sum of squares.
const LENGTH_EPS: f32 = 1e-6;
/// A state that fades by more than e to this power is dropped, since arithmetic on subnormal numbers is slow.
const FORGOTTEN: f32 = -50.0;

/// Words of scratch that [`convolve`] needs.
pub fn convolution_words(past_tokens: usize) -> usize {
    (past_tokens + 1) * CONVOLVED_CHANNELS + ALIGNMENT_WORDS
}

#[derive(Clone, Copy)]
pub struct Taps<'a> {
    /// `[tap][channel]`, for all channels.
    pub weights: &'a [f32],
    /// The tokens from one tap to the next.
    pub dilation: usize,
}

/// Words of scratch that [`Head::advance`] needs.
pub fn scratch_words(key_dim: usize, value_dim: usize) -> usize {
    BLOCK_TOKENS * (2 * key_dim + value_dim) + ALIGNMENT_WORDS
}

/// Replaces each token's values by their convolution, and with `silu` by its SiLU.
///
/// `tokens` and `past` are the same channels of the new rows and of those before them, oldest first. With
/// `moves_on`, `past` then has the newest.
pub fn convolve(
    isa: Isa,
    Taps { weights, dilation }: Taps,
    silu: bool,
    tokens: &mut Tile<f32>,
    past: &mut Tile<f32>,
    moves_on: bool,
    scratch: &mut [f32],
) {
    let span = past.rows().len() + 1;
    let taps = span.div_ceil(dilation);
    let channels = tokens.columns();
    // The last inputs, in a ring: those of token `t` go to row `(t + span − 1) % span`.
    let ring = &mut aligned(scratch).as_chunks_mut::<CONVOLVED_CHANNELS>().0[..span];
    for (row, inputs) in ring[..span - 1].iter_mut().enumerate() {
        inputs[..channels.len()].copy_from_slice(past.row(row));
    }
    let count = tokens.rows().len();
    let stride = weights.len() / taps;
    let own = Window { weights: &weights[channels.start..], stride, dilation, silu };
    vectorized!(isa, |s| {
        let mut oldest = 0;
        for token in 0..count {
            tokens.fetch_row(token + TOKENS_AHEAD);
            let row = tokens.row(token);
            let done = own.slide(s, ring, oldest, row, 0);
            own.slide(Scalar, ring, oldest, row, done);
            oldest = if oldest + 1 == span { 0 } else { oldest + 1 };
        }
    });
    for row in (0..span - 1).filter(|_| moves_on) {
        past.row(row).copy_from_slice(&ring[(count + row) % span][..channels.len()]);
    }
}

/// The taps of one thread's channels.
struct Window<'a> {
    /// A row for each tap, `stride` apart.
    weights: &'a [f32],
    stride: usize,
    dilation: usize,
    silu: bool,
}

impl Window<'_> {
    /// Convolves a token's channels from `first` on, as far as they make whole vectors, and returns where that is. Its inputs
    /// take the place in the ring before the `oldest`.
    #[inline(always)]
    fn slide<S: Simd>(
        &self,
        s: S,
        ring: &mut [[f32; CONVOLVED_CHANNELS]],
        oldest: usize,
        row: &mut [f32],
        first: usize,
    ) -> usize {
        let span = ring.len();
        let place = |age: usize| if oldest + age < span { oldest + age } else { oldest + age - span };
        let end = row.len() - (row.len() - first) % S::LANES;
        for at in (first..end).step_by(S::LANES) {
            s.store(s.load(&row[at..]), &mut ring[place(span - 1)][at..]);
            let mut sum = s.zero();
            let mut tap = 0;
            while tap * self.dilation < span {
                let inputs = s.load(&ring[place(tap * self.dilation)][at..]);
                sum = s.mul_add(s.load(&self.weights[tap * self.stride + at..]), inputs, sum);
                tap += 1;
            }
            s.store(if self.silu { times_sigmoid(s, sum, sum) } else { sum }, &mut row[at..]);
        }
        end
    }
}

/// One token's inputs to one value head.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    /// Neither is scaled to its length yet.
    pub query: &'a [f32],
    pub key: &'a [f32],
    /// Before the sigmoid.
    pub strength: f32,
    /// Before the bias and the softplus.
    pub step: f32,
}

/// One value head, or a run of its columns that starts at a multiple of [`WIDEST_BAND`].
pub struct Head<'a> {
    /// The matrix, cut into bands of a few columns that each lie whole, row after row. How wide a band is depends on the
    /// instruction set.
    pub state: &'a mut [f32],
    pub key_dim: usize,
    pub step_bias: f32,
    /// Negative.
    pub decay: f32,
}

/// The numbers that go with a token's query and key.
#[derive(Clone, Copy, Default)]
struct Scalars {
    fade: f32,
    strength: f32,
    key_scale: f32,
    query_scale: f32,
}

/// A few tokens, gathered.
struct Block<'a> {
    key_dim: usize,
    value_dim: usize,
    scalars: &'a [Scalars],
    /// Each token's query, then its key.
    pairs: &'a [f32],
    /// Each token's value, which its result replaces.
    values: &'a mut [f32],
}

impl Head<'_> {
    /// Takes the rows of `values` in turn, and replaces each by its result.
    pub fn advance<'t>(
        &mut self,
        isa: Isa,
        values: &mut Tile<f32>,
        token: impl Fn(usize) -> Token<'t>,
        scratch: &mut [f32],
    ) {
        let key_dim = self.key_dim;
        let value_dim = self.state.len() / key_dim;
        let count = values.rows().len();
        let (pairs, gathered) = aligned(scratch).split_at_mut(BLOCK_TOKENS * 2 * key_dim);
        for first in (0..count).step_by(BLOCK_TOKENS) {
            let tokens = BLOCK_TOKENS.min(count - first);
            let mut scalars = [Scalars::default(); BLOCK_TOKENS];
            for index in 0..tokens {
                let token = token(first + index);
                pairs[2 * index * key_dim..][..key_dim].copy_from_slice(token.query);
                pairs[(2 * index + 1) * key_dim..][..key_dim].copy_from_slice(token.key);
                gathered[index * value_dim..][..value_dim].copy_from_slice(values.row(first + index));
                scalars[index] = self.scalars(isa, token);
            }
            for next in first + tokens..count.min(first + 2 * BLOCK_TOKENS) {
                values.fetch_row(next);
                for channels in [token(next).query, token(next).key] {
                    prefetch::lines(channels.as_ptr().cast(), size_of_val(channels)).for_each(prefetch::far);
                }
            }
            let mut block = Block { key_dim, value_dim, scalars: &scalars[..tokens], pairs, values: gathered };
            let done = with_simd!(isa, |s| block.whole_bands(s.for_floats(), self.state));
            block.bands::<Scalar, 1>(Scalar, &mut self.state[done * key_dim..], done);
            for (index, result) in gathered.chunks_exact(value_dim).take(tokens).enumerate() {
                values.row(first + index).copy_from_slice(result);
            }
        }
    }

    fn scalars(&self, isa: Isa, token: Token) -> Scalars {
        let [query_squares, key_squares] =
            vectorized!(isa, |s| [sum_of_squares(s, token.query), sum_of_squares(s, token.key)]);
        let step = token.step + self.step_bias;
        let power = self.decay * (step.max(0.0) + (-step.abs()).exp().ln_1p());
        Scalars {
            fade: if power < FORGOTTEN { 0.0 } else { power.exp() },
            strength: 1.0 / (1.0 + (-token.strength).exp()),
            key_scale: 1.0 / (key_squares + LENGTH_EPS).sqrt(),
            query_scale: 1.0 / ((query_squares + LENGTH_EPS) * self.key_dim as f32).sqrt(),
        }
    }
}

impl Block<'_> {
    /// Returns the columns that are done. A band is as wide as leaves its three running vectors in registers.
    fn whole_bands<S: Simd>(&mut self, s: S, state: &mut [f32]) -> usize {
        match S::LANES {
            ..=4 => compiled!(s, self.bands::<S, 4>(s, state, 0)),
            _ => compiled!(s, self.bands::<S, 2>(s, state, 0)),
        }
    }

    /// `state` starts at `first_column`. Returns the column after its last whole band.
    #[inline(always)]
    fn bands<S: Simd, const V: usize>(&mut self, s: S, state: &mut [f32], first_column: usize) -> usize {
        let mut column = first_column;
        for band in state.chunks_exact_mut(V * S::LANES * self.key_dim) {
            self.band::<S, V>(s, band, column);
            column += V * S::LANES;
        }
        column
    }

    /// One pass over the band updates it for a token, and multiplies it by that token's query and the next one's key.
    #[inline(always)]
    fn band<S: Simd, const V: usize>(&mut self, s: S, band: &mut [f32], column: usize) {
        let width = V * S::LANES;
        let key_dim = self.key_dim;
        let pairs = self.pairs;
        let query_of = |token: usize| &pairs[2 * token * key_dim..][..key_dim];
        let key_of = |token: usize| &pairs[(2 * token + 1) * key_dim..][..key_dim];

        let mut recalled = [s.zero(); V];
        for (row, &key) in band.chunks_exact(width).zip(key_of(0)) {
            for line in (0..width).step_by(16) {
                prefetch::near(row.as_ptr().wrapping_add(band.len() + line).cast());
            }
            for v in 0..V {
                recalled[v] = s.mul_add(s.load(&row[v * S::LANES..]), s.splat(key), recalled[v]);
            }
        }
        for (token, scalars) in self.scalars.iter().enumerate() {
            let values = &mut self.values[token * self.value_dim + column..][..width];
            let mut changes = [s.zero(); V];
            for v in 0..V {
                let expected = s.mul(recalled[v], s.splat(scalars.fade * scalars.key_scale));
                let surprise = s.sub(s.load(&values[v * S::LANES..]), expected);
                changes[v] = s.mul(surprise, s.splat(scalars.strength * scalars.key_scale));
            }
            let fade = s.splat(scalars.fade);
            let next_key = key_of((token + 1).min(self.scalars.len() - 1));
            let factors = key_of(token).iter().zip(query_of(token)).zip(next_key);
            let mut results = [s.zero(); V];
            recalled = [s.zero(); V];
            for (row, ((&key, &query), &next_key)) in band.chunks_exact_mut(width).zip(factors) {
                for v in 0..V {
                    let entries = &mut row[v * S::LANES..];
                    let updated = s.mul_add(s.splat(key), changes[v], s.mul(s.load(entries), fade));
                    s.store(updated, entries);
                    results[v] = s.mul_add(updated, s.splat(query), results[v]);
                    recalled[v] = s.mul_add(updated, s.splat(next_key), recalled[v]);
                }
            }
            for v in 0..V {
                s.store(s.mul(results[v], s.splat(scalars.query_scale)), &mut values[v * S::LANES..]);
            }
        }
    }
}

/// `gates = sigmoid(gates) × rms_norm(values)`, or with `silu` the SiLU of the gates. Spoils `values`.
pub fn gate_normed(isa: Isa, values: &mut [f32], weights: &[f32], eps: f32, silu: bool, gates: &mut [f32]) {
    #[inline(always)]
    fn whole_vectors<S: Simd>(s: S, values: &[f32], silu: bool, gates: &mut [f32]) -> usize {
        for (gates, values) in gates.chunks_exact_mut(S::LANES).zip(values.chunks_exact(S::LANES)) {
            let numerator = if silu { s.mul(s.load(gates), s.load(values)) } else { s.load(values) };
            s.store(times_sigmoid(s, numerator, s.load(gates)), gates);
        }
        gates.len() - gates.len() % S::LANES
    }
    let done = vectorized!(isa, |s| {
        let scale = inverse_rms(s, values, eps);
        values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight);
        whole_vectors(s, values, silu, gates)
    });
    whole_vectors(Scalar, &values[done..], silu, &mut gates[done..]);
}
