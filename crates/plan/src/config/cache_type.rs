//! Cache types and what each costs.

use std::fmt;
use std::str::FromStr;
use tare_quant::{BlockType, RowFormat, tiers};

/// How a cache stores keys or values.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CacheType {
    F32,
    #[default]
    F16,
    BF16,
    /// ggml's blocks of 32, after a Hadamard rotation of the head.
    Q8_0,
    Q5_0,
    Q4_0,
    /// Tiered: an f16 window for the first and newest tokens, and balanced, rotated, centred levels for the rest.
    T8,
    T4,
    T3,
    T2,
    /// Shaped: the bytes of `T4`, `T3` and `T2`, rounded with more care. Only the CPU kernels and the portable path have them.
    S4,
    S3,
    S2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Key,
    Value,
}

/// The bytes of one head's keys or values, by what they hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct HeadBytes {
    pub payload: u64,
    pub scales: u64,
    /// Tokens kept at 16 bits beside the quantised ones.
    pub windows: u64,
    /// Per-channel figures that the quantised tokens are stored against.
    pub statistics: u64,
}

impl HeadBytes {
    pub fn total(&self) -> u64 {
        self.payload.saturating_add(self.scales).saturating_add(self.windows).saturating_add(self.statistics)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CacheTypeError {
    #[error("unknown cache type {0:?}; choose from {names}", names = CacheType::names())]
    Unknown(String),
    #[error("the {kind} cache needs a head size that is a multiple of 32, and this model's is {head_dim}; use f16")]
    HeadSize { kind: CacheType, head_dim: usize },
    #[error("a cache of {0} tokens is too large to count")]
    TooLarge(u64),
}

impl CacheType {
    /// Every size of type, largest first. The shaped types repeat the last three.
    pub const ALL: &[Self] =
        &[Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::T8, Self::Q5_0, Self::Q4_0, Self::T4, Self::T3, Self::T2];

    pub const SHAPED: &[Self] = &[Self::S4, Self::S3, Self::S2];

    /// The types worth choosing, best first. Each block type is beaten by a tiered one of fewer bits.
    pub const BY_QUALITY: &[Self] = &[Self::F16, Self::T8, Self::T4, Self::T3, Self::T2];

    /// Under four bits a shaped type has half the divergence in the same bytes, which on a CPU is worth its slower prefill.
    pub(crate) const BY_QUALITY_ON_CPU: &[Self] =
        &[Self::F16, Self::T8, Self::T4, Self::S3, Self::T3, Self::S2, Self::T2];

    const fn traits(self) -> (&'static str, usize, RowFormat) {
        match self {
            Self::F32 => ("f32", 32, RowFormat::Blocks(BlockType::F32)),
            Self::F16 => ("f16", 16, RowFormat::Blocks(BlockType::F16)),
            Self::BF16 => ("bf16", 16, RowFormat::Blocks(BlockType::BF16)),
            Self::Q8_0 => ("q8_0", 8, RowFormat::Blocks(BlockType::Q8_0)),
            Self::Q5_0 => ("q5_0", 5, RowFormat::Blocks(BlockType::Q5_0)),
            Self::Q4_0 => ("q4_0", 4, RowFormat::Blocks(BlockType::Q4_0)),
            Self::T8 => ("t8", 8, RowFormat::Levels(8)),
            Self::T4 => ("t4", 4, RowFormat::Levels(4)),
            Self::T3 => ("t3", 3, RowFormat::Levels(3)),
            Self::T2 => ("t2", 2, RowFormat::Levels(2)),
            Self::S4 => ("s4", 4, RowFormat::Levels(4)),
            Self::S3 => ("s3", 3, RowFormat::Levels(3)),
            Self::S2 => ("s2", 2, RowFormat::Levels(2)),
        }
    }

    pub const fn name(self) -> &'static str {
        self.traits().0
    }

    fn names() -> String {
        Self::ALL.iter().chain(Self::SHAPED).map(|kind| kind.name()).collect::<Vec<_>>().join(", ")
    }

    /// The keys' type and the values' as one name, such as `t4` or `t8/s3`.
    pub fn pair_name([keys, values]: [Self; 2]) -> String {
        if keys == values { keys.to_string() } else { format!("{keys}/{values}") }
    }

    pub const fn is_shaped(self) -> bool {
        matches!(self, Self::S4 | Self::S3 | Self::S2)
    }

    /// The shaped type of the same bytes, if this one is not shaped and there is such a type.
    pub const fn shaped(self) -> Option<Self> {
        match self {
            Self::T4 => Some(Self::S4),
            Self::T3 => Some(Self::S3),
            Self::T2 => Some(Self::S2),
            _ => None,
        }
    }

    /// The layout of a stored row.
    pub const fn row_format(self) -> RowFormat {
        self.traits().2
    }

    /// Whether rows are rotated and rounded to small integers.
    pub const fn is_quantized(self) -> bool {
        self.traits().1 < 16
    }

    pub const fn is_tiered(self) -> bool {
        matches!(self.row_format(), RowFormat::Levels(_))
    }

    /// How the type is known to hurt on this side, as the rest of a sentence about it.
    pub const fn harm(self, side: Side) -> Option<&'static str> {
        match (self, side) {
            (Self::Q4_0 | Self::Q5_0, Side::Key) => {
                Some("can wreck a model whose keys have outlier channels, as small Qwen models' do, and t4 does not")
            }
            (Self::Q8_0, Side::Key) => {
                Some("can wreck a model whose keys have outlier channels, as small Qwen models' do, and t8 does not")
            }
            (Self::T3 | Self::S3, _) => Some("changes answers noticeably"),
            (Self::T2 | Self::S2, _) => Some("changes answers heavily"),
            _ => None,
        }
    }

    /// What one more token adds to a head in the long run. A tiered type grows a block at a time, and a token's
    /// share of its block's mean is rounded to a whole byte here.
    pub fn growth(self, head_dim: usize) -> Result<HeadBytes, CacheTypeError> {
        let values = head_dim as u64;
        if self.is_quantized() && !values.is_multiple_of(32) {
            return Err(CacheTypeError::HeadSize { kind: self, head_dim });
        }
        let block = tiers::BLOCK_TOKENS as u64;
        let (scales, statistics) = match (self.is_quantized(), self.is_tiered()) {
            (_, true) => (1, (values + 2 + block / 2) / block),
            (true, _) => (values / 32, 0),
            _ => (0, 0),
        };
        let payload = values.saturating_mul(self.traits().1 as u64) / 8;
        Ok(HeadBytes { payload, scales: 2 * scales, windows: 0, statistics })
    }

    /// The bytes of one head that holds `tokens`.
    pub fn head_bytes(self, side: Side, head_dim: usize, tokens: u64) -> Result<HeadBytes, CacheTypeError> {
        let row = self.growth(head_dim)?;
        let values = head_dim as u64;
        let too_large = CacheTypeError::TooLarge(tokens);
        let times = |bytes: u64, count: u64| bytes.checked_mul(count).ok_or(too_large.clone());
        let mut rows = tokens;
        let mut windows = 0;
        let mut statistics = 0;
        if self.is_tiered() {
            let blocks = tiers::blocks(usize::try_from(tokens).map_err(|_| too_large.clone())?) as u64;
            rows = blocks * tiers::BLOCK_TOKENS as u64;
            windows = times(2 * values, tokens.min(tiers::WINDOW_TOKENS as u64))?;
            // A mean is a byte a channel and an f16 scale. Keys also have two f32 a channel for their balance.
            statistics = times(values + 2, blocks)?.saturating_add(if side == Side::Key { 8 * values } else { 0 });
        }
        Ok(HeadBytes { payload: times(row.payload, rows)?, scales: times(row.scales, rows)?, windows, statistics })
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for CacheType {
    type Err = CacheTypeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.iter().chain(Self::SHAPED).find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| CacheTypeError::Unknown(text.into()))
    }
}
