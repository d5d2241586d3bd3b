//! The device's moves of a tiered cache's blocks, against the CPU's.

use candle_core::Tensor;
use tare_cpu::Isa;
use tare_cpu::attention::{TieredHead, scratch_words};
use tare_cuda::HEAD_SIZES;
use tare_quant::RowFormat::Levels;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, MEAN, Shift, WINDOW_TOKENS};

use crate::attention::{Cache, Case, KV_HEADS, PLAIN, step};
use crate::{Random, dot, queue};

/// Changes a tensor in main memory as a vector.
fn changed<T: candle_core::WithDType>(tensor: &Tensor, change: impl FnOnce(&mut [T])) {
    let mut values = tensor.flatten_all().unwrap().to_vec1().unwrap();
    change(&mut values);
    tensor.slice_set(&Tensor::from_vec(values, tensor.shape(), tensor.device()).unwrap(), 0, 0).unwrap();
}

fn share<T>(all: &mut [T], head: usize) -> &mut [T] {
    let length = all.len() / KV_HEADS;
    &mut all[head * length..][..length]
}

fn shift_on_the_cpu(cache: &Cache, case: Case) {
    let [window, means, balance] = cache.tiers.as_ref().unwrap();
    let [mut window_bytes, mut rows, mut mean_bytes] =
        [window, &cache.rows, means].map(|tensor| tensor.flatten_all().unwrap().to_vec1::<u8>().unwrap());
    let mut balances = balance.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    let block = case.retired / BLOCK_TOKENS - usize::from(case.shift == Some(Shift::Retire));
    for head in 0..KV_HEADS {
        let mut own = TieredHead {
            is_shaped: false,
            format: case.formats[0],
            head_dim: case.head_dim,
            window: share(&mut window_bytes, head),
            rows: &mut share(&mut rows, head)[block * BLOCK_TOKENS * case.formats[0].bytes(case.head_dim)..],
            means: &mut share(&mut mean_bytes, head)[block * MEAN.bytes(case.head_dim)..],
            balance: share(&mut balances, head),
            pairs: case.pairs(),
        };
        let scratch = &mut vec![0.0; scratch_words(1, case.head_dim)];
        match case.shift {
            Some(Shift::Retire) => own.retire(Isa::best(), WINDOW_TOKENS + block * BLOCK_TOKENS, scratch),
            _ => own.recall(Isa::best(), case.position, scratch),
        }
    }
    for (tensor, bytes) in [(window, window_bytes), (&cache.rows, rows), (means, mean_bytes)] {
        changed(tensor, |all| all.copy_from_slice(&bytes));
    }
    if !balances.is_empty() {
        changed(balance, |all| all.copy_from_slice(&balances));
    }
}

/// The odd value on the edge of a step rounds the other way. The types themselves cost from 0.6% to 35%.
#[test]
fn blocks_retire_and_come_back_as_on_the_cpu() {
    let mut queue = queue();
    let shifts = [
        (Shift::Retire, BLOCK_TOKENS, WINDOW_TOKENS),
        (Shift::Retire, 2 * BLOCK_TOKENS, WINDOW_TOKENS + BLOCK_TOKENS),
        (Shift::Recall, BLOCK_TOKENS, FIRST_TOKENS + BLOCK_TOKENS + 37),
    ];
    for ((bits, head_dim), turned) in [8, 4, 3, 2].into_iter().zip(HEAD_SIZES).zip([32, 16, 128, 64]) {
        for (shift, retired, position) in shifts {
            let formats = [Levels(bits); 2];
            let case = Case { formats, head_dim, turned, shift: Some(shift), retired, position, tokens: 1, ..PLAIN };
            let expected = Cache::pair(&mut Random::new(), case);
            expected.iter().for_each(|cache| shift_on_the_cpu(cache, case));
            for (found, expected) in step(&mut queue, case).caches.iter().zip(&expected) {
                let [found, expected] = [found, expected].map(|cache| {
                    Vec::from_iter((0..KV_HEADS * position).flat_map(|at| cache.held(at % KV_HEADS, at / KV_HEADS)))
                });
                let difference: Vec<f32> = found.iter().zip(&expected).map(|(a, b)| a - b).collect();
                let error = (dot(&difference, &difference) / dot(&expected, &expected)).sqrt();
                assert!(error < 1e-3, "{case:?}: {error}");
            }
        }
    }
}
