// Routed experts. A shared expert is the last in the table, and every token's last choice.
#pragma once

#include "tiles.cuh"

constexpr u32 MOST_EXPERTS = 1024;
constexpr u32 MIX_THREADS = 512;
// A grouped block multiplies this many tiles of tokens by each weight that it reads.
constexpr u32 GROUP_TILES = 3, GROUP_TOKENS = GROUP_TILES * TILE_TOKENS;

struct Choose {
    const float* scores;         // [token][expert]
    const float* shared_scores;  // [token], or null
    Choice* choices;             // [token][choice]
    // Each expert's number is written as a float, as in a program's row of choices.
    u32 experts, active, normalize, as_floats;
};

// Ordered as the scores are, and never 0.
DEVICE u32 rank_of(float score) {
    const u32 bits = __float_as_uint(score + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
}

// A warp picks a token's highest scores, the lower expert on a tie, and weighs them by a softmax.
KERNEL(choose, WARP, 1, Choose) {
    __shared__ float scores[MOST_EXPERTS];
    __shared__ u32 ranks[MOST_EXPERTS], chosen[MOST_EXPERTS];
    wait_for_inputs();
    const u32 token = blockIdx.x, lane = threadIdx.x;
    const float shared_score = p.shared_scores ? p.shared_scores[token] : 0;
    // A lane touches only its own entries of `ranks` and of `chosen`.
#pragma unroll 4
    for (u32 e = lane; e < p.experts; e += WARP) scores[e] = load<float>(p.scores + u64(token) * p.experts + e), ranks[e] = rank_of(scores[e]);
    __syncwarp();
    float top = 0;
    for (u32 round = 0; round < p.active; round++) {
        u32 best = 0, highest = 0;
#pragma unroll 4
        for (u32 e = lane; e < p.experts; e += WARP) {
            if (ranks[e] > highest) best = e, highest = ranks[e];
        }
        best = __reduce_min_sync(0xffffffffu, highest == __reduce_max_sync(0xffffffffu, highest) ? best : MOST_EXPERTS);
        if (round == 0) top = scores[best];
        if (best % WARP == lane) ranks[best] = 0;
        if (round % WARP == lane) chosen[round] = best;
    }
    float total = 0;
    for (u32 e = lane; e < p.experts; e += WARP) total += p.normalize && ranks[e] ? 0 : expf(scores[e] - top);
    total = sum_over(total, WARP);
    Choice* choices = p.choices + u64(token) * (p.active + (p.shared_scores ? 1 : 0));
    for (u32 round = lane; round < p.active; round += WARP) {
        const u32 expert = p.as_floats ? __float_as_uint(float(chosen[round])) : chosen[round];
        choices[round] = Choice{expert, __fdividef(expf(scores[chosen[round]] - top), total)};
    }
    if (p.shared_scores && lane == 0) choices[p.active] = Choice{p.experts, sigmoid(shared_score)};
}

struct TakeChoices {
    const float2* rows;  // an expert's number and its weight
    Choice* choices;
    u32 count, experts;
};

// From a program's rows of choices. Whatever they hold, each choice is of an expert that there is.
KERNEL(take_choices, THREADS, 8, TakeChoices) {
    wait_for_inputs();
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at < p.count) p.choices[at] = Choice{u32(fminf(fmaxf(p.rows[at].x, 0), float(p.experts - 1))), p.rows[at].y};
}

struct Mix {
    Input input;  // a row for each choice
    const Expert* experts;
    const Choice* choices;
    float* out;
    u32 choices_a_token, hidden, adds, has_biases;
};

// The chosen experts' down projections, weighted and summed. A block owns two channels of a token and
// its warps share out the choices, so the sum needs no atomics and has a fixed order.
KERNEL(mix, MIX_THREADS, 2, Mix) {
    __shared__ float shares[MIX_THREADS / WARP][2];
    wait_for_inputs();
    const u32 warp = threadIdx.x / WARP, warps = blockDim.x / WARP, row = 2 * blockIdx.x, token = blockIdx.y;
    float2 total = make_float2(0, 0);
    for (u32 choice = token * p.choices_a_token + warp; choice < (token + 1) * p.choices_a_token; choice += warps) {
        const Choice chosen = p.choices[choice];
        const Matrix down = p.experts[chosen.expert].down;
        const Dots<1> sums = dots<false, 1, 2>(down, row_of(down, row), row_of(down, row + 1), p.input, choice);
        total.x += chosen.weight * sums.first[0], total.y += chosen.weight * sums.second[0];
    }
    // In a loop of their own, since the products leave no register for them.
    for (u32 choice = token * p.choices_a_token + warp; p.has_biases && choice < (token + 1) * p.choices_a_token; choice += warps) {
        const Choice chosen = p.choices[choice];
        const Matrix& down = p.experts[chosen.expert].down;
        total.x += chosen.weight * bias_of(down, row), total.y += chosen.weight * bias_of(down, row + 1);
    }
    if (threadIdx.x % WARP == 0) shares[warp][0] = total.x, shares[warp][1] = total.y;
    __syncthreads();
    if (threadIdx.x >= 2 || row + threadIdx.x >= p.hidden) return;
    float sum = 0;
    for (u32 other = 0; other < warps; other++) sum += shares[other][threadIdx.x];
    float& out = p.out[token * p.hidden + row + threadIdx.x];
    out = p.adds ? out + sum : sum;
}

struct Sort {
    const Choice* choices;
    u32* lists;  // [expert][a count, then up to `tokens` choices]
    u32 tokens, choices_a_token;
};

// A block lists the choices of one expert. Their order varies from run to run, but no result depends on it.
KERNEL(sort_choices, WIDE_THREADS, 4, Sort) {
    __shared__ u32 found;
    wait_for_inputs();
    u32* list = p.lists + u64(blockIdx.x) * (p.tokens + 1);
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
#pragma unroll 4
    for (u32 choice = threadIdx.x; choice < p.tokens * p.choices_a_token; choice += WIDE_THREADS) {
        if (p.choices[choice].expert != blockIdx.x) continue;
        const u32 place = atomicAdd(&found, 1u);
        if (place < p.tokens) list[1 + place] = choice;
    }
    __syncthreads();
    if (threadIdx.x == 0) list[0] = min(found, p.tokens);
}

struct Grouped {
    const uint4* inputs;    // halves: [token][column], normed; going down, [choice][column]
    const float* divisors;  // one for each row of those
    const Expert* experts;
    const u32* lists;
    float* out;  // [choice][row]
    u32 input_stride, out_stride, tokens, choices_a_token, down, is_bf16;
    Gating gating;
};

// Experts for many tokens, on a grid of (rows, share of an expert's tokens, expert). Going up, two warps take gate
// and two take up, and the two are gated. Going down, they take consecutive rows.
KERNEL(grouped, THREADS, 3, Grouped) {
    __shared__ __align__(8) float results[WARPS][GROUP_TOKENS][RESULT_STRIDE];
    wait_for_inputs();
    const u32* list = p.lists + u64(blockIdx.z) * (p.tokens + 1);
    // Whatever the list holds, nothing strays, so that the check at load can report a fault in it.
    const u32 count = min(*list++, p.tokens), last_choice = p.tokens * p.choices_a_token - 1;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, bands = p.down ? WARPS : WARPS / 2;
    if (blockIdx.y * GROUP_TOKENS >= count) return;
    const Expert& expert = p.experts[blockIdx.z];
    const Matrix m = p.down ? expert.down : warp < bands ? expert.gate : expert.up;
    if (blockIdx.x * bands * TILE_ROWS >= m.rows) return;
    const u32 band = warp % bands, first_row = (blockIdx.x * bands + band) * TILE_ROWS, row = first_row + lane;
    const auto input_row = [&](u32 choice) { return p.down ? choice : choice / p.choices_a_token; };

    for (u32 first = blockIdx.y * GROUP_TOKENS; first < count; first += gridDim.y * GROUP_TOKENS) {
        const u32 tokens = min(GROUP_TOKENS, count - first);
        Tile<GROUP_TILES> tile{p.inputs, {}, (tokens + TILE_TOKENS - 1) / TILE_TOKENS, first_row, 0, steps_of(m), p.is_bf16};
#pragma unroll
        for (u32 half = 0; half < 2 * GROUP_TILES; half++) {
            const u32 choice = min(list[first + min(8 * half + lane / 4, tokens - 1)], last_choice);
            tile.starts[half] = input_row(choice) * (p.input_stride / UNIT);
        }
        multiply_tile(m, tile, results[warp]);
        __syncthreads();
        const float bias = bias_of(p.down ? expert.down : expert.gate, row), up_bias = bias_of(expert.up, row);
#pragma unroll 4
        for (u32 token = warp / bands; token < tokens && row < m.rows; token += WARPS / bands) {
            const u32 choice = min(list[first + token], last_choice);
            const float divisor = p.divisors[input_row(choice)], sum = divisor * results[band][token][lane] + bias;
            p.out[u64(choice) * p.out_stride + row] = p.down ? sum : gated_by(p.gating, sum, divisor * results[bands + band][token][lane] + up_bias);
        }
        __syncthreads();
    }
}

struct Gather {
    const float* results;  // [token][choice][channel]
    const Choice* choices;
    float* out;
    u32 choices_a_token, hidden, adds, unused;
};

// Sums each token's results by their weights, on a grid of (token, units).
KERNEL(gather, THREADS, 4, Gather) {
    wait_for_inputs();
    const u32 token = blockIdx.x, channel = UNIT * (blockIdx.y * THREADS + threadIdx.x);
    if (channel >= p.hidden) return;
    float sums[UNIT] = {}, v[UNIT];
    if (p.adds) load_floats(p.out + u64(token) * p.hidden + channel, sums);
#pragma unroll 4
    for (u32 choice = token * p.choices_a_token; choice < (token + 1) * p.choices_a_token; choice++) {
        load_floats(p.results + u64(choice) * p.hidden + channel, v);
#pragma unroll
        for (u32 i = 0; i < UNIT; i++) sums[i] += p.choices[choice].weight * v[i];
    }
    store_floats(p.out + u64(token) * p.hidden + channel, sums);
}
