//! A [`Driver`] that runs the CUDA kernels' own source on tensors in main memory. It is for tests: the kernels write
//! behind Candle's locks, so a tensor that they use must stay on one thread.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use candle_core::{CpuStorage, Device, Result, Storage, Tensor, bail};
use half::{bf16, f16};
use tare_cuda::{Driver, Graph, Kernel, Launch, MOST_LAUNCH_SHARED_BYTES, Multiplication, Transfer};

#[repr(C)]
struct Request {
    name: *const c_char,
    arguments: *const u64,
    argument_bytes: usize,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    seed: u32,
    removed_barrier: u32,
    removed_wait: u32,
}

unsafe extern "C" {
    fn tare_shim_launch(request: &Request) -> *const c_char;
    fn tare_shim_argument_bytes(name: *const c_char) -> usize;
}

/// The size of a kernel's one struct, as its source declares it.
pub fn argument_bytes(kernel: Kernel) -> usize {
    // SAFETY: the name is a string literal.
    unsafe { tare_shim_argument_bytes(kernel.name().as_ptr()) }
}

#[unsafe(no_mangle)]
extern "C" fn tare_shim_from_f16(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32()
}

#[unsafe(no_mangle)]
extern "C" fn tare_shim_to_f16(value: f32) -> u16 {
    f16::from_f32(value).to_bits()
}

#[unsafe(no_mangle)]
extern "C" fn tare_shim_to_bf16(value: f32) -> u16 {
    bf16::from_f32(value).to_bits()
}

/// The shim's fibers and shared memory serve one launch at a time.
static RUNNING: Mutex<()> = Mutex::new(());

/// What a shim has done, and how it is to misbehave.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// Outside any graph.
    pub launches: usize,
    pub recordings: usize,
    pub replays: usize,
    /// Calls that stand for cuBLAS's.
    pub multiplications: usize,
    /// The most shared memory that any launch has asked for.
    pub most_shared_bytes: u32,
    /// Copies beside the work: how many have been started, and those that have not been waited for.
    pub transfers: usize,
    pub unfinished: Vec<Transfer>,
    pub pinned: Vec<Range<usize>>,
    /// A multiprocessor's shared memory, if not an A100's.
    pub shared_bytes: Option<usize>,
    /// What any work seems to take.
    pub time: Duration,
    /// Of the order in which the next launch's blocks and threads run.
    pub seed: u32,
    /// Each thread of this kernel runs on past its barrier of this number, counting from 1.
    pub removed_barrier: Option<(Kernel, u32)>,
    /// The same for its waits for copies.
    pub removed_wait: Option<(Kernel, u32)>,
    /// Work does not wait for the copies beside it.
    pub outruns_transfers: bool,
    /// cuBLAS does nothing.
    pub broken_products: bool,
    /// This kernel does nothing.
    pub broken_kernel: Option<Kernel>,
    /// A graph does nothing.
    pub broken_graphs: bool,
    /// Every copy to the device fails with this message.
    pub failure: Option<&'static str>,
}

/// Clones share one [`State`].
#[derive(Clone, Default)]
pub struct Shim(Arc<Mutex<State>>);

impl Shim {
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.lock().expect("a test has already failed")
    }

    /// # Safety
    ///
    /// All that each launch touches is allocated.
    unsafe fn run(&self, launches: &[Launch]) -> Result<()> {
        let _alone = RUNNING.lock();
        let mut state = self.state();
        let broken = state.broken_kernel;
        for launch in launches.iter().filter(|launch| Some(launch.kernel) != broken) {
            let kernel = launch.kernel;
            // The driver allows any other kernel 48 KiB, with what it declares.
            if launch.shared_bytes > if kernel == Kernel::AttendTiles { MOST_LAUNCH_SHARED_BYTES } else { 0 } {
                bail!("{kernel:?}: {} bytes of shared memory were not asked for at load", launch.shared_bytes);
            }
            state.seed += 1;
            state.most_shared_bytes = state.most_shared_bytes.max(launch.shared_bytes);
            let request = Request {
                name: kernel.name().as_ptr(),
                arguments: launch.arguments.as_ptr(),
                argument_bytes: 8 * launch.words,
                grid: launch.grid,
                threads: launch.threads,
                shared_bytes: launch.shared_bytes,
                seed: state.seed,
                removed_barrier: state.removed_barrier.filter(|it| it.0 == kernel).map_or(0, |it| it.1),
                removed_wait: state.removed_wait.filter(|it| it.0 == kernel).map_or(0, |it| it.1),
            };
            // SAFETY: the caller's promise, and the lock is held.
            let fault = unsafe { tare_shim_launch(&request) };
            if !fault.is_null() {
                // SAFETY: a fault is a string literal.
                bail!("{kernel:?}: {:?}", unsafe { CStr::from_ptr(fault) });
            }
        }
        Ok(())
    }
}

// SAFETY: addresses are those of the tensors' vectors, and all work but transfers is finished before a call returns.
unsafe impl Driver for Shim {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn shared_bytes(&self) -> usize {
        self.state().shared_bytes.unwrap_or(164 << 10)
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        Ok(match &*tensor.storage_and_layout().0 {
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as u64,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        })
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        if let Some(message) = self.state().failure {
            bail!("{message}");
        }
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn launch(&self, launches: &[Launch]) -> Result<()> {
        self.state().launches += launches.len();
        // SAFETY: the caller's promise.
        unsafe { self.run(launches) }
    }

    unsafe fn multiply(&self, product: Multiplication) -> Result<()> {
        let mut state = self.state();
        state.multiplications += 1;
        let [rows, columns, tokens, out_stride] =
            [product.rows, product.columns, product.tokens, product.out_stride].map(|size| size as usize);
        let widen =
            |&bits: &u16| if product.is_bf16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() };
        // SAFETY: the caller's promise.
        let widened = |address: u64, rows: usize| unsafe {
            Vec::from_iter(std::slice::from_raw_parts(address as *const u16, rows * columns).iter().map(widen))
        };
        let weights = widened(product.weights, if state.broken_products { 0 } else { rows });
        for (token, input) in widened(product.inputs, tokens).chunks(columns).enumerate() {
            // SAFETY: the caller's promise.
            let out =
                unsafe { std::slice::from_raw_parts_mut((product.out as *mut f32).add(token * out_stride), rows) };
            for (out, row) in out.iter_mut().zip(weights.chunks(columns)) {
                *out = row.iter().zip(input).map(|(a, b)| a * b).sum::<f32>() + if product.adds { *out } else { 0.0 };
            }
        }
        Ok(())
    }

    /// Each spoils its place at once, and lands only when it is waited for.
    unsafe fn start_transfers(&self, transfers: &[Transfer]) -> Result<()> {
        for transfer in transfers {
            // SAFETY: the caller's promise.
            unsafe { (transfer.to as *mut u8).write_bytes(0xff, transfer.bytes) };
        }
        let mut state = self.state();
        state.transfers += transfers.len();
        state.unfinished.extend(transfers);
        Ok(())
    }

    fn await_transfers(&self) -> Result<()> {
        let outruns = self.state().outruns_transfers;
        if outruns { Ok(()) } else { self.finish() }
    }

    fn finish(&self) -> Result<()> {
        for Transfer { from, to, bytes } in self.state().unfinished.drain(..) {
            // SAFETY: whoever started it keeps both ends until now.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) };
        }
        Ok(())
    }

    unsafe fn pin(&self, pages: Range<usize>) -> bool {
        self.state().pinned.push(pages);
        true
    }

    unsafe fn unpin(&self, start: usize) {
        self.state().pinned.retain(|pages| pages.start != start);
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        work()?;
        self.finish()?;
        Ok(self.state().time)
    }

    fn trim(&self) -> Result<()> {
        Ok(())
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        self.state().recordings += 1;
        Ok(Box::new(Recorded(self.clone(), launches.to_vec())))
    }
}

/// Like a CUDA graph, it keeps the arguments that it was recorded with.
struct Recorded(Shim, Vec<Launch>);

impl Graph for Recorded {
    unsafe fn replay(&mut self) -> Result<()> {
        self.0.state().replays += 1;
        let broken = self.0.state().broken_graphs;
        // SAFETY: the caller's promise.
        unsafe { self.0.run(if broken { &[] } else { &self.1 }) }
    }
}
