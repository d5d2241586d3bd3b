//! Each kernel alone, as a share of this machine's limit: bytes a second for decode, multiply-adds for prefill.
//!
//!     cargo bench -p tare-benches --bench kernels -- [WORD...]
//!
//! Only rows whose label has every word are run, such as `Q4_K decode` or `avx2 attention`.

use std::hint::black_box;
use std::time::Instant;
use tare_cpu::attention::{self, Rows, Seen, Segment};
use tare_cpu::delta::{self, Head, Token};
use tare_cpu::input::{Inputs, Layout};
use tare_cpu::matmul::{self, Matrix, TILE_ROWS, TILE_TOKENS, Tokens};
use tare_cpu::parts::Grid;
use tare_cpu::thread_pool::ThreadPool;
use tare_cpu::{Isa, limits};
use tare_quant::{BlockType, RowFormat};

/// Far more than the caches hold, and what the second level does hold.
const MEMORY_BYTES: usize = 256 << 20;
const CACHED_BYTES: usize = 256 << 10;
/// Of the delta rule's keys and values.
const DELTA_DIM: usize = 128;

/// Work a second over a few milliseconds; `run` returns the work that it did.
fn rate(run: &mut dyn FnMut() -> usize) -> f64 {
    let (started, mut work) = (Instant::now(), 0);
    while started.elapsed().as_millis() < 8 {
        work += run();
    }
    work as f64 / started.elapsed().as_secs_f64()
}

/// Times the kernel and its limit by turns, so that a busy machine slows both alike, and shows the median turn.
fn report(label: &str, unit: &str, mut limit: &dyn Fn() -> usize, mut run: impl FnMut() -> usize) {
    let label_words: Vec<_> = label.split_whitespace().collect();
    if std::env::args().skip(1).all(|word| word == "--bench" || label_words.contains(&word.as_str())) {
        let mut turns = [(); 9].map(|()| (rate(&mut run) / 1e9, rate(&mut limit) / 1e9));
        turns.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (rate, limit) = turns[turns.len() / 2];
        println!("{label:52} {rate:7.1} {unit:7} {:4.0}% of {limit:.0}", 100.0 * rate / limit);
    }
}

/// Multiplies all the whole tiles in `bytes` by `tokens` inputs, and returns how many bytes that was.
fn product(isa: Isa, kind: BlockType, columns: usize, bytes: &[u8], tokens: usize) -> impl FnMut() -> usize {
    let layout = Layout::new(columns, [kind], isa.has_bf16());
    // The bytes are all alike, so they are their own packed form.
    let matrix = Matrix { is_packed: true, ..Matrix::new(kind, columns, bytes) };
    let values: Vec<f32> = (0..columns).map(|i| (i as f32).sin()).collect();
    let (mut rows, mut scratch) = (vec![0.0; tokens * layout.row_words()], vec![0.0; matmul::SCRATCH_WORDS]);
    rows.chunks_mut(layout.row_words()).for_each(|row| layout.prepare(isa, &values, row));
    let tiles = (bytes.len() / kind.bytes(TILE_ROWS * columns)).max(1);
    move || {
        let (inputs, (workspace, [out, _])) = (Inputs { layout, rows: &rows }, matmul::carve(&mut scratch));
        for tile in 0..tiles {
            let [tile, next] = [tile, (tile + 1) % tiles].map(|tile| matrix.rows(tile * TILE_ROWS, TILE_ROWS));
            matmul::multiply(isa, tile, next.bytes, &inputs, Tokens::Run { first: 0, count: tokens }, workspace, out);
        }
        tiles * kind.bytes(TILE_ROWS * columns)
    }
}

/// Attends over keys and values that fill `bytes`, and returns how many tokens they are.
fn attend(
    isa: Isa,
    format: RowFormat,
    head_dim: usize,
    bytes: &[u8],
    group: usize,
    tokens: usize,
) -> impl FnMut() -> usize {
    let (keys, values) = bytes.split_at(bytes.len() / 2);
    let (length, width) = (keys.len() / format.bytes(head_dim), group * head_dim);
    let means = if let RowFormat::Levels(_) = format { bytes } else { &[] };
    let [keys, values] = [keys, values].map(|bytes| Rows { means, ..Rows::plain(format, bytes) });
    let segments = [Segment { keys, values, positions: 0..length }];
    let (mut queries, mut partial) = (vec![0.0; tokens * width], vec![0.0; attention::partial_words(group, head_dim)]);
    let mut scratch = vec![0.0; attention::scratch_words(group, head_dim)];
    move || {
        queries.fill(0.01);
        if tokens == 1 {
            attention::attend_single(isa, &queries, head_dim, &segments, 0..length, &mut partial, &mut scratch);
        } else {
            ThreadPool::new(1).for_each(Grid::rows(&mut queries, width, tokens), &mut scratch, |mut tile, scratch| {
                let seen = Seen { segments: &segments, position: length, window: None, sinks: &[] };
                attention::attend_blocks(isa, &mut tile, head_dim, seen, scratch);
            });
        }
        length
    }
}

/// Takes `tokens` through each of the heads whose state fills `bytes`, and returns the values in that state.
fn delta_rule(isa: Isa, bytes: usize, tokens: usize) -> impl FnMut() -> usize {
    let rows: Vec<f32> = (0..(tokens + 2) * DELTA_DIM).map(|i| (i as f32).sin()).collect();
    let mut states = vec![0.5; bytes / 4];
    let mut values = vec![0.0; tokens * DELTA_DIM];
    let mut thread_pool = ThreadPool::new(1);
    let mut scratch = vec![0.0; delta::scratch_words(DELTA_DIM, DELTA_DIM)];
    move || {
        let row = |index: usize| &rows[index * DELTA_DIM..][..DELTA_DIM];
        let token = |at| Token { query: row(at), key: row(at + 1), strength: 0.0, step: 0.0 };
        for state in states.chunks_exact_mut(DELTA_DIM * DELTA_DIM) {
            values.copy_from_slice(&rows[2 * DELTA_DIM..]);
            let parts = (Grid::shares(state, 1), Grid::rows(&mut values, DELTA_DIM, tokens));
            thread_pool.for_each(parts, &mut scratch, |(mut state, mut values), scratch| {
                let mut head = Head { state: state.row(0), key_dim: DELTA_DIM, step_bias: 0.0, decay: -0.001 };
                head.advance(isa, &mut values, token, scratch);
            });
        }
        states.len()
    }
}

fn main() {
    // These bytes are ordinary numbers in every format, and no kernel's time depends on its values.
    let words = vec![0x2c2c_2c2c_2c2c_2c2c_u64; MEMORY_BYTES / 8];
    let memory: &[u8] = bytemuck::cast_slice(&words);
    let read = |streams| black_box(limits::read_lines(&words, streams) as usize & 1) + MEMORY_BYTES;
    let streams = [1, 2, 4, 8].into_iter().max_by_key(|&streams| rate(&mut || read(streams)) as u64).unwrap_or(1);
    let bandwidth: &dyn Fn() -> usize = &|| read(streams);
    println!("One thread. Limits are measured: reading memory, and multiplying in registers.");

    for isa in Isa::available().skip(1) {
        let floats: &dyn Fn() -> usize = &|| limits::multiply_in_registers(isa, false, 100_000) as usize;
        let integers: &dyn Fn() -> usize = &|| limits::multiply_in_registers(isa, true, 100_000) as usize;
        for kind in BlockType::ALL.iter().copied().filter(|kind| kind.decoder().is_some()) {
            for columns in [1024, 4096] {
                let label = |work: &str| format!("{isa:?} {kind} {columns} {work}");
                let cached = &memory[..CACHED_BYTES.max(kind.bytes(TILE_ROWS * columns))];
                report(&label("decode"), "GB/s", bandwidth, product(isa, kind, columns, memory, 1));
                report(&label("decode cached"), "GB/s", bandwidth, product(isa, kind, columns, cached, 1));
                for tokens in [4, 8, 32, TILE_TOKENS] {
                    let mut run = product(isa, kind, columns, &memory[..MEMORY_BYTES / tokens], tokens);
                    let limit = if kind.block_values() == 1 { floats } else { integers };
                    let products = || run() / kind.block_bytes() * kind.block_values() * tokens;
                    report(&label(&format!("prefill {tokens} tokens")), "GMAC/s", limit, products);
                }
            }
        }
        let blocks =
            [BlockType::F16, BlockType::Q8_0, BlockType::Q4_0].map(|kind| (kind.to_string(), RowFormat::Blocks(kind)));
        let formats = blocks.into_iter().chain([8, 4, 3, 2].map(|bits| (format!("t{bits}"), RowFormat::Levels(bits))));
        for ((name, format), head_dim) in formats.flat_map(|format| [(format.clone(), 128), (format, 256)]) {
            let token_bytes = 2 * format.bytes(head_dim);
            for group in [2, 8] {
                let mut run = attend(isa, format, head_dim, &memory[..MEMORY_BYTES / 2], group, 1);
                report(&format!("{isa:?} {name} attention {head_dim} decode group {group}"), "GB/s", bandwidth, || {
                    run() * token_bytes
                });
            }
            let queries = attention::sharing_queries(head_dim);
            let mut run = attend(isa, format, head_dim, &memory[..4096 * token_bytes], 2, queries / 2);
            let products = || run() * 2 * head_dim * queries;
            report(&format!("{isa:?} {name} attention {head_dim} prefill"), "GMAC/s", floats, products);
        }
        let mut run = delta_rule(isa, MEMORY_BYTES / 2, 1);
        report(&format!("{isa:?} delta decode"), "GB/s", bandwidth, || 4 * run());
        let mut run = delta_rule(isa, CACHED_BYTES, TILE_TOKENS);
        report(&format!("{isa:?} delta prefill"), "GMAC/s", floats, || 4 * TILE_TOKENS * run());
    }
}
