//! The values of `--kv`.

use std::str::FromStr;

use tare_engine::CacheType;
use tare_plan::CacheTypeError;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kv {
    Auto,
    /// The keys' type and the values'.
    Types([CacheType; 2]),
}

/// Values split by commas. Only `eval` and `bench` take more than one.
#[derive(Clone, PartialEq, Eq)]
pub struct KvList(pub Vec<Kv>);

impl FromStr for Kv {
    type Err = CacheTypeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let (keys, values) = text.split_once('/').unwrap_or((text, text));
        Ok(Self::Types([keys.parse()?, values.parse()?]))
    }
}

impl FromStr for KvList {
    type Err = CacheTypeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}
