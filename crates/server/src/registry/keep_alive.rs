//! How long a model stays loaded once no request uses it.

use std::str::FromStr;
use std::time::{Duration, Instant};

use jiff::SignedDuration;

/// A longer time is taken for ever. Go's clients write the longest time that they can.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    For(Duration),
    /// It still goes if another model needs its memory.
    Forever,
}

impl KeepAlive {
    pub const NOT_AT_ALL: Self = Self::For(Duration::ZERO);

    pub(crate) fn end(self, idle_since: Instant) -> Option<Instant> {
        match self {
            Self::For(time) => Some(idle_since + time),
            Self::Forever => None,
        }
    }
}

impl FromStr for KeepAlive {
    type Err = &'static str;

    /// As Ollama reads it: seconds, or a time with units, and for ever if it is negative.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let bare = text.parse::<f64>().ok().filter(|seconds| seconds.is_finite());
        let seconds = bare.or_else(|| Some(text.parse::<SignedDuration>().ok()?.as_secs_f64()));
        let seconds = seconds.ok_or("must be seconds, or a time such as 30s, 5m or 1h30m, or -1 for ever")?;
        Ok(match Duration::try_from_secs_f64(seconds) {
            Ok(time) if time <= LONGEST => Self::For(time),
            _ => Self::Forever,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_mean_what_they_mean_to_go() {
        for (text, milliseconds) in [("0", 0), ("0s", 0), ("2.5", 2500), ("300ms", 300), ("1h30m0s", 5_400_000)] {
            assert_eq!(text.parse(), Ok(KeepAlive::For(Duration::from_millis(milliseconds))), "{text}");
        }
        for text in ["-1", "-1m", "1e30", "2562047h47m16.854775807s"] {
            assert_eq!(text.parse(), Ok(KeepAlive::Forever), "{text}");
        }
        for text in ["", "soon", "nan", "5x"] {
            assert!(text.parse::<KeepAlive>().is_err(), "{text}");
        }
    }
}
