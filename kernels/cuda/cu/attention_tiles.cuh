// Attention for a long run, on the tensor cores, over a stretch of keys and values in f16 or bf16.
//
// A *query* is one head of one token. A block takes consecutive queries of one KV head, and brings the stretch through
// shared memory a tile at a time: the values arrive while the keys are multiplied, and the next keys while the values are.
#pragma once

#include "attention.cuh"

struct AttendTiles {
    const float* queries;  // [token][head][channel]
    float* out;            // the same
    // [token][head]: log₂ of the softmax's divisor so far. With `out`, it is all that the next stretch needs.
    float* logs;
    const u16* sides[2];  // [head][position][channel]
    const u32* pages;     // of both sides, or null
    const float* sinks;   // [head], or null
    u32 head_rows[2];
    u32 tokens, heads, kv_heads, head_dim;
    // The stretch's positions, and how many of them the first token would see if it had no ends.
    u32 count;
    int seen;
    // The stretch is what the tokens have overwritten in a ring, so each sees only the rows that later ones took.
    u32 is_overwritten;
    u32 resumes, is_bf16;
    // Tiles of 16 queries for each warp, and the keys that are in shared memory at a time.
    u32 tiles, tile_keys, unused;
};

// Past the stretch's end it repeats the last row, which the mask hides.
template <u32 DIM, u32 KEYS> DEVICE void start_tile(u16* tile, const u16* rows, u32 first, const AttendTiles& p) {
    constexpr u32 LANES = DIM / UNIT;
    static_assert(PAGE_TOKENS % KEYS == 0);
    rows += u64(place_of(p.pages, first)) * DIM;
#pragma unroll
    for (u32 round = 0; round < KEYS * LANES / THREADS; round++) {
        const u32 row = round * (THREADS / LANES) + threadIdx.x / LANES, column = threadIdx.x % LANES * UNIT;
        start_copy(tile + row * (DIM + UNIT) + column, rows + min(row, p.count - 1 - first) * DIM + column);
    }
}

// `divisors` is shared memory, for what each of the block's queries is divided by before it is rounded.
template <u32 DIM, u32 TILES, u32 KEYS, bool BRAIN> DEVICE void attend_stretch(const AttendTiles& p, float* divisors) {
    // The padding spreads a column over the banks of shared memory.
    constexpr u32 STRIDE = DIM + UNIT, QUERIES = WARPS * TILES * 16;
    u16 *queries = launch_shared(), *keys = queries + QUERIES * STRIDE, *values = keys + KEYS * STRIDE;
    const u32 lane = threadIdx.x % WARP, group = p.heads / p.kv_heads, all = p.tokens * group, kv_head = blockIdx.x % p.kv_heads;
    // The last queries see the most, so they start first.
    const u32 first = (gridDim.x - 1 - blockIdx.x) / p.kv_heads * QUERIES, own = threadIdx.x / WARP * TILES * 16;
    const auto head_of = [&](u32 query) { return u64(query / group) * p.heads + kv_head * group + query % group; };
    const auto seen_by = [&](u32 query) { return u32(min(max(p.seen + int(min(query, all - 1) / group), 0), int(p.count))); };
    const u16 *all_keys = p.sides[0] + u64(kv_head) * p.head_rows[0] * DIM, *all_values = p.sides[1] + u64(kv_head) * p.head_rows[1] * DIM;
    const u32 unmasked = p.is_overwritten ? 0 : seen_by(first), end = seen_by(first + QUERIES - 1);
    if (end == 0) return;

    start_tile<DIM, KEYS>(keys, all_keys, 0, p);
#pragma unroll 4
    for (u32 at = UNIT * threadIdx.x; at < QUERIES * DIM; at += UNIT * THREADS) {
        float v[UNIT];
        load_floats(p.queries + head_of(min(first + at / DIM, all - 1)) * DIM + at % DIM, v);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] *= score_scale(DIM);
        const float divisor = divisor_for_f16(max_over(peak_of(v), DIM / UNIT)), inverse = __fdividef(1, divisor);
        if (at % DIM == 0) divisors[at / DIM] = divisor;
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) v[i] *= inverse;
        *reinterpret_cast<uint4*>(queries + at / DIM * STRIDE + at % DIM) = halves_of<BRAIN>(v);
    }

    // A lane has two columns in eight of rows `lane / 4` and `lane / 4 + 8` of each tile, and a quarter of their totals.
    float sums[TILES][DIM / 8][4] = {}, tops[2 * TILES], totals[2 * TILES];
#pragma unroll
    for (u32 r = 0; r < 2 * TILES; r++) {
        const u32 query = first + own + 8 * r + lane / 4;
        tops[r] = sink_of(p.sinks, kv_head * group + query % group), totals[r] = 0.25f;
        if (!p.resumes || query >= all) continue;
        tops[r] = p.logs[head_of(query)];
#pragma unroll
        for (u32 n = 0; n < DIM / 8; n++) {
            const float2 pair = load<float2>(p.out + head_of(query) * DIM + 8 * n + lane % 4 * 2);
            sums[r / 2][n][r % 2 * 2] = pair.x, sums[r / 2][n][r % 2 * 2 + 1] = pair.y;
        }
    }

    for (u32 base = 0; base < end; base += KEYS) {
        finish_copies();
        __syncthreads();
        start_tile<DIM, KEYS>(values, all_values, base, p);
        float scores[TILES][KEYS / 8][4] = {};
#pragma unroll
        for (u32 channel = 0; channel < DIM; channel += 16) {
            uint4 q[TILES];
#pragma unroll
            for (u32 t = 0; t < TILES; t++) q[t] = load_squares<false>(queries + (own + 16 * t + lane % 16) * STRIDE + channel + lane / 16 * 8);
#pragma unroll
            for (u32 n = 0; n < KEYS / 8; n += 2) {
                const uint4 k = load_squares<false>(keys + (8 * n + lane % 8 + lane / 16 * 8) * STRIDE + channel + lane / 8 % 2 * 8);
#pragma unroll
                for (u32 t = 0; t < TILES; t++) multiply_tiles<BRAIN>(scores[t][n], q[t], k.x, k.y), multiply_tiles<BRAIN>(scores[t][n + 1], q[t], k.z, k.w);
            }
        }
        finish_copies();
        __syncthreads();
        if (base + KEYS < end) start_tile<DIM, KEYS>(keys, all_keys, base + KEYS, p);

        if (base + KEYS > unmasked) {
#pragma unroll
            for (u32 r = 0; r < 2 * TILES; r++) {
                const u32 query = first + own + 8 * r + lane / 4;
                const int skipped = int(base + lane % 4 * 2), visible = int(seen_by(query)) - skipped;
                const int hidden = p.is_overwritten ? int(query / group) + 1 - skipped : 0;
#pragma unroll
                for (u32 i = 0; i < KEYS / 4; i++) {
                    const int key = i / 2 * 8 + i % 2;
                    if (key < hidden || key >= visible) scores[r / 2][i / 2][r % 2 * 2 + i % 2] = -INFINITY;
                }
            }
        }
#pragma unroll
        for (u32 r = 0; r < 2 * TILES; r++) {
            const float divisor = divisors[own + 8 * r + lane / 4];
            float top = -INFINITY;
#pragma unroll
            for (u32 i = 0; i < KEYS / 4; i++) top = fmaxf(top, scores[r / 2][i / 2][r % 2 * 2 + i % 2]);
            top = fmaxf(tops[r], top * divisor);
            top = fmaxf(top, across(top, 1)), top = fmaxf(top, across(top, 2));
            const float fade = power_of_two(tops[r] - top);
            tops[r] = top, totals[r] *= fade;
#pragma unroll
            for (u32 i = 0; i < DIM / 4; i++) sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= fade;
#pragma unroll
            for (u32 i = 0; i < KEYS / 4; i++) {
                float& score = scores[r / 2][i / 2][r % 2 * 2 + i % 2];
                score = power_of_two(score * divisor - top), totals[r] += score;
            }
        }
#pragma unroll
        for (u32 n = 0; n < KEYS / 8; n += 2) {
            uint4 weights[TILES];
#pragma unroll
            for (u32 t = 0; t < TILES; t++) {
                const float *a = scores[t][n], *b = scores[t][n + 1];
                weights[t] = uint4{pair_of<BRAIN>(a[0], a[1]), pair_of<BRAIN>(a[2], a[3]), pair_of<BRAIN>(b[0], b[1]), pair_of<BRAIN>(b[2], b[3])};
            }
#pragma unroll
            for (u32 c = 0; c < DIM / 8; c += 2) {
                const uint4 v = load_squares<true>(values + (8 * n + lane % 16) * STRIDE + 8 * c + lane / 16 * 8);
#pragma unroll
                for (u32 t = 0; t < TILES; t++) multiply_tiles<BRAIN>(sums[t][c], weights[t], v.x, v.y), multiply_tiles<BRAIN>(sums[t][c + 1], weights[t], v.z, v.w);
            }
        }
    }

#pragma unroll
    for (u32 r = 0; r < 2 * TILES; r++) {
        const u32 query = first + own + 8 * r + lane / 4;
        const float total = sum_over(totals[r], 4), scale = __fdividef(1, total);
        if (query >= all) continue;
        if (lane % 4 == 0) p.logs[head_of(query)] = tops[r] + log2f(total);
#pragma unroll
        for (u32 n = 0; n < DIM / 8; n++) {
            const float* pair = sums[r / 2][n] + r % 2 * 2;
            *reinterpret_cast<float2*>(p.out + head_of(query) * DIM + 8 * n + lane % 4 * 2) = make_float2(scale * pair[0], scale * pair[1]);
        }
    }
}

template <bool BRAIN> DEVICE void attend_stretch_of(const AttendTiles& p, float* divisors) {
    switch (p.head_dim) {
        case 32: return attend_stretch<32, 1, 64, BRAIN>(p, divisors);
        case 64: return attend_stretch<64, 1, 64, BRAIN>(p, divisors);
        case 128:
            if (p.tiles == 2) return attend_stretch<128, 2, 64, BRAIN>(p, divisors);
            return p.tile_keys == 64 ? attend_stretch<128, 1, 64, BRAIN>(p, divisors) : attend_stretch<128, 1, 32, BRAIN>(p, divisors);
        case 256: return attend_stretch<256, 1, 32, BRAIN>(p, divisors);
    }
}

KERNEL(attend_tiles, THREADS, 2, AttendTiles) {
    // A warp has two tiles of 16 queries at most.
    __shared__ float divisors[WARPS * 2 * 16];
    wait_for_inputs();
    if (p.is_bf16) attend_stretch_of<true>(p, divisors);
    else attend_stretch_of<false>(p, divisors);
}
