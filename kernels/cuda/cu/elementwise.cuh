// The operations within a row that multiply no matrix.
#pragma once

#include "warp.cuh"

// As `Operation` in `src/elementwise.rs`.
enum Operation : u32 { SELECT, SILU, SIGMOID, TIMES, MULTIPLY, SUM, JOIN, REPEAT, BLEND, SPREAD };

// A stride of 0 gives all rows the same.
struct Operand {
    const float* values;
    u32 stride, width;
};

struct Elementwise {
    Operand left, right, shares;
    float* out;  // may be `left`, where they are as wide
    u32 operation, width;
    // Of every `period` channels of `left`, SELECT takes the `count` from `first` on.
    u32 period, first, count;
    float factor;
};

DEVICE float elementwise_result(const Elementwise& p, u32 channel) {
    const auto row_of = [](const Operand& operand) { return operand.values + u64(blockIdx.x) * operand.stride; };
    const float *left = row_of(p.left), *right = row_of(p.right);
    switch (p.operation) {
        case SELECT: return left[channel / p.count * p.period + p.first + channel % p.count];
        case SILU: return silu(left[channel]);
        case SIGMOID: return sigmoid(left[channel]);
        case TIMES: return left[channel] * p.factor;
        case MULTIPLY: return left[channel] * right[channel / (p.width / p.right.width)];
        case SUM: return left[channel] + right[channel];
        case JOIN: return channel < p.left.width ? left[channel] : right[channel - p.left.width];
        case REPEAT: return left[channel % p.left.width];
        case SPREAD: return left[channel] + right[channel % p.right.width] * row_of(p.shares)[channel / p.right.width];
    }
    float blended = 0;
    for (u32 at = channel; at < p.left.width; at += p.width) blended += sigmoid(left[at]) * right[at];
    return blended * p.factor;
}

// On a grid of (row, channels).
KERNEL(elementwise, THREADS, 8, Elementwise) {
    wait_for_inputs();
    const u32 channel = blockIdx.y * THREADS + threadIdx.x;
    if (channel < p.width) p.out[u64(blockIdx.x) * p.width + channel] = elementwise_result(p, channel);
}

struct NormRuns {
    const float* values;   // [run][channel]
    const float* gates;    // the same, or null
    const float* weights;  // for `weighted_runs`, which then repeat
    float* out;            // may be `values` or `gates`
    float eps;
    u32 runs, run_width, weighted_runs;
    u32 gate, unused;  // SILU or SIGMOID
};

// The RMS norm of each run, times its activated gates. A warp takes a run.
KERNEL(norm_runs, THREADS, 4, NormRuns) {
    wait_for_inputs();
    const u32 run = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (run >= p.runs) return;
    const u64 start = u64(run) * p.run_width;
    const float* weights = p.weights + run % p.weighted_runs * p.run_width;
    float squares = 0;
#pragma unroll 8
    for (u32 at = threadIdx.x % WARP; at < p.run_width; at += WARP) squares += p.values[start + at] * p.values[start + at];
    const float scale = rsqrtf(__fdividef(sum_over(squares, WARP), float(p.run_width)) + p.eps);
    for (u32 at = threadIdx.x % WARP; at < p.run_width; at += WARP) {
        const float gate = !p.gates ? 1 : p.gate == SILU ? silu(p.gates[start + at]) : sigmoid(p.gates[start + at]);
        p.out[start + at] = p.values[start + at] * scale * weights[at] * gate;
    }
}
