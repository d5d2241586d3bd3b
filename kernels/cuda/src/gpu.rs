//! The [`Driver`] of a real GPU.

use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use candle_core::cuda_backend::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda_backend::cudarc::driver::{CudaContext, CudaStream, DevicePtr, DriverError, result, sys};
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Device, Result, Storage, Tensor, bail};

use crate::{Card, Driver, Graph, Kernel, Launch, MOST_LAUNCH_SHARED_BYTES, Multiplication, Transfer, Unavailable};

/// The driver reads the image's header as words.
#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));
/// From this major compute capability on, a launch can start before the one that it follows has ended.
const FIRST_TO_OVERLAP: i32 = 9;
const OLDEST_CAPABILITY: u32 = match u32::from_str_radix(env!("TARE_OLDEST_CAPABILITY"), 10) {
    Ok(capability) => capability,
    Err(_) => panic!("the build script writes a number"),
};

/// Each GPU's primary context, held from first use: the driver takes a good part of a second to make one.
static CONTEXTS: Mutex<Vec<Arc<CudaContext>>> = Mutex::new(Vec::new());

impl From<DriverError> for Unavailable {
    fn from(error: DriverError) -> Self {
        match error.0 {
            sys::CUresult::CUDA_ERROR_NO_DEVICE => Self::Missing { count: 0 },
            other => Self::Driver(format!("{other:?}")),
        }
    }
}

/// The latest CUDA that the driver supports. It answers before it is initialised.
fn driver_version() -> std::result::Result<u32, DriverError> {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map(|()| version as u32)
}

fn context(ordinal: usize) -> std::result::Result<Arc<CudaContext>, Unavailable> {
    let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(context) = contexts.iter().find(|context| context.ordinal() == ordinal) {
        return Ok(context.clone());
    }
    Unavailable::check_driver(driver_version()?, sys::CUDA_VERSION)?;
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

/// As [`card`], while the kernels are loaded and cuBLAS has run, so that all that those take is no longer free.
pub fn card_at_work(ordinal: usize) -> std::result::Result<Card, Unavailable> {
    let driver = open(ordinal)?;
    // What fails here fails again at load, where there is another path to fall back on.
    let _ = exercise(&*driver);
    card(ordinal)
}

fn exercise(driver: &dyn Driver) -> Result<()> {
    const SIDE: u32 = 64;
    let zeros = |dtype| Tensor::zeros((SIDE * SIDE) as usize, dtype, driver.device());
    let halves = zeros(DType::F16)?;
    let out = zeros(DType::F32)?;
    let product = Multiplication {
        weights: driver.address(&halves)?,
        inputs: driver.address(&halves)?,
        out: driver.address(&out)?,
        rows: SIDE,
        columns: SIDE,
        tokens: SIDE,
        out_stride: SIDE,
        is_bf16: false,
        adds: false,
    };
    // SAFETY: there is no launch, which only loads the kernels, and all three matrices have the sizes that are given.
    unsafe { driver.launch(&[]).and_then(|()| driver.multiply(product)) }?;
    drop((halves, out));
    driver.trim()
}

/// A new stream on the GPU, with a Candle device of its own.
pub fn open(ordinal: usize) -> std::result::Result<Box<dyn Driver>, Unavailable> {
    keep_freed_memory(&*context(ordinal)?)?;
    let failed = |error: candle_core::Error| Unavailable::Driver(error.to_string());
    let device = Device::new_cuda_with_stream(ordinal).map_err(failed)?;
    let cuda = device.as_cuda_device().map_err(failed)?;
    // SAFETY: this device's tensors are only ever used on its one stream, so no event is needed to order their uses.
    unsafe { cuda.disable_event_tracking() };
    let stream = cuda.cuda_stream();
    let context = stream.context();
    let shared_bytes = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
    Ok(Box::new(Gpu {
        blas: cuda.cublas_handle(),
        recorder: Mutex::new(context.new_stream()?),
        transfers: context.new_stream()?,
        shared_bytes: context.attribute(shared_bytes)? as usize,
        module: Mutex::default(),
        stream,
        device,
    }))
}

/// The pool behind Candle's allocations. A driver may have none.
fn pool(context: &CudaContext) -> Option<sys::CUmemoryPool> {
    let mut pool = null_mut();
    // SAFETY: the device is live, and the pointer is to a local.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()) }.result().ok().map(|()| pool)
}

/// By default the pool gives memory back at every wait, and the portable path then maps it again.
fn keep_freed_memory(context: &CudaContext) -> std::result::Result<(), DriverError> {
    let Some(pool) = pool(context) else { return Ok(()) };
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut threshold = u64::MAX;
    // SAFETY: the pool is live, and this attribute is a 64-bit integer.
    unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()) }.result()
}

struct Gpu {
    device: Device,
    stream: Arc<CudaStream>,
    /// Graphs are captured here, where nothing else is ever queued, so no allocation, copy or wait on `stream` can
    /// fall inside a capture.
    recorder: Mutex<Arc<CudaStream>>,
    /// For copies that go on beside the work on `stream`.
    transfers: Arc<CudaStream>,
    shared_bytes: usize,
    /// Candle's own handle, which works on `stream`.
    blas: Arc<CudaBlas>,
    /// Loaded at the first launch, so that the portable path on float weights does not depend on it.
    module: Mutex<Option<Arc<Module>>>,
}

struct Module {
    handle: sys::CUmodule,
    functions: Vec<sys::CUfunction>,
    overlaps: bool,
    stream: Arc<CudaStream>,
}

// SAFETY: a module and its functions belong to a context, not to a thread, and every use binds that context first.
unsafe impl Send for Module {}
// SAFETY: as above, and the handles never change.
unsafe impl Sync for Module {}

impl Module {
    fn load(stream: &Arc<CudaStream>) -> Result<Self> {
        let overlaps = stream.context().compute_capability().w()?.0 >= FIRST_TO_OVERLAP;
        let image = IMAGE.0.as_ptr();
        // SAFETY: the image is what nvcc wrote.
        let handle = unsafe { result::module::load_data(image.cast()) }.w()?;
        let mut module = Self { handle, functions: Vec::new(), overlaps, stream: stream.clone() };
        for kernel in Kernel::ALL {
            // SAFETY: the module has just been loaded.
            module.functions.push(unsafe { result::module::get_function(handle, kernel.name().into()) }.w()?);
        }
        let tiles = module.functions[Kernel::AttendTiles as usize];
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is of that module.
        unsafe { result::function::set_function_attribute(tiles, attribute, MOST_LAUNCH_SHARED_BYTES as i32) }.w()?;
        Ok(module)
    }

    /// # Safety
    ///
    /// Unless `stream` is capturing, all that each launch touches is allocated.
    unsafe fn launch(&self, launches: &[Launch], stream: &CudaStream) -> Result<()> {
        // Each kernel calls `wait_for_inputs` before it touches what an earlier one does.
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        launches.iter().try_for_each(|launch| {
            let config = sys::CUlaunchConfig {
                gridDimX: launch.grid[0],
                gridDimY: launch.grid[1],
                gridDimZ: launch.grid[2],
                blockDimX: launch.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: launch.shared_bytes,
                hStream: stream.cu_stream(),
                attrs: &raw mut overlap,
                numAttrs: self.overlaps.into(),
            };
            let function = self.functions[launch.kernel as usize];
            let mut arguments = launch.arguments.as_ptr().cast_mut().cast();
            // SAFETY: every kernel takes one struct, which the driver copies before it returns. The rest is the
            // caller's promise.
            unsafe { sys::cuLaunchKernelEx(&config, function, &mut arguments, null_mut()) }.result().w()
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

    fn module(&self) -> Result<Arc<Module>> {
        self.bind()?;
        let mut loaded = self.module.lock().unwrap_or_else(PoisonError::into_inner);
        match &*loaded {
            Some(module) => Ok(module.clone()),
            None => Ok(loaded.insert(Arc::new(Module::load(&self.stream)?)).clone()),
        }
    }
}

// SAFETY: addresses are cudarc's own. Everything goes on the stream that Candle allocates, computes and frees on.
unsafe impl Driver for Gpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn shared_bytes(&self) -> usize {
        self.shared_bytes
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

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the address. The driver stages pageable memory before it returns.
        unsafe { result::memcpy_htod_async(address, bytes, self.stream.cu_stream()) }.w()
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the address, and `bytes` is borrowed until the copy is over.
        unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.cu_stream()) }.w()?;
        self.stream.synchronize().w()
    }

    unsafe fn launch(&self, launches: &[Launch]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.module()?.launch(launches, &self.stream) }
    }

    unsafe fn multiply(&self, product: Multiplication) -> Result<()> {
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
        self.bind()?;
        let [rows, columns, tokens, out_stride] =
            [product.rows, product.columns, product.tokens, product.out_stride].map(|size| size as i32);
        let (of_product, of_out) = (1f32, f32::from(product.adds));
        let halves = if product.is_bf16 { CUDA_R_16BF } else { CUDA_R_16F };
        // cuBLAS counts by columns, so to it each of the three is transposed.
        // SAFETY: the two factors are locals, which cuBLAS reads before it returns. The rest is the caller's promise.
        unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                rows,
                tokens,
                columns,
                (&raw const of_product).cast(),
                product.weights as _,
                halves,
                columns,
                product.inputs as _,
                halves,
                columns,
                (&raw const of_out).cast(),
                product.out as _,
                CUDA_R_32F,
                out_stride,
                cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }

    unsafe fn start_transfers(&self, transfers: &[Transfer]) -> Result<()> {
        self.transfers.join(&self.stream).w()?;
        for &Transfer { from, to, bytes } in transfers {
            // SAFETY: the caller's promise.
            unsafe {
                let bytes = std::slice::from_raw_parts(with_exposed_provenance::<u8>(from), bytes);
                result::memcpy_htod_async(to, bytes, self.transfers.cu_stream()).w()?;
            }
        }
        Ok(())
    }

    fn await_transfers(&self) -> Result<()> {
        self.stream.join(&self.transfers).w()
    }

    fn finish(&self) -> Result<()> {
        self.transfers.synchronize().w()?;
        self.stream.synchronize().w()
    }

    unsafe fn pin(&self, pages: Range<usize>) -> bool {
        let start = with_exposed_provenance_mut(pages.start);
        // SAFETY: the caller's promise. A file is mapped for reading alone, which is all that this flag asks of it.
        let register = || unsafe { sys::cuMemHostRegister_v2(start, pages.len(), sys::CU_MEMHOSTREGISTER_READ_ONLY) };
        self.bind().is_ok() && register().result().is_ok()
    }

    unsafe fn unpin(&self, start: usize) {
        if self.bind().is_ok() {
            // SAFETY: the caller's promise.
            let _ = unsafe { sys::cuMemHostUnregister(with_exposed_provenance_mut(start)) };
        }
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.finish()?;
        let started = Instant::now();
        work()?;
        self.finish()?;
        Ok(started.elapsed())
    }

    fn trim(&self) -> Result<()> {
        self.stream.synchronize().w()?;
        // SAFETY: the pool is live, and gives back only what no allocation uses.
        pool(self.stream.context()).map_or(Ok(()), |pool| unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result().w())
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        let module = self.module()?;
        let recorder = self.recorder.lock().unwrap_or_else(PoisonError::into_inner);
        // In this mode, what other threads do meanwhile cannot spoil the capture.
        recorder.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        // SAFETY: the stream is capturing, so nothing runs.
        let captured = unsafe { module.launch(launches, &recorder) };
        // SAFETY: this thread began the capture, which has to be ended even if a launch failed.
        let graph = unsafe { result::stream::end_capture(recorder.cu_stream()) }.w()?;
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
