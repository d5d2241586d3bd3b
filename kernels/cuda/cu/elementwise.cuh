// The operations that take each value alone, or only move it.
#pragma once

#include "warp.cuh"

enum Operation : u32 { COPY, SILU, SIGMOID, MULTIPLY, SUM, JOIN };

struct Elementwise {
    const float *left, *right;
    float* out;  // may be `left`, where they are as wide
    u32 operation, width, left_stride;
    // Of every `period` channels of `left`, the `count` from `first` on.
    u32 period, first, count;
    // A stride of 0 gives all rows the same, and a width of 1 all channels.
    u32 right_stride, right_width;
};

// On a grid of (row, channels).
KERNEL(elementwise, THREADS, 8, Elementwise) {
    wait_for_inputs();
    const u32 channel = blockIdx.y * THREADS + threadIdx.x;
    if (channel >= p.width) return;
    const float *left = p.left + u64(blockIdx.x) * p.left_stride, *right = p.right + u64(blockIdx.x) * p.right_stride;
    float value = p.operation == JOIN && channel >= p.left_stride ? right[channel - p.left_stride]
                                                                  : left[channel / p.count * p.period + p.first + channel % p.count];
    switch (p.operation) {
        case SILU: value = silu(value); break;
        case SIGMOID: value = sigmoid(value); break;
        case MULTIPLY: value *= right[min(channel, p.right_width - 1)]; break;
        case SUM: value += right[min(channel, p.right_width - 1)]; break;
    }
    p.out[u64(blockIdx.x) * p.width + channel] = value;
}
