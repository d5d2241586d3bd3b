//! Cache types and what each costs.

use std::fmt;
use std::str::FromStr;
use tare_quant::BlockType;

/// How a cache stores keys or values.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CacheType {
    F32,
    #[default]
    F16,
    BF16,
    Q8_0,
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
    /// Every type, largest first.
    pub const ALL: &[Self] = &[Self::F32, Self::F16, Self::BF16, Self::Q8_0];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Q8_0 => "q8_0",
        }
    }

    fn names() -> String {
        Self::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ")
    }

    /// The layout of a stored row.
    pub fn block_type(self) -> BlockType {
        match self {
            Self::F32 => BlockType::F32,
            Self::F16 => BlockType::F16,
            Self::BF16 => BlockType::BF16,
            Self::Q8_0 => BlockType::Q8_0,
        }
    }

    /// What one more token adds to a head in the long run.
    pub fn growth(self, head_dim: usize) -> Result<HeadBytes, CacheTypeError> {
        let values = head_dim as u64;
        let (bits, scales) = match self {
            Self::F32 => (32, 0),
            Self::F16 | Self::BF16 => (16, 0),
            Self::Q8_0 => (8, values / 32),
        };
        if bits < 16 && !values.is_multiple_of(32) {
            return Err(CacheTypeError::HeadSize { kind: self, head_dim });
        }
        Ok(HeadBytes { payload: values.saturating_mul(bits) / 8, scales: 2 * scales, ..HeadBytes::default() })
    }

    /// The bytes of one head that holds `tokens`.
    pub fn head_bytes(self, _side: Side, head_dim: usize, tokens: u64) -> Result<HeadBytes, CacheTypeError> {
        let row = self.growth(head_dim)?;
        let times = |bytes: u64| bytes.checked_mul(tokens).ok_or(CacheTypeError::TooLarge(tokens));
        Ok(HeadBytes { payload: times(row.payload)?, scales: times(row.scales)?, ..row })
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
        let found = Self::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| CacheTypeError::Unknown(text.into()))
    }
}
