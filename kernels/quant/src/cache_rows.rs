//! The rows of a cache: one head's key or value for one token.

use crate::BlockType;
use crate::types::float::half;
use half::f16;

/// How a row is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowFormat {
    Blocks(BlockType),
    /// An f16 scale, then this many bits a value: 8, 4, 3 or 2. A value is `scale × level`.
    ///
    /// At 8 bits the level is a signed byte. Below that a code picks one of [`levels`], and 32 codes are packed
    /// together: at 4 bits, byte `i` holds codes `i` and `i + 16`, low nibble first; at 2 bits, codes fill a
    /// little-endian word from its low end; at 3 bits, the low two bits go so, and a word of top bits follows.
    Levels(usize),
}

/// The levels that minimise squared error for a unit normal variable (Lloyd and Max), repeated to fill 16 places
/// so that stray high bits in an index do no harm.
pub const fn levels(bits: usize) -> [f32; 16] {
    let positive: &[f32] = match bits {
        2 => &[0.452_78, 1.510_418],
        3 => &[0.245_094, 0.756_005, 1.343_909, 2.151_946],
        _ => &[0.128_395, 0.388_048, 0.656_759, 0.942_34, 1.256_231, 1.618_046, 2.069_017, 2.732_59],
    };
    let (mut table, mut i, middle) = ([0.0; 16], 0, positive.len());
    while i < 16 {
        let code = i % (2 * middle);
        table[i] = if code < middle { -positive[middle - 1 - code] } else { positive[code - middle] };
        i += 1;
    }
    table
}

impl RowFormat {
    /// Bytes in a row of `values`, which are a multiple of 32 unless the format is a plain float.
    #[inline(always)]
    pub const fn bytes(self, values: usize) -> usize {
        match self {
            Self::Blocks(kind) => kind.bytes(values),
            Self::Levels(bits) => 2 + values * bits / 8,
        }
    }

    pub fn encode(self, values: &[f32], row: &mut [u8]) {
        match self {
            Self::Blocks(kind) => kind.encoder().expect("cache rows use types with encoders")(values, row),
            Self::Levels(8) => encode_bytes(values, row),
            Self::Levels(4) => encode_levels::<4>(values, row),
            Self::Levels(3) => encode_levels::<3>(values, row),
            Self::Levels(_) => encode_levels::<2>(values, row),
        }
    }

    pub fn decode(self, row: &[u8], values: &mut [f32]) {
        let bits = match self {
            Self::Blocks(kind) => return kind.decoder().expect("cache rows use types with decoders")(row, values),
            Self::Levels(bits) => bits,
        };
        let (scale, table) = (half(row), levels(bits));
        for (unit, values) in row[2..].chunks_exact(4 * bits).zip(values.chunks_exact_mut(32)) {
            for (i, value) in values.iter_mut().enumerate() {
                let low_two = || unit[i / 4] >> (i % 4 * 2) & 3;
                *value = scale
                    * match bits {
                        8 => f32::from(unit[i] as i8),
                        4 => table[usize::from(unit[i % 16] >> (i / 16 * 4) & 15)],
                        3 => table[usize::from(low_two() | (unit[8 + i / 8] >> (i % 8) & 1) << 2)],
                        _ => table[usize::from(low_two())],
                    };
            }
        }
    }
}

fn encode_bytes(values: &[f32], row: &mut [u8]) {
    // The bits of a NaN are the largest of all, so it reaches the scale.
    let peak = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    let scale = f16::from_f32(peak / 127.0);
    row[..2].copy_from_slice(&scale.to_le_bytes());
    let inverse = if scale == f16::ZERO { 0.0 } else { 1.0 / scale.to_f32() };
    for (byte, value) in row[2..].iter_mut().zip(values) {
        // Adding 1.5 × 2²³ leaves the nearest integer in the low bits.
        *byte = ((value * inverse).clamp(-127.0, 127.0) + 12_582_912.0).to_bits() as u8;
    }
}

/// The scale makes the stored row's product with the true one equal the true one's with itself. Plain least squares
/// would shrink every row, and with it the scores of all but the newest tokens.
fn encode_levels<const BITS: usize>(values: &[f32], row: &mut [u8]) {
    let (table, middle) = (const { levels(BITS) }, 1 << (BITS - 1));
    let units = values.as_chunks::<32>().0;
    let mut squares = [0.0; 32];
    for unit in units {
        squares = std::array::from_fn(|i| squares[i] + unit[i] * unit[i]);
    }
    let energy: f32 = squares.iter().sum();
    let spread = (energy / values.len() as f32).sqrt();

    let mut overlap = [0.0; 32];
    for (unit, packed) in units.iter().zip(row[2..].chunks_exact_mut(4 * BITS)) {
        let codes: [u32; 32] = std::array::from_fn(|i| {
            let (size, mut steps, mut level) = (unit[i].abs(), 0, table[middle]);
            for step in middle + 1..2 * middle {
                let past = size > spread * (table[step - 1] + table[step]) / 2.0;
                steps += u32::from(past);
                level += if past { table[step] - table[step - 1] } else { 0.0 };
            }
            overlap[i] += size * level;
            if unit[i] < 0.0 { middle as u32 - 1 - steps } else { middle as u32 + steps }
        });
        pack(BITS, &codes, packed);
    }
    let scale = if energy == 0.0 { 0.0 } else { energy / overlap.iter().sum::<f32>() };
    row[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
}

#[inline(always)]
fn pack(bits: usize, codes: &[u32; 32], packed: &mut [u8]) {
    if bits == 4 {
        return packed.copy_from_slice(&std::array::from_fn::<_, 16, _>(|i| (codes[i] | codes[i + 16] << 4) as u8));
    }
    packed[..8]
        .copy_from_slice(&codes.iter().rev().fold(0, |word, code| word << 2 | u64::from(code & 3)).to_le_bytes());
    if bits == 3 {
        packed[8..].copy_from_slice(&codes.iter().rev().fold(0, |word, code| word << 1 | code >> 2).to_le_bytes());
    }
}

/// Writes a row of [`RowFormat::Levels`], of 4 bits or fewer, whose level in each channel is already chosen.
pub fn store_levels(bits: usize, scale: f32, level_of: impl Fn(usize) -> f32, row: &mut [u8]) {
    let table = &levels(bits)[..1 << bits];
    let code = |level: f32| table.iter().filter(|&&lower| lower < level).count() as u32;
    row[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (unit, packed) in row[2..].chunks_exact_mut(4 * bits).enumerate() {
        pack(bits, &std::array::from_fn(|i| code(level_of(32 * unit + i))), packed);
    }
}

/// Channels that one Hadamard matrix mixes: the largest power of two that divides the head.
pub const fn rotation_size(head_dim: usize) -> usize {
    1 << head_dim.trailing_zeros()
}

/// Multiplies a head by Sylvester's Hadamard matrix, scaled to be a rotation. It is its own inverse.
pub fn hadamard(head: &mut [f32]) {
    let size = rotation_size(head.len());
    for stride in (0..size.ilog2()).map(|stage| 1 << stage) {
        for (front, back) in head.chunks_exact_mut(2 * stride).map(|pair| pair.split_at_mut(stride)) {
            for (a, b) in front.iter_mut().zip(back) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    for value in head {
        *value /= (size as f32).sqrt();
    }
}

/// The tiers of the `t` cache types. A head keeps its first tokens and its newest in an f16 *window*. When that is
/// full, the oldest block of the newest is stored as [`RowFormat::Levels`] about the block's own mean.
pub mod tiers {
    use super::RowFormat;

    /// The first tokens, which draw attention whatever they say and never leave the window.
    pub const FIRST_TOKENS: usize = 12;
    pub const BLOCK_TOKENS: usize = 64;
    pub const WINDOW_TOKENS: usize = FIRST_TOKENS + 2 * BLOCK_TOKENS;
    /// The format of a block's mean.
    pub const MEAN: RowFormat = RowFormat::Levels(8);

    /// What a window needs before it can take a token.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Shift {
        /// It is full, and its oldest block leaves.
        Retire,
        /// A cut fell in a retired block, whose earlier tokens come back.
        Recall,
    }

    /// The channels of a key that RoPE has turned in pairs. It trades energy within a pair, so a pair has one divisor.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Pairs {
        /// At the start of the head.
        pub channels: usize,
        /// Pairs are neighbours, and not half of `channels` apart.
        pub interleaved: bool,
    }

    impl Pairs {
        /// A channel that is not turned is its own partner.
        pub fn partner(self, channel: usize) -> usize {
            match channel < self.channels {
                true if self.interleaved => channel ^ 1,
                true => (channel + self.channels / 2) % self.channels,
                false => channel,
            }
        }
    }

    /// A shaped type stores each *stretch* of so many retired rows under signs of its own.
    pub const STRETCH_TOKENS: usize = 4 * BLOCK_TOKENS;

    /// Gives a head's channels the signs of the stretch that has `row`, or takes them off again. Each channel is `width`
    /// values. A token that comes again in other stretches then gets other errors, which attention averages out.
    #[inline(always)]
    pub fn flip(row: usize, head: &mut [f32], width: usize) {
        for (unit, channels) in head.chunks_mut(32 * width).enumerate() {
            // The finaliser of MurmurHash3.
            let mut signs = (row / STRETCH_TOKENS * 64 + unit) as u32;
            signs = (signs ^ signs >> 16).wrapping_mul(0x85EB_CA6B);
            signs = (signs ^ signs >> 13).wrapping_mul(0xC2B2_AE35);
            signs ^= signs >> 16;
            for (channel, values) in channels.chunks_exact_mut(width).enumerate() {
                values.iter_mut().for_each(|value| *value = f32::from_bits(value.to_bits() ^ signs >> channel << 31));
            }
        }
    }

    /// Blocks that have left the window of a sequence that grew to `tokens`.
    pub const fn blocks(tokens: usize) -> usize {
        tokens.saturating_sub(WINDOW_TOKENS).div_ceil(BLOCK_TOKENS)
    }
}
