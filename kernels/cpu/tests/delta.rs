//! The delta rule at the published models' size, on every instruction set, against the formulas in f64.

use tare_cpu::Isa;
use tare_cpu::delta::{Head, Token, WIDEST_BAND, scratch_words};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::ThreadPool;

const TOKENS: usize = 37;
const STEP_BIAS: f32 = 0.5;
const DECAY: f32 = -0.05;

/// Values from −1 to 1 that look random.
fn made_up(count: usize, seed: u64) -> Vec<f32> {
    let hashed = |index: u64| (index + 1 + (seed << 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_pow(3);
    (0..count as u64).map(|index| (hashed(index) >> 40) as f32 / 8_388_608.0 - 1.0).collect()
}

struct Inputs {
    key_dim: usize,
    value_dim: usize,
    rows: Vec<Vec<f32>>,
}

impl Inputs {
    fn new(key_dim: usize, value_dim: usize) -> Self {
        let mut rows: Vec<_> = (0..TOKENS as u64).map(|token| made_up(2 + 2 * key_dim + value_dim, token)).collect();
        // A step that wipes the state, and a key of no length.
        rows[20][1] = 2000.0;
        rows[25][2 + key_dim..][..key_dim].fill(0.0);
        Self { key_dim, value_dim, rows }
    }

    fn token(&self, index: usize) -> Token<'_> {
        let row = &self.rows[index];
        let (query, rest) = row[2..].split_at(self.key_dim);
        Token { query, key: &rest[..self.key_dim], strength: 3.0 * row[0], step: row[1] }
    }

    fn values(&self, index: usize) -> &[f32] {
        &self.rows[index][2 + 2 * self.key_dim..]
    }

    fn by_formula(&self) -> Vec<f64> {
        let unit = |values: &[f32]| {
            let length = (values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() + 1e-6).sqrt();
            Vec::from_iter(values.iter().map(|&value| f64::from(value) / length))
        };
        let dot = |left: &[f64], right: &[f64]| left.iter().zip(right).map(|(a, b)| a * b).sum::<f64>();
        let mut columns = vec![vec![0.0; self.key_dim]; self.value_dim];
        let mut results = Vec::new();
        for index in 0..TOKENS {
            let token = self.token(index);
            let [query, key] = [token.query, token.key].map(unit);
            let fade = (f64::from(DECAY) * f64::from(token.step + STEP_BIAS).exp().ln_1p()).exp();
            let strength = 1.0 / (1.0 + f64::from(-token.strength).exp());
            for (column, &value) in columns.iter_mut().zip(self.values(index)) {
                column.iter_mut().for_each(|entry| *entry *= fade);
                let change = strength * (f64::from(value) - dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(entry, key)| *entry += key * change);
                results.push(dot(column, &query) / (self.key_dim as f64).sqrt());
            }
        }
        results
    }

    /// In passes of `chunk` tokens, with the head cut into so many parts.
    fn by_kernel(&self, isa: Isa, chunk: usize, cuts: usize) -> Vec<f32> {
        let state = &mut vec![0.0; self.key_dim * self.value_dim];
        let scratch = &mut vec![f32::NAN; scratch_words(self.key_dim, self.value_dim)];
        let mut results = Vec::from_iter((0..TOKENS).flat_map(|index| self.values(index)).copied());
        for (pass, values) in results.chunks_mut(chunk * self.value_dim).enumerate() {
            let parts = (
                Grid::new(values, self.value_dim, self.value_dim / cuts, Bands::Every(chunk)),
                Grid::shares(state, cuts),
            );
            ThreadPool::new(1).for_each(parts, scratch, |(mut values, mut state), scratch| {
                let mut head = Head { state: state.row(0), key_dim: self.key_dim, step_bias: STEP_BIAS, decay: DECAY };
                head.advance(isa, &mut values, |index| self.token(pass * chunk + index), scratch);
            });
        }
        results
    }
}

#[test]
fn the_rule_follows_its_formulas_and_no_bit_depends_on_the_chunk_or_the_cuts() {
    for (key_dim, value_dim) in [(128, 128), (5, 77)] {
        let inputs = Inputs::new(key_dim, value_dim);
        let expected = inputs.by_formula();
        for isa in Isa::available() {
            let found = inputs.by_kernel(isa, TOKENS, 1);
            assert_eq!(found.len(), expected.len());
            for (&found, expected) in found.iter().zip(&expected) {
                assert!((f64::from(found) - expected).abs() < 1e-6, "{isa:?}: {found} is not {expected}");
            }
            let cuts = if value_dim % WIDEST_BAND == 0 { value_dim / WIDEST_BAND } else { 1 };
            assert!([1, 7].into_iter().all(|chunk| inputs.by_kernel(isa, chunk, cuts) == found), "{isa:?}");
        }
    }
}
