// Matrix products on the tensor cores, with weights and inputs rounded to *halves*, f16 or bf16, and sums in f32.
//
// A sum does not care about the order of its terms. So a lane hands the tensor cores a whole unit of weights and the
// same unit of inputs as they lie, and nothing passes through shared memory on its way in.
#pragma once

#include "products.cuh"

// A warp multiplies TILE_ROWS of weights by some tiles of TILE_TOKENS, STEP_UNITS at a time.
constexpr u32 TILE_ROWS = 32, TILE_TOKENS = 16, STEP_UNITS = 4;
// The padding spreads a tile's results over the banks of shared memory.
constexpr u32 RESULT_STRIDE = TILE_ROWS + 8;
constexpr u32 WIDE_THREADS = 256, WIDE_WARPS = WIDE_THREADS / WARP;

struct Round {
    Input input;
    const float* raised;  // or null
    // Unless these are null, each row is a choice's, and only as wide as its expert.
    const Expert* experts;
    const Choice* choices;
    u16* out;         // [row][column]
    float* divisors;  // [row]
    u32 is_bf16, unused;
};

// A unit of the block's row, but for a norm's scale. Returns the sum of the squares of the input's own values.
DEVICE float load_unrounded(const Round& p, u32 column, float* v) {
    const Input& in = p.input;
    const u64 at = u64(blockIdx.x) * in.stride + column;
    float other[UNIT], squares = 0;
    load_floats(in.values + at, v);
    if (!in.norm && !p.raised) return 0;
    load_floats(in.norm ? in.norm + column : p.raised + at, other);
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) squares += v[i] * v[i], v[i] = (in.norm ? v[i] : silu(v[i])) * other[i];
    return squares;
}

// A row of inputs as halves: as they are, or normed, or as silu(input) × raised. The grid runs over rows.
//
// No other kernel rounds a product's inputs. In f16 the row is divided as `divisor_for_f16` says; in bf16, by 1.
KERNEL(round_inputs, WIDE_THREADS, 4, Round) {
    __shared__ float all_squares[WIDE_WARPS], peaks[WIDE_WARPS];
    wait_for_inputs();
    const Input& in = p.input;
    const u32 columns = p.experts ? p.experts[p.choices[blockIdx.x].expert].down.columns : in.stride;
    float v[UNIT], scale = 1, divisor = 1;
    if (in.norm || !p.is_bf16) {
        float squares = 0, peak = 0;
        for (u32 column = UNIT * threadIdx.x; column < columns; column += UNIT * WIDE_THREADS) {
            squares += load_unrounded(p, column, v);
            peak = fmaxf(peak, peak_of(v));
        }
        squares = sum_over(squares, WARP), peak = max_over(peak, WARP);
        if (threadIdx.x % WARP == 0) all_squares[threadIdx.x / WARP] = squares, peaks[threadIdx.x / WARP] = peak;
        __syncthreads();
        squares = sum_over(all_squares[threadIdx.x % WIDE_WARPS], WIDE_WARPS);
        peak = max_over(peaks[threadIdx.x % WIDE_WARPS], WIDE_WARPS);
        if (in.norm) scale = rsqrtf(__fdividef(squares, float(columns)) + in.eps);
        if (!p.is_bf16) divisor = divisor_for_f16(peak * scale);
    }
    if (threadIdx.x == 0) p.divisors[blockIdx.x] = divisor;
    scale = __fdividef(scale, divisor);
#pragma unroll 2
    for (u32 column = UNIT * threadIdx.x; column < columns; column += UNIT * WIDE_THREADS) {
        load_unrounded(p, column, v);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] *= scale;
        *reinterpret_cast<uint4*>(p.out + u64(blockIdx.x) * in.stride + column) = halves_of(v, p.is_bf16);
    }
}

struct Rescale {
    float* rows;
    const float* divisors;  // [row]
    u32 width, divides;
};

// Multiplies or divides each row by its divisor, which cuBLAS cannot. The grid runs over rows, and for nearly all of
// them there is nothing to do.
KERNEL(rescale, WIDE_THREADS, 4, Rescale) {
    wait_for_inputs();
    const float divisor = p.divisors[blockIdx.x];
    if (divisor == 1) return;
    const float factor = p.divides ? 1 / divisor : divisor;
    float* row = p.rows + u64(blockIdx.x) * p.width;
    for (u32 column = threadIdx.x; column < p.width; column += WIDE_THREADS) row[column] *= factor;
}

// A warp's work: rows of weights from `first_row` on, against its tokens, over the steps from `begin` to `end`.
template <u32 TILES> struct Tile {
    const uint4* inputs;
    // The first unit of the lane's token in each half of each tile: token `lane / 4` of the half.
    u32 starts[2 * TILES];
    // The tiles that hold any token.
    u32 live;
    u32 first_row, begin, end, is_bf16;
};

template <u32 KIND, bool BRAIN, u32 TILES> DEVICE void add_tile(const Matrix& m, const Tile<TILES>& tile, float (*sums)[4][4]) {
    const u32 lane = threadIdx.x % WARP, units = m.columns / UNIT;
    Row rows[4];
#pragma unroll
    for (u32 r = 0; r < 4; r++) rows[r] = row_of(m, tile.first_row + 8 * r + lane / 4);
#pragma unroll (KIND == (BRAIN ? BF16 : F16) ? (TILES == 1 ? 4 : 2) : 1)
    for (u32 step = tile.begin; step < tile.end; step++) {
        // Past the row's end, a lane takes the last unit again and multiplies it by zeros.
        const u32 wanted = STEP_UNITS * step + lane % 4, unit = min(wanted, units - 1);
        uint4 weights[4];
#pragma unroll
        for (u32 r = 0; r < 4; r++) weights[r] = rounded_weights_of<KIND, BRAIN>(rows[r], unit);
#pragma unroll
        for (u32 t = 0; t < TILES; t++) {
            if (t > 0 && t >= tile.live) break;
            uint4 low = load<uint4>(tile.inputs + tile.starts[2 * t] + unit), high = load<uint4>(tile.inputs + tile.starts[2 * t + 1] + unit);
            if (wanted >= units) low = high = uint4{};
#pragma unroll
            for (u32 r = 0; r < 4; r++) {
                multiply_tiles<BRAIN>(sums[t][r], uint4{low.x, high.x, low.y, high.y}, weights[r].x, weights[r].y);
                multiply_tiles<BRAIN>(sums[t][r], uint4{low.z, high.z, low.w, high.w}, weights[r].z, weights[r].w);
            }
        }
    }
}

// Leaves the warp's sums in shared memory, as `results[token][row]`.
template <u32 TILES> DEVICE void multiply_tile(const Matrix& m, const Tile<TILES>& tile, float (*results)[RESULT_STRIDE]) {
    float sums[TILES][4][4] = {};
    switch (m.kind) {
#define CASE(KIND) case KIND: tile.is_bf16 ? add_tile<KIND, true>(m, tile, sums) : add_tile<KIND, false>(m, tile, sums); break;
        EACH_WEIGHT_KIND(CASE)
#undef CASE
    }
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (u32 at = 0; at < TILES * 8; at++) {
        const u32 t = at / 8, r = at / 2 % 4, half = at % 2;
        float* pair = &results[TILE_TOKENS * t + 8 * half + lane / 4][8 * r + lane % 4 * 2];
        *reinterpret_cast<float2*>(pair) = make_float2(sums[t][r][2 * half], sums[t][r][2 * half + 1]);
    }
}

DEVICE u32 steps_of(const Matrix& m) { return (m.columns / UNIT + STEP_UNITS - 1) / STEP_UNITS; }

enum Ending : u32 { SET, ADD, GATE };

struct Batch {
    const uint4* inputs;             // [token][column], as halves
    const float* divisors;           // [token]
    Matrix matrices[MOST_PRODUCTS];  // those unused have no rows
    // With GATE there is one: silu(first matrix) × second matrix.
    float* outs[MOST_PRODUCTS];
    u32 tokens, ending, is_bf16, unused;
};

// Products for up to TILE_TOKENS. A block takes TILE_ROWS, and its warps share out the columns.
KERNEL(batch, WIDE_THREADS, 2, Batch) {
    __shared__ __align__(8) float results[WIDE_WARPS][TILE_TOKENS][RESULT_STRIDE];
    // The block's matrix and first row wait here, since the products leave no register for them.
    __shared__ u32 place[2];
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    u32 first_row = blockIdx.x * TILE_ROWS, which = 0;
    for (; first_row >= p.matrices[which].rows; which++) first_row -= (p.matrices[which].rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
    if (threadIdx.x == 0) place[0] = which, place[1] = first_row;
    const u32 parts = p.ending == GATE ? WIDE_WARPS / 2 : WIDE_WARPS, part = warp % parts;
    const Matrix& m = p.matrices[which + warp / parts];
    const u32 steps = steps_of(m), units = m.columns / UNIT;
    const u32 low = min(lane / 4, p.tokens - 1), high = min(lane / 4 + 8, p.tokens - 1);
    const Tile<1> tile{p.inputs, {low * units, high * units}, 1, first_row, steps * part / parts, steps * (part + 1) / parts, p.is_bf16};
    prefetch(row_of(m, first_row + lane).data + m.row_bytes / parts * part, min(m.row_bytes / parts, PREFETCHED_BYTES / 16));
    wait_for_inputs();
    multiply_tile(m, tile, results[warp]);
    __syncthreads();

    which = place[0];
    const Matrix& first = p.matrices[which];
    const u32 row = place[1] + lane;
    for (u32 token = warp; token < p.tokens && row < first.rows; token += WIDE_WARPS) {
        float front = 0, back = 0;
#pragma unroll
        for (u32 i = 0; i < WIDE_WARPS / 2; i++) front += results[i][token][lane], back += results[WIDE_WARPS / 2 + i][token][lane];
        front *= p.divisors[token], back *= p.divisors[token];
        float* out = p.outs[which] + u64(token) * first.rows + row;
        if (p.ending == GATE) *out = silu(front) * back;
        else *out = (p.ending == ADD ? *out : 0) + front + back + (first.bias ? first.bias[row] : 0);
    }
}
