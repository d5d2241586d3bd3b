// Writing a cache, and reading it back. A head is held a unit a lane, by a *slot* of `head_dim / UNIT` lanes.
//
// Caches and positions come from the queue's table, so one recorded step serves any sequences at any positions.
#pragma once

#include "cache_rows.cuh"

// As `tare_quant::tiers` has them.
constexpr u32 FIRST_TOKENS = 12, BLOCK_TOKENS = 64, PAGE_TOKENS = BLOCK_TOKENS;

// One layer's keys, or its values. Each array has a share for every KV head.
struct Side {
    u8* rows;
    u8* window;  // null unless the type is tiered
    u8* means;
    float* balance;  // [head][power, divisor][channel], or null
    const u32* pages;  // as in `Paging`, or null
    u32 kind, row_bytes, row_count, window_count, mean_count, rotated, skipped_rows, unused;
};

enum Shift : u32 { STAY, RETIRE, RECALL };

// Consecutive tokens of one sequence, and its cache.
struct Run {
    Side sides[2];
    // The first token's row in the activations, its position in the cache, and the positions that it sees.
    u32 row, position, seen;
    u32 tokens;
    // Tokens from FIRST_TOKENS on that have left the window, once `shift` is done.
    u32 retired, shift;
};

// Runs of different sequences, which a grid's first axis takes `longest` tokens each.
struct Runs {
    const Run* table;
    float* queries;  // [row][head][channel]
    u32 longest, heads, kv_heads, head_dim;
    float levels[LEVEL_COUNT];
};

// A block's own copy of what it looks up most.
struct Fetched {
    Run run;
    float levels[LEVEL_COUNT];
};

DEVICE const Fetched& fetch_run(const Runs& runs, u32 index) {
    __shared__ Fetched own;
    if (threadIdx.x < sizeof(Run) / 4) {
        reinterpret_cast<u32*>(&own.run)[threadIdx.x] = load<u32>(reinterpret_cast<const u32*>(runs.table + index) + threadIdx.x);
    }
    if (threadIdx.x < LEVEL_COUNT) own.levels[threadIdx.x] = runs.levels[threadIdx.x];
    __syncthreads();
    return own;
}

DEVICE u32 place_of(const u32* pages, u32 row) { return pages ? load<u32>(pages + row / PAGE_TOKENS) * PAGE_TOKENS + row % PAGE_TOKENS : row; }
DEVICE u32 place_of(const Side& side, u32 row) { return place_of(side.pages, row + side.skipped_rows); }
DEVICE u8* stored_row(const Side& side, u32 head, u32 row) { return side.rows + (u64(head) * side.row_count + place_of(side, row)) * side.row_bytes; }
DEVICE u8* window_row(const Side& side, u32 dim, u32 head, u32 row) { return side.window + u64(head * side.window_count + row) * 2 * dim; }
DEVICE u8* mean_row(const Side& side, u32 dim, u32 head, u32 block) {
    return side.means + (u64(head) * side.mean_count + place_of(side, block * BLOCK_TOKENS) / BLOCK_TOKENS) * (2 + dim);
}

// The row of a position that is not retired.
DEVICE u8* live_row(const Run& run, const Side& side, u32 dim, u32 head, u32 position) {
    if (!side.window) return stored_row(side, head, position);
    return window_row(side, dim, head, position < FIRST_TOKENS ? position : position - run.retired);
}

// A unit of a position's row as it is stored, with its block's mean added back if it is retired.
DEVICE void read_row(const Fetched& own, const Side& side, u32 dim, u32 head, u32 position, bool retired, u32 unit, float* v) {
    const bool centred = retired && side.window;
    const u8* row = centred ? stored_row(side, head, position - FIRST_TOKENS) : live_row(own.run, side, dim, head, position);
    decode_cached(side.window && !retired ? u32(F16) : side.kind, row, unit, own.levels, v);
    if (!centred) return;
    float mean[UNIT];
    decode_cached(LEVELS_8, mean_row(side, dim, head, (position - FIRST_TOKENS) / BLOCK_TOKENS), unit, own.levels, mean);
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] += mean[i];
}

DEVICE float divisor_of(const Side& side, u32 dim, u32 head, u32 channel) {
    return side.balance ? side.balance[(2 * head + 1) * dim + channel] : 1;
}

// The same with every transform undone. A warp's slots come here together.
DEVICE void read_plain(const Fetched& own, const Side& side, u32 dim, u32 head, u32 position, bool retired, u32 unit, float* v) {
    read_row(own, side, dim, head, position, retired, unit, v);
    if (!side.rotated) return;
    float turned[UNIT];
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) turned[i] = v[i];
    hadamard(turned, dim / UNIT);
    if (side.window && !retired) return;
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) v[i] = turned[i] * divisor_of(side, dim, head, UNIT * unit + i);
}

// The channels of a head that RoPE turns in pairs, as `tiers::Pairs` has them.
struct Pairs {
    u32 channels, interleaved;
};

DEVICE u32 partner_of(Pairs pairs, u32 channel) {
    const u32 half = pairs.channels / 2;
    return channel >= pairs.channels ? channel : pairs.interleaved ? channel ^ 1 : channel < half ? channel + half : channel - half;
}

struct Store {
    Runs runs;
    const float* fresh[2];  // keys and values, [row][head][channel]
    const float* norms[2];  // for queries and keys, or null
    const float* angles;    // [row][cosines, sines]
    Pairs pairs;
    float eps;
    u32 unused;
};

// Norms a unit of a head and turns it.
DEVICE void turn(const Store& p, const float* head, const float* norm, const float* angles, u32 unit, float* v) {
    const u32 dim = p.runs.head_dim, half = p.pairs.channels / 2, first = UNIT * unit;
    float scale = 1, gains[UNIT];
    if (norm) {
        float squares = 0;
        load_floats(norm + first, gains);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) squares += v[i] * v[i];
        scale = rsqrtf(__fdividef(sum_over(squares, dim / UNIT), float(dim)) + p.eps);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] *= scale * gains[i];
    }
    if (first >= p.pairs.channels) return;
    if (!p.pairs.interleaved && half % UNIT == 0) {
        // The unit's partners and angles lie together.
        float partners[UNIT], cosines[UNIT], sines[UNIT];
        const u32 other = partner_of(p.pairs, first), pair = min(first, other);
        load_floats(head + other, partners), load_floats(angles + pair, cosines), load_floats(angles + half + pair, sines);
        if (norm) load_floats(norm + other, gains);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            const float partner = norm ? partners[i] * (scale * gains[i]) : partners[i];
            v[i] = v[i] * cosines[i] + (other < first ? partner : -partner) * sines[i];
        }
        return;
    }
#pragma unroll
    for (u32 i = 0; i < UNIT; i++) {
        const u32 channel = first + i, other = partner_of(p.pairs, channel);
        if (other == channel) continue;
        const u32 pair = p.pairs.interleaved ? channel / 2 : min(channel, other);
        const float partner = norm ? head[other] * (scale * norm[other]) : head[other];
        v[i] = v[i] * angles[pair] + (other < channel ? partner : -partner) * angles[half + pair];
    }
}

// Head norms and RoPE. Queries stay in place; keys and values are encoded into the cache. The grid's second axis runs
// over blocks of query heads, then of keys, then of values. A spare slot repeats the last head without writing.
KERNEL(store, THREADS, 8, Store) {
    const Runs& runs = p.runs;
    const Run& run = fetch_run(runs, blockIdx.x / runs.longest).run;
    wait_for_inputs();
    const u32 token = blockIdx.x % runs.longest, dim = runs.head_dim, lanes = dim / UNIT, slots = THREADS / lanes;
    if (token >= run.tokens) return;
    const u32 of_queries = (runs.heads + slots - 1) / slots, of_side = (runs.kv_heads + slots - 1) / slots;
    const u32 which = blockIdx.y < of_queries ? 0 : 1 + (blockIdx.y - of_queries) / of_side;
    const u32 heads = which == 0 ? runs.heads : runs.kv_heads, unit = threadIdx.x % lanes;
    const u32 wanted = (which == 0 ? blockIdx.y : (blockIdx.y - of_queries) % of_side) * slots + threadIdx.x / lanes;
    const u32 head = min(wanted, heads - 1);

    const u64 row = run.row + token, at = (row * heads + head) * dim;
    const float* source = (which == 0 ? runs.queries : p.fresh[which - 1]) + at;
    float v[UNIT];
    load_floats(source + UNIT * unit, v);
    if (which < 2) turn(p, source, p.norms[which], p.angles + row * p.pairs.channels, unit, v);
    // A query's channels have all been read before any is overwritten.
    __syncwarp();
    if (which == 0) {
        if (wanted < heads) store_floats(runs.queries + at + UNIT * unit, v);
        return;
    }
    const Side& side = run.sides[which - 1];
    if (side.rotated && !side.window) hadamard(v, lanes);
    encode(side.window ? u32(F16) : side.kind, v, live_row(run, side, dim, head, run.position + token), unit, wanted < heads);
}

struct Spread {
    Runs runs;  // one
    u16* out;   // [side][head][position][channel]
    u32 first, count, to_bf16, unused;
};

constexpr float LARGEST_F16 = 65504;

// A stretch of a cache as plain f16 or bf16, on a grid of (positions, KV head, side).
KERNEL(spread, THREADS, 8, Spread) {
    const Fetched& own = fetch_run(p.runs, 0);
    wait_for_inputs();
    const u32 dim = p.runs.head_dim, lanes = dim / UNIT, unit = threadIdx.x % lanes;
    const u32 index = (blockIdx.x * THREADS + threadIdx.x) / lanes, position = p.first + min(index, p.count - 1);
    const bool retired = position >= FIRST_TOKENS && position - FIRST_TOKENS < own.run.retired;
    float v[UNIT];
    read_plain(own, own.run.sides[blockIdx.z], dim, blockIdx.y, position, retired, unit, v);
    if (!p.to_bf16) {
        // A retired row was in f16 once, so only its rounding can have taken a finite value past that range.
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            if (fabsf(v[i]) > LARGEST_F16 && fabsf(v[i]) < INFINITY) v[i] = copysignf(LARGEST_F16, v[i]);
        }
    }
    const u64 row = u64(blockIdx.z * gridDim.y + blockIdx.y) * p.count + index;
    if (index < p.count) reinterpret_cast<uint4*>(p.out)[row * lanes + unit] = halves_of(v, p.to_bf16);
}
