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
    /// Candle's kernels are PTX, which a driver compiles only if it is at least as new as the toolkit that wrote them.
    pub fn check_driver(found: u32, needed: u32) -> Result<(), Self> {
        if found < needed { Err(Self::OldDriver { found, needed }) } else { Ok(()) }
    }

    /// Whether a GPU may be there, so that running on the CPU deserves a warning.
    pub fn is_a_fault(&self) -> bool {
        !matches!(self, Self::NotBuilt | Self::Missing { count: 0 })
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotBuilt => {
                write!(
                    f,
                    "this build has no CUDA back end; install the GPU package, or run `scripts/build-cuda` (docs/cuda.md)"
                )
            }
            Self::Driver(cause) => write!(
                f,
                "the CUDA driver answers {cause}; `nvidia-smi` should show the GPU, and after an upgrade of the driver \
                 or a suspend that may take a reboot"
            ),
            Self::OldDriver { found, needed } => {
                let [found, needed] =
                    [found, needed].map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
                write!(
                    f,
                    "its driver supports CUDA {found} and this build needs CUDA {needed}; install a newer driver (580 has CUDA 13.0)"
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
