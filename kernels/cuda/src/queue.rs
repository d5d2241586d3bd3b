//! Launches that wait until a result is needed, so that a whole step can be replayed as one graph.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::{DType, Device, Error, Result, Tensor, bail};

use crate::{Driver, Graph, Kernel, Launch};

/// Shorter lists are launched directly: a graph would save little.
const FEWEST_IN_A_GRAPH: usize = 4;
/// Launches in all the lists that are remembered. Past this, the least recently run are forgotten.
const MOST_REMEMBERED: usize = 8192;
/// The most blocks on each axis of a grid.
const GRID_LIMITS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
/// For the kernels in which the last block to finish completes the work.
pub(crate) const COUNTERS: usize = 4096;
/// Room for 16 sequences in each of 190 layers. A longer list starts early.
const TABLE_WORDS: usize = 1 << 16;
/// In a block of most kernels.
pub(crate) const THREADS: usize = 128;
pub(crate) const WARPS: usize = THREADS / 32;
/// In a block of those that `cu/` declares with `WIDE_THREADS`.
pub(crate) const WIDE_THREADS: usize = 256;

/// What the kernels keep between two launches of one operation. Each is of f32, whatever is put in it.
pub struct Workspace {
    /// A product's inputs, rounded to 16 bits, and then a divisor for each row.
    pub rounded: Tensor,
    /// A feed-forward's or a delta rule's inner activations. Grouped experts' are here once they are rounded.
    pub inner: Tensor,
    /// Some of a matrix, or of a cache, in 16 bits.
    pub unpacked: Tensor,
    /// Attention over parts of a cache, before they are merged.
    pub partials: Tensor,
    /// The router's scores, and then each expert's list of choices.
    pub scores: Tensor,
    pub choices: Tensor,
    /// Each chosen expert's inner activations before they are rounded, and then its result.
    pub results: Tensor,
    /// A one for each column of the widest matrix. Nothing writes to it.
    pub ones: Tensor,
}

/// A list that has run, with its graph once it has come round again.
struct Seen {
    launches: Vec<Launch>,
    graph: Option<Box<dyn Graph>>,
}

/// Each method checks its tensors against all that its kernels will touch, and keeps them alive until they have run.
pub struct Queue {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) workspace: Arc<Workspace>,
    waiting: Vec<Launch>,
    held_tensors: Vec<Tensor>,
    held_weights: Vec<Arc<dyn Any + Send + Sync>>,
    seen: Vec<Seen>,
    /// All zero between launches.
    counters: Tensor,
    /// What changes from one step to the next, such as sequences and positions. Launches name only their place in it.
    table: Tensor,
    entries: Vec<u64>,
    /// Tiled attention takes the form for a long chunk even in a short one, so that a short check reaches it.
    pub takes_widest_tiles: bool,
}

impl Queue {
    /// What a queue allocates beside its workspace.
    pub const OWN_BYTES: usize = 4 * COUNTERS + 8 * TABLE_WORDS;

    pub fn new(driver: Arc<dyn Driver>, workspace: Workspace) -> Result<Self> {
        Ok(Self {
            counters: Tensor::zeros(COUNTERS, DType::U32, driver.device())?,
            table: Tensor::zeros(2 * TABLE_WORDS, DType::U32, driver.device())?,
            driver,
            workspace: Arc::new(workspace),
            waiting: Vec::new(),
            held_tensors: Vec::new(),
            held_weights: Vec::new(),
            seen: Vec::new(),
            entries: Vec::new(),
            takes_widest_tiles: false,
        })
    }

    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    pub fn device(&self) -> &Device {
        self.driver.device()
    }

    /// Starts what is waiting. Call it before Candle reads or writes a tensor that a launch touches.
    ///
    /// A list that has run before is replayed as a graph. Since it is the same to the last address, a graph is never
    /// run on memory that has since been freed.
    pub fn flush(&mut self) -> Result<()> {
        let result = self.send_table().and_then(|()| self.start());
        self.clear();
        result
    }

    /// As [`Self::flush`], for work that is too long to gain from a graph.
    pub fn flush_once(&mut self) -> Result<()> {
        let result = self.start_once();
        self.clear();
        result
    }

    /// The same, but all that is bound stays held, for an operation that has more to launch.
    pub(crate) fn start_once(&mut self) -> Result<()> {
        // SAFETY: each launch's tensors were checked and are held.
        let result = self.send_table().and_then(|()| unsafe { self.driver.launch(&self.waiting) });
        self.waiting.clear();
        self.entries.clear();
        result
    }

    /// Forgets what is waiting, as after an error in the middle of a step.
    pub fn clear(&mut self) {
        self.waiting.clear();
        self.entries.clear();
        self.held_tensors.clear();
        self.held_weights.clear();
    }

    fn send_table(&self) -> Result<()> {
        if self.entries.is_empty() {
            return Ok(());
        }
        let address = self.locate(&self.table, 8 * self.entries.len())?;
        // SAFETY: `locate` found room.
        unsafe { self.driver.write(address, bytemuck::cast_slice(&self.entries)) }
    }

    fn start(&mut self) -> Result<()> {
        if let Some(index) = self.seen.iter().rposition(|seen| seen.launches == self.waiting) {
            self.seen[index..].rotate_left(1);
            let graph = match &mut self.seen.last_mut().expect("it was just found").graph {
                Some(graph) => graph,
                none => none.insert(self.driver.record(&self.waiting)?),
            };
            // SAFETY: the graph is these very launches, whose tensors were checked and are held.
            return unsafe { graph.replay() };
        } else if self.waiting.is_empty() {
            return Ok(());
        } else if self.waiting.len() >= FEWEST_IN_A_GRAPH {
            while self.seen.iter().map(|seen| seen.launches.len()).sum::<usize>() > MOST_REMEMBERED {
                self.seen.remove(0);
            }
            self.seen.push(Seen { launches: self.waiting.clone(), graph: None });
        }
        // SAFETY: each launch's tensors were checked and are held.
        unsafe { self.driver.launch(&self.waiting) }
    }

    /// Copies `values` to the start of a tensor, after what is waiting.
    pub fn write<T: Pod>(&mut self, tensor: &Tensor, values: &[T]) -> Result<()> {
        self.flush()?;
        let address = self.locate(tensor, size_of_val(values))?;
        // SAFETY: `locate` found room.
        unsafe { self.driver.write(address, bytemuck::cast_slice(values)) }
    }

    /// Finishes what is waiting, and copies the start of a tensor.
    pub fn read(&mut self, tensor: &Tensor, values: &mut [f32]) -> Result<()> {
        self.flush()?;
        let address = self.locate(tensor, size_of_val(values))?;
        // SAFETY: `locate` found that many bytes.
        unsafe { self.driver.read(address, bytemuck::cast_slice_mut(values)) }
    }

    fn locate(&self, tensor: &Tensor, bytes: usize) -> Result<u64> {
        locate(&*self.driver, tensor, bytes)
    }

    /// The address of a tensor that has at least the product of `factors` in bytes, and is aligned for any load.
    pub(crate) fn bind(&mut self, tensor: &Tensor, factors: &[usize]) -> Result<u64> {
        let address = self.locate(tensor, factors.iter().fold(1, |bytes, &factor| factor.saturating_mul(bytes)))?;
        if !address.is_multiple_of(16) {
            bail!("a kernel's tensors must start on 16 bytes");
        }
        self.held_tensors.push(tensor.clone());
        Ok(address)
    }

    /// The same for one of the workspace's buffers.
    pub(crate) fn bind_own(&mut self, buffer: fn(&Workspace) -> &Tensor, factors: &[usize]) -> Result<u64> {
        self.bind(buffer(&self.workspace.clone()), factors)
    }

    pub(crate) fn hold(&mut self, weights: Arc<dyn Any + Send + Sync>) {
        self.held_weights.push(weights);
    }

    pub(crate) fn counters(&self, count: usize) -> Result<u64> {
        self.locate(&self.counters, 4 * count)
    }

    /// Where the entries will be for the launches that are pushed from now until the queue next starts.
    pub(crate) fn enter<T: Pod>(&mut self, entries: &[T]) -> Result<u64> {
        let words: &[u64] = bytemuck::cast_slice(entries);
        if self.entries.len() + words.len() > TABLE_WORDS {
            self.start_once()?;
        }
        let start = self.entries.len();
        let address = self.locate(&self.table, 8 * (start + words.len()))?;
        self.entries.extend(words);
        Ok(address + 8 * start as u64)
    }

    /// For a kernel with blocks of [`THREADS`].
    pub(crate) fn push<T: Pod>(&mut self, kernel: Kernel, grid: [usize; 3], arguments: T) -> Result<()> {
        self.push_launch(Launch::new(kernel, grid, THREADS, arguments)?);
        Ok(())
    }

    pub(crate) fn push_launch(&mut self, launch: Launch) {
        self.waiting.push(launch);
    }
}

impl Launch {
    pub(crate) fn new<T: Pod>(kernel: Kernel, grid: [usize; 3], threads: usize, arguments: T) -> Result<Self> {
        if grid.iter().zip(GRID_LIMITS).any(|(blocks, most)| !(1..=most).contains(blocks)) {
            bail!("a grid of {grid:?} blocks is outside CUDA's limits");
        }
        let grid = grid.map(|blocks| blocks as u32);
        let words = size_of::<T>() / 8;
        let mut launch = Self { kernel, grid, threads: threads as u32, shared_bytes: 0, arguments: [0; _], words };
        bytemuck::cast_slice_mut(&mut launch.arguments[..words]).copy_from_slice(bytemuck::bytes_of(&arguments));
        Ok(launch)
    }
}

/// The address of a tensor that has at least so many bytes.
pub(crate) fn locate(driver: &dyn Driver, tensor: &Tensor, bytes: usize) -> Result<u64> {
    let size = tensor.dtype().size_in_bytes();
    if !tensor.device().same_device(driver.device()) || !tensor.is_contiguous() {
        bail!("a kernel's tensors must be contiguous and on its own device");
    } else if tensor.elem_count() * size < bytes {
        bail!("a kernel needs {bytes} bytes of a {:?} tensor of shape {:?}", tensor.dtype(), tensor.dims());
    }
    Ok(driver.address(tensor)? + (tensor.layout().start_offset() * size) as u64)
}

/// A size as the kernels take it, small enough that they can double it.
pub(crate) fn word(size: usize) -> Result<u32> {
    i32::try_from(size).map(|size| size as u32).map_err(|_| Error::Msg(format!("{size} is too large for a kernel")))
}
