// What only PTX can say. `warp.cuh` includes it, and the shim has its own version of each function.
#pragma once

#ifdef __CUDACC__

// The block's shared memory beyond what is declared, of which a launch says the size.
DEVICE u16* launch_shared() {
    extern __shared__ __align__(16) u16 memory[];
    return memory;
}

// `at` is in device memory, and aligned for T.
template <class T> DEVICE T load(const void* at) {
    __builtin_assume(__isGlobal(at));
    return *static_cast<const T*>(at);
}

// For bytes that are read once, and would only push the inputs out of the first-level cache.
DEVICE uint4 load_once(const void* at) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at));
    return v;
}

// From compute capability 9.0 on, a launch starts while the one before it still runs. Until this call a thread may
// read only what no kernel writes, such as weights and the queue's table, and may write only shared memory.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Asks the second-level cache for some bytes, so that memory is busy while a launch waits for its inputs.
DEVICE void prefetch(const void* at, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    if (bytes >= 16) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(u64(at) & ~15ull), "r"(bytes & ~15u));
#endif
}

// Two values as bf16 if BRAIN, and otherwise as f16.
template <bool BRAIN> DEVICE u32 pair_of(float low, float high) {
    u32 pair;
    if constexpr (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The warp adds a (16 × 16) times b (16 × 8) to c (16 × 8), on the tensor cores. With g = lane / 4 and t = 2 × (lane % 4),
// each word of a lane holds the pair of values that starts at:
//   a: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8), along a row
//   b: (t, g), (t + 8, g), down a column
// and c holds (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1).
template <bool BRAIN> DEVICE void multiply_tiles(float* c, uint4 a, u32 b0, u32 b1) {
#define MMA(type)                                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                               \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (BRAIN) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// Four squares of 8 × 8 halves from shared memory. Lane l names row l % 8 of square l / 8, and gets of each square the
// pair at (g, t) along the row or, if TURNED, at (t, g) down the column.
template <bool TURNED> DEVICE uint4 load_squares(const u16* row) {
    const u32 at = u32(__cvta_generic_to_shared(row));
    uint4 v;
#define LDMATRIX(turn) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at) : "memory")
    if constexpr (TURNED) LDMATRIX(".trans");
    else LDMATRIX("");
#undef LDMATRIX
    return v;
}

// Starts to copy 16 bytes to shared memory.
DEVICE void start_copy(u16* to, const u16* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}

// Waits for this thread's own copies.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif
