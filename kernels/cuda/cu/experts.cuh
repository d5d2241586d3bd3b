// Routed experts for many tokens, on the tensor cores. A block takes some rows of one expert, finds the tokens that
// chose it, and unpacks a tile of weights to bf16 once for all of them. Sums are in f32.
#pragma once

#ifdef __CUDACC__
#include <mma.h>
#endif
#include "products.cuh"

constexpr u32 MOST_GROUPED_TOKENS = 512;
// A tile is two panels of weights, each of PANEL_ROWS, against TILE_TOKENS tokens, TILE_COLUMNS columns at a time.
constexpr u32 PANEL_ROWS = 16 * WARPS, TILE_TOKENS = 32, TILE_COLUMNS = 64;
// The padding spreads a column over the banks of shared memory.
constexpr u32 TILE_STRIDE = TILE_COLUMNS + 8, TILE_UNITS = TILE_COLUMNS / UNIT;

DEVICE void put_bf16(u16* at, const float* v) {
    u32 pairs[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) pairs[i] = to_bf16(v[2 * i]) | to_bf16(v[2 * i + 1]) << 16;
    *reinterpret_cast<uint4*>(at) = uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Past the matrix's edge it repeats the last row or unit: such rows are not kept, and such columns meet zeros.
template <u32 KIND> DEVICE void fill_panel(const Matrix& m, u32 first_row, u32 first_unit, u32 units, u16* panel) {
#pragma unroll
    for (u32 round = 0; round < PANEL_ROWS * TILE_UNITS / THREADS; round++) {
        const u32 row = (round * THREADS + threadIdx.x) / TILE_UNITS, unit = threadIdx.x % TILE_UNITS;
        float v[UNIT];
        decode<KIND>(m.data + min(first_row + row, m.rows - 1) * m.row_bytes, min(first_unit + unit, units - 1), v);
        put_bf16(panel + row * TILE_STRIDE + UNIT * unit, v);
    }
}

struct Grouped {
    const float* input;  // [token][column], normed; going down, [choice][column]
    const Expert* experts;
    const Choice* choices;
    float* out;  // [choice][row]
    u32 columns, tokens, active, down;
};

// On a grid of (rows, expert). Going up, the panels are gate and up, and the result is silu(gate) × up. Going down,
// they are consecutive rows, and the result is weighted.
KERNEL(grouped, THREADS, Grouped) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) u16 panels[2][PANEL_ROWS * TILE_STRIDE];
    __shared__ __align__(32) u16 inputs[TILE_TOKENS * TILE_STRIDE];
    __shared__ __align__(32) float results[2][TILE_TOKENS * PANEL_ROWS];
    __shared__ u32 own[MOST_GROUPED_TOKENS], found;

    // The list's order varies from run to run, but no result depends on it.
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < p.tokens * p.active; choice += THREADS) {
        if (p.choices[choice].expert != blockIdx.y) continue;
        const u32 place = atomicAdd(&found, 1u);
        if (place < MOST_GROUPED_TOKENS) own[place] = choice;
    }
    __syncthreads();

    const Expert& expert = p.experts[blockIdx.y];
    const u32 count = min(found, MOST_GROUPED_TOKENS), units = p.columns / UNIT, warp = threadIdx.x / WARP;
    const u32 first_row = blockIdx.x * (p.down ? 2 : 1) * PANEL_ROWS, rows = p.down ? expert.down.rows : expert.gate.rows;
    for (u32 first = 0; first < count; first += TILE_TOKENS) {
        fragment<accumulator, 16, 16, 16, float> sums[4];  // [panel][half of the tokens]
#pragma unroll
        for (u32 i = 0; i < 4; i++) fill_fragment(sums[i], 0.0f);
        for (u32 first_unit = 0; first_unit < units; first_unit += TILE_UNITS) {
#pragma unroll 1
            for (u32 panel = 0; panel < 2; panel++) {
                const Matrix m = p.down ? expert.down : panel == 0 ? expert.gate : expert.up;
                const u32 row = first_row + (p.down ? panel * PANEL_ROWS : 0);
                switch (m.kind) {
#define CASE(KIND) case KIND: fill_panel<KIND>(m, row, first_unit, units, panels[panel]); break;
                    EACH_WEIGHT_KIND(CASE)
#undef CASE
                }
            }
            for (u32 at = threadIdx.x; at < TILE_TOKENS * TILE_UNITS; at += THREADS) {
                const u32 place = first + at / TILE_UNITS, unit = first_unit + at % TILE_UNITS;
                float v[UNIT] = {};
                if (place < count && unit < units) {
                    load_floats(p.input + u64(p.down ? own[place] : own[place] / p.active) * p.columns + UNIT * unit, v);
                }
                put_bf16(inputs + at / TILE_UNITS * TILE_STRIDE + at % TILE_UNITS * UNIT, v);
            }
            __syncthreads();
#pragma unroll
            for (u32 column = 0; column < TILE_COLUMNS; column += 16) {
                fragment<matrix_a, 16, 16, 16, __nv_bfloat16, row_major> x[2];
                fragment<matrix_b, 16, 16, 16, __nv_bfloat16, col_major> w[2];
#pragma unroll
                for (u32 i = 0; i < 2; i++) {
                    const u16 *tokens = inputs + 16 * i * TILE_STRIDE, *weights = panels[i] + 16 * warp * TILE_STRIDE;
                    load_matrix_sync(x[i], reinterpret_cast<const __nv_bfloat16*>(tokens + column), TILE_STRIDE);
                    load_matrix_sync(w[i], reinterpret_cast<const __nv_bfloat16*>(weights + column), TILE_STRIDE);
                }
#pragma unroll
                for (u32 i = 0; i < 4; i++) mma_sync(sums[i], x[i % 2], w[i / 2], sums[i]);
            }
            __syncthreads();
        }
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            store_matrix_sync(results[i / 2] + i % 2 * 16 * PANEL_ROWS + 16 * warp, sums[i], PANEL_ROWS, mem_row_major);
        }
        // The next tile's own barriers keep its results from overwriting these too soon.
        __syncthreads();
        for (u32 at = threadIdx.x; at < min(TILE_TOKENS, count - first) * PANEL_ROWS; at += THREADS) {
            const u32 choice = own[first + at / PANEL_ROWS], row = first_row + at % PANEL_ROWS;
            const float a = results[0][at], b = results[1][at], weight = p.choices[choice].weight;
            float* out = p.out + u64(choice) * rows;
            if (row < rows) out[row] = p.down ? weight * a : a / (1 + expf(-a)) * b;
            if (p.down && row + PANEL_ROWS < rows) out[row + PANEL_ROWS] = weight * b;
        }
    }
}

struct Gather {
    const float* results;  // [token][choice][channel]
    float* stream;
    u32 active, hidden;
};

// Adds each token's weighted results to the stream, on a grid of (channels, token).
KERNEL(gather, THREADS, Gather) {
    const u32 channel = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (channel >= p.hidden) return;
    float sum = 0;
    for (u32 choice = 0; choice < p.active; choice++) sum += p.results[u64(token * p.active + choice) * p.hidden + channel];
    p.stream[u64(token) * p.hidden + channel] += sum;
}
