//! The label that every figure carries.

use std::fmt;

/// How a figure is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Read,
    Computed,
    Measured,
    Estimated,
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Read => "read",
            Self::Computed => "computed",
            Self::Measured => "measured",
            Self::Estimated => "estimated",
        })
    }
}
