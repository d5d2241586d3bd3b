// Writing a cache and attending over it. A head is held a unit a lane, by `head_dim / UNIT` lanes.
//
// Positions are read from device memory, so one recorded step serves at every position.
#pragma once

#include "formats.cuh"

// Query heads that share one pass over a KV head.
constexpr u32 SHARED_HEADS = 4;
constexpr u32 FEWEST_SPLIT_TOKENS = 32;

// One layer's keys, or its values. Each array has a share for every KV head.
struct Side {
    u8* rows;
    u8* window;  // null unless the type is tiered
    const u8* means;
    float* balance;  // [head][power, divisor][channel], or null
    u32 kind, row_bytes, row_count, window_count, mean_count, rotated;
    float levels[16];
};

// A run of one sequence's tokens, and its cache.
struct Run {
    Side sides[2];
    float* queries;        // [token][head][channel]
    const u32* positions;  // [token]
    u32 tokens, heads, kv_heads, head_dim;
    // Tokens from `first_tokens` on that have left the window, in blocks of `block_tokens`.
    u32 retired, first_tokens, block_tokens;
    // Positions from here on have no row.
    u32 limit;
};

// The row of a position that is not retired.
DEVICE u8* live_row(const Run& run, const Side& side, u32 head, u32 position) {
    if (!side.window) return side.rows + (u64(head) * side.row_count + position) * side.row_bytes;
    const u32 row = position < run.first_tokens + run.retired ? min(position, run.first_tokens - 1) : position - run.retired;
    return side.window + (u64(head) * side.window_count + row) * 2 * run.head_dim;
}

struct Store {
    Run run;
    const float* fresh[2];  // keys and values, [token][head][channel]
    const float* norms[2];  // for queries and keys, or null
    const float* angles;    // [token][cosines, sines]
    float eps;
    u32 interleaved;
};

// Head norms and RoPE. Queries stay in place; keys and values are encoded into the cache. A warp takes one head of
// one token, and its spare lanes repeat the others without writing.
KERNEL(store, THREADS, Store) {
    const Run& run = p.run;
    const u32 token = blockIdx.x, lanes = run.head_dim / UNIT, unit = threadIdx.x % lanes;
    const bool writes = threadIdx.x % WARP < lanes;
    u32 head = blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP, which = 0;
    if (head >= run.heads) which = 1 + (head - run.heads) / run.kv_heads, head = (head - run.heads) % run.kv_heads;
    if (which > 2) return;

    const u64 at = (u64(token) * (which == 0 ? run.heads : run.kv_heads) + head) * run.head_dim + UNIT * unit;
    const float* source = which == 0 ? run.queries : p.fresh[which - 1];
    float v[UNIT], squares = 0;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] = source[at + i], squares += v[i] * v[i];
    // The spare lanes have read a query before any lane overwrites it.
    __syncwarp();
    if (which < 2) {
        if (p.norms[which]) {
            const float scale = 1 / sqrtf(sum_over(squares, lanes) / float(run.head_dim) + p.eps);
#pragma unroll
            for (u32 i = 0; i < UNIT; i++) v[i] *= scale * p.norms[which][UNIT * unit + i];
        }
        const u32 pairs = run.head_dim / 2;
        const float* angles = p.angles + u64(token) * run.head_dim;
        float partner[UNIT];
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) partner[i] = p.interleaved ? v[i ^ 1] : across(v[i], lanes / 2);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            const u32 channel = UNIT * unit + i, pair = p.interleaved ? channel / 2 : channel % pairs;
            const bool second = p.interleaved ? channel % 2 == 1 : channel >= pairs;
            v[i] = v[i] * angles[pair] + (second ? partner[i] : -partner[i]) * angles[pairs + pair];
        }
    }
    if (which == 0) {
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            if (writes) run.queries[at + i] = v[i];
        }
        return;
    }
    const Side& side = run.sides[which - 1];
    const u32 position = run.positions[token];
    if (position >= run.limit) return;
    if (side.rotated && !side.window) hadamard(v, lanes);
    encode(side.window ? u32(F16) : side.kind, v, live_row(run, side, head, position), unit, writes);
}

// Adds up each channel's power in the queries, for tiered keys. A block takes a KV head.
KERNEL(observe, THREADS, Run) {
    const u32 group = p.heads / p.kv_heads;
    float* powers = p.sides[0].balance + blockIdx.x * 2 * p.head_dim;
    for (u32 channel = threadIdx.x; channel < p.head_dim; channel += THREADS) {
        float power = powers[channel];
        for (u32 token = 0; token < p.tokens; token++) {
            const float* queries = p.queries + (u64(token) * p.heads + blockIdx.x * group) * p.head_dim + channel;
            for (u32 head = 0; head < group; head++) power += queries[head * p.head_dim] * queries[head * p.head_dim];
            if (p.positions[token] == 0) power = 0;
        }
        powers[channel] = power;
    }
}

// A unit of a position's row as it is stored, with its block's mean added back if it is retired.
DEVICE void read_row(
    const Run& run, const Side& side, u32 head, u32 position, bool retired, u32 unit, const float* levels, float* v
) {
    const bool centred = retired && side.window;
    const u32 index = position - run.first_tokens;
    const u8* row = centred ? side.rows + (u64(head) * side.row_count + index) * side.row_bytes
                            : live_row(run, side, head, position);
    decode_cached(side.window && !retired ? u32(F16) : side.kind, row, unit, levels, v);
    if (!centred) return;
    float mean[UNIT];
    const u64 block = u64(head) * side.mean_count + index / run.block_tokens;
    decode_cached(LEVELS_8, side.means + block * (2 + run.head_dim), unit, levels, mean);
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] += mean[i];
}

struct Attend {
    Run run;
    float* out;       // [token][head][channel]
    float* partials;  // [token][head][split][channels, top, total]
    u32* counters;    // one for each place on the grid's first two axes
};

// Causal attention with an online softmax, on a grid of (token, group of query heads, split of the cache).
// Splits past the sequence's end leave at once, and the last to finish merges the rest.
KERNEL(attend, THREADS, Attend) {
    __shared__ float levels[2][16];
    __shared__ float slot_sums[SHARED_HEADS][THREADS * UNIT];
    __shared__ float slot_tops[SHARED_HEADS][WARP], slot_totals[SHARED_HEADS][WARP];
    const Run& run = p.run;
    const Side &keys = run.sides[0], &values = run.sides[1];
    const u32 dim = run.head_dim, lanes = dim / UNIT, unit = threadIdx.x % lanes;
    const u32 slot = threadIdx.x / lanes, slots = THREADS / lanes;
    const u32 group = run.heads / run.kv_heads, passes = gridDim.y / run.kv_heads;
    const u32 token = blockIdx.x, kv_head = blockIdx.y / passes, skipped = blockIdx.y % passes * SHARED_HEADS;
    const u32 heads = min(SHARED_HEADS, group - skipped);
    const u64 first_head = u64(token) * run.heads + kv_head * group + skipped;

    const u32 length = min(run.positions[token], run.limit - 1) + 1;
    const u32 share = max(FEWEST_SPLIT_TOKENS, (length + gridDim.z - 1) / gridDim.z);
    const u32 splits = (length + share - 1) / share;
    if (blockIdx.z >= splits) return;
    if (threadIdx.x < 32) levels[threadIdx.x / 16][threadIdx.x % 16] = run.sides[threadIdx.x / 16].levels[threadIdx.x % 16];
    __syncthreads();

    float q[SHARED_HEADS][UNIT], sums[SHARED_HEADS][UNIT] = {}, tops[SHARED_HEADS], totals[SHARED_HEADS] = {};
#pragma unroll
    for (u32 h = 0; h < SHARED_HEADS; h++) tops[h] = -3e38f;

    // Retired tokens go first, so that the sums can be turned back before the window's plain values join them.
    // With none retired, the last segment holds everything.
    const u32 first = run.retired ? run.first_tokens : 0;
#pragma unroll 1
    for (u32 segment = run.retired ? 0 : 2; segment < 3; segment++) {
        const bool retired = segment == 0;
        const u32 begin = max(blockIdx.z * share, retired ? first : segment == 1 ? 0 : first + run.retired);
        const u32 end = min(min((blockIdx.z + 1) * share, length), retired ? first + run.retired : segment == 1 ? first : length);
        if (begin >= end) continue;
#pragma unroll
        for (u32 h = 0; h < SHARED_HEADS; h++) {
            load_floats(run.queries + (first_head + min(h, heads - 1)) * dim + UNIT * unit, q[h]);
#pragma unroll
            for (u32 i = 0; i < UNIT; i++) {
                const float divisor = retired && keys.balance ? keys.balance[(2 * kv_head + 1) * dim + UNIT * unit + i] : 1;
                q[h][i] *= divisor * rsqrtf(float(dim));
            }
            if (keys.window ? retired : keys.rotated) hadamard(q[h], lanes);
        }
        // Every slot goes round as often as any other, since a warp's slots shuffle together.
        for (u32 base = begin; base < end; base += slots) {
            const u32 position = min(base + slot, end - 1);
            float k[UNIT], v[UNIT];
            read_row(run, keys, kv_head, position, retired, unit, levels[0], k);
            read_row(run, values, kv_head, position, retired, unit, levels[1], v);
#pragma unroll
            for (u32 h = 0; h < SHARED_HEADS; h++) {
                float score = 0;
#pragma unroll
                for (u32 i = 0; i < UNIT; i++) score += q[h][i] * k[i];
                score = sum_over(score, lanes);
                if (base + slot >= end) score = -INFINITY;
                const float top = fmaxf(tops[h], score), fade = __expf(tops[h] - top), weight = __expf(score - top);
                tops[h] = top, totals[h] = totals[h] * fade + weight;
#pragma unroll
                for (u32 i = 0; i < UNIT; i++) sums[h][i] = sums[h][i] * fade + weight * v[i];
            }
        }
        if (retired && values.window) {
#pragma unroll
            for (u32 h = 0; h < SHARED_HEADS; h++) hadamard(sums[h], lanes);
        }
    }
#pragma unroll
    for (u32 h = 0; h < SHARED_HEADS; h++) {
        if (values.rotated && !values.window) hadamard(sums[h], lanes);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) slot_sums[h][UNIT * threadIdx.x + i] = sums[h][i];
        if (unit == 0) slot_tops[h][slot] = tops[h], slot_totals[h][slot] = totals[h];
    }
    __syncthreads();

    for (u32 at = threadIdx.x; at < heads * dim; at += THREADS) {
        const u32 h = at / dim, channel = at % dim;
        float top = -3e38f, total = 0, sum = 0;
        for (u32 s = 0; s < slots; s++) top = fmaxf(top, slot_tops[h][s]);
        for (u32 s = 0; s < slots; s++) {
            const float weight = __expf(slot_tops[h][s] - top);
            total += weight * slot_totals[h][s], sum += weight * slot_sums[h][s * dim + channel];
        }
        if (splits == 1) {
            p.out[first_head * dim + at] = sum / total;
            continue;
        }
        float* partial = p.partials + ((first_head + h) * gridDim.z + blockIdx.z) * (dim + 2);
        partial[channel] = sum;
        if (channel == 0) partial[dim] = top, partial[dim + 1] = total;
    }
    if (splits == 1 || !finishes_last(p.counters + token * gridDim.y + blockIdx.y, splits)) return;

    for (u32 at = threadIdx.x; at < heads * dim; at += THREADS) {
        const float* partial = p.partials + (first_head + at / dim) * gridDim.z * (dim + 2);
        float top = -3e38f, total = 0, sum = 0;
#pragma unroll 8
        for (u32 s = 0; s < splits; s++) {
            const float* part = partial + s * (dim + 2);
            const float own = __ldcg(part + dim), higher = fmaxf(top, own);
            const float fade = __expf(top - higher), weight = __expf(own - higher);
            total = total * fade + weight * __ldcg(part + dim + 1), sum = sum * fade + weight * __ldcg(part + at % dim);
            top = higher;
        }
        p.out[first_head * dim + at] = sum / total;
    }
}
