//! What runs the kernels.

use std::ffi::CStr;
use std::ops::Range;
use std::time::Duration;

use candle_core::{Device, Result, Tensor};

/// Beyond what a kernel declares. Every card from compute capability 8.0 on gives a block 99 KiB or more.
pub const MOST_LAUNCH_SHARED_BYTES: u32 = 72 << 10;

macro_rules! kernels {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kernel { $($variant),* }

        impl Kernel {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static CStr {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

kernels! {
    Unpack = c"unpack",
    Project = c"project",
    ProjectFew = c"project_few",
    Accumulate = c"accumulate",
    AccumulateFew = c"accumulate_few",
    Gate = c"gate",
    GateFew = c"gate_few",
    RoundInputs = c"round_inputs",
    Rescale = c"rescale",
    Batch = c"batch",
    Choose = c"choose",
    TakeChoices = c"take_choices",
    Mix = c"mix",
    SortChoices = c"sort_choices",
    Grouped = c"grouped",
    Gather = c"gather",
    Store = c"store",
    Spread = c"spread",
    Observe = c"observe",
    ShiftBlocks = c"shift_blocks",
    Attend = c"attend",
    AttendChosen = c"attend_chosen",
    AttendTiles = c"attend_tiles",
    Convolve = c"convolve",
    Delta = c"delta",
    NormRuns = c"norm_runs",
    Elementwise = c"elementwise",
}

/// One call of a kernel, as plain data.
#[derive(Clone, PartialEq, Eq)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    /// In a block.
    pub threads: u32,
    /// Beyond what the kernel declares.
    pub shared_bytes: u32,
    /// The kernel's one struct, in the first `words`.
    pub arguments: [u64; 32],
    pub words: usize,
}

/// `out[token][row]` is set to, or gains, the product of `weights[row]` and `inputs[token]`. Those two are f16 or
/// bf16, with no gaps between rows; sums and `out` are f32.
#[derive(Clone, Copy, Debug)]
pub struct Multiplication {
    pub weights: u64,
    pub inputs: u64,
    pub out: u64,
    pub rows: u32,
    pub columns: u32,
    pub tokens: u32,
    /// From one token's results to the next's.
    pub out_stride: u32,
    pub is_bf16: bool,
    pub adds: bool,
}

/// A copy from main memory to a device.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: usize,
    pub to: u64,
    pub bytes: usize,
}

/// An ordered stream of work on a device, shared with Candle's own operations there.
///
/// # Safety
///
/// An address must be that of the tensor's storage as the kernels see it. Work must run in the order given, and
/// storage that Candle frees must outlive the work given before.
pub unsafe trait Driver: Send + Sync {
    fn device(&self) -> &Device;

    /// The shared memory of one multiprocessor, which its blocks divide among them.
    fn shared_bytes(&self) -> usize;

    /// Where the storage of a tensor on [`Self::device`] starts, whatever part of it the tensor views.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// # Safety
    ///
    /// `address` has room for `bytes`.
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Waits for the work given so far, and copies.
    ///
    /// # Safety
    ///
    /// `address` holds as many bytes.
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// # Safety
    ///
    /// All that each launch touches is allocated.
    unsafe fn launch(&self, launches: &[Launch]) -> Result<()>;

    /// # Safety
    ///
    /// All three matrices are allocated.
    unsafe fn multiply(&self, multiplication: Multiplication) -> Result<()>;

    /// Starts copies that come after the work given so far, and that go on beside later work.
    ///
    /// # Safety
    ///
    /// Both ends of each stay allocated until [`Self::finish`] has returned.
    unsafe fn start_transfers(&self, transfers: &[Transfer]) -> Result<()>;

    /// Puts all work that is given from now on after those copies.
    fn await_transfers(&self) -> Result<()>;

    /// Waits for the work and the copies given so far.
    fn finish(&self) -> Result<()>;

    /// Locks whole pages of main memory, which the device then reads at the bus's full speed. Returns whether it could.
    ///
    /// # Safety
    ///
    /// They stay mapped until [`Self::unpin`], and no copy has only some of its bytes among them.
    unsafe fn pin(&self, pages: Range<usize>) -> bool;

    /// # Safety
    ///
    /// Pinned pages begin at `start`, and no copy from them is under way.
    unsafe fn unpin(&self, start: usize);

    /// How long the device takes over what `work` gives it.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;

    /// Records launches without running them.
    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Graph>>;

    /// Gives the system back the memory that Candle has freed.
    fn trim(&self) -> Result<()>;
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
