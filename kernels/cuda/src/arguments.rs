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
    Matrix { data, bias: u64; kind, rows: u32; row_bytes: u64; }
    Input { values, norm: u64; eps: f32; columns, tokens, unused: u32; }
    Project { input: Input; matrices: [Matrix; 3]; outs: [u64; 3]; }
    Accumulate { input: Input; matrix: Matrix; stream: u64; }
    Route { input: Input; router: Matrix; scores, choices, counters: u64; active, normalize: u32; }
    Gate { input: Input; gate, up: Matrix; experts, choices, inner: u64; expert_count, unused: u32; }
    Mix { input: Input; experts, choices, stream: u64; expert_count, active, hidden, unused: u32; }
    Grouped { input, experts, choices, out: u64; columns, tokens, active, down: u32; }
    Gather { results, stream: u64; active, hidden: u32; }
    Side {
        rows, window, means, balance: u64;
        kind, row_bytes, row_count, window_count, mean_count, rotated: u32;
        levels: [f32; 16];
    }
    Run {
        sides: [Side; 2];
        queries, positions: u64;
        tokens, heads, kv_heads, head_dim, retired, first_tokens, block_tokens, limit: u32;
    }
    Store { run: Run; fresh, norms: [u64; 2]; angles: u64; eps: f32; interleaved: u32; }
    Attend { run: Run; out, partials, counters: u64; }
}
