//! The [`Driver`] of a real GPU.

use crate::{Card, Driver, Graph, Kernel, Launch, Unavailable};
use candle_core::cuda_backend::cudarc::driver::{CudaContext, CudaStream, DevicePtr, DriverError, result, sys};
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::quantized::QTensor;
use candle_core::{Device, Result, Storage, Tensor, bail};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

const PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx")), "\0");
const OLDEST_CAPABILITY: u32 = match u32::from_str_radix(env!("TARE_OLDEST_CAPABILITY"), 10) {
    Ok(capability) => capability,
    Err(_) => panic!("the build script writes a number"),
};

/// Each GPU's primary context, held from first use: the driver takes a good part of a second to make one.
static CONTEXTS: Mutex<Vec<Arc<CudaContext>>> = Mutex::new(Vec::new());

impl From<DriverError> for Unavailable {
    fn from(error: DriverError) -> Self {
        Self::Driver(format!("{:?}", error.0))
    }
}

fn context(ordinal: usize) -> std::result::Result<Arc<CudaContext>, Unavailable> {
    let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(context) = contexts.iter().find(|context| context.ordinal() == ordinal) {
        return Ok(context.clone());
    }
    let count = CudaContext::device_count()? as usize;
    if ordinal >= count {
        return Err(Unavailable::Missing { count });
    }
    let context = CudaContext::new(ordinal)?;
    let (major, minor) = context.compute_capability()?;
    let found = (10 * major + minor) as u32;
    if found < OLDEST_CAPABILITY {
        return Err(Unavailable::TooOld { found, needed: OLDEST_CAPABILITY });
    }
    contexts.push(context.clone());
    Ok(context)
}

/// The GPU's name, and its memory as of now.
pub fn card(ordinal: usize) -> std::result::Result<Card, Unavailable> {
    let context = context(ordinal)?;
    let (free, total) = context.mem_get_info()?;
    Ok(Card { name: context.name()?, total_bytes: total as u64, free_bytes: free as u64 })
}

/// A new stream on the GPU, with a Candle device of its own.
pub fn open(ordinal: usize) -> std::result::Result<Box<dyn Driver>, Unavailable> {
    keep_freed_memory(&*context(ordinal)?);
    let failed = |error: candle_core::Error| Unavailable::Driver(error.to_string());
    let device = Device::new_cuda_with_stream(ordinal).map_err(failed)?;
    let cuda = device.as_cuda_device().map_err(failed)?;
    // SAFETY: this device's tensors are only ever used on its one stream, so no event is needed to order their uses.
    unsafe { cuda.disable_event_tracking() };
    let stream = cuda.cuda_stream();
    Ok(Box::new(Gpu { recorder: stream.context().new_stream()?, stream, device, module: None }))
}

/// By default the pool behind Candle's allocations gives memory back at every wait, and prefill then maps it again.
/// A driver without pools refuses, and loses nothing.
fn keep_freed_memory(context: &CudaContext) {
    let (mut pool, mut threshold) = (null_mut(), u64::MAX);
    // SAFETY: the device is live, both pointers are to locals, and this attribute is a 64-bit integer.
    unsafe {
        if sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result().is_ok() {
            let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            let _ = sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast());
        }
    }
}

struct Gpu {
    device: Device,
    stream: Arc<CudaStream>,
    /// Graphs are captured here, where nothing else is ever queued, so no allocation, copy or wait on `stream` can
    /// fall inside a capture.
    recorder: Arc<CudaStream>,
    /// Loaded at the first launch, so that the portable path does not depend on it.
    module: Option<Arc<Module>>,
}

struct Module {
    handle: sys::CUmodule,
    functions: Vec<sys::CUfunction>,
    stream: Arc<CudaStream>,
}

// SAFETY: a module and its functions belong to a context, not to a thread, and every use binds that context first.
unsafe impl Send for Module {}
// SAFETY: as above, and the handles never change.
unsafe impl Sync for Module {}

impl Module {
    fn load(stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the image is PTX text that ends in a zero.
        let handle = unsafe { result::module::load_data(PTX.as_ptr().cast()) }.w()?;
        let mut module = Self { handle, functions: Vec::new(), stream: stream.clone() };
        for kernel in Kernel::ALL {
            // SAFETY: the module has just been loaded.
            module.functions.push(unsafe { result::module::get_function(handle, kernel.name().into()) }.w()?);
        }
        Ok(module)
    }

    /// # Safety
    ///
    /// Unless `stream` is capturing, all that each launch touches is allocated.
    unsafe fn launch(&self, launches: &[Launch], stream: &CudaStream) -> Result<()> {
        launches.iter().try_for_each(|launch| {
            let (function, block) = (self.functions[launch.kernel as usize], (launch.kernel.threads(), 1, 1));
            let arguments = &mut [launch.arguments.as_ptr().cast_mut().cast()];
            // SAFETY: every kernel takes one struct, which the driver copies before it returns. The rest is the
            // caller's promise.
            unsafe { result::launch_kernel(function, launch.grid.into(), block, 0, stream.cu_stream(), arguments) }.w()
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.stream.context().bind_to_thread().and_then(|()| self.stream.synchronize()).is_ok() {
            // SAFETY: none of its kernels is running, and each graph that holds one also holds this module.
            let _ = unsafe { result::module::unload(self.handle) };
        }
    }
}

impl Gpu {
    fn bind(&self) -> Result<()> {
        self.stream.context().bind_to_thread().w()
    }

    fn module(&mut self) -> Result<Arc<Module>> {
        self.bind()?;
        match &self.module {
            Some(module) => Ok(module.clone()),
            None => Ok(self.module.insert(Arc::new(Module::load(&self.stream)?)).clone()),
        }
    }
}

// SAFETY: addresses are cudarc's own. Everything goes on the stream that Candle allocates, computes and frees on.
unsafe impl Driver for Gpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, _) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("the tensor is not on a GPU") };
        Ok(match &storage.slice {
            CudaStorageSlice::U8(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::U32(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::F16(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::BF16(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::F32(slice) => slice.device_ptr(&self.stream).0,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        })
    }

    fn blocks_address(&self, blocks: &QTensor) -> Result<u64> {
        Ok(blocks.device_ptr()? as u64)
    }

    unsafe fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the address. The driver stages pageable memory before it returns.
        unsafe { result::memcpy_htod_async(address, bytes, self.stream.cu_stream()) }.w()
    }

    unsafe fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the address, and `bytes` is borrowed until the copy is over.
        unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.cu_stream()) }.w()?;
        self.stream.synchronize().w()
    }

    unsafe fn launch(&mut self, launches: &[Launch]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.module()?.launch(launches, &self.stream) }
    }

    fn record(&mut self, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        let module = self.module()?;
        // In this mode, what other threads do meanwhile cannot spoil the capture.
        self.recorder.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        // SAFETY: the stream is capturing, so nothing runs.
        let captured = unsafe { module.launch(launches, &self.recorder) };
        // SAFETY: this thread began the capture, which has to be ended even if a launch failed.
        let graph = unsafe { result::stream::end_capture(self.recorder.cu_stream()) }.w()?;
        let mut handle = null_mut();
        let instantiated = captured.and_then(|()| {
            // SAFETY: the graph is live and `handle` is a local.
            unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0) }.result().w()
        });
        // SAFETY: an executable graph is a copy, and does not need this one.
        let _ = unsafe { result::graph::destroy(graph) };
        instantiated?;
        Ok(Box::new(Recorded { handle, module }))
    }
}

struct Recorded {
    handle: sys::CUgraphExec,
    module: Arc<Module>,
}

// SAFETY: a graph may be used from any thread, one at a time, which `&mut self` ensures.
unsafe impl Send for Recorded {}

impl Graph for Recorded {
    unsafe fn replay(&mut self) -> Result<()> {
        let stream = &self.module.stream;
        stream.context().bind_to_thread().w()?;
        // SAFETY: the graph and its module are live. The rest is the caller's promise.
        unsafe { result::graph::launch(self.handle, stream.cu_stream()) }.w()
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if self.module.stream.context().bind_to_thread().is_ok() {
            // SAFETY: the handle is not used again, and the driver lets a running launch finish.
            let _ = unsafe { result::graph::exec_destroy(self.handle) };
        }
    }
}
