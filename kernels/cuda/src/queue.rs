//! Launches that wait until a result is needed, so that a whole step can be replayed as one graph.

use crate::{Driver, Graph, Kernel, Launch, Matrix};
use bytemuck::Pod;
use candle_core::{DType, Device, Error, Result, Tensor, bail};

/// Shorter lists are launched directly: a graph would save little.
const FEWEST_IN_A_GRAPH: usize = 4;
/// Launches in all the lists that are remembered. Past this, the oldest are forgotten.
const MOST_REMEMBERED: usize = 8192;
/// The most blocks on each axis of a grid.
const GRID_LIMITS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
/// For the kernels in which the last block to finish completes the work.
pub(crate) const COUNTERS: usize = 4096;

/// A list that has run, with its graph once it has come round again.
type Seen = (Vec<Launch>, Option<Box<dyn Graph>>);

/// Each method checks its tensors against all that its kernel will touch, and keeps them alive until it has run.
pub struct Queue {
    pub(crate) driver: Box<dyn Driver>,
    waiting: Vec<Launch>,
    pub(crate) held: Vec<Matrix>,
    pub(crate) held_tables: Vec<std::sync::Arc<crate::Experts>>,
    seen: Vec<Seen>,
    /// All zero between launches.
    counters: Tensor,
}

impl Queue {
    pub fn new(driver: Box<dyn Driver>) -> Result<Self> {
        let counters = Tensor::zeros(COUNTERS, DType::U32, driver.device())?;
        Ok(Self { driver, waiting: Vec::new(), held: Vec::new(), held_tables: Vec::new(), seen: Vec::new(), counters })
    }

    pub fn device(&self) -> &Device {
        self.driver.device()
    }

    /// Starts what is waiting. Call it before Candle reads or writes a tensor that a launch touches.
    ///
    /// A list that has run before is replayed as a graph. Since it is the same to the last address, a graph is never
    /// run on memory that has since been freed.
    pub fn flush(&mut self) -> Result<()> {
        let result = self.start();
        self.clear();
        result
    }

    /// As [`Self::flush`], for work that is too long to gain from a graph.
    pub fn flush_once(&mut self) -> Result<()> {
        // SAFETY: each launch's tensors were checked and are held.
        let result = unsafe { self.driver.launch(&self.waiting) };
        self.clear();
        result
    }

    fn clear(&mut self) {
        self.waiting.clear();
        self.held.clear();
        self.held_tables.clear();
    }

    fn start(&mut self) -> Result<()> {
        if let Some((_, graph)) = self.seen.iter_mut().rev().find(|(list, _)| *list == self.waiting) {
            let graph = match graph {
                Some(graph) => graph,
                None => graph.insert(self.driver.record(&self.waiting)?),
            };
            // SAFETY: the graph is these very launches, whose tensors were checked and are held.
            return unsafe { graph.replay() };
        } else if self.waiting.is_empty() {
            return Ok(());
        } else if self.waiting.len() >= FEWEST_IN_A_GRAPH {
            while self.seen.iter().map(|(list, _)| list.len()).sum::<usize>() > MOST_REMEMBERED {
                self.seen.remove(0);
            }
            self.seen.push((self.waiting.clone(), None));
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
        let size = tensor.dtype().size_in_bytes();
        if !tensor.device().same_device(self.device()) || !tensor.is_contiguous() {
            bail!("a kernel's tensors must be contiguous and on its own device");
        } else if tensor.elem_count() * size < bytes {
            bail!("a kernel needs {bytes} bytes of a {:?} tensor of shape {:?}", tensor.dtype(), tensor.dims());
        }
        Ok(self.driver.address(tensor)? + (tensor.layout().start_offset() * size) as u64)
    }

    /// The address of a tensor that has at least the product of `factors` in bytes, and is aligned for any load.
    pub(crate) fn bind(&mut self, tensor: &Tensor, factors: &[usize]) -> Result<u64> {
        let address = self.locate(tensor, factors.iter().fold(1, |bytes, &factor| factor.saturating_mul(bytes)))?;
        if !address.is_multiple_of(16) {
            bail!("a kernel's tensors must start on 16 bytes");
        }
        self.held.push(Matrix::Floats(tensor.clone()));
        Ok(address)
    }

    pub(crate) fn counters(&mut self, count: usize) -> Result<u64> {
        self.locate(&self.counters, 4 * count)
    }

    pub(crate) fn push<T: Pod>(&mut self, kernel: Kernel, grid: [usize; 3], arguments: T) -> Result<()> {
        if grid.iter().zip(GRID_LIMITS).any(|(blocks, most)| !(1..=most).contains(blocks)) {
            bail!("a grid of {grid:?} blocks is outside CUDA's limits");
        }
        let mut launch = Launch { kernel, grid: grid.map(|n| n as u32), arguments: [0; _], words: size_of::<T>() / 8 };
        bytemuck::cast_slice_mut(&mut launch.arguments[..launch.words]).copy_from_slice(bytemuck::bytes_of(&arguments));
        self.waiting.push(launch);
        Ok(())
    }
}

/// A size as the kernels take it, small enough that they can double it.
pub(crate) fn word(size: usize) -> Result<u32> {
    i32::try_from(size).map(|size| size as u32).map_err(|_| Error::Msg(format!("{size} is too large for a kernel")))
}
