//! The functions of NVIDIA's libraries that tare calls. Defined here, they take the place of the libraries' own.
//!
//! Device memory is main memory, a context is its ordinal plus one, and the kernels run on the shim.

// Each pointer is valid because NVIDIA's reference asks that of the caller.
#![allow(clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn)]

use std::ffi::{CStr, c_char};

use candle_core::cuda_backend::cudarc::cublas::sys::{cublasOperation_t, cudaDataType_t};
use candle_core::cuda_backend::cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_READ_ONLY, CUdevice_attribute, CUfunction_attribute, CUlaunchAttributeID, CUlaunchConfig,
    CUresult,
};
use tare_cuda::{Driver, Kernel, Launch, Multiplication, Transfer};

use crate::machine::{Allocation, CARDS, CONTEXT_BYTES, CURRENT, TOTAL_BYTES, call, machine, release, require};

/// A function's handle is its module's times this, plus its place in [`Kernel::ALL`].
const FUNCTIONS: usize = 256;
/// Unless a kernel has asked for more.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// Each function's body is a closure for `call` or `release`.
macro_rules! define {
    ($($kind:ident $name:ident($($argument:ident: $type:ty),*) $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            $kind(stringify!($name), $body)
        }
    )*};
}

unsafe fn give<T>(place: *mut T, value: T) -> Result<(), &'static str> {
    place.write(value);
    Ok(())
}

define! {
    call cuDriverGetVersion(version: *mut i32) |it| give(version, it.version);
    call cuInit() |_| Ok(());
    call cuDeviceGetCount(count: *mut i32) |_| give(count, CARDS.len() as i32);
    call cuDeviceGet(device: *mut i32, ordinal: i32) |_| give(device, ordinal);
    call cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: i32) |_| {
        let [major, minor] = CARDS[device as usize].capability;
        match attribute {
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => give(value, major),
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => give(value, minor),
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => give(value, 1),
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => {
                give(value, CARDS[device as usize].shared_bytes as i32 + 1024)
            }
            _ => Err("the stand-in lacks this attribute"),
        }
    };
    call cuDeviceGetName(name: *mut [u8; 9]) |_| give(name, *b"Stand-in\0");
    call cuMemGetInfo_v2(free: *mut usize, total: *mut usize) |it| {
        let of_modules = it.modules.len() * (8 << 20);
        give(free, TOTAL_BYTES - CONTEXT_BYTES - of_modules - it.held_bytes()).and(give(total, TOTAL_BYTES))
    };
    call cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) |_| give(context, device as usize + 1);
    release cuDevicePrimaryCtxRelease_v2() |_| Ok(());
    release cuCtxGetCurrent(context: *mut usize) |_| give(context, CURRENT.get().map_or(0, |ordinal| ordinal + 1));
    release cuCtxSetCurrent(context: usize) |_| {
        CURRENT.set(context.checked_sub(1));
        Ok(())
    };
    call cuCtxSynchronize() |it| it.outside_capture();
    call cuStreamCreate(stream: *mut usize) |it| it.card().and(give(stream, it.handle()));
    call cuStreamSynchronize(stream: usize) |it| it.outside_capture().and(it.wait_for(stream));
    call cuEventCreate(event: *mut usize) |it| give(event, it.handle());
    call cuEventRecord(event: usize, stream: usize) |it| it.outside_capture().map(|()| _ = it.events.insert(event, stream));
    call cuStreamWaitEvent(_stream: usize, event: usize) |it| it.wait_for(*it.events.get(&event).ok_or("it was not recorded")?);
    release cuEventDestroy_v2(event: usize) |it| Ok(_ = it.events.remove(&event));
    // Copies work without it, so tare goes on if it fails.
    release cuMemHostRegister_v2(start: usize, bytes: usize, flags: u32) |it| {
        require(flags == CU_MEMHOSTREGISTER_READ_ONLY, "memory that is mapped for reading needs this flag")?;
        require(it.pinned.iter().all(|it| it.end <= start || start + bytes <= it.start), "some of it is pinned already")?;
        it.pinned.push(start..start + bytes);
        Ok(())
    };
    release cuMemHostUnregister(start: usize) |it| {
        require(it.transfers.is_empty(), "a copy is under way")?;
        require(it.pinned.extract_if(.., |it| it.start == start).count() == 1, "it is not pinned")
    };
    release cuStreamDestroy_v2() |it| it.outside_capture();

    // A driver may have no pool, so tare goes on without one.
    release cuDeviceGetDefaultMemPool(pool: *mut usize) |it| give(pool, it.handle());
    call cuMemPoolSetAttribute() |_| Ok(());
    call cuMemPoolTrimTo() |it| it.outside_capture();
    call cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize) |it| {
        it.working_stream = stream;
        it.outside_capture().and(require(bytes > 0, "an allocation has no bytes"))?;
        // As floats of any width, these bits are not numbers.
        let mut memory = vec![u128::MAX; bytes.div_ceil(16)];
        let start = memory.as_mut_ptr() as u64;
        it.allocations.insert(start, Allocation { memory, bytes, is_freed: false });
        give(address, start)
    };
    release cuMemFreeAsync(address: u64) |it| {
        require(it.capture.is_none(), "a graph is being captured")?;
        let allocation = it.allocations.get_mut(&address).filter(|it| !it.is_freed).ok_or("it is not allocated")?;
        allocation.memory.fill(u128::MAX);
        allocation.is_freed = true;
        Ok(())
    };
    call cuMemsetD8Async(to: u64, value: u8, bytes: usize) |it| it.reach(to, bytes).map(|to| to.write_bytes(value, bytes));
    call cuMemcpyHtoDAsync_v2(to: u64, from: usize, bytes: usize, stream: usize) |it| {
        let is_cut = |edge: usize| from < edge && edge < from + bytes;
        require(!it.pinned.iter().any(|it| is_cut(it.start) || is_cut(it.end)), "only some of it is pinned")?;
        it.reach(to, bytes)?.write_bytes(0xff, bytes);
        it.transfers.push((stream, Transfer { from, to, bytes }));
        it.wait_for(it.working_stream)
    };
    call cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize) |it| {
        it.reach(from, bytes).map(|from| to.copy_from(from, bytes))
    };

    call cuModuleLoadData(module: *mut usize, image: *const u32) |it| {
        it.outside_capture().and(require(image.is_aligned() && *image == 0xba55_ed50, "the image is no fatbin"))?;
        let handle = it.handle();
        it.modules.insert(handle, Default::default());
        give(module, handle)
    };
    release cuModuleUnload(module: usize) |it| require(it.modules.remove(&module).is_some(), "it is not loaded");
    call cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) |_| {
        let index = Kernel::ALL.iter().position(|kernel| kernel.name() == CStr::from_ptr(name));
        give(function, module * FUNCTIONS + index.ok_or("no kernel has this name")?)
    };
    call cuFuncSetAttribute(function: usize, attribute: CUfunction_attribute, bytes: u32) |it| {
        let is_known = attribute == CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        require(is_known && bytes <= it.card()?.shared_bytes, "the card has less shared memory")?;
        it.modules.get_mut(&(function / FUNCTIONS)).ok_or("it is not loaded")?.insert(function, bytes);
        Ok(())
    };
    call cuLaunchKernelEx(config: &CUlaunchConfig, function: usize, parameters: *const *const u64) |it| {
        let (module, kernel) = (function / FUNCTIONS, Kernel::ALL[function % FUNCTIONS]);
        let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
        let threads = config.blockDimX * config.blockDimY * config.blockDimZ;
        let is_within = grid.iter().zip([i32::MAX as u32, 65_535, 65_535]).all(|(size, most)| (1..=most).contains(size));
        require(is_within && (1..=1024).contains(&threads), "the launch is too large")?;
        let asked = it.modules.get(&module).ok_or("it is not loaded")?.get(&function);
        let shared_bytes = config.sharedMemBytes;
        require(shared_bytes <= *asked.unwrap_or(&DEFAULT_SHARED_BYTES), "that shared memory was not asked for")?;
        let overlap = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let overlaps = (0..config.numAttrs as usize).any(|at| (*config.attrs.add(at)).id == overlap);
        require(!overlaps || it.card()?.capability >= [9, 0], "launches overlap only from 9.0 on")?;

        let words = tare_shim::argument_bytes(kernel) / 8;
        let mut launch = Launch { kernel, grid, threads, shared_bytes, arguments: [0; _], words };
        launch.arguments.as_mut_ptr().copy_from(*parameters, words);
        match &mut it.capture {
            Some((stream, nodes)) if *stream == config.hStream as usize => nodes.push((module, launch)),
            _ => it.outside_capture().and_then(|()| it.run(&(module, launch)))?,
        }
        Ok(())
    };

    call cuStreamBeginCapture_v2(stream: usize) |it| it.outside_capture().map(|()| it.capture = Some((stream, Vec::new())));
    call cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize) |it| {
        let (handle, nodes) = (it.handle(), it.graphs.get(&graph).ok_or("there is no such graph")?.clone());
        it.graphs.insert(handle, nodes);
        give(executable, handle)
    };
    call cuGraphLaunch(executable: usize) |it| {
        it.outside_capture()?;
        it.graphs.get(&executable).ok_or("there is no such graph")?.iter().try_for_each(|node| it.run(node))
    };
    release cuGraphDestroy(graph: usize) |it| require(it.graphs.remove(&graph).is_some(), "there is no such graph");
    release cuGraphExecDestroy(graph: usize) |it| require(it.graphs.remove(&graph).is_some(), "there is no such graph");
}

/// The capture ends even if this fails.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamEndCapture(stream: usize, graph: *mut usize) -> CUresult {
    let capture = machine().capture.take();
    call("cuStreamEndCapture", |it| {
        let (_, nodes) = capture.filter(|(capturing, _)| *capturing == stream).ok_or("the stream is not capturing")?;
        let handle = it.handle();
        it.graphs.insert(handle, nodes);
        give(graph, handle)
    })
}

// For cuBLAS and cuRAND too, 0 is success. Candle takes any failure to set them up as it takes the driver's.
define! {
    release cublasCreate_v2(handle: *mut usize) |it| it.card().and(give(handle, it.handle()));
    release cublasSetStream_v2() |_| Ok(());
    release cublasDestroy_v2() |_| Ok(());
    release curandCreateGenerator(handle: *mut usize) |it| give(handle, it.handle());
    release curandSetStream() |_| Ok(());
    release curandSetPseudoRandomGeneratorSeed() |_| Ok(());
    release curandDestroyGenerator() |_| Ok(());
}

/// `C = alpha × op(A) × op(B) + beta × C`, each stored by columns.
#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmEx(
    _handle: usize,
    of_a: cublasOperation_t,
    of_b: cublasOperation_t,
    m: u32,
    n: u32,
    k: u32,
    alpha: &f32,
    a: u64,
    a_type: cudaDataType_t,
    a_stride: u32,
    b: u64,
    b_type: cudaDataType_t,
    b_stride: u32,
    beta: &f32,
    c: u64,
    c_type: cudaDataType_t,
    c_stride: u32,
) -> u32 {
    const EXECUTION_FAILED: u32 = 13;
    let result = call("cublasGemmEx", |it| {
        let is_turned = (of_a, of_b) == (cublasOperation_t::CUBLAS_OP_T, cublasOperation_t::CUBLAS_OP_N);
        let is_packed = a_stride == k && b_stride == k && c_stride >= m;
        require(is_turned && is_packed && *alpha == 1.0 && [0.0, 1.0].contains(beta), "the stand-in lacks this form")?;
        let is_bf16 = a_type == cudaDataType_t::CUDA_R_16BF;
        let are_halves = a_type == b_type && (is_bf16 || a_type == cudaDataType_t::CUDA_R_16F);
        require(are_halves && c_type == cudaDataType_t::CUDA_R_32F, "cuBLAS does not take these types together")?;
        for (address, bytes) in [(a, 2 * m * k), (b, 2 * n * k), (c, 4 * ((n - 1) * c_stride + m))] {
            it.reach(address, bytes as usize)?;
        }
        let product = Multiplication {
            weights: a,
            inputs: b,
            out: c,
            rows: m,
            columns: k,
            tokens: n,
            out_stride: c_stride,
            is_bf16,
            adds: *beta == 1.0,
        };
        it.shim.multiply(product).or(Err("the product failed"))
    });
    if result == CUresult::CUDA_SUCCESS { 0 } else { EXECUTION_FAILED }
}
