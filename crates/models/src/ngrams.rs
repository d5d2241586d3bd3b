//! Embeddings of a token together with the few before it, found by a hash of their ids in a very large table.

use std::ops::Range;

use crate::image_ids::is_image;

/// One layer's table, and what is done with its rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ngrams {
    /// They are added before this layer.
    pub layer: usize,
    pub hashing: Hashing,
    pub rows: usize,
    pub row_width: usize,
    /// Of the convolution that follows.
    pub taps: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hashing {
    /// For the token itself, and then for each one further back. There are at least two.
    pub multipliers: Vec<u64>,
    /// Each head's rows of the table. As many heads hash two tokens as hash three, and so on.
    pub heads: Vec<Range<u64>>,
    /// No n-gram reaches back past this token, which also stands for all that came before it.
    pub restart: u32,
    /// Stands for each row of an image.
    pub image: u32,
}

impl Hashing {
    /// A head's row for the last of `fresh`, which follow `held`.
    pub fn row(&self, head: usize, held: &[u32], fresh: &[u32]) -> u64 {
        let tokens = 2 + head / (self.heads.len() / (self.multipliers.len() - 1));
        let mut backwards =
            fresh.iter().rev().chain(held.iter().rev()).map(|&id| if is_image(id) { self.image } else { id });
        let own = backwards.next();
        let earlier = backwards.take_while(|&token| token != self.restart).chain(std::iter::repeat(self.restart));
        let terms = own.into_iter().chain(earlier).zip(&self.multipliers[..tokens]);
        let hash = terms.fold(0, |hash, (token, multiplier)| hash ^ multiplier.wrapping_mul(token.into()));
        let rows = &self.heads[head];
        rows.start + hash % (rows.end - rows.start)
    }

    /// The rows of heads that start at `offsets` and have `sizes`.
    pub fn ranges(offsets: &[u64], sizes: &[u64]) -> Vec<Range<u64>> {
        offsets.iter().zip(sizes).map(|(&offset, &size)| offset..offset.saturating_add(size)).collect()
    }
}

/// How transformers derives the constants of a model's `number`th table, counting from 0.
pub(crate) struct Recipe {
    pub number: usize,
    pub tokens: usize,
    pub heads: usize,
    pub vocab: usize,
    pub seed: u64,
    /// Each head of each table in turn has the next prime from here on as its size.
    pub least_rows: u64,
}

impl Recipe {
    pub fn hashing(&self, restart: u32, image: u32) -> Hashing {
        let primes = (self.least_rows.max(2)..).filter(|&n| (2..=n.isqrt()).all(|divisor| n % divisor != 0));
        let heads = primes.skip(self.number * self.heads).take(self.heads).scan(0, |end, size| {
            *end += size;
            Some(*end - size..*end)
        });
        // Odd, and small enough that a product with an id fits in 63 bits.
        let halves = (i64::MAX as u64 / self.vocab as u64 / 2).max(1);
        let seed = self.seed.wrapping_add(10_007 * self.number as u64);
        let multipliers = (2..).take(self.tokens).map(|step| 2 * (split_mix(seed, step) % halves) + 1);
        Hashing { multipliers: multipliers.collect(), heads: heads.collect(), restart, image }
    }
}

/// The `step`th number of SplitMix64, counting from 1.
fn split_mix(seed: u64, step: u64) -> u64 {
    let state = seed.wrapping_add(step.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ state >> 31
}
