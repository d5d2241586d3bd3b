// Matrix products for a few tokens, fused with what comes before and after them.
//
// A warp reads two rows of weights against one input, so each weight is read once and the input comes from the
// first-level cache. Tokens vary fastest across blocks, so a second token finds the weights in the second level.
#pragma once

#include "formats.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 MOST_EXPERTS = 1024;
constexpr u32 MIX_THREADS = 256;

struct Matrix {
    const u8* data;
    const float* bias;  // or null
    u32 kind, rows;
    u64 row_bytes;
};

struct Input {
    const float* values;  // [token][column]
    const float* norm;    // an RMS norm's weights, or null
    float eps;
    u32 columns, tokens, unused;
};

struct Choice {
    u32 expert;
    float weight;
};

struct Expert {
    Matrix gate, up, down;
};

// The lane's share of two dot products, and of the input's sum of squares.
template <u32 KIND, bool NORMED>
DEVICE float3 lane_dots(const u8* first, const u8* second, const float* values, const float* norm, u32 units) {
    float3 sums = make_float3(0, 0, 0);
    // As many rounds of loads in flight as there are registers for.
#pragma unroll (KIND == F16 || KIND == BF16 ? 4 : 2)
    for (u32 unit = threadIdx.x % WARP; unit < units; unit += WARP) {
        float a[UNIT], b[UNIT], x[UNIT], gain[UNIT];
        decode<KIND>(first, unit, a);
        decode<KIND>(second, unit, b);
        load_floats(values + UNIT * unit, x);
        if constexpr (NORMED) load_floats(norm + UNIT * unit, gain);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            if constexpr (NORMED) sums.z += x[i] * x[i], x[i] *= gain[i];
            sums.x += a[i] * x[i], sums.y += b[i] * x[i];
        }
    }
    return sums;
}

// Two rows of one kind times a token's input, in every lane. A norm's divisor is applied last, which saves a pass.
template <bool NORMED> DEVICE float2 dots(u32 kind, const u8* first, const u8* second, const Input& in, u32 token) {
    const float* values = in.values + u64(token) * in.columns;
    float3 sums = make_float3(NAN, NAN, NAN);
    switch (kind) {
#define CASE(KIND) case KIND: sums = lane_dots<KIND, NORMED>(first, second, values, in.norm, in.columns / UNIT); break;
        EACH_WEIGHT_KIND(CASE)
#undef CASE
    }
    const float scale = NORMED ? 1 / sqrtf(sum_over(sums.z, WARP) / float(in.columns) + in.eps) : 1;
    return make_float2(scale * sum_over(sums.x, WARP), scale * sum_over(sums.y, WARP));
}

// Rows `2 × pair` and the next, or the last row twice.
template <bool NORMED> DEVICE float2 pair_dots(const Matrix& m, u32 pair, const Input& in, u32 token) {
    const u8* first = m.data + 2 * pair * m.row_bytes;
    return dots<NORMED>(m.kind, first, 2 * pair + 1 < m.rows ? first + m.row_bytes : first, in, token);
}

// A normed product sets its output; one that is not normed adds to it.
template <bool NORMED> DEVICE void put_pair(const Matrix& m, u32 pair, const Input& in, u32 token, float* out) {
    const float2 sums = pair_dots<NORMED>(m, pair, in, token);
    const u32 lane = threadIdx.x % WARP, row = 2 * pair + lane;
    if (lane >= 2 || row >= m.rows) return;
    out += u64(token) * m.rows + row;
    *out = (NORMED ? 0 : *out) + (lane == 0 ? sums.x : sums.y) + (m.bias ? m.bias[row] : 0);
}

DEVICE u32 warp_index(const Input& in) { return blockIdx.x / in.tokens * WARPS + threadIdx.x / WARP; }

struct Project {
    Input input;
    Matrix matrices[3];  // those unused have no rows
    float* outs[3];
};

// Norm, then up to three projections.
KERNEL(project, THREADS, Project) {
    u32 pair = warp_index(p.input), which = 0;
    for (; which < 3 && pair >= (p.matrices[which].rows + 1) / 2; which++) pair -= (p.matrices[which].rows + 1) / 2;
    if (which < 3) put_pair<true>(p.matrices[which], pair, p.input, blockIdx.x % p.input.tokens, p.outs[which]);
}

struct Accumulate {
    Input input;
    Matrix matrix;
    float* stream;
};

// A projection, added to the residual stream.
KERNEL(accumulate, THREADS, Accumulate) {
    const u32 pair = warp_index(p.input);
    if (2 * pair < p.matrix.rows) put_pair<false>(p.matrix, pair, p.input, blockIdx.x % p.input.tokens, p.stream);
}

struct Route {
    Input input;
    Matrix router;
    float* scores;    // [token][expert]
    Choice* choices;  // [token][active]
    u32* counters;    // [token]
    u32 active, normalize;
};

// Norm and the router's scores. A token's last block then picks the highest, the lower expert on a tie, and weighs
// them by a softmax.
KERNEL(route, THREADS, Route) {
    __shared__ float scores[MOST_EXPERTS];
    const u32 token = blockIdx.x % p.input.tokens, experts = p.router.rows, pair = warp_index(p.input);
    if (2 * pair < experts) put_pair<true>(p.router, pair, p.input, token, p.scores);
    if (!finishes_last(p.counters + token, gridDim.x / p.input.tokens) || threadIdx.x >= WARP) return;

    // A lane touches only its own entries of `scores` and of `choices`.
    const u32 lane = threadIdx.x;
    for (u32 e = lane; e < experts; e += WARP) scores[e] = __ldcg(p.scores + token * experts + e);
    Choice* choices = p.choices + token * p.active;
    float top = 0, total = 0;
    for (u32 round = 0; round < p.active; round++) {
        u32 best = 0;
        float highest = -INFINITY;
        for (u32 e = lane; e < experts; e += WARP) {
            if (scores[e] > highest) best = e, highest = scores[e];
        }
        for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
            const u32 expert = across(best, distance);
            const float score = across(highest, distance);
            if (score > highest || (score == highest && expert < best)) best = expert, highest = score;
        }
        if (round == 0) top = highest;
        const float weight = expf(highest - top);
        total += weight;
        if (best % WARP == lane) scores[best] = -INFINITY;
        if (round % WARP == lane) choices[round] = Choice{best, weight};
    }
    if (!p.normalize) {
        float rest = 0;
        for (u32 e = lane; e < experts; e += WARP) rest += expf(scores[e] - top);
        total += sum_over(rest, WARP);
    }
    for (u32 round = lane; round < p.active; round += WARP) choices[round].weight /= total;
}

struct Gate {
    Input input;
    Matrix gate, up;        // with experts, only the rows of `gate` count
    const Expert* experts;  // or null
    const Choice* choices;
    float* inner;  // [token][choice][row]
    u32 expert_count, unused;
};

// Norm, then silu(gate) × up. The grid's second axis runs over a token's choices.
KERNEL(gate, THREADS, Gate) {
    const u32 token = blockIdx.x % p.input.tokens, row = warp_index(p.input), choice = token * gridDim.y + blockIdx.y;
    if (row >= p.gate.rows) return;
    Matrix gate = p.gate, up = p.up;
    if (p.experts) {
        const Expert& expert = p.experts[min(p.choices[choice].expert, p.expert_count - 1)];
        gate = expert.gate, up = expert.up;
    }
    const u8 *gate_row = gate.data + row * gate.row_bytes, *up_row = up.data + row * up.row_bytes;
    // Matrices of two kinds take a pass each.
    const bool alike = gate.kind == up.kind;
    float2 sums = make_float2(0, 0);
#pragma unroll 1
    for (u32 pass = 0; pass < (alike ? 1 : 2); pass++) {
        const u8* first = pass == 0 ? gate_row : up_row;
        const float2 found = dots<true>(pass == 0 ? gate.kind : up.kind, first, alike ? up_row : first, p.input, token);
        sums = make_float2(pass == 0 ? found.x : sums.x, found.y);
    }
    if (threadIdx.x % WARP == 0) p.inner[u64(choice) * p.gate.rows + row] = sums.x / (1 + expf(-sums.x)) * sums.y;
}

struct Mix {
    Input input;  // a row for each choice
    const Expert* experts;
    const Choice* choices;
    float* stream;
    u32 expert_count, active, hidden, unused;
};

// The chosen experts' down projections, weighted and added to the stream. A block owns two channels of a token and
// its warps share out the choices, so the sum needs no atomics and has a fixed order.
KERNEL(mix, MIX_THREADS, Mix) {
    __shared__ float shares[MIX_THREADS / WARP][2];
    const u32 warp = threadIdx.x / WARP, pair = blockIdx.x, token = blockIdx.y;
    float2 total = make_float2(0, 0);
    for (u32 choice = token * p.active + warp; choice < (token + 1) * p.active; choice += MIX_THREADS / WARP) {
        const Choice chosen = p.choices[choice];
        const Matrix down = p.experts[min(chosen.expert, p.expert_count - 1)].down;
        const float2 sums = pair_dots<false>(down, pair, p.input, choice);
        total.x += chosen.weight * sums.x, total.y += chosen.weight * sums.y;
    }
    if (threadIdx.x % WARP == 0) shares[warp][0] = total.x, shares[warp][1] = total.y;
    __syncthreads();
    if (threadIdx.x >= 2 || 2 * pair + threadIdx.x >= p.hidden) return;
    float sum = 0;
    for (u32 other = 0; other < MIX_THREADS / WARP; other++) sum += shares[other][threadIdx.x];
    p.stream[token * p.hidden + 2 * pair + threadIdx.x] += sum;
}
