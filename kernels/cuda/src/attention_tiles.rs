//! Launching `cu/attention_tiles.cuh`: attention for a long run, on the tensor cores.

use std::ops::Range;

use candle_core::Result;
use tare_quant::BlockType;

use crate::attention::BoundRuns;
use crate::queue::{THREADS, WARPS, word};
use crate::{Attention, Kernel, Launch, Queue, Run, UNIT, arguments};

/// With this many blocks, a large GPU is full even if each takes twice the queries.
const BLOCKS_THAT_FILL: usize = 512;
/// Of shared memory beside what a launch asks for: 1 KiB that the driver keeps for each block, and what the kernel declares.
const BLOCK_OVERHEAD_BYTES: usize = 1024 + 512;

/// What a block holds in shared memory.
#[derive(Clone, Copy)]
struct Form {
    /// Tiles of 16 queries for each warp.
    tiles: usize,
    keys: usize,
}

impl Form {
    /// The largest of which two blocks fit a multiprocessor, so that one multiplies while the other waits. With heads of 256,
    /// a multiprocessor of 100 KiB has room for only one block of any form.
    fn choose(head_dim: usize, fills_gpu: bool, shared_bytes: usize) -> Self {
        let wide = Self { tiles: 2, keys: 64 };
        let usual = Self { tiles: 1, keys: 64 };
        let narrow = Self { tiles: 1, keys: 32 };
        let fits_twice = |form: Self| 2 * (form.shared_bytes(head_dim) + BLOCK_OVERHEAD_BYTES) <= shared_bytes;
        match head_dim {
            ..128 => usual,
            128 if fills_gpu && fits_twice(wide) => wide,
            128 if fits_twice(usual) => usual,
            _ => narrow,
        }
    }

    fn queries(self) -> usize {
        WARPS * 16 * self.tiles
    }

    fn shared_bytes(self, head_dim: usize) -> usize {
        2 * (self.queries() + 2 * self.keys) * (head_dim + UNIT)
    }
}

/// The launches of one run, each of which carries on from the one before.
struct Stretches {
    runs: arguments::Runs,
    arguments: arguments::AttendTiles,
    form: Form,
}

impl Stretches {
    /// Attends over the rows that `arguments` names, of which the first token sees `seen`.
    fn attend(&mut self, queue: &mut Queue, count: usize, seen: i32) -> Result<()> {
        let arguments = arguments::AttendTiles { count: count as u32, seen, ..self.arguments };
        let kv_heads = arguments.kv_heads as usize;
        let queries = (arguments.tokens * arguments.heads) as usize / kv_heads;
        let grid = [kv_heads * queries.div_ceil(self.form.queries()), 1, 1];
        let shared_bytes = self.form.shared_bytes(arguments.head_dim as usize) as u32;
        queue.push_launch(Launch { shared_bytes, ..Launch::new(Kernel::AttendTiles, grid, THREADS, arguments)? });
        self.arguments.resumes = 1;
        self.arguments.is_overwritten = 0;
        Ok(())
    }

    /// Copies some of the cache to the workspace in 16 bits, for the next launch to attend over.
    fn spread(&mut self, queue: &mut Queue, rows: Range<usize>) -> Result<()> {
        let kv_heads = self.runs.kv_heads as usize;
        let head_dim = self.runs.head_dim as usize;
        let count = rows.len();
        let out = queue.bind_own(|own| &own.unpacked, &[2, kv_heads, count, head_dim, 2])?;
        self.arguments.sides = [out, out + (2 * kv_heads * count * head_dim) as u64];
        self.arguments.head_rows = [count as u32; 2];
        self.arguments.pages = 0;
        let spread = arguments::Spread {
            runs: self.runs,
            out,
            first: rows.start as u32,
            count: count as u32,
            to_bf16: self.arguments.is_bf16,
            unused: 0,
        };
        queue.push(Kernel::Spread, [(count * head_dim).div_ceil(THREADS * UNIT), kv_heads, 2], spread)
    }

    /// A cache of f16 or bf16 is read where it lies. Any other is spread out as one of those, a stretch at a time.
    fn attend_over(&mut self, queue: &mut Queue, run: &arguments::Run, rows: Range<usize>, seen: usize) -> Result<()> {
        let [keys, values] = run.sides;
        let is_alike = keys.kind == values.kind && keys.skipped_rows == 0;
        let is_ready = is_alike && [BlockType::F16.id(), BlockType::BF16.id()].contains(&keys.kind);
        if is_ready && (keys.pages == 0 || rows.start == 0) {
            self.arguments.sides = run.sides.map(|side| side.rows + rows.start as u64 * u64::from(side.row_bytes));
            self.arguments.head_rows = [keys.row_count, values.row_count];
            self.arguments.pages = keys.pages;
            return self.attend(queue, rows.len(), seen as i32 - rows.start as i32);
        }
        let most = (queue.workspace.unpacked.elem_count() / (self.runs.kv_heads * self.runs.head_dim) as usize).max(1);
        for first in rows.clone().step_by(most) {
            let stretch = first..rows.end.min(first + most);
            self.spread(queue, stretch.clone())?;
            self.attend(queue, stretch.len(), seen as i32 - first as i32)?;
        }
        Ok(())
    }
}

impl Queue {
    /// In a full ring, a token sees the rows up to its own, those past the run's, and what later tokens have overwritten.
    pub(crate) fn store_and_attend_by_tiles(
        &mut self,
        attention: &Attention,
        run: &Run,
        bound: &BoundRuns,
    ) -> Result<()> {
        let mut stretches = self.stretches(attention, bound)?;
        let entry = &bound.entries[0];
        let own = run.position..run.position + run.rows.len();
        if run.overwrites() {
            stretches.spread(self, own.clone())?;
            stretches.arguments.is_overwritten = 1;
        }
        self.store(attention, bound)?;
        if run.overwrites() {
            stretches.attend(self, own.len(), own.len() as i32)?;
        }
        if own.end < run.seen {
            stretches.attend_over(self, entry, own.end..run.seen, run.seen)?;
        }
        stretches.attend_over(self, entry, 0..own.end, own.start + 1)
    }

    fn stretches(&mut self, attention: &Attention, bound: &BoundRuns) -> Result<Stretches> {
        let &Attention { heads, head_dim, .. } = attention;
        let run = &bound.entries[0];
        let tokens = run.tokens as usize;
        let fills_gpu = word(tokens * heads)? as usize >= BLOCKS_THAT_FILL * WARPS * 16;
        let form = Form::choose(head_dim, fills_gpu || self.takes_widest_tiles, self.driver.shared_bytes());
        let skipped_bytes = (4 * run.row as usize * heads * head_dim) as u64;
        let arguments = arguments::AttendTiles {
            queries: bound.runs.queries + skipped_bytes,
            out: bound.out + skipped_bytes,
            logs: self.bind_own(|own| &own.partials, &[tokens, heads, 4])?,
            sinks: bound.sinks,
            tokens: run.tokens,
            heads: bound.runs.heads,
            kv_heads: bound.runs.kv_heads,
            head_dim: bound.runs.head_dim,
            // f16 is the more exact, where its range is enough.
            is_bf16: (!run.sides.iter().all(has_range_of_f16)).into(),
            tiles: form.tiles as u32,
            tile_keys: form.keys as u32,
            ..Default::default()
        };
        Ok(Stretches { runs: bound.runs, arguments, form })
    }
}

/// A tiered type's rows have all been in its window, which is in f16. A block type's values can be many times its
/// scale, so they reach further.
fn has_range_of_f16(side: &arguments::Side) -> bool {
    side.kind == BlockType::F16.id() || side.window != 0
}
