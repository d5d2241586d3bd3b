//! Both attention kernels, on every instruction set and row format, against a plain softmax in f64 over the
//! scalar decoders' values.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cpu::attention::{self, Rows, Segment};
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
                attention::attend_block(isa, &mut tile, dim, first, &segments, &[], scratch);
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

#[test]
fn a_prompt_cut_between_tiles_gives_the_same_bits_with_any_group() {
    let rng = &mut StdRng::seed_from_u64(4);
    let (dim, length) = (32, 88);
    let [keys, values] = [true, false].map(|keys| Side::new(rng, Blocks(F16), dim, length, keys));
    for (isa, group) in Isa::available().flat_map(|isa| (1..=8).map(move |group| (isa, group))) {
        let width = group * dim;
        let queries = noise(rng, length * width);
        let mut scratch = vec![0.0; attention::scratch_words(group, dim)];
        let mut attend = |rows: std::ops::Range<usize>| {
            let segments = [Segment { keys: keys.rows(), values: values.rows(), positions: 0..rows.end }];
            let mut block = queries[rows.start * width..rows.end * width].to_vec();
            ThreadPool::new(1).for_each(
                Grid::rows(&mut block, width, rows.len()),
                &mut scratch,
                |mut tile, scratch| {
                    attention::attend_block(isa, &mut tile, dim, rows.start, &segments, &[], scratch);
                },
            );
            block
        };
        let cut = attention::TILE_TOKENS;
        assert!(attend(0..length) == [attend(0..cut), attend(cut..length)].concat(), "{isa:?}, {group} heads");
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
