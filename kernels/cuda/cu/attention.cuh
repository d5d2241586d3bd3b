// Attention in f32 for a few tokens of each sequence, over a cache of any type as it lies.
#pragma once

#include "cache.cuh"

// Query heads that share one pass over a KV head.
constexpr u32 SHARED_HEADS = 4;
constexpr u32 FEWEST_SPLIT_TOKENS = 32;
// Of a split.
constexpr u32 PREFETCHED_PAGES = 3;

struct Attend {
    Runs runs;
    float* out;       // [row][head][channel]
    float* partials;  // [place on the grid's first axis][head][split][channels, top, total, two unused]
    u32* counters;    // one for each place on the grid's first two axes
    const float* sinks;   // [head], or null
    const float* groups;  // [row][group]: the numbers of those that an index chose, in rising order. Only `attend_chosen` has them.
    u32 group_count, group_tokens;
};

// The positions that a token sees, numbered from 0. With CHOSEN, they are those of its groups and of the unfinished one.
template <bool CHOSEN> struct Seen {
    const float* groups;
    // The positions before the token's own, and that one. Then how many of them are in groups, and how many are left out.
    u32 length, grouped, skipped, group_tokens;

    __device__ __forceinline__ Seen(const Attend& p, u32 row, u32 all) : groups(p.groups + u64(row) * p.group_count), length(all), group_tokens(p.group_tokens) {
        const bool chooses = CHOSEN && length / group_tokens > p.group_count;
        grouped = chooses ? p.group_count * group_tokens : 0;
        skipped = chooses ? length / group_tokens * group_tokens - grouped : 0;
    }

    __device__ __forceinline__ u32 count() const { return length - skipped; }

    // Whatever the groups hold, it is from `low` on and before `high`.
    __device__ __forceinline__ u32 position(u32 number, u32 low, u32 high) const {
        if (!CHOSEN) return number;
        const u32 found = number < grouped ? u32(fmaxf(groups[number / group_tokens], 0)) * group_tokens + number % group_tokens : number + skipped;
        return min(max(found, low), high - 1);
    }

    // How many are before `edge`.
    __device__ __forceinline__ u32 before(u32 edge) const {
        if (!CHOSEN) return edge;
        u32 low = 0, high = count();
        while (low < high) {
            const u32 middle = (low + high) / 2;
            if (position(middle, 0, length) < edge) low = middle + 1;
            else high = middle;
        }
        return low;
    }
};

// A slot's online softmax, for each of its heads.
struct Attending {
    float queries[SHARED_HEADS][UNIT], sums[SHARED_HEADS][UNIT], tops[SHARED_HEADS], totals[SHARED_HEADS];
};

// Takes in the positions from `begin` to `end`, AT_ONCE for each slot. `read(side, position, v)` gives a unit.
// Every slot goes round as often as any other, since a warp's slots shuffle together.
template <u32 AT_ONCE, class Read> DEVICE void attend_over(Attending& s, u32 begin, u32 end, u32 lanes, Read read) {
    const u32 slots = THREADS / lanes;
    for (u32 base = begin; base < end; base += AT_ONCE * slots) {
        const u32 first = base + threadIdx.x / lanes;
        float scores[AT_ONCE][SHARED_HEADS] = {}, keys[AT_ONCE][UNIT], values[AT_ONCE][UNIT];
#pragma unroll
        for (u32 at = 0; at < AT_ONCE; at++) {
            read(0, min(first + at * slots, end - 1), keys[at]);
            read(1, min(first + at * slots, end - 1), values[at]);
        }
#pragma unroll
        for (u32 each = 0; each < AT_ONCE * SHARED_HEADS; each++) {
            const u32 at = each / SHARED_HEADS, h = each % SHARED_HEADS;
#pragma unroll
            for (u32 i = 0; i < UNIT; i++) scores[at][h] += s.queries[h][i] * keys[at][i];
        }
        for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
            for (u32 each = 0; each < AT_ONCE * SHARED_HEADS; each++) {
                float& score = scores[each / SHARED_HEADS][each % SHARED_HEADS];
                score += across(score, distance);
            }
        }
#pragma unroll
        for (u32 h = 0; h < SHARED_HEADS; h++) {
            float top = s.tops[h];
#pragma unroll
            for (u32 at = 0; at < AT_ONCE; at++) {
                if (first + at * slots >= end) scores[at][h] = -INFINITY;
                top = fmaxf(top, scores[at][h]);
            }
            const float fade = power_of_two(s.tops[h] - top);
            s.tops[h] = top, s.totals[h] *= fade;
#pragma unroll
            for (u32 i = 0; i < UNIT; i++) s.sums[h][i] *= fade;
#pragma unroll
            for (u32 at = 0; at < AT_ONCE; at++) {
                const float weight = power_of_two(scores[at][h] - top);
                s.totals[h] += weight;
#pragma unroll
                for (u32 i = 0; i < UNIT; i++) s.sums[h][i] += weight * values[at][i];
            }
        }
    }
}

// Scores are kept as powers of two.
constexpr float LOG2_E = 1.4426950408889634f;
DEVICE float score_scale(u32 dim) { return LOG2_E * rsqrtf(float(dim)); }

// The score that a head's softmax starts from, with no value. Without sinks it is so low that any real score fades it to nothing.
DEVICE float sink_of(const float* sinks, u32 head) { return sinks ? LOG2_E * sinks[head] : -3e38f; }

// The last block of a token's splits merges their partials, four channels a thread.
DEVICE void merge_splits(const float* partials, u32 heads, u32 dim, u32 splits, float* out) {
    for (u32 at = 4 * threadIdx.x; at < heads * dim; at += 4 * THREADS) {
        float top = -3e38f, total = 0;
        float4 sum = {};
#pragma unroll 8
        for (u32 split = 0; split < splits; split++) {
            const float* part = partials + (at / dim * gridDim.z + split) * (dim + 4);
            const float2 own = __ldcg(reinterpret_cast<const float2*>(part + dim));
            const float4 v = __ldcg(reinterpret_cast<const float4*>(part + at % dim));
            const float higher = fmaxf(top, own.x), fade = power_of_two(top - higher), weight = power_of_two(own.x - higher);
            top = higher, total = total * fade + weight * own.y;
            sum = float4{sum.x * fade + weight * v.x, sum.y * fade + weight * v.y, sum.z * fade + weight * v.z, sum.w * fade + weight * v.w};
        }
        const float scale = __fdividef(1, total);
        *reinterpret_cast<float4*>(out + at) = float4{scale * sum.x, scale * sum.y, scale * sum.z, scale * sum.w};
    }
}

// Causal attention on a grid of (token of a run, group of query heads, split of the cache). Splits past the
// sequence's end leave at once.
template <bool CHOSEN> DEVICE void attend_tokens(const Attend& p) {
    __shared__ __align__(16) float slot_sums[SHARED_HEADS][THREADS * UNIT];
    __shared__ float slot_tops[SHARED_HEADS][WARP], slot_totals[SHARED_HEADS][WARP];
    const Runs& runs = p.runs;
    const Fetched& own = fetch_run(runs, blockIdx.x / runs.longest);
    const Run& run = own.run;
    const Side &keys = run.sides[0], &values = run.sides[1];
    const u32 dim = runs.head_dim, lanes = dim / UNIT, unit = threadIdx.x % lanes, slots = THREADS / lanes;
    const u32 group = runs.heads / runs.kv_heads, passes = gridDim.y / runs.kv_heads;
    const u32 token = blockIdx.x % runs.longest, kv_head = blockIdx.y / passes, skipped = blockIdx.y % passes * SHARED_HEADS;
    const u32 heads = min(SHARED_HEADS, group - skipped), head = kv_head * group + skipped;
    const u64 first_channel = (u64(run.row + token) * runs.heads + head) * dim;

    const Seen<CHOSEN> seen(p, run.row + token, run.seen + token);
    const u32 length = seen.count(), share = max(FEWEST_SPLIT_TOKENS, (length + gridDim.z - 1) / gridDim.z);
    const u32 splits = (length + share - 1) / share, from = blockIdx.z * share, to = min(from + share, length);
    if (token >= run.tokens || blockIdx.z >= splits) return;
    if (const Side& side = run.sides[threadIdx.x % 2]; !CHOSEN && threadIdx.x < 2 * PREFETCHED_PAGES && !side.window) {
        const u32 edge = ((from + side.skipped_rows) / PAGE_TOKENS + threadIdx.x / 2 + 1) * PAGE_TOKENS - side.skipped_rows;
        const u32 begin = threadIdx.x < 2 ? from : edge - PAGE_TOKENS, end = min(edge, to);
        if (begin < end) prefetch(stored_row(side, kv_head, begin), (end - begin) * side.row_bytes);
    }
    wait_for_inputs();

    Attending s = {};
#pragma unroll
    for (u32 h = 0; h < SHARED_HEADS; h++) s.tops[h] = -3e38f;
    // Retired tokens go first, so that the sums can be turned back before the window's plain values join them.
    // With none retired, the last segment holds everything.
    const u32 first = run.retired ? FIRST_TOKENS : 0;
#pragma unroll 1
    for (u32 segment = run.retired ? 0 : 2; segment < 3; segment++) {
        const bool retired = segment == 0;
        const u32 low = retired ? first : segment == 1 ? 0 : first + run.retired;
        const u32 high = retired ? first + run.retired : segment == 1 ? first : seen.length;
        const u32 begin = max(from, seen.before(low)), end = min(to, seen.before(high));
        if (begin >= end) continue;
#pragma unroll
        for (u32 h = 0; h < SHARED_HEADS; h++) load_floats(runs.queries + first_channel + min(h, heads - 1) * dim + UNIT * unit, s.queries[h]);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) {
            const float scale = score_scale(dim) * (retired ? divisor_of(keys, dim, kv_head, UNIT * unit + i) : 1);
#pragma unroll
            for (u32 h = 0; h < SHARED_HEADS; h++) s.queries[h][i] *= scale;
        }
        if (keys.window ? retired : keys.rotated) {
#pragma unroll
            for (u32 h = 0; h < SHARED_HEADS; h++) hadamard(s.queries[h], lanes);
        }
        if (keys.kind == F16 && values.kind == F16) {
            const u8* rows[2] = {keys.rows + u64(kv_head) * keys.row_count * 2 * dim, values.rows + u64(kv_head) * values.row_count * 2 * dim};
            const u32* pages = keys.pages;
            const u32 skipped = keys.skipped_rows;
            attend_over<4>(s, begin, end, lanes, [&](u32 side, u32 at, float* v) { decode<F16>(rows[side] + u64(place_of(pages, seen.position(at, low, high) + skipped)) * 2 * dim, unit, v); });
        } else {
            attend_over<1>(s, begin, end, lanes, [&](u32 side, u32 at, float* v) { read_row(own, run.sides[side], dim, kv_head, seen.position(at, low, high), retired, unit, v); });
        }
        if (values.window && retired) {
#pragma unroll
            for (u32 h = 0; h < SHARED_HEADS; h++) hadamard(s.sums[h], lanes);
        }
    }
#pragma unroll
    for (u32 h = 0; h < SHARED_HEADS; h++) {
        if (values.rotated && !values.window) hadamard(s.sums[h], lanes);
        store_floats(slot_sums[h] + UNIT * threadIdx.x, s.sums[h]);
        if (unit == 0) slot_tops[h][threadIdx.x / lanes] = s.tops[h], slot_totals[h][threadIdx.x / lanes] = s.totals[h];
    }
    __syncthreads();

    float* partials = p.partials + (u64(blockIdx.x) * runs.heads + head) * gridDim.z * (dim + 4);
    for (u32 at = 4 * threadIdx.x; at < heads * dim; at += 4 * THREADS) {
        const u32 h = at / dim, channel = at % dim;
        const float sink = sink_of(blockIdx.z == 0 ? p.sinks : nullptr, head + h);
        float top = sink;
        float4 sum = {};
#pragma unroll 4
        for (u32 slot = 0; slot < slots; slot++) top = fmaxf(top, slot_tops[h][slot]);
        float total = power_of_two(sink - top);
#pragma unroll 4
        for (u32 slot = 0; slot < slots; slot++) {
            const float weight = power_of_two(slot_tops[h][slot] - top);
            const float4 v = *reinterpret_cast<const float4*>(slot_sums[h] + slot * dim + channel);
            total += weight * slot_totals[h][slot];
            sum = float4{sum.x + weight * v.x, sum.y + weight * v.y, sum.z + weight * v.z, sum.w + weight * v.w};
        }
        const float scale = splits == 1 ? __fdividef(1, total) : 1;
        float* partial = partials + (h * gridDim.z + blockIdx.z) * (dim + 4);
        float* place = splits == 1 ? p.out + first_channel + at : partial + channel;
        *reinterpret_cast<float4*>(place) = float4{scale * sum.x, scale * sum.y, scale * sum.z, scale * sum.w};
        if (splits > 1 && channel == 0) partial[dim] = top, partial[dim + 1] = total;
    }
    if (splits > 1 && finishes_last(p.counters + blockIdx.x * gridDim.y + blockIdx.y, splits)) {
        merge_splits(partials, heads, dim, splits, p.out + first_channel);
    }
}

KERNEL(attend, THREADS, 3, Attend) { attend_tokens<false>(p); }
KERNEL(attend_chosen, THREADS, 2, Attend) { attend_tokens<true>(p); }
