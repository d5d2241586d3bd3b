//! Every instruction set that this processor has, against plain f64 arithmetic on the scalar decoders' values.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use std::sync::atomic::{AtomicUsize, Ordering};
use tare_cpu::attention::{self, Rows, Segment};
use tare_cpu::input::{Form, Inputs, Layout};
use tare_cpu::matmul::{self, Matrix, Tokens};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::team::Team;
use tare_cpu::{Isa, elementwise};
use tare_quant::BlockType;

fn noise(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn decoded(kind: BlockType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block_values()];
    kind.decoder().unwrap()(bytes, &mut values);
    values
}

/// Any bits at all, short of those that make a scale huge or not finite.
fn random_blocks(rng: &mut StdRng, kind: BlockType, values: usize) -> Vec<u8> {
    let mut bytes = vec![0; kind.bytes(values)];
    for block in bytes.chunks_exact_mut(kind.block_bytes()) {
        rng.fill(block);
        while !decoded(kind, block).iter().all(|value| value.abs() < 4.0) {
            rng.fill(block);
        }
    }
    bytes
}

/// Inputs that every form holds exactly: small whole numbers times a power of two, with ±127 in each scale's span.
fn exact_inputs(rng: &mut StdRng, form: Form, columns: usize) -> Vec<f32> {
    let span = if form == Form::Int8By256 { 256 } else { 32 };
    let mut values = vec![0.0; columns];
    for span in values.chunks_mut(span) {
        let unit = 2f32.powi(rng.random_range(-9..-5));
        span.fill_with(|| rng.random_range(-127..=127) as f32 * unit);
        span[0] = 127.0 * unit;
    }
    values
}

fn product(isa: Isa, matrix: Matrix, values: &[f32], tokens: Tokens, count: usize) -> Vec<matmul::TileRow> {
    // A second form in the row moves this one's cells off the start.
    let layout = Layout::new(matrix.columns, [BlockType::F32, matrix.kind], isa.has_bf16());
    let mut rows = vec![f32::NAN; values.len() / matrix.columns * layout.row_words()];
    for (values, row) in values.chunks(matrix.columns).zip(rows.chunks_mut(layout.row_words())) {
        layout.prepare(isa, values, row);
    }
    let mut scratch = vec![f32::NAN; matmul::SCRATCH_WORDS];
    let (panel, [out, _]) = matmul::carve(&mut scratch);
    matmul::multiply(isa, matrix, &[], &Inputs { layout, rows: &rows }, tokens, panel, out);
    out[..count].to_vec()
}

fn runnable() -> impl Iterator<Item = BlockType> {
    BlockType::ALL.iter().copied().filter(|kind| kind.decoder().is_some())
}

#[test]
fn products_match_the_scalar_decoders_at_odd_sizes() {
    let rng = &mut StdRng::seed_from_u64(1);
    for kind in runnable() {
        for (rows, blocks, tokens) in [(64, 1, 1), (1, 3, 2), (37, 9, 7), (64, 17, 5), (19, 5, 1), (48, 2, 3)] {
            let columns = if kind.block_values() == 1 { 23 * blocks } else { kind.block_values() * blocks };
            let bytes = random_blocks(rng, kind, rows * columns);
            let (weights, matrix) = (decoded(kind, &bytes), Matrix { kind, columns, bytes: &bytes });
            let form = Form::of(kind, false).expect("every type that decodes has a kernel");
            let values: Vec<f32> = (0..tokens).flat_map(|_| exact_inputs(rng, form, columns)).collect();
            let backwards: Vec<u32> = (0..tokens as u32).rev().collect();
            for isa in Isa::available() {
                let together = product(isa, matrix, &values, Tokens::Listed(&backwards), tokens);
                for (token, input) in values.chunks(columns).enumerate() {
                    let got = &together[tokens - 1 - token][..rows];
                    for (got, row) in got.iter().zip(weights.chunks(columns)) {
                        let terms = row.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x));
                        let (want, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                        assert!(
                            (f64::from(*got) - want).abs() <= 4e-6 * size + 1e-30,
                            "{kind} {isa:?}: {got} for {want}"
                        );
                    }
                    let alone = product(isa, matrix, &values, Tokens::Run { first: token, count: 1 }, 1);
                    assert_eq!(&alone[0][..rows], got, "{kind} {isa:?}: a token alone and among others");
                }
            }
        }
    }
}

#[test]
fn the_largest_products_do_not_saturate() {
    for (kind, scale_at) in [(BlockType::Q4_K, 0), (BlockType::Q5_K, 0), (BlockType::Q6_K, 208), (BlockType::Q8_0, 0)] {
        for (fill, sign) in [(0xff, 1.0), (0xff, -1.0), (0x80, 1.0), (0x80, -1.0)] {
            let mut bytes = vec![fill; kind.bytes(16 * 256)];
            for block in bytes.chunks_mut(kind.block_bytes()) {
                block[2..4].fill(0);
                block[scale_at..scale_at + 2].copy_from_slice(&[0, 0x3c]);
            }
            let want = sign * decoded(kind, &bytes)[..256].iter().sum::<f32>();
            for isa in Isa::available() {
                let matrix = Matrix { kind, columns: 256, bytes: &bytes };
                let got = product(isa, matrix, &[sign; 256], Tokens::Run { first: 0, count: 1 }, 1)[0][0];
                assert!((got - want).abs() <= 1e-5 * want.abs(), "{kind} {isa:?}: {got} for {want}");
            }
        }
    }
}

#[test]
fn zero_inputs_give_zero_and_nan_inputs_give_nan() {
    let rng = &mut StdRng::seed_from_u64(2);
    for (kind, isa) in runnable().flat_map(|kind| Isa::available().map(move |isa| (kind, isa))) {
        let bytes = random_blocks(rng, kind, 16 * 256);
        let mut values = vec![0.0; 512];
        values[300] = f32::NAN;
        let out =
            product(isa, Matrix { kind, columns: 256, bytes: &bytes }, &values, Tokens::Run { first: 0, count: 2 }, 2);
        assert!(out[0][0] == 0.0 && out[1][0].is_nan(), "{kind} {isa:?}");
    }
}

fn plain_attention(query: &[f32], keys: &[f32], values: &[f32]) -> Vec<f64> {
    let score = |key: &[f32]| key.iter().zip(query).map(|(&k, &q)| f64::from(k) * f64::from(q)).sum::<f64>().exp2();
    let weights: Vec<f64> = keys.chunks(query.len()).map(score).collect();
    let channel = |at: usize| values.chunks(query.len()).zip(&weights).map(|(v, w)| f64::from(v[at]) * w).sum::<f64>();
    (0..query.len()).map(|at| channel(at) / weights.iter().sum::<f64>()).collect()
}

#[test]
fn both_attention_kernels_match_plain_softmax() {
    use BlockType::{BF16, F16, F32, Q8_0};
    let rng = &mut StdRng::seed_from_u64(3);
    let cases = [
        (F32, F32, 128, 2, 70, 40),
        (F16, Q8_0, 64, 3, 300, 23),
        (Q8_0, BF16, 32, 7, 33, 33),
        (BF16, F16, 10, 1, 45, 9),
        (F16, F16, 96, 8, 600, 2),
        (F32, F16, 32, 70, 3, 3),
    ];
    for (key_kind, value_kind, dim, group, length, fresh) in cases {
        let (width, first) = (group * dim, length - fresh);
        let (queries, raw) = (noise(rng, fresh * width), [noise(rng, length * dim), noise(rng, length * dim)]);
        for isa in Isa::available() {
            let [key_bytes, value_bytes] = [(key_kind, &raw[0]), (value_kind, &raw[1])].map(|(kind, raw)| {
                let (mut bytes, mut plainly) = (vec![0; kind.bytes(raw.len())], vec![0; kind.bytes(raw.len())]);
                attention::encode_row(isa, kind, raw, &mut bytes);
                kind.encoder().unwrap()(raw, &mut plainly);
                assert_eq!(bytes, plainly);
                bytes
            });
            let (keys, values) = (decoded(key_kind, &key_bytes), decoded(value_kind, &value_bytes));
            let rows = |kind: BlockType, bytes| Rows { kind, bytes, stride: kind.bytes(dim) };
            let segment = |ages| Segment {
                keys: rows(key_kind, &key_bytes[..]),
                values: rows(value_kind, &value_bytes[..]),
                positions: 0..length,
                ages,
            };
            // Recent and older keys come from different segments, and each must be seen exactly once.
            let segments = [segment(5..length.max(6)), segment(0..5)];
            let check = |got: &[f32], row: usize, tolerance: f64| {
                let seen = (first + row + 1) * dim;
                for (got, query) in got.chunks(dim).zip(queries[row * width..].chunks(dim)) {
                    for (got, want) in got.iter().zip(plain_attention(query, &keys[..seen], &values[..seen])) {
                        assert!(
                            (f64::from(*got) - want).abs() < tolerance,
                            "{isa:?} {key_kind} {dim}: {got} for {want}"
                        );
                    }
                }
            };

            let mut scratch = vec![f32::NAN; attention::scratch_words(group, dim)];
            let mut block = queries.clone();
            Team::new(1).for_each(Grid::rows(&mut block, width, fresh), &mut scratch, |mut tile, scratch| {
                attention::attend_block(isa, &mut tile, dim, first, &segments, scratch);
            });
            block.chunks(width).enumerate().for_each(|(row, got)| check(got, row, 2e-5));

            let (words, split) = (attention::partial_words(group, dim), attention::split_tokens(length));
            let (mut partials, mut out) = (vec![f32::NAN; length.div_ceil(split) * words], vec![0.0; width]);
            for (index, partial) in partials.chunks_mut(words).enumerate() {
                let (last, part) = (&queries[(fresh - 1) * width..], index * split..(index + 1) * split);
                attention::attend_single(isa, last, dim, length - 1, &segments, part, partial, &mut scratch);
            }
            attention::merge(isa, &partials, dim, &mut out);
            check(&out, fresh - 1, 2e-5);
        }
    }
}

#[test]
fn norms_and_gates_match_plain_arithmetic() {
    let rng = &mut StdRng::seed_from_u64(4);
    let (mut values, other) = (noise(rng, 77), noise(rng, 77));
    values[..4].copy_from_slice(&[-200.0, 200.0, 0.0, -30.0]);
    let rms = (values.iter().map(|v| v * v).sum::<f32>() / 77.0 + 1e-6).sqrt();
    for isa in Isa::available() {
        let (mut normed, mut gated) = ([0.0; 77], [0.0; 77]);
        elementwise::rms_norm(isa, &values, &other, 1e-6, &mut normed);
        elementwise::gated(isa, &values, &other, &mut gated);
        for (i, (x, y)) in values.iter().zip(&other).enumerate() {
            for (got, want) in [(normed[i], x / rms * y), (gated[i], x / (1.0 + (-x).exp()) * y)] {
                assert!((got - want).abs() <= 2e-6 * want.abs() + 1e-12, "{isa:?}: {got} for {want}");
            }
        }
    }
}

fn with_team(members: usize, test: impl FnOnce(&mut Team)) {
    std::thread::scope(|scope| {
        let mut team = Team::new(members);
        for _ in 1..members {
            let crew = team.crew();
            scope.spawn(move || crew.help());
        }
        test(&mut team);
    });
}

#[test]
fn a_team_does_each_part_once_even_with_more_threads_than_cores() {
    with_team(9, |team| {
        let (mut cells, mut scratch) = (vec![0u32; 13 * 29], vec![0.0; 9]);
        for round in 0..2000 {
            if round % 500 == 0 {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let grid = Grid::new(&mut cells, 29, 1 + round % 7, Bands::Every(1 + round % 5));
            team.for_each(if round % 2 == 0 { grid } else { grid.by_column() }, &mut scratch, |mut tile, _| {
                (0..tile.rows().len()).for_each(|row| tile.row(row).iter_mut().for_each(|cell| *cell += 1));
            });
        }
        assert!(cells.iter().all(|&cell| cell == 2000));
    });
}

#[test]
fn a_panic_in_a_part_reaches_the_leader_and_the_team_goes_on() {
    with_team(3, |team| {
        let failing = std::panic::AssertUnwindSafe(|| {
            team.for_each(Grid::rows(&mut [0; 50], 1, 1), &mut [], |tile, _| assert_ne!(tile.band, 40));
        });
        assert!(std::panic::catch_unwind(failing).is_err());
        let done = AtomicUsize::new(0);
        team.for_each(Grid::rows(&mut [0; 50], 1, 1), &mut [], |_, _| {
            done.fetch_add(1, Ordering::Relaxed);
        });
        assert_eq!(done.into_inner(), 50);
    });
}
