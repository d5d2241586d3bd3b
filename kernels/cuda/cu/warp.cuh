// Loads, and what the lanes of a warp do together. Every lane of a warp must reach every shuffle.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif
#include <math.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
// A kernel takes one struct, which `src/arguments.rs` mirrors. `blocks` of them share a multiprocessor's registers.
#ifdef __CUDACC__
#define KERNEL(name, threads, blocks, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Arguments p)
#endif

constexpr u32 WARP = 32;
// Threads in a block, unless a kernel says otherwise.
constexpr u32 THREADS = 128;
constexpr u32 WARPS = THREADS / WARP;
// A lane works on this many consecutive values at a time.
constexpr u32 UNIT = 8;

#include "machine.cuh"

DEVICE float from_f16(u32 bits) { return __half2float(__ushort_as_half(u16(bits))); }
DEVICE u32 to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE void load_floats(const float* at, float* v) {
    const float4 a = load<float4>(at), b = load<float4>(at + 4);
    v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
}

DEVICE void store_floats(float* at, const float* v) {
    reinterpret_cast<float4*>(at)[0] = float4{v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(at)[1] = float4{v[4], v[5], v[6], v[7]};
}

// A unit as bf16 if BRAIN, and otherwise as f16.
template <bool BRAIN> DEVICE uint4 halves_of(const float* v) {
    return uint4{pair_of<BRAIN>(v[0], v[1]), pair_of<BRAIN>(v[2], v[3]), pair_of<BRAIN>(v[4], v[5]), pair_of<BRAIN>(v[6], v[7])};
}

DEVICE uint4 halves_of(const float* v, bool brain) { return brain ? halves_of<true>(v) : halves_of<false>(v); }

// f16 ends at 65,504, which real models' activations pass. So a row of them is divided before it is rounded, and its
// products are multiplied by as much. This is the least power of two, from 1 on, that brings `peak` under 2¹⁵.
DEVICE float divisor_for_f16(float peak) {
    constexpr float BOUND = 1 << 14;
    constexpr u32 EXPONENT_BITS = 0x7f800000;
    return __uint_as_float(__float_as_uint(fmaxf(peak, BOUND)) & EXPONENT_BITS) * (1 / BOUND);
}

// The largest magnitude in a unit.
DEVICE float peak_of(const float* v) {
    float peak = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) peak = fmaxf(peak, fabsf(v[i]));
    return peak;
}

template <class T> DEVICE T across(T value, u32 distance) { return __shfl_xor_sync(0xffffffffu, value, distance); }

// The sum over each aligned run of `lanes` lanes, a power of two.
DEVICE float sum_over(float value, u32 lanes) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) value += across(value, distance);
    return value;
}

// The same for the largest.
DEVICE float max_over(float value, u32 lanes) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) value = fmaxf(value, across(value, distance));
    return value;
}

// Multiplies a head, held a unit a lane by a run of `lanes` lanes, by Sylvester's Hadamard matrix scaled to be a
// rotation. It is its own inverse.
DEVICE void hadamard(float* v, u32 lanes) {
#pragma unroll
    for (u32 stride = 1; stride < UNIT; stride *= 2) {
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            if (i & stride) continue;
            const float a = v[i], b = v[i | stride];
            v[i] = a + b, v[i | stride] = a - b;
        }
    }
    for (u32 distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            const float other = across(v[i], distance);
            v[i] = threadIdx.x & distance ? other - v[i] : v[i] + other;
        }
    }
    const float size = sqrtf(float(lanes * UNIT));
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] /= size;
}

// True in the last of `blocks` blocks to get here, which may then read what the others wrote, with `__ldcg`.
// The counter wraps to zero, ready for the next launch. No block waits for another.
DEVICE bool finishes_last(u32* counter, u32 blocks) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return last;
}
