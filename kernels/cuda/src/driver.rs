//! What runs the kernels.

use candle_core::quantized::QTensor;
use candle_core::{Device, Result, Tensor};
use std::ffi::CStr;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    Project,
    Accumulate,
    Route,
    Gate,
    Mix,
    Store,
    Observe,
    Attend,
    Grouped,
    Gather,
}

impl Kernel {
    pub const ALL: [Self; 10] = [
        Self::Project,
        Self::Accumulate,
        Self::Route,
        Self::Gate,
        Self::Mix,
        Self::Store,
        Self::Observe,
        Self::Attend,
        Self::Grouped,
        Self::Gather,
    ];

    pub fn name(self) -> &'static CStr {
        match self {
            Self::Project => c"project",
            Self::Accumulate => c"accumulate",
            Self::Route => c"route",
            Self::Gate => c"gate",
            Self::Mix => c"mix",
            Self::Store => c"store",
            Self::Observe => c"observe",
            Self::Attend => c"attend",
            Self::Grouped => c"grouped",
            Self::Gather => c"gather",
        }
    }

    /// Threads in a block.
    pub fn threads(self) -> u32 {
        if self == Self::Mix { 256 } else { 128 }
    }
}

/// One call of a kernel, as plain data.
#[derive(Clone, PartialEq, Eq)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    /// The kernel's one struct, in the first `words`.
    pub arguments: [u64; 42],
    pub words: usize,
}

/// An ordered stream of work on a device, shared with Candle's own operations there.
///
/// # Safety
///
/// An address must be that of the tensor's storage as the kernels see it. Work must run in the order given, and
/// storage that Candle frees must outlive the work given before.
pub unsafe trait Driver: Send {
    fn device(&self) -> &Device;

    /// Where the storage of a tensor on [`Self::device`] starts, whatever part of it the tensor views.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    fn blocks_address(&self, blocks: &QTensor) -> Result<u64>;

    /// # Safety
    ///
    /// `address` has room for `bytes`.
    unsafe fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Waits for the work given so far, and copies.
    ///
    /// # Safety
    ///
    /// `address` holds as many bytes.
    unsafe fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// # Safety
    ///
    /// All that each launch touches is allocated.
    unsafe fn launch(&mut self, launches: &[Launch]) -> Result<()>;

    /// Records launches without running them.
    fn record(&mut self, launches: &[Launch]) -> Result<Box<dyn Graph>>;
}

pub trait Graph: Send {
    /// # Safety
    ///
    /// As for [`Driver::launch`] of what was recorded.
    unsafe fn replay(&mut self) -> Result<()>;
}

/// A GPU, as its driver reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub name: String,
    pub total_bytes: u64,
    /// What is left by every process, this one's context included.
    pub free_bytes: u64,
}

/// Why a GPU cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unavailable {
    NotBuilt,
    /// With the driver's own error.
    Driver(String),
    Missing {
        count: usize,
    },
    /// Compute capabilities, times ten.
    TooOld {
        found: u32,
        needed: u32,
    },
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotBuilt => write!(
                f,
                "this build has no CUDA back end; build one with `cargo build --release --features cuda` (docs/cuda.md)"
            ),
            Self::Driver(cause) => write!(
                f,
                "the CUDA driver answers {cause}; it takes an NVIDIA GPU and its driver, which `nvidia-smi` should show"
            ),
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
