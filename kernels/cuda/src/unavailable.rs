//! Why a GPU cannot be used.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unavailable {
    NotBuilt,
    /// With the driver's own error.
    Driver(String),
    /// The versions of CUDA that the driver supports and that this build has, as 1000 × major + 10 × minor.
    OldDriver {
        found: u32,
        needed: u32,
    },
    Missing {
        count: usize,
    },
    /// Compute capabilities, times ten.
    TooOld {
        found: u32,
        needed: u32,
    },
}

impl Unavailable {
    /// A driver runs what any toolkit up to its own major version of CUDA has built.
    pub fn check_driver(found: u32, built: u32) -> Result<(), Self> {
        let needed = built - built % 1000;
        if found < needed { Err(Self::OldDriver { found, needed }) } else { Ok(()) }
    }

    /// Whether a GPU is there, and an upgrade or another build would put it to use.
    pub fn is_outdated(&self) -> bool {
        matches!(self, Self::OldDriver { .. } | Self::TooOld { .. })
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotBuilt => {
                write!(f, "this build has no CUDA back end; build one with `scripts/build-cuda` (docs/cuda.md)")
            }
            Self::Driver(cause) => write!(
                f,
                "the CUDA driver answers {cause}; it takes an NVIDIA GPU and its driver, which `nvidia-smi` should show"
            ),
            Self::OldDriver { found, needed } => {
                let [found, needed] =
                    [found, needed].map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
                write!(
                    f,
                    "its driver supports CUDA {found} and this build needs CUDA {needed}; install driver 580 or later"
                )
            }
            Self::Missing { count } => {
                write!(f, "the driver sees {count} GPUs, numbered from 0; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
            }
            Self::TooOld { found, needed } => {
                let [found, needed] = [found, needed].map(|tenths| f64::from(*tenths) / 10.0);
                write!(f, "its compute capability is {found:.1}, and this build needs {needed:.1} or more")
            }
        }
    }
}

impl std::error::Error for Unavailable {}
