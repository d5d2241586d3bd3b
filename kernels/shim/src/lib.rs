//! A [`Driver`] that runs the CUDA kernels' own source on tensors in main memory. It is for tests: the kernels write
//! behind Candle's locks, so a tensor that they use must stay on one thread.

#![allow(unsafe_code)]

use candle_core::quantized::QTensor;
use candle_core::{CpuStorage, Device, Result, Storage, Tensor, bail};
use half::{bf16, f16};
use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};
use tare_cuda::{Driver, Graph, Kernel, Launch};

unsafe extern "C" {
    fn tare_shim_launch(
        name: *const c_char,
        grid: *const u32,
        threads: u32,
        arguments: *const u64,
        bytes: usize,
    ) -> *const c_char;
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
        let (broken, _alone) = (self.state().broken_kernel, RUNNING.lock());
        for Launch { kernel, grid, arguments, words } in launches.iter().filter(|launch| Some(launch.kernel) != broken)
        {
            let name = kernel.name().as_ptr();
            // SAFETY: the caller's promise, and the lock is held.
            let fault =
                unsafe { tare_shim_launch(name, grid.as_ptr(), kernel.threads(), arguments.as_ptr(), 8 * words) };
            if !fault.is_null() {
                // SAFETY: a fault is a string literal.
                bail!("{kernel:?}: {:?}", unsafe { CStr::from_ptr(fault) });
            }
        }
        Ok(())
    }
}

// SAFETY: addresses are those of the tensors' vectors, and all work is finished before a call returns.
unsafe impl Driver for Shim {
    fn device(&self) -> &Device {
        &Device::Cpu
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

    fn blocks_address(&self, blocks: &QTensor) -> Result<u64> {
        let Cow::Borrowed(bytes) = blocks.data()? else { bail!("the blocks are not in main memory") };
        Ok(bytes.as_ptr() as u64)
    }

    unsafe fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        if let Some(message) = self.state().failure {
            bail!("{message}");
        }
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        Ok(())
    }

    unsafe fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn launch(&mut self, launches: &[Launch]) -> Result<()> {
        self.state().launches += launches.len();
        // SAFETY: the caller's promise.
        unsafe { self.run(launches) }
    }

    fn record(&mut self, launches: &[Launch]) -> Result<Box<dyn Graph>> {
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
