//! Both attention kernels, on every instruction set and row format, against a plain softmax in f64 over the
//! scalar decoders' values.

use std::ops::Range;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cpu::attention::{self, Rows, Seen, Segment};
use tare_cpu::parts::Grid;
use tare_cpu::thread_pool::ThreadPool;
use tare_cpu::{Isa, elementwise};
use tare_quant::BlockType::{BF16, F16, F32, Q4_0, Q5_0, Q8_0};
use tare_quant::RowFormat::{self, Blocks, Levels};
use tare_quant::{hadamard, tiers};

fn noise(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Random rows, and the values that they stand for.
struct Side {
    format: RowFormat,
    bytes: Vec<u8>,
    means: Vec<u8>,
    divisors: Vec<f32>,
    values: Vec<f32>,
}

impl Side {
    fn new(rng: &mut StdRng, format: RowFormat, dim: usize, length: usize, keys: bool) -> Self {
        let mut stored = |format: RowFormat, rows: usize| {
            let (mut bytes, mut values) = (vec![0; rows * format.bytes(dim)], noise(rng, rows * dim));
            for (values, row) in values.chunks_mut(dim).zip(bytes.chunks_mut(format.bytes(dim))) {
                format.encode(values, row);
                format.decode(row, values);
            }
            (bytes, values)
        };
        let (tiered, (bytes, mut values)) = (matches!(format, Levels(_)), stored(format, length));
        let (means, mean_values) = stored(tiers::MEAN, if tiered { length.div_ceil(tiers::BLOCK_TOKENS) } else { 0 });
        let divisors = noise(rng, if tiered && keys { dim } else { 0 }).iter().map(|power| power.exp2()).collect();
        let mut side = Self { format, bytes, means, divisors, values: Vec::new() };
        for (token, values) in values.chunks_mut(dim).enumerate().filter(|_| side.rows().rotated) {
            let mean = mean_values.iter().skip(token / tiers::BLOCK_TOKENS * dim);
            values.iter_mut().zip(mean).for_each(|(value, mean)| *value += mean);
            hadamard(values);
            values.iter_mut().zip(&side.divisors).for_each(|(value, divisor)| *value *= divisor);
        }
        side.values = values;
        side
    }

    fn rows(&self) -> Rows<'_> {
        let rotated = !matches!(self.format, Blocks(F32 | F16 | BF16));
        Rows { rotated, divisors: &self.divisors, means: &self.means, ..Rows::plain(self.format, &self.bytes) }
    }
}

fn plain_attention(query: &[f32], keys: &[f32], values: &[f32]) -> Vec<f64> {
    let score = |key: &[f32]| key.iter().zip(query).map(|(&k, &q)| f64::from(k) * f64::from(q)).sum::<f64>().exp2();
    let weights: Vec<f64> = keys.chunks(query.len()).map(score).collect();
    let channel = |at: usize| values.chunks(query.len()).zip(&weights).map(|(v, w)| f64::from(v[at]) * w).sum::<f64>();
    (0..query.len()).map(|at| channel(at) / weights.iter().sum::<f64>()).collect()
}

#[test]
fn both_kernels_match_a_plain_softmax() {
    let rng = &mut StdRng::seed_from_u64(3);
    let cases = [
        (Blocks(F32), Blocks(F32), 128, 2, 70, 40),
        (Blocks(F16), Blocks(Q8_0), 64, 3, 300, 23),
        (Blocks(Q8_0), Blocks(BF16), 32, 7, 33, 33),
        (Blocks(BF16), Blocks(F16), 10, 1, 45, 9),
        (Blocks(F16), Blocks(F16), 96, 8, 1100, 2),
        (Blocks(F32), Blocks(F16), 32, 70, 9, 3),
        (Blocks(F16), Blocks(F16), 256, 4, 200, 75),
        (Blocks(Q4_0), Blocks(Q5_0), 96, 5, 61, 14),
        (Blocks(Q5_0), Blocks(Q4_0), 128, 1, 37, 5),
        (Levels(8), Levels(4), 128, 2, 600, 5),
        (Levels(4), Levels(3), 64, 3, 150, 30),
        (Levels(3), Levels(2), 32, 4, 77, 20),
        (Levels(2), Levels(8), 96, 6, 131, 3),
    ];
    for (key_format, value_format, dim, group, length, fresh) in cases {
        let (width, first, queries) = (group * dim, length - fresh, noise(rng, fresh * group * dim));
        let (keys, values) =
            (Side::new(rng, key_format, dim, length, true), Side::new(rng, value_format, dim, length, false));
        // The first few tokens come from a segment in another basis.
        let plain =
            [&keys, &values].map(|side| Rows::plain(Blocks(F32), bytemuck::cast_slice(&side.values[..5 * dim])));
        let segments = [
            Segment { keys: plain[0], values: plain[1], positions: 0..5 },
            Segment { keys: keys.rows(), values: values.rows(), positions: 5..length },
        ];
        let [all_keys, all_values] = [&keys, &values].map(|side| [&side.values[..5 * dim], &side.values].concat());
        let wanted = |row: usize| -> Vec<f64> {
            let seen = (first + row + 1) * dim;
            let head = |query| plain_attention(query, &all_keys[..seen], &all_values[..seen]);
            queries[row * width..][..width].chunks(dim).flat_map(head).collect()
        };
        let wanted: Vec<f64> = (0..fresh).flat_map(wanted).collect();
        for isa in Isa::available() {
            let check = |got: &[f32], tolerance: f64| {
                for (got, want) in got.iter().zip(&wanted[wanted.len() - got.len()..]) {
                    let case = (isa, key_format, value_format, dim);
                    assert!((f64::from(*got) - want).abs() < tolerance, "{case:?}: {got} for {want}");
                }
            };
            let mut scratch = vec![f32::NAN; attention::scratch_words(group, dim)];
            let mut block = queries.clone();
            ThreadPool::new(1).for_each(Grid::rows(&mut block, width, fresh), &mut scratch, |mut tile, scratch| {
                let seen = Seen { segments: &segments, position: first, window: None, sinks: &[] };
                attention::attend_blocks(isa, &mut tile, dim, seen, scratch);
            });
            // Off an f32 cache, a block may be rounded to 13 bits.
            check(&block, if key_format == Blocks(F32) { 2e-5 } else { 1e-3 });

            let (words, split) = (attention::partial_words(group, dim), attention::split_tokens(length));
            let (mut partials, mut out) = (vec![f32::NAN; length.div_ceil(split) * words], vec![0.0; width]);
            for (index, partial) in partials.chunks_mut(words).enumerate() {
                let (last, part) = (&queries[(fresh - 1) * width..], index * split..(index + 1) * split);
                attention::attend_single(isa, last, dim, &segments, part, partial, &mut scratch);
            }
            attention::merge(isa, &partials, dim, &[], &mut out);
            check(&out, 2e-5);
        }
    }
}

/// The outputs of the tokens at `rows`, whose queries are at the same rows of `queries`.
fn attend_rows(
    isa: Isa,
    sides: &[Side; 2],
    queries: &[Vec<f32>],
    rows: Range<usize>,
    window: Option<usize>,
) -> Vec<f32> {
    let width = queries[0].len();
    let segments = [Segment { keys: sides[0].rows(), values: sides[1].rows(), positions: 0..rows.end }];
    let seen = Seen { segments: &segments, position: rows.start, window, sinks: &[] };
    let mut scratch = vec![f32::NAN; attention::scratch_words(width / DIM, DIM)];
    let mut block = queries[rows.clone()].concat();
    ThreadPool::new(1).for_each(Grid::rows(&mut block, width, rows.len()), &mut scratch, |mut tile, scratch| {
        attention::attend_blocks(isa, &mut tile, DIM, seen, scratch);
    });
    block
}

const DIM: usize = 32;

#[test]
fn a_prompt_cut_anywhere_gives_the_same_bits_with_any_group_and_window() {
    let rng = &mut StdRng::seed_from_u64(4);
    let length = 300;
    for (format, window) in [(Blocks(F16), None), (Blocks(Q8_0), None), (Blocks(F16), Some(1)), (Blocks(F16), Some(70))]
    {
        let sides = [true, false].map(|keys| Side::new(rng, format, DIM, length, keys));
        for (isa, group) in Isa::available().flat_map(|isa| [1, 2, 3, 8].map(|group| (isa, group))) {
            let queries = Vec::from_iter((0..length).map(|_| noise(rng, group * DIM)));
            let whole = attend_rows(isa, &sides, &queries, 0..length, window);
            let cut = rng.random_range(1..length);
            let pieces = [0..cut, cut..length].map(|rows| attend_rows(isa, &sides, &queries, rows, window));
            assert!(whole == pieces.concat(), "{isa:?}, {group} heads, cut at {cut}");

            for (index, (query, got)) in queries.concat().chunks(DIM).zip(whole.chunks(DIM)).enumerate() {
                let end = index / group + 1;
                let seen = window.map_or(0, |window| end.saturating_sub(window)) * DIM..end * DIM;
                let wanted = plain_attention(query, &sides[0].values[seen.clone()], &sides[1].values[seen]);
                let is_near = got.iter().zip(wanted).all(|(&got, want)| (f64::from(got) - want).abs() < 1e-3);
                assert!(is_near, "{isa:?}, {window:?}: query {index}");
            }
        }
    }
}

#[test]
fn values_of_any_size_keep_their_precision_and_one_that_is_not_finite_shows() {
    let rng = &mut StdRng::seed_from_u64(6);
    let length = 140;
    let mut sides = [true, false].map(|keys| Side::new(rng, Blocks(BF16), DIM, length, keys));
    let queries = Vec::from_iter((0..length).map(|_| noise(rng, DIM)));
    let original = sides[1].values.clone();
    for size in [0.0, 1e-6, 1.0, 1e12, f32::INFINITY] {
        let Side { values, bytes, format, .. } = &mut sides[1];
        // Every third token's values are zeros, and the others' first channel is at their peak, which makes the largest sums.
        for (index, value) in values.iter_mut().enumerate() {
            *value =
                if index / DIM % 3 == 1 { 0.0 } else { size * if index % DIM == 0 { 1.0 } else { original[index] } };
        }
        format.encode(values, bytes);
        format.decode(bytes, values);
        for isa in Isa::available() {
            let got = attend_rows(isa, &sides, &queries, length - 1..length, None);
            let wanted = plain_attention(&queries[length - 1], &sides[0].values, &sides[1].values);
            for (&got, want) in got.iter().zip(wanted) {
                let is_right =
                    if size.is_finite() { (got - want as f32).abs() <= 1e-3 * size } else { !got.is_finite() };
                assert!(is_right, "{isa:?}, values of {size}: {got} for {want}");
            }
        }
    }
}

#[test]
fn vector_encoders_and_rotations_match_the_scalar_ones() {
    let rng = &mut StdRng::seed_from_u64(5);
    for (isa, dim) in Isa::available().flat_map(|isa| [32, 96, 128].map(|dim| (isa, dim))) {
        let values = noise(rng, dim);
        for format in [Blocks(F16), Blocks(Q8_0)] {
            let (mut got, mut want) = (vec![0; format.bytes(dim)], vec![0; format.bytes(dim)]);
            attention::encode_row(isa, format, &values, &mut got);
            format.encode(&values, &mut want);
            assert_eq!(got, want, "{isa:?} {format:?}");
        }
        let (mut got, mut want) = (values.clone(), values);
        elementwise::hadamard(isa, &mut got);
        hadamard(&mut want);
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-6), "{isa:?} {dim}");
    }
}
