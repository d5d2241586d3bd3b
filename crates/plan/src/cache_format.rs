//! A cache type with the way that it is rounded.

use std::fmt;
use std::str::FromStr;

use crate::cache_type::{CacheType, CacheTypeError};

/// The shaped types, each with the type whose bytes it takes.
const SHAPED: [(&str, CacheType); 3] = [("s4", CacheType::T4), ("s3", CacheType::T3), ("s2", CacheType::T2)];

/// Any [`CacheType`], or one of `s4`, `s3` and `s2`, which that released enum has no variant for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheFormat {
    kind: CacheType,
    is_shaped: bool,
}

impl CacheFormat {
    pub const fn plain(kind: CacheType) -> Self {
        Self { kind, is_shaped: false }
    }

    /// The shaped form of a type, or the type itself if it has none.
    pub fn new(kind: CacheType, is_shaped: bool) -> Self {
        Self { kind, is_shaped: is_shaped && SHAPED.iter().any(|&(_, plain)| plain == kind) }
    }

    /// The type that takes the same bytes.
    pub fn kind(self) -> CacheType {
        self.kind
    }

    pub fn is_shaped(self) -> bool {
        self.is_shaped
    }

    /// The keys' and the values' as one name, such as `t4` or `t8/s3`.
    #[doc(hidden)]
    pub fn pair_name([keys, values]: [Self; 2]) -> String {
        if keys == values { keys.to_string() } else { format!("{keys}/{values}") }
    }
}

impl fmt::Display for CacheFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shaped = SHAPED.iter().find(|&&(_, kind)| self.is_shaped && kind == self.kind);
        f.pad(shaped.map_or(self.kind.name(), |(name, _)| name))
    }
}

impl FromStr for CacheFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = |error: CacheTypeError| format!("{error}, {}", SHAPED.map(|(name, _)| name).join(", "));
        match SHAPED.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some(&(_, kind)) => Ok(Self::new(kind, true)),
            None => text.parse().map(Self::plain).map_err(unknown),
        }
    }
}
