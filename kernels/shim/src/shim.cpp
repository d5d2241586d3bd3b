// Enough of CUDA to run the kernels on the host. Blocks run one after another, and each thread of a block is a fiber
// that gives way only at a barrier or a shuffle.
//
// That checks arithmetic and indexing, and reports a misaligned load and a barrier or shuffle that some thread never
// reaches. It says nothing of speed, and little of races: only that odd blocks run their threads in reverse.

#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

extern "C" float tare_shim_from_f16(uint16_t);
extern "C" uint16_t tare_shim_to_f16(float);
extern "C" uint16_t tare_shim_to_bf16(float);

struct alignas(8) uint2 { uint32_t x, y; };
struct uint3 { uint32_t x, y, z; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct float3 { float x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };

namespace shim {

enum State { DONE, READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER };

struct Fiber {
    std::vector<char> stack;
    jmp_buf resume;
    State state;
    uint32_t shuffles;
    // Two, so that a lane can offer its next value while others still read its last.
    uint32_t offered[2];
};

// All of this is one launch's: the caller holds a lock.
static Fiber fibers[256];
static jmp_buf scheduler;
static void (*body)(const void*);
static const void* arguments;
static const char* fault;
static uint3 threadIdx, blockIdx, gridDim;

static uint32_t flip;

// GCC's own pair saves three words and is several times faster than the C library's.
#if defined(__GNUC__) && !defined(__clang__)
#define SAVE(place) __builtin_setjmp(reinterpret_cast<void**>(place))
#define RESTORE(place) __builtin_longjmp(reinterpret_cast<void**>(place), 1)
// A caller must assume that any register and any variable may change.
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#define SAVE(place) _setjmp(place)
#define RESTORE(place) _longjmp(place, 1)
#endif

static OPAQUE void jump(jmp_buf place) { RESTORE(place); }

// Straight to the warp's next lane if that can run, and otherwise to the scheduler.
static OPAQUE void give_way(State state) {
    const uint32_t thread = threadIdx.x, order = (thread ^ flip) + 1;
    fibers[thread].state = state;
    if (SAVE(fibers[thread].resume)) return;
    if (order % 32 == 0 || fibers[order ^ flip].state != READY) jump(scheduler);
    threadIdx.x = order ^ flip;
    jump(fibers[order ^ flip].resume);
}

static OPAQUE void resume(uint32_t thread) {
    threadIdx.x = thread;
    if (!SAVE(scheduler)) jump(fibers[thread].resume);
}

static void live() {
    for (;;) give_way(DONE), body(arguments);
}

// `swapcontext` makes a system call, so a context serves only to get onto the new stack.
static OPAQUE void create(uint32_t thread) {
    static ucontext_t context;
    // The sizes differ so that the stacks' tops do not all compete for one set of the processor's cache.
    fibers[thread].stack.resize((64 << 10) + 64 * (thread % 64));
    getcontext(&context);
    context.uc_stack.ss_sp = fibers[thread].stack.data(), context.uc_stack.ss_size = fibers[thread].stack.size();
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!SAVE(scheduler)) setcontext(&context);
}

// Runs a warp until each lane has ended or reached the block's barrier.
static bool run_warp(uint32_t first) {
    for (;;) {
        uint32_t waiting = 0;
        for (uint32_t lane = 0; lane < 32; lane++) {
            const uint32_t thread = (first + lane) ^ flip;
            if (fibers[thread].state == READY) resume(thread);
            waiting += fibers[thread].state == AT_WARP_BARRIER;
        }
        if (waiting < 32) return waiting == 0;
        for (uint32_t lane = 0; lane < 32; lane++) fibers[(first + lane) ^ flip].state = READY;
    }
}

static const char* run_block(uint32_t threads) {
    flip = (blockIdx.x + blockIdx.y + blockIdx.z) % 2 ? threads - 1 : 0;
    for (uint32_t thread = 0; thread < threads; thread++) fibers[thread].shuffles = 0;
    for (;;) {
        for (uint32_t thread = 0; thread < threads; thread++) fibers[thread].state = READY;
        for (uint32_t first = 0; first < threads; first += 32) {
            if (!run_warp(first)) return "only some lanes of a warp reached a shuffle";
        }
        const uint32_t done = std::count_if(fibers, fibers + threads, [](Fiber& f) { return f.state == DONE; });
        if (done > 0) return done == threads ? fault : "only some threads of a block reached a barrier";
    }
}

}  // namespace shim

using shim::blockIdx, shim::gridDim, shim::threadIdx, std::max, std::min;

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf expf
#define rsqrtf(x) (1 / sqrtf(x))
#define __ushort_as_half
#define __half_as_ushort
#define __bfloat16_as_ushort
#define __half2float tare_shim_from_f16
#define __float2half_rn tare_shim_to_f16
#define __float2bfloat16_rn tare_shim_to_bf16

static uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
static float2 make_float2(float x, float y) { return {x, y}; }
static float3 make_float3(float x, float y, float z) { return {x, y, z}; }
static void __syncthreads() { shim::give_way(shim::AT_BLOCK_BARRIER); }
static void __syncwarp() { shim::give_way(shim::AT_WARP_BARRIER); }
static void __threadfence() {}

template <class T> static T __ldg(const T* at) {
    if (reinterpret_cast<uintptr_t>(at) % sizeof(T)) shim::fault = "a load is misaligned";
    T value;
    memcpy(&value, static_cast<const void*>(at), sizeof(T));
    return value;
}
#define __ldcg __ldg

static float __uint_as_float(uint32_t bits) { return __ldg(reinterpret_cast<float*>(&bits)); }

static uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= uint32_t((uint64_t(y) << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

static uint32_t atomicInc(uint32_t* at, uint32_t most) {
    const uint32_t old = *at;
    *at = old >= most ? 0 : old + 1;
    return old;
}

template <class T> static T __shfl_xor_sync(uint32_t, T value, uint32_t distance) {
    static_assert(sizeof(T) == 4);
    const uint32_t turn = shim::fibers[threadIdx.x].shuffles++ % 2;
    memcpy(&shim::fibers[threadIdx.x].offered[turn], &value, 4);
    __syncwarp();
    memcpy(&value, &shim::fibers[threadIdx.x ^ distance].offered[turn], 4);
    return value;
}

static uint32_t atomicAdd(uint32_t* at, uint32_t more) { return (*at += more) - more; }

typedef uint16_t __nv_bfloat16;

// A warp's fragment is held whole by its first lane, row by row.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment { float at[16][16]; };

static bool holds(const void* memory, size_t stride_bytes) {
    if (reinterpret_cast<uintptr_t>(memory) % 32 || stride_bytes % 16) shim::fault = "a fragment is misaligned";
    return threadIdx.x % 32 == 0;
}

template <class F> static void fill_fragment(F& f, float value) { std::fill_n(&f.at[0][0], 256, value); }

template <class Use, class Layout>
static void load_matrix_sync(fragment<Use, 16, 16, 16, __nv_bfloat16, Layout>& f, const uint16_t* from, uint32_t stride) {
    if (!holds(from, 2 * stride)) return;
    for (uint32_t i = 0; i < 256; i++) {
        float& value = std::is_same_v<Layout, row_major> ? f.at[i / 16][i % 16] : f.at[i % 16][i / 16];
        value = __uint_as_float(uint32_t(from[i / 16 * stride + i % 16]) << 16);
    }
}

template <class C, class A, class B> static void mma_sync(C& d, const A& a, const B& b, const C& c) {
    for (uint32_t i = 0; i < 256 && threadIdx.x % 32 == 0; i++) {
        float sum = c.at[i / 16][i % 16];
        for (uint32_t k = 0; k < 16; k++) sum += a.at[i / 16][k] * b.at[k][i % 16];
        d.at[i / 16][i % 16] = sum;
    }
}

template <class C> static void store_matrix_sync(float* to, const C& c, uint32_t stride, layout_t) {
    __syncwarp();
    if (!holds(to, 4 * stride)) return;
    for (uint32_t i = 0; i < 256; i++) to[i / 16 * stride + i % 16] = c.at[i / 16][i % 16];
}

}  // namespace nvcuda::wmma

#include "kernels.cu"

// Returns null, or what went wrong.
extern "C" const char* tare_shim_launch(const char* name, const u32* grid, u32 threads, const void* arguments, size_t bytes) {
    shim::body = nullptr, shim::arguments = arguments, shim::fault = nullptr;
#define FIND(kernel, block, Arguments)                                      \
    if (!strcmp(name, #kernel) && threads == block && bytes == sizeof(Arguments)) \
        shim::body = [](const void* p) { kernel(*static_cast<const Arguments*>(p)); };
    FIND(project, THREADS, Project)
    FIND(accumulate, THREADS, Accumulate)
    FIND(route, THREADS, Route)
    FIND(gate, THREADS, Gate)
    FIND(mix, MIX_THREADS, Mix)
    FIND(grouped, THREADS, Grouped)
    FIND(gather, THREADS, Gather)
    FIND(store, THREADS, Store)
    FIND(observe, THREADS, Run)
    FIND(attend, THREADS, Attend)
    if (!shim::body) return "no kernel has this name, block size and size of arguments";

    // A fiber that a fault left waiting starts afresh.
    for (u32 thread = 0; thread < threads; thread++) {
        if (shim::fibers[thread].stack.empty() || shim::fibers[thread].state != shim::DONE) shim::create(thread);
    }
    gridDim = {grid[0], grid[1], grid[2]};
    for (u64 block = 0; block < u64(grid[0]) * grid[1] * grid[2]; block++) {
        blockIdx = {u32(block % grid[0]), u32(block / grid[0] % grid[1]), u32(block / grid[0] / grid[1])};
        if (const char* fault = shim::run_block(threads)) return fault;
    }
    return nullptr;
}
