// Moving a tiered cache's blocks out of its window and back. `TieredHead` in `kernels/cpu` states the method.
#pragma once

#include "cache.cuh"

constexpr u32 LARGEST_HEAD = 256;

// Adds up each channel's power in the queries until a block has retired, on a grid of (run, KV head).
KERNEL(observe, THREADS, 4, Runs) {
    const Run& run = fetch_run(p, blockIdx.x).run;
    wait_for_inputs();
    if (!run.sides[0].balance || run.retired) return;
    const u32 group = p.heads / p.kv_heads;
    float* powers = run.sides[0].balance + blockIdx.y * 2 * p.head_dim;
    for (u32 channel = threadIdx.x; channel < p.head_dim; channel += THREADS) {
        float power = powers[channel];
        for (u32 token = 0; token < run.tokens; token++) {
            const float* queries = p.queries + (u64(run.row + token) * p.heads + blockIdx.y * group) * p.head_dim + channel;
            for (u32 head = 0; head < group; head++) power += queries[head * p.head_dim] * queries[head * p.head_dim];
            if (run.position + token == 0) power = 0;
        }
        powers[channel] = power;
    }
}

DEVICE float share_of(float value, float total) { return 1e-8f + (total > 0 ? value / total : 0); }

DEVICE void choose_divisors(const Side& keys, u32 dim, u32 head, Pairs pairs) {
    __shared__ float variances[LARGEST_HEAD];
    const u16* tokens = reinterpret_cast<const u16*>(window_row(keys, dim, head, FIRST_TOKENS));
    for (u32 channel = threadIdx.x; channel < dim; channel += THREADS) {
        float variance = 0;
        for (u32 block = 0; block < 2; block++) {
            const u16* values = tokens + block * BLOCK_TOKENS * dim + channel;
            float mean = 0;
            for (u32 token = 0; token < BLOCK_TOKENS; token++) mean += from_f16(values[token * dim]);
            for (u32 token = 0; token < BLOCK_TOKENS; token++) {
                const float off = from_f16(values[token * dim]) - mean / BLOCK_TOKENS;
                variance += off * off;
            }
        }
        variances[channel] = variance;
    }
    __syncthreads();
    float* powers = keys.balance + head * 2 * dim;
    float all_variance = 0, all_power = 0;
    for (u32 channel = 0; channel < dim; channel++) all_variance += variances[channel], all_power += powers[channel];
    for (u32 a = threadIdx.x; a < dim; a += THREADS) {
        const u32 b = partner_of(pairs, a);
        powers[dim + a] = sqrtf(sqrtf(share_of(variances[a] + variances[b], all_variance) / share_of(powers[a] + powers[b], all_power)));
    }
    __syncthreads();
}

// A unit of one of the window's recent tokens, divided and rotated.
DEVICE void read_rotated(const Side& side, u32 dim, u32 head, u32 token, u32 unit, float* v) {
    decode<F16>(window_row(side, dim, head, FIRST_TOKENS + token), unit, v);
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] /= divisor_of(side, dim, head, UNIT * unit + i);
    hadamard(v, dim / UNIT);
}

DEVICE void retire(const Fetched& own, const Side& side, u32 dim, u32 head, Pairs pairs) {
    __shared__ float shares[THREADS * UNIT];
    const u32 lanes = dim / UNIT, unit = threadIdx.x % lanes, slot = threadIdx.x / lanes, slots = THREADS / lanes;
    const u32 block = own.run.retired / BLOCK_TOKENS - 1;
    if (block == 0 && side.balance) choose_divisors(side, dim, head, pairs);
    float v[UNIT], mean[UNIT] = {};
    for (u32 token = slot; token < BLOCK_TOKENS; token += slots) {
        read_rotated(side, dim, head, token, unit, v);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) mean[i] += v[i] / BLOCK_TOKENS;
    }
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) shares[UNIT * threadIdx.x + i] = mean[i], mean[i] = 0;
    __syncthreads();
    for (u32 other = 0; other < slots; other++) {
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) mean[i] += shares[other * dim + UNIT * unit + i];
    }
    encode_bytes(mean, lanes, mean_row(side, dim, head, block), unit, slot == 0);
    for (u32 token = slot; token < BLOCK_TOKENS; token += slots) {
        read_rotated(side, dim, head, token, unit, v);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] -= mean[i];
        encode_levels(side.kind, v, lanes, own.levels, stored_row(side, head, block * BLOCK_TOKENS + token), unit);
        // No other thread reads this unit again, so the newer block's can take its place.
        uint4* place = reinterpret_cast<uint4*>(window_row(side, dim, head, FIRST_TOKENS + token)) + unit;
        *place = place[BLOCK_TOKENS * lanes];
    }
}

// After a cut, the tokens of the block that it falls in come back as they were quantised.
DEVICE void recall(const Fetched& own, const Side& side, u32 dim, u32 head) {
    const u32 lanes = dim / UNIT, unit = threadIdx.x % lanes, end = own.run.position;
    for (u32 base = FIRST_TOKENS + own.run.retired; base < end; base += THREADS / lanes) {
        const u32 position = base + threadIdx.x / lanes;
        float v[UNIT];
        read_plain(own, side, dim, head, min(position, end - 1), true, unit, v);
        encode(F16, v, window_row(side, dim, head, position - own.run.retired), unit, position < end);
    }
}

struct ShiftBlocks {
    Runs runs;
    Pairs pairs;
};

// Readies the window for a run's first token, on a grid of (run, KV head, side). Mostly there is nothing to do.
KERNEL(shift_blocks, THREADS, 4, ShiftBlocks) {
    const Fetched& own = fetch_run(p.runs, blockIdx.x);
    wait_for_inputs();
    const Side& side = own.run.sides[blockIdx.z];
    if (side.window && own.run.shift == RETIRE) retire(own, side, p.runs.head_dim, blockIdx.y, p.pairs);
    if (side.window && own.run.shift == RECALL) recall(own, side, p.runs.head_dim, blockIdx.y);
}
