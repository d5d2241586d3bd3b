// A Gated DeltaNet layer: a convolution over tokens, and the delta rule.
#pragma once

#include "warp.cuh"

constexpr u32 MOST_TAPS = 8, CONVOLVED_TOKENS = 16;
// A column of a head's matrix is held by COLUMN_LANES lanes, LANE_KEYS each, so keys have 128 channels at most.
constexpr u32 COLUMN_LANES = 8, LANE_KEYS = 16, MOST_KEY_CHANNELS = COLUMN_LANES * LANE_KEYS;
// A block takes this many columns, and stages as many tokens at a time.
constexpr u32 COLUMNS = THREADS / COLUMN_LANES;

// Consecutive tokens of one sequence, and its state.
struct Recurrence {
    float* matrices;  // [head][key channel][value channel]
    float* past;      // [taps − 1][channel]
    u32 row, tokens;
};

struct Convolve {
    const Recurrence* table;
    const float* input;  // [row][channel]
    const float* taps;   // [tap][channel]
    float* out;
    u32 channels, tap_count;
};

// silu(convolution), on a grid of (tokens, channels, sequence). Only the first tokens need the past, so their
// thread alone reads and replaces it.
KERNEL(convolve, THREADS, 4, Convolve) {
    const Recurrence run = p.table[blockIdx.z];
    wait_for_inputs();
    const u32 first = blockIdx.x * CONVOLVED_TOKENS, channel = blockIdx.y * THREADS + threadIdx.x, kept = p.tap_count - 1;
    if (first >= run.tokens || channel >= p.channels) return;
    // The past, then the run.
    const auto input = [&](u32 at) {
        return load<float>(at < kept ? run.past + at * p.channels + channel : p.input + u64(run.row + at - kept) * p.channels + channel);
    };
    // Both are aligned on their newest place.
    float taps[MOST_TAPS], recent[MOST_TAPS];
#pragma unroll
    for (u32 age = 0; age < MOST_TAPS; age++) {
        taps[age] = age <= kept ? load<float>(p.taps + (kept - age) * p.channels + channel) : 0;
        recent[age] = age < kept ? input(first + kept - 1 - age) : 0;
    }
    float fresh[CONVOLVED_TOKENS];
#pragma unroll
    for (u32 token = 0; token < CONVOLVED_TOKENS; token++) fresh[token] = first + token < run.tokens ? input(first + token + kept) : 0;
    float last[MOST_TAPS];
#pragma unroll
    for (u32 at = 0; at < MOST_TAPS; at++) last[at] = first == 0 && at < kept ? input(run.tokens + at) : 0;
#pragma unroll
    for (u32 token = 0; token < CONVOLVED_TOKENS; token++) {
        if (first + token >= run.tokens) break;
        float sum = taps[0] * fresh[token];
#pragma unroll
        for (u32 age = MOST_TAPS - 1; age > 0; age--) recent[age] = recent[age - 1], sum += taps[age] * recent[age];
        recent[0] = fresh[token];
        p.out[u64(run.row + first + token) * p.channels + channel] = silu(sum);
    }
#pragma unroll
    for (u32 at = 0; at < MOST_TAPS; at++) {
        if (first == 0 && at < kept) run.past[at * p.channels + channel] = last[at];
    }
}

struct Delta {
    const Recurrence* table;
    const float* mixed;              // [row][queries, keys, values]
    const float *strengths, *steps;  // [row][value head]
    const float *step_bias, *decay;  // [value head]
    float* out;                      // [row][value head][channel]
    u32 key_heads, value_heads, key_dim, value_dim, is_tiled, unused;
};

// A lane's channels are runs of four, so that it reads them from shared memory a run at a time.
DEVICE u32 key_channel(u32 i) { return i / 4 * 4 * COLUMN_LANES + threadIdx.x % COLUMN_LANES * 4 + i % 4; }

// The lanes of a column bring a head to shared memory, scaled to a length of `length`.
DEVICE void stage_head(const float* head, u32 dim, float length, float* staged) {
    float v[LANE_KEYS], squares = 0;
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i++) v[i] = key_channel(i) < dim ? load<float>(head + key_channel(i)) : 0, squares += v[i] * v[i];
    const float scale = length * rsqrtf(sum_over(squares, COLUMN_LANES) + 1e-6f);
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i += 4) {
        *reinterpret_cast<float4*>(staged + key_channel(i)) = float4{scale * v[i], scale * v[i + 1], scale * v[i + 2], scale * v[i + 3]};
    }
}

DEVICE void read_staged(const float* staged, float* v) {
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i += 4) {
        const float4 run = *reinterpret_cast<const float4*>(staged + key_channel(i));
        v[i] = run.x, v[i + 1] = run.y, v[i + 2] = run.z, v[i + 3] = run.w;
    }
}

DEVICE float column_dot(const float* a, const float* b) {
    float sums[4] = {};
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i++) sums[i % 4] += a[i] * b[i];
    return sum_over((sums[0] + sums[1]) + (sums[2] + sums[3]), COLUMN_LANES);
}

// The rule, a token at a time, on a grid of (columns, value head, sequence). No column of a matrix depends on another,
// so each stays in its lanes' registers for the whole run.
KERNEL(delta, THREADS, 4, Delta) {
    __shared__ __align__(16) float queries[COLUMNS][MOST_KEY_CHANNELS], keys[COLUMNS][MOST_KEY_CHANNELS];
    __shared__ float values[COLUMNS][COLUMNS], fades[COLUMNS], strengths[COLUMNS];
    const Recurrence run = p.table[blockIdx.z];
    const u32 head = blockIdx.y, key_head = p.is_tiled ? head % p.key_heads : head / (p.value_heads / p.key_heads);
    const u32 slot = threadIdx.x / COLUMN_LANES, part = threadIdx.x % COLUMN_LANES, column = blockIdx.x * COLUMNS + slot;
    const u32 key_width = p.key_heads * p.key_dim, value_width = p.value_heads * p.value_dim;
    float* matrix = run.matrices + u64(head) * p.key_dim * p.value_dim;
    if (threadIdx.x == 0 && blockIdx.x == 0) prefetch(matrix, 4 * p.key_dim * p.value_dim);
    wait_for_inputs();
    float state[LANE_KEYS];
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i++) {
        state[i] = key_channel(i) < p.key_dim && column < p.value_dim ? load<float>(matrix + key_channel(i) * p.value_dim + column) : 0;
    }

    for (u32 first = 0; first < run.tokens; first += COLUMNS) {
        // Here a slot stands for a token.
        const u64 row = run.row + min(first + slot, run.tokens - 1);
        const float* mixed = p.mixed + row * (2 * key_width + value_width);
        const float step = load<float>(p.steps + row * p.value_heads + head) + load<float>(p.step_bias + head);
        const float strength = load<float>(p.strengths + row * p.value_heads + head), decay = load<float>(p.decay + head);
#pragma unroll
        for (u32 own = part; own < COLUMNS; own += COLUMN_LANES) {
            values[slot][own] = load<float>(mixed + 2 * key_width + head * p.value_dim + min(blockIdx.x * COLUMNS + own, p.value_dim - 1));
        }
        stage_head(mixed + key_head * p.key_dim, p.key_dim, rsqrtf(float(p.key_dim)), queries[slot]);
        stage_head(mixed + key_width + key_head * p.key_dim, p.key_dim, 1, keys[slot]);
        if (part == 0) fades[slot] = expf(decay * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))))), strengths[slot] = sigmoid(strength);
        __syncthreads();
#pragma unroll 2
        for (u32 token = 0; token < min(COLUMNS, run.tokens - first); token++) {
            float key[LANE_KEYS], query[LANE_KEYS];
            read_staged(keys[token], key), read_staged(queries[token], query);
            const float fade = fades[token], change = (values[token][slot] - fade * column_dot(key, state)) * strengths[token];
#pragma unroll
            for (u32 i = 0; i < LANE_KEYS; i++) state[i] = fade * state[i] + key[i] * change;
            const float result = column_dot(query, state);
            if (part == 0 && column < p.value_dim) p.out[u64(run.row + first + token) * value_width + head * p.value_dim + column] = result;
        }
        __syncthreads();
    }
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i++) {
        if (key_channel(i) < p.key_dim && column < p.value_dim) matrix[key_channel(i) * p.value_dim + column] = state[i];
    }
}
