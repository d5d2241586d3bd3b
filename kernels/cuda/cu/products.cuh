// Matrix products in f32 for up to four tokens, fused with what comes before and after them.
//
// A warp reads two rows of weights against its tokens, so each weight is read once and the inputs come from the
// first-level cache. Each kernel has a form for one token and one for a few, whose second axis runs over sets of them.
#pragma once

#include "matrix.cuh"

constexpr u32 FEW_TOKENS = 4;
constexpr u32 MOST_PRODUCTS = 4;
// Of each of a warp's rows.
constexpr u32 PREFETCHED_BYTES = 8192;

struct Input {
    const float* values;  // [token][column]
    const float* norm;    // an RMS norm's weights, or null
    float eps;
    u32 stride, tokens;
    // The weights are ones, and no row is divided by its size. So a kernel that takes a norm serves where there is none.
    u32 is_plain;
};

// For each token, the products with two rows.
template <u32 TOKENS> struct Dots {
    float first[TOKENS], second[TOKENS];
};

// Adds a unit's share of the dot products, and of the inputs' sums of squares.
template <bool NORMED, u32 TOKENS>
DEVICE void add_unit(const float* a, const float* b, u32 unit, const Input& in, u32 token, Dots<TOKENS>& sums, float* squares) {
    float gain[UNIT];
    if constexpr (NORMED) load_floats(in.norm + UNIT * unit, gain);
#pragma unroll
    for (u32 t = 0; t < TOKENS; t++) {
        float x[UNIT];
        load_floats(in.values + u64(min(token + t, in.tokens - 1)) * in.stride + UNIT * unit, x);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            if constexpr (NORMED) squares[t] += x[i] * x[i], x[i] *= gain[i];
            sums.first[t] += a[i] * x[i], sums.second[t] += b[i] * x[i];
        }
    }
}

template <u32 KIND, bool NORMED, u32 AHEAD, u32 TOKENS>
DEVICE void lane_dots(Row first, Row second, u32 units, const Input& in, u32 token, Dots<TOKENS>& sums, float* squares) {
    const u32 lane = threadIdx.x % WARP;
    float a[UNIT], b[UNIT];
    if constexpr (KIND == F16 || KIND == BF16) {
        // Memory alone limits these, so a lane keeps AHEAD units of each row on their way at all times.
        uint4 firsts[AHEAD] = {}, seconds[AHEAD] = {};
#pragma unroll
        for (u32 i = 0; i < AHEAD; i++) {
            const u32 unit = lane + i * WARP;
            if (unit < units) firsts[i] = load_once(first.data + 16 * unit), seconds[i] = load_once(second.data + 16 * unit);
        }
#pragma unroll 1
        for (u32 base = lane; base < units; base += AHEAD * WARP) {
#pragma unroll
            for (u32 i = 0; i < AHEAD; i++) {
                const u32 unit = base + i * WARP, next = unit + AHEAD * WARP;
                if (unit >= units) break;
                widen_halves<KIND>(firsts[i], a), widen_halves<KIND>(seconds[i], b);
                if (next < units) firsts[i] = load_once(first.data + 16 * next), seconds[i] = load_once(second.data + 16 * next);
                add_unit<NORMED>(a, b, unit, in, token, sums, squares);
            }
        }
    } else {
#pragma unroll (TOKENS == 1 && (KIND == Q4_K || KIND == Q5_K || KIND == Q6_K || KIND == Q8_0) ? 2 : 1)
        for (u32 unit = lane; unit < units; unit += WARP) {
            weights_of<KIND>(first, unit, a), weights_of<KIND>(second, unit, b);
            add_unit<NORMED>(a, b, unit, in, token, sums, squares);
        }
    }
}

// Two rows of the type and width of `like`, times the inputs from `token` on, in every lane. A norm's divisor is
// applied last, which saves a pass.
template <bool NORMED, u32 TOKENS, u32 AHEAD = 4>
DEVICE Dots<TOKENS> dots(const Matrix& like, Row first, Row second, const Input& in, u32 token) {
    Dots<TOKENS> sums = {};
    float squares[TOKENS] = {};
    switch (like.kind) {
#define CASE(KIND) case KIND: lane_dots<KIND, NORMED, AHEAD>(first, second, like.columns / UNIT, in, token, sums, squares); break;
        EACH_WEIGHT_KIND(CASE)
#undef CASE
    }
#pragma unroll
    for (u32 t = 0; t < TOKENS; t++) {
        const float scale = NORMED && !in.is_plain ? rsqrtf(__fdividef(sum_over(squares[t], WARP), float(like.columns)) + in.eps) : 1;
        sums.first[t] = scale * sum_over(sums.first[t], WARP), sums.second[t] = scale * sum_over(sums.second[t], WARP);
    }
    return sums;
}

DEVICE void prefetch_row(const Matrix& m, u32 row) {
    if (threadIdx.x % WARP == 0) prefetch(row_of(m, row).data, min(m.row_bytes, PREFETCHED_BYTES));
}

// Rows `row` and the next. A normed product sets its output; one that is not normed adds to it.
template <bool NORMED, u32 TOKENS> DEVICE void put_pair(const Matrix& m, u32 row, const Input& in, float* out) {
    const u32 token = blockIdx.y * TOKENS, lane = threadIdx.x % WARP;
    if (token == 0) prefetch_row(m, row), prefetch_row(m, row + 1);
    wait_for_inputs();
    const Dots<TOKENS> sums = dots<NORMED, TOKENS>(m, row_of(m, row), row_of(m, row + 1), in, token);
    if (lane >= 2 || row + lane >= m.rows) return;
#pragma unroll
    for (u32 t = 0; t < TOKENS; t++) {
        float* at = out + u64(token + t) * m.rows + row + lane;
        const float sum = (lane == 0 ? sums.first[t] : sums.second[t]) + (m.bias ? m.bias[row + lane] : 0);
        if (token + t < in.tokens) *at = NORMED ? sum : *at + sum;
    }
}

DEVICE u32 warp_index() { return blockIdx.x * WARPS + threadIdx.x / WARP; }

struct Project {
    Input input;
    Matrix matrices[MOST_PRODUCTS];  // those unused have no rows
    float* outs[MOST_PRODUCTS];
};

// Norm, then up to four projections.
template <u32 TOKENS> DEVICE void project_tokens(const Project& p) {
    u32 pair = warp_index(), which = 0;
    for (; which < MOST_PRODUCTS && pair >= (p.matrices[which].rows + 1) / 2; which++) pair -= (p.matrices[which].rows + 1) / 2;
    if (which < MOST_PRODUCTS) put_pair<true, TOKENS>(p.matrices[which], 2 * pair, p.input, p.outs[which]);
}

KERNEL(project, THREADS, 4, Project) { project_tokens<1>(p); }
KERNEL(project_few, THREADS, 3, Project) { project_tokens<FEW_TOKENS>(p); }

struct Accumulate {
    Input input;
    Matrix matrix;
    float* residual;
};

// A projection, added to the residual.
template <u32 TOKENS> DEVICE void accumulate_tokens(const Accumulate& p) {
    if (2 * warp_index() < p.matrix.rows) put_pair<false, TOKENS>(p.matrix, 2 * warp_index(), p.input, p.residual);
}

KERNEL(accumulate, THREADS, 4, Accumulate) { accumulate_tokens<1>(p); }
KERNEL(accumulate_few, THREADS, 3, Accumulate) { accumulate_tokens<FEW_TOKENS>(p); }

struct Choice {
    u32 expert;
    float weight;
};

struct Expert {
    Matrix gate, up, down;
};

// A limit of 0 stands for silu(gate) × up. Any other is `Gating::Clamped`.
struct Gating {
    float slope, limit;
};

DEVICE float gated_by(Gating gating, float gate, float up) {
    if (gating.limit == 0) return silu(gate) * up;
    gate = fminf(gate, gating.limit);
    return gate * sigmoid(gating.slope * gate) * (fminf(fmaxf(up, -gating.limit), gating.limit) + 1);
}

DEVICE float bias_of(const Matrix& m, u32 row) { return m.bias ? m.bias[min(row, m.rows - 1)] : 0; }

struct Gate {
    Input input;
    Matrix gate, up;
    // With experts, they stand for `gate` and `up`, and the grid's second axis runs over all tokens' choices.
    const Expert* experts;
    const Choice* choices;
    float* inner;  // [token or choice][row]
    u32 inner_stride, choices_a_token;
    Gating gating;
};

// Norm, then gate and up, gated.
template <u32 TOKENS> DEVICE void gate_tokens(const Gate& p) {
    const u32 row = warp_index(), token = p.experts ? blockIdx.y / p.choices_a_token : blockIdx.y * TOKENS;
    const Matrix *gate = &p.gate, *up = &p.up;
    if (p.experts) {
        wait_for_inputs();
        const Expert& expert = p.experts[p.choices[blockIdx.y].expert];
        gate = &expert.gate, up = &expert.up;
    }
    if (row >= gate->rows) return;
    prefetch_row(*gate, row), prefetch_row(*up, row);
    if (!p.experts) wait_for_inputs();
    // Matrices of two kinds take a pass each.
    const bool alike = gate->kind == up->kind;
    // Lane `t` keeps token `t`'s, which leaves the second pass its registers.
    const u32 lane = threadIdx.x % WARP;
    float gated = 0, raised = 0;
#pragma unroll 1
    for (u32 pass = 0; pass < (alike ? 1 : 2); pass++) {
        const Matrix& own = *(pass == 0 ? gate : up);
        const Dots<TOKENS> found = dots<true, TOKENS>(own, row_of(own, row), row_of(alike ? *up : own, row), p.input, token);
#pragma unroll
        for (u32 t = 0; t < TOKENS; t++) {
            if (lane == t) gated = pass == 0 ? found.first[t] : gated, raised = found.second[t];
        }
    }
    if (lane >= TOKENS || token + lane >= p.input.tokens) return;
    p.inner[u64(blockIdx.y * TOKENS + lane) * p.inner_stride + row] = gated_by(p.gating, gated + bias_of(*gate, row), raised + bias_of(*up, row));
}

KERNEL(gate, THREADS, 4, Gate) { gate_tokens<1>(p); }
KERNEL(gate_few, THREADS, 3, Gate) { gate_tokens<FEW_TOKENS>(p); }
