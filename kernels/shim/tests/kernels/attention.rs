use candle_core::{Device, Tensor};
use tare_cuda::{Attention, BATCH_TOKENS, Chosen, HEAD_SIZES, Kernel, Queue, Rows, Run, Side, Tiers};
use tare_quant::BlockType::{BF16, F16, F32, Q4_0, Q5_0, Q8_0};
use tare_quant::RowFormat::{self, Blocks, Levels};
use tare_quant::hadamard;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, MEAN, Pairs, Shift, WINDOW_TOKENS};
use tare_shim::Shim;

use crate::{EPS, Random, assert_holds, assert_near, dot, normed, queue, queue_on, tensor};

pub const KV_HEADS: usize = 2;
const BLOCK_FORMATS: [RowFormat; 6] =
    [Blocks(F32), Blocks(F16), Blocks(BF16), Blocks(Q8_0), Blocks(Q5_0), Blocks(Q4_0)];

/// One side of a cache, filled at random by the scalar encoders.
pub struct Cache {
    format: RowFormat,
    head_dim: usize,
    retired: usize,
    pub rows: Tensor,
    /// The window, the means and the balance.
    pub tiers: Option<[Tensor; 3]>,
}

fn is_rotated(format: RowFormat) -> bool {
    !matches!(format, Blocks(F32 | F16 | BF16))
}

fn encoded(format: RowFormat, values: &[f32]) -> Vec<u8> {
    let mut row = vec![0; format.bytes(values.len())];
    format.encode(values, &mut row);
    row
}

fn row_of(tensor: &Tensor, head: usize, row: usize) -> Tensor {
    tensor.get(0).unwrap().get(head).unwrap().get(row).unwrap()
}

impl Cache {
    /// Keys and values.
    pub fn pair(random: &mut Random, case: Case) -> [Self; 2] {
        let length = case.ring.unwrap_or(case.position + case.tokens);
        [0, 1].map(|side| Self::new(random, case.formats[side], case.head_dim, length, case.retired, side == 0))
    }

    fn new(random: &mut Random, format: RowFormat, head_dim: usize, length: usize, retired: usize, keys: bool) -> Self {
        let mut rows = |format: RowFormat, count: usize| {
            let bytes = (0..KV_HEADS * count).flat_map(|_| encoded(format, &random.values(head_dim))).collect();
            Tensor::from_vec(bytes, (1, KV_HEADS, count, format.bytes(head_dim)), &Device::Cpu).unwrap()
        };
        let Levels(_) = format else {
            return Self { format, head_dim, retired, rows: rows(format, length), tiers: None };
        };
        let (window, means) = (rows(Blocks(F16), WINDOW_TOKENS), rows(MEAN, retired / BLOCK_TOKENS + 1));
        let (rows, count) = (rows(format, retired + BLOCK_TOKENS), if keys { 2 } else { 0 });
        let balance = random.values(KV_HEADS * count * head_dim).iter().map(|value| 1.5 + value).collect();
        let balance = Tensor::from_vec(balance, (1, KV_HEADS, count, head_dim), &Device::Cpu).unwrap();
        Self { format, head_dim, retired, rows, tiers: Some([window, means, balance]) }
    }

    fn side(&self) -> Side<'_> {
        let tiers = self.tiers.as_ref().map(|[window, means, balance]| Tiers { window, means, balance });
        Side { format: self.format, rows: &self.rows, tiers, pages: None }
    }

    /// What the cache now holds, by the scalar decoders.
    pub fn held(&self, head: usize, position: usize) -> Vec<f32> {
        let decoded = |format: RowFormat, tensor: &Tensor, row: usize| {
            let mut values = vec![0.0; self.head_dim];
            format.decode(&row_of(tensor, head, row).to_vec1().unwrap(), &mut values);
            values
        };
        let Some([window, means, balance]) = &self.tiers else {
            let mut values = decoded(self.format, &self.rows, position);
            if is_rotated(self.format) {
                hadamard(&mut values);
            }
            return values;
        };
        let Some(row) = position.checked_sub(FIRST_TOKENS).filter(|&row| row < self.retired) else {
            return decoded(
                Blocks(F16),
                window,
                if position < FIRST_TOKENS { position } else { position - self.retired },
            );
        };
        let mut values = decoded(self.format, &self.rows, row);
        values.iter_mut().zip(decoded(MEAN, means, row / BLOCK_TOKENS)).for_each(|(value, mean)| *value += mean);
        hadamard(&mut values);
        if balance.elem_count() > 0 {
            let divisors = row_of(balance, head, 1).to_vec1::<f32>().unwrap();
            values.iter_mut().zip(divisors).for_each(|(value, divisor)| *value *= divisor);
        }
        values
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub formats: [RowFormat; 2],
    pub head_dim: usize,
    /// The most channels of a head that are turned.
    pub turned: usize,
    pub interleaved: bool,
    pub group: usize,
    pub position: usize,
    pub tokens: usize,
    pub shift: Option<Shift>,
    pub retired: usize,
    pub has_sinks: bool,
    /// The cache is a full ring of so many rows, and `position` is a row of it.
    pub ring: Option<usize>,
    /// The groups of [`GROUP_TOKENS`] that an index chooses.
    pub groups: Option<usize>,
}

const GROUP_TOKENS: usize = 4;

pub const PLAIN: Case = Case {
    formats: [Blocks(F32); 2],
    head_dim: 64,
    turned: 256,
    interleaved: false,
    group: 2,
    position: 70,
    tokens: 2,
    shift: None,
    retired: 0,
    has_sinks: false,
    ring: None,
    groups: None,
};

impl Case {
    pub fn pairs(self) -> Pairs {
        Pairs { channels: self.turned.min(self.head_dim), interleaved: self.interleaved }
    }

    /// Those of one of its tokens, spread over all that are whole.
    fn chosen_groups(self, token: usize) -> Vec<usize> {
        let whole = (self.position + token + 1) / GROUP_TOKENS;
        let count = self.groups.unwrap_or(0);
        (0..count).map(|choice| (choice * whole + token % whole.saturating_sub(count).max(1)) / count).collect()
    }

    /// Whether one of its tokens sees a row, as that is once the token has been stored.
    fn sees(self, token: usize, row: usize) -> bool {
        let length = self.position + token + 1;
        let group = row / GROUP_TOKENS;
        let sees_all = self.groups.is_none_or(|count| length / GROUP_TOKENS <= count);
        let is_chosen = sees_all || group == length / GROUP_TOKENS || self.chosen_groups(token).contains(&group);
        self.ring.is_some() || row < length && is_chosen
    }
}

/// A step that has run. Its inputs start with a row of another sequence, which the run must leave alone.
pub struct Stepped {
    pub caches: [Cache; 2],
    /// The run's own queries, keys and values, as the scalar code turns them: `[token][head]`.
    turned: [Vec<Vec<f32>>; 3],
}

fn turn(head: &[f32], norm: &[f32], angles: &[f32], Pairs { channels, interleaved }: Pairs) -> Vec<f32> {
    let (mut head, pairs) = (normed(head, norm), channels / 2);
    for pair in 0..pairs {
        let (a, b) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
        let (cos, sin) = (angles[pair], angles[pairs + pair]);
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
    }
    head
}

/// Stores and attends, and checks the result against plain attention over what the cache then holds.
pub fn step(queue: &mut Queue, case: Case) -> Stepped {
    let Case { head_dim, group, position, tokens, retired, shift, .. } = case;
    let pairs = case.pairs();
    let (mut random, heads, rows) = (Random::new(), KV_HEADS * group, tokens + 1);
    let caches = Cache::pair(&mut random, case);
    let fresh = [heads, KV_HEADS, KV_HEADS].map(|heads| random.values(rows * heads * head_dim));
    let norms = [3.0, 1.0].map(|size| random.values(head_dim).iter().map(|value| size * value).collect::<Vec<_>>());
    let angles = random.values(rows * pairs.channels);
    let turned = [0, 1, 2].map(|which| {
        let count = fresh[which].len() / rows / head_dim;
        let own = fresh[which].chunks(head_dim).enumerate().skip(count).map(|(at, head)| match which {
            2 => head.to_vec(),
            _ => turn(head, &norms[which], &angles[at / count * pairs.channels..], pairs),
        });
        own.collect::<Vec<_>>()
    });

    let ([queries, keys, values], norms) = (fresh.each_ref().map(|own| tensor(own)), norms.map(|own| tensor(&own)));
    let out = tensor(&vec![1.0; rows * heads * head_dim]);
    let sides = caches.each_ref().map(Cache::side);
    let sinks = Vec::from_iter(random.values(heads).iter().map(|value| 4.0 + value));
    let width = case.groups.unwrap_or(0);
    let groups =
        Vec::from_iter([0].into_iter().chain(0..tokens).flat_map(|it| case.chosen_groups(it)).map(|it| it as f32));
    let [sink_row, group_rows] = [&sinks, &groups].map(|values| tensor(values));
    let length = case.ring.unwrap_or(position + tokens);
    let all = |side: usize| [0, 1].map(|head| Vec::from_iter((0..length).map(|at| caches[side].held(head, at))));
    let before = case.ring.map(|_| [0, 1].map(all));
    let attention = Attention {
        queries: &queries,
        keys: &keys,
        values: &values,
        out: &out,
        heads,
        kv_heads: KV_HEADS,
        head_dim,
        norms: Some(norms.each_ref()),
        eps: EPS,
        angles: &tensor(&angles),
        pairs,
        sinks: case.has_sinks.then_some(&sink_row),
        chosen: case.groups.map(|_| Chosen { groups: Rows { tensor: &group_rows, width }, group_tokens: GROUP_TOKENS }),
    };
    let seen = case.ring.unwrap_or(position + 1);
    queue.attend(&attention, &[Run { sides, rows: 1..rows, position, seen, shift, retired }]).unwrap();
    queue.flush().unwrap();

    let after = [0, 1].map(all);
    let mut expected = vec![1.0; heads * head_dim];
    for (at, query) in turned[0].iter().enumerate() {
        let token = at / heads;
        let [keys, values] = [0, 1].map(|side| {
            let held = |row| before.as_ref().filter(|_| row > position + token).unwrap_or(&after);
            Vec::from_iter(
                (0..length).filter(|&row| case.sees(token, row)).map(|row| &held(row)[side][at % heads / group][row]),
            )
        });
        let weights = Vec::from_iter(keys.iter().map(|key| (dot(query, key) / (head_dim as f32).sqrt()).exp()));
        let column = |channel: usize| Vec::from_iter(values.iter().map(|value| value[channel]));
        let sink = if case.has_sinks { sinks[at % heads].exp() } else { 0.0 };
        let total = weights.iter().map(|&weight| f64::from(weight)).sum::<f64>() as f32 + sink;
        expected.extend((0..head_dim).map(|channel| dot(&weights, &column(channel)) / total));
    }
    if tokens <= BATCH_TOKENS || case.formats.contains(&Blocks(F32)) {
        assert_holds(queue, &out, &expected, &format!("{case:?}"));
    } else {
        assert_near(queue, &out, &expected, head_dim, &format!("{case:?}"));
    }
    Stepped { caches, turned }
}

#[test]
fn values_are_stored_byte_for_byte_as_the_scalar_encoders_store_them() {
    let mut queue = queue();
    for (format, head_dim) in BLOCK_FORMATS.into_iter().flat_map(|format| HEAD_SIZES.map(|size| (format, size))) {
        let Stepped { caches, turned } = step(&mut queue, Case { formats: [format; 2], head_dim, ..PLAIN });
        for (at, mut values) in turned[2].iter().cloned().enumerate() {
            if is_rotated(format) {
                hadamard(&mut values);
            }
            let stored =
                row_of(&caches[1].rows, at % KV_HEADS, PLAIN.position + at / KV_HEADS).to_vec1::<u8>().unwrap();
            assert_eq!(stored, encoded(format, &values), "{format:?}, heads of {head_dim}");
        }
    }
}

#[test]
fn keys_are_normed_and_turned_in_either_pairing_whole_or_in_part() {
    let mut queue = queue();
    let pairings = [(256, false), (256, true), (16, false), (12, false), (12, true)];
    for (head_dim, (turned, interleaved)) in HEAD_SIZES.into_iter().flat_map(|size| pairings.map(|it| (size, it))) {
        let Stepped { caches, turned } = step(&mut queue, Case { head_dim, turned, interleaved, ..PLAIN });
        let stored = (0..turned[1].len()).flat_map(|at| caches[0].held(at % KV_HEADS, PLAIN.position + at / KV_HEADS));
        assert_holds(
            &mut queue,
            &tensor(&stored.collect::<Vec<_>>()),
            &turned[1].concat(),
            &format!("heads of {head_dim}"),
        );
    }
}

#[test]
fn attention_holds_at_every_edge_of_a_split_and_for_any_group() {
    let mut queue = queue();
    for (position, tokens) in [(0, 1), (30, 4), (63, 2), (2047, 2), (0, 16), (100, 5)] {
        step(&mut queue, Case { position, tokens, head_dim: 128, formats: [Blocks(F16); 2], ..PLAIN });
    }
    for group in [1, 4, 7, 8] {
        step(&mut queue, Case { group, ..PLAIN });
    }
}

/// The workspace holds a stretch of 156 positions with heads of 32, and of 19 with heads of 256.
#[test]
fn a_long_run_attends_on_the_tensor_cores_over_every_type_but_f32() {
    let mut queue = queue();
    for (format, head_dim) in BLOCK_FORMATS.into_iter().flat_map(|format| HEAD_SIZES.map(|size| (format, size))) {
        step(&mut queue, Case { formats: [format; 2], head_dim, position: 130, tokens: 37, ..PLAIN });
    }
    for (position, tokens, group) in [(0, 17, 1), (0, 129, 3), (63, 65, 7)] {
        step(&mut queue, Case { formats: [Blocks(F16); 2], position, tokens, group, ..PLAIN });
    }
    for formats in [[Levels(8); 2], [Levels(4), Blocks(Q8_0)], [Blocks(F16), Levels(3)], [Levels(2); 2]] {
        step(&mut queue, Case { formats, retired: 128, position: 210, tokens: 40, ..PLAIN });
    }
}

#[test]
fn a_run_that_fills_the_gpu_takes_two_tiles_a_warp() {
    step(&mut queue(), Case { formats: [Blocks(F16); 2], head_dim: 128, position: 0, tokens: 17, group: 964, ..PLAIN });
}

/// A multiprocessor of a 30- or 40-series card has 100 KiB. The driver keeps 1 KiB of that for each block, and the kernel
/// declares 512 bytes.
#[test]
fn two_blocks_of_tiled_attention_fit_a_multiprocessor_of_100_kib() {
    for (head_dim, group) in [(32, 2), (64, 2), (128, 2), (128, 964)] {
        let shim = Shim::default();
        shim.state().shared_bytes = Some(100 << 10);
        let position = if group == 2 { 70 } else { 0 };
        step(&mut queue_on(&shim), Case { formats: [Blocks(F16); 2], head_dim, position, tokens: 17, group, ..PLAIN });
        assert!(2 * (shim.state().most_shared_bytes + 1536) <= 100 << 10, "heads of {head_dim}");
    }
}

#[test]
fn a_missing_wait_for_the_keys_or_for_the_values_shows() {
    for wait in 1..=4 {
        let shim = Shim::default();
        shim.state().removed_wait = Some((Kernel::AttendTiles, wait));
        let case = Case { formats: [Blocks(F16); 2], tokens: 17, ..PLAIN };
        let failure = std::panic::catch_unwind(|| drop(step(&mut queue_on(&shim), case))).unwrap_err();
        assert!(failure.downcast_ref::<String>().unwrap().ends_with("NaN"), "wait {wait}");
    }
}

#[test]
fn a_sink_joins_the_softmax_once_however_the_cache_is_split() {
    let mut queue = queue();
    for (format, position, tokens) in [(F16, 0, 1), (F16, 300, 2), (F16, 0, 40), (Q8_0, 200, 17), (F32, 5, 20)] {
        step(&mut queue, Case { formats: [Blocks(format); 2], position, tokens, group: 5, has_sinks: true, ..PLAIN });
    }
}

#[test]
fn a_long_run_in_a_full_ring_sees_what_its_later_tokens_overwrite() {
    let mut queue = queue();
    for (format, ring, position, tokens) in
        [(F16, 70, 0, 70), (F16, 128, 30, 17), (BF16, 128, 58, 70), (Q8_0, 200, 90, 20)]
    {
        let formats = [Blocks(format); 2];
        step(&mut queue, Case { formats, ring: Some(ring), position, tokens, has_sinks: ring == 128, ..PLAIN });
    }
}

#[test]
fn a_token_sees_only_its_chosen_groups_and_the_unfinished_one() {
    let mut queue = queue();
    // The second starts before its tokens have any choice.
    for (formats, retired, position, tokens) in
        [([Blocks(F16); 2], 0, 301, 3), ([Blocks(F16); 2], 0, 70, 30), ([Levels(4), Blocks(Q8_0)], 128, 210, 5)]
    {
        step(&mut queue, Case { formats, retired, position, tokens, groups: Some(20), ..PLAIN });
    }
}

#[test]
fn tiered_rows_are_read_in_place_beside_any_other_type() {
    let mut queue = queue();
    let alike = [8, 4, 3, 2].map(|bits| [Levels(bits); 2]);
    for formats in
        alike.into_iter().chain([[Levels(4), Blocks(Q8_0)], [Blocks(Q4_0), Levels(3)], [Blocks(F16), Levels(2)]])
    {
        for (retired, position, tokens) in [(0, 14, 4), (128, 250, 1), (64, 80, 6)] {
            let Stepped { caches, turned } = step(&mut queue, Case { formats, retired, position, tokens, ..PLAIN });
            let newest = caches[1].held(1, position + tokens - 1);
            let error = newest.iter().zip(turned[2].last().unwrap()).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error < 0.02, "{formats:?} at {position}: the newest value is off by {error}");
        }
    }
}

#[test]
fn query_power_is_summed_from_the_second_token_on() {
    let mut queue = queue();
    let Stepped { caches, turned } =
        step(&mut queue, Case { formats: [Levels(4); 2], position: 0, tokens: 5, ..PLAIN });
    let (balance, heads) = (&caches[0].tiers.as_ref().unwrap()[2], KV_HEADS * PLAIN.group);
    for head in 0..KV_HEADS {
        let own = || turned[0].iter().enumerate().skip(heads).filter(|(at, _)| at % heads / PLAIN.group == head);
        let expected: Vec<f32> =
            (0..PLAIN.head_dim).map(|channel| own().map(|(_, query)| query[channel].powi(2)).sum()).collect();
        assert_holds(&mut queue, &row_of(balance, head, 0), &expected, "powers");
    }
}
