//! The kernels' arguments, field for field as `cu/` declares them. A pointer is a `u64`, and null is zero.

use bytemuck::{Pod, Zeroable};

macro_rules! structs {
    ($($name:ident { $($($field:ident),+: $kind:ty;)+ })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $($(pub $field: $kind,)+)+ }
    )*};
}

structs! {
    Matrix { data, bias, scales: u64; kind, rows, columns, row_bytes, scale_kind, unused: u32; }
    Unpack { matrix: Matrix; out: u64; first_row, kind: u32; }
    Input { values, norm: u64; eps: f32; stride, tokens, is_plain: u32; }
    Project { input: Input; matrices: [Matrix; 4]; outs: [u64; 4]; }
    Accumulate { input: Input; matrix: Matrix; residual: u64; }
    Gating { slope, limit: f32; }
    Gate { input: Input; gate, up: Matrix; experts, choices, inner: u64; inner_stride, choices_a_token: u32; gating: Gating; }
    Round { input: Input; raised, experts, choices, out, divisors: u64; is_bf16, unused: u32; }
    Rescale { rows, divisors: u64; width, divides: u32; }
    Batch { inputs, divisors: u64; matrices: [Matrix; 4]; outs: [u64; 4]; tokens, ending, is_bf16, unused: u32; }

    Choose { scores, shared_scores, choices: u64; experts, active, normalize, as_floats: u32; }
    TakeChoices { rows, choices: u64; count, experts: u32; }
    Mix { input: Input; experts, choices, out: u64; choices_a_token, hidden, adds, has_biases: u32; }
    Sort { choices, lists: u64; tokens, choices_a_token: u32; }
    Grouped {
        inputs, divisors, experts, lists, out: u64;
        input_stride, out_stride, tokens, choices_a_token, down, is_bf16: u32;
        gating: Gating;
    }
    Gather { results, choices, out: u64; choices_a_token, hidden, adds, unused: u32; }

    Side {
        rows, window, means, balance, pages: u64;
        kind, row_bytes, row_count, window_count, mean_count, rotated, skipped_rows, unused: u32;
    }
    Run { sides: [Side; 2]; row, position, seen, tokens, retired, shift: u32; }
    Runs { table, queries: u64; longest, heads, kv_heads, head_dim: u32; levels: [f32; 28]; }
    Pairs { channels, interleaved: u32; }
    Store { runs: Runs; fresh, norms: [u64; 2]; angles: u64; pairs: Pairs; eps: f32; unused: u32; }
    Spread { runs: Runs; out: u64; first, count, to_bf16, unused: u32; }
    ShiftBlocks { runs: Runs; pairs: Pairs; }
    Attend { runs: Runs; out, partials, counters, sinks, groups: u64; group_count, group_tokens: u32; }
    AttendTiles {
        queries, out, logs: u64;
        sides: [u64; 2];
        pages, sinks: u64;
        head_rows: [u32; 2];
        tokens, heads, kv_heads, head_dim, count: u32;
        seen: i32;
        is_overwritten, resumes, is_bf16, tiles, tile_keys, unused: u32;
    }

    Recurrence { matrices, past: u64; row, tokens: u32; }
    Convolve { table, input, taps, out: u64; channels, tap_count: u32; }
    Delta {
        table, mixed, strengths, steps, step_bias, decay, out: u64;
        key_heads, value_heads, key_dim, value_dim, is_tiled, unused: u32;
    }

    Operand { values: u64; stride, width: u32; }
    Elementwise { left, right, shares: Operand; out: u64; operation, width, period, first, count: u32; factor: f32; }
    NormRuns { values, gates, weights, out: u64; eps: f32; runs, run_width, weighted_runs, gate, unused: u32; }
}
