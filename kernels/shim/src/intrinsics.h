// CUDA's own types and functions, and those of `cu/machine.cuh`, as far as the kernels use them.
#pragma once

#include "fibers.h"

#include <cmath>
#include <cstring>

extern "C" float tare_shim_from_f16(uint16_t);
extern "C" uint16_t tare_shim_to_f16(float);
extern "C" uint16_t tare_shim_to_bf16(float);

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

using shim::blockDim, shim::blockIdx, shim::gridDim, shim::threadIdx, std::max, std::min;

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __fdividef(a, b) (float(a) / (b))
#define __popc __builtin_popcount
#define rsqrtf(x) (1 / sqrtf(x))
#define __ushort_as_half
#define __half_as_ushort
#define __half2float tare_shim_from_f16
#define __float2half_rn tare_shim_to_f16

namespace shim {

// The most that a launch may ask for, and as much again in which to see a kernel overrun it.
constexpr uint32_t MOST_LAUNCH_SHARED_BYTES = 99 << 10;
alignas(16) static uint16_t launch_shared[MOST_LAUNCH_SHARED_BYTES];
// Each thread runs on past its barrier of this number, counting from 1.
static uint32_t removed_barrier;
// The same for its waits for copies.
static uint32_t removed_wait;
static bool has_waited;

struct Copy {
    uint4* to;
    uint4 value;
};

// Those that each thread has started, and not yet waited for.
static std::vector<Copy> copies[MOST_THREADS];

// Every lane of the warp offers a value, and gets them all. There are two sets, so that a lane can offer its next
// value while others still read its last.
template <class T> static const T* meet(const T& value) {
    static T offered[2][MOST_THREADS];
    T* all = offered[fibers[threadIdx.x].meetings++ % 2];
    all[threadIdx.x] = value;
    give_way(AT_WARP_BARRIER);
    return all + threadIdx.x / 32 * 32;
}

}  // namespace shim

static uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
static float2 make_float2(float x, float y) { return {x, y}; }
static void __syncwarp() { shim::give_way(shim::AT_WARP_BARRIER); }
static void __threadfence() {}

static void __syncthreads() {
    if (++shim::fibers[threadIdx.x].barriers != shim::removed_barrier) shim::give_way(shim::AT_BLOCK_BARRIER);
}

template <class T> static T load(const void* at) {
    if (reinterpret_cast<uintptr_t>(at) % sizeof(T)) shim::fault = "a load is misaligned";
    T value;
    memcpy(&value, at, sizeof(T));
    return value;
}

template <class T> static T __ldcg(const T* at) { return load<T>(at); }
static float __uint_as_float(uint32_t bits) { return load<float>(&bits); }
static uint32_t __float_as_uint(float value) { return load<uint32_t>(&value); }

static uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= uint32_t((uint64_t(y) << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

static uint32_t atomicAdd(uint32_t* at, uint32_t more) { return (*at += more) - more; }

static uint32_t atomicInc(uint32_t* at, uint32_t most) {
    const uint32_t old = *at;
    *at = old >= most ? 0 : old + 1;
    return old;
}

template <class T> static T __shfl_xor_sync(uint32_t, T value, uint32_t distance) { return shim::meet(value)[threadIdx.x % 32 ^ distance]; }

static uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
    const uint32_t* all = shim::meet(value);
    return *std::max_element(all, all + 32);
}

static uint32_t __reduce_min_sync(uint32_t mask, uint32_t value) { return ~__reduce_max_sync(mask, ~value); }

static uint16_t* launch_shared() { return shim::launch_shared; }
static uint4 load_once(const void* at) { return load<uint4>(at); }
static void wait_for_inputs() { shim::has_waited = true; }
static void prefetch(const void*, uint32_t) {}
static float power_of_two(float x) { return exp2f(x); }

// A copy may land at any time up to its wait. Here its place holds no numbers meanwhile, so it is both as early and as late as can be.
static void start_copy(uint16_t* to, const uint16_t* from) {
    shim::copies[threadIdx.x].push_back({reinterpret_cast<uint4*>(to), load<uint4>(from)});
    memset(to, 0xff, sizeof(uint4));
}

static void finish_copies() {
    if (++shim::fibers[threadIdx.x].waits == shim::removed_wait) return;
    for (const shim::Copy& copy : shim::copies[threadIdx.x]) *copy.to = copy.value;
    shim::copies[threadIdx.x].clear();
}

template <bool BRAIN> static uint32_t pair_of(float low, float high) {
    const auto round = BRAIN ? tare_shim_to_bf16 : tare_shim_to_f16;
    return round(low) | uint32_t(round(high)) << 16;
}

template <bool BRAIN> static void multiply_tiles(float* c, uint4 a, uint32_t b0, uint32_t b1) {
    struct Share { float values[6][2]; } own;
    const uint32_t words[6] = {a.x, a.y, a.z, a.w, b0, b1}, lane = threadIdx.x % 32;
    for (uint32_t i = 0; i < 12; i++) {
        const uint16_t bits = words[i / 2] >> i % 2 * 16;
        own.values[i / 2][i % 2] = BRAIN ? __uint_as_float(uint32_t(bits) << 16) : tare_shim_from_f16(bits);
    }
    const Share* all = shim::meet(own);
    for (uint32_t i = 0; i < 4; i++) {
        const Share *row = all + lane / 4 * 4, *column = all + (lane % 4 * 2 + i % 2) * 4;
        for (uint32_t k = 0; k < 16; k++) c[i] += row[k % 8 / 2].values[i / 2 + k / 8 * 2][k % 2] * column[k % 8 / 2].values[4 + k / 8][k % 2];
    }
}

template <bool TURNED> static uint4 load_squares(const uint16_t* row) {
    struct Row { uint16_t halves[8]; };
    const Row* rows = shim::meet(load<Row>(row));
    const uint32_t g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
    uint32_t words[4];
    for (uint32_t i = 0; i < 4; i++) {
        const Row* square = rows + 8 * i;
        words[i] = TURNED ? square[t].halves[g] | uint32_t(square[t + 1].halves[g]) << 16 : square[g].halves[t] | uint32_t(square[g].halves[t + 1]) << 16;
    }
    return uint4{words[0], words[1], words[2], words[3]};
}
