// Loads, and what the lanes of a warp do together. Every lane of a warp must reach every shuffle.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif
#include <math.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
// A kernel takes one struct, which `src/arguments.rs` mirrors. The bounds allow it 128 registers a thread.
#define KERNEL(name, threads, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads, 512 / threads) name(const __grid_constant__ Arguments p)

constexpr u32 WARP = 32;
// Threads in a block, unless a kernel says otherwise.
constexpr u32 THREADS = 128;
// A lane works on this many consecutive values at a time.
constexpr u32 UNIT = 8;

// Through the read-only cache, so not for memory that the running kernel writes. `at` is aligned for T.
template <class T> DEVICE T load(const void* at) { return __ldg(static_cast<const T*>(at)); }

DEVICE float from_f16(u32 bits) { return __half2float(__ushort_as_half(u16(bits))); }
DEVICE u32 to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }
DEVICE u32 to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

DEVICE void load_floats(const float* at, float* v) {
    const float4 a = load<float4>(at), b = load<float4>(at + 4);
    v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
}

template <class T> DEVICE T across(T value, u32 distance) { return __shfl_xor_sync(0xffffffffu, value, distance); }

// The sum over each aligned run of `lanes` lanes, a power of two.
DEVICE float sum_over(float value, u32 lanes) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) value += across(value, distance);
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
