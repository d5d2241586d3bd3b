use candle_core::Tensor;
use tare_cuda::{FEW_TOKENS, Input, Product, Queue};
use tare_quant::BlockType::{self, BF16, F32, Q4_0, Q4_K, Q6_K};

use crate::{EPS, Random, assert_holds, assert_near, blank, normed, queue, tensor, weight_types};

/// For each kernel: one token, a few, a batch, and cuBLAS's.
const TOKENS: [usize; 4] = [1, 3, 11, 17];

/// Each type, with a row of under one round of a warp and one of several with some over.
fn types_and_widths() -> impl Iterator<Item = (BlockType, usize)> {
    weight_types().flat_map(|kind| [0, 1280].map(|more| (kind, kind.block_values().max(8) + more)))
}

#[track_caller]
fn assert_rows(queue: &mut Queue, found: &Tensor, expected: &[f32], tokens: usize, case: &str) {
    if tokens <= FEW_TOKENS {
        assert_holds(queue, found, expected, case);
    } else {
        assert_near(queue, found, expected, expected.len() / tokens, case);
    }
}

#[test]
fn every_type_unpacks_to_the_scalar_decoders_values() {
    let mut random = Random::new();
    for kind in weight_types() {
        // FP8's second row of squares starts at 128.
        let weights = random.weights(kind, 131, 512);
        let found = weights.matrix.unpacked(120..131).unwrap().unwrap().to_vec2::<f32>().unwrap();
        assert_eq!(found, weights.rows[120..], "{kind}");
    }
}

#[test]
fn project_norms_and_multiplies_four_matrices_of_odd_heights() {
    let mut random = Random::new();
    let mut queue = queue();
    for (kind, columns) in types_and_widths() {
        let norm = random.values(columns);
        let bias = random.values(35);
        let weights =
            [(kind, 35), (F32, 1), (kind, 6), (BF16, 3)].map(|(kind, rows)| random.weights(kind, rows, columns));
        let biases = [Some(tensor(&bias)), None, None, None];
        for tokens in TOKENS {
            let x = random.values(tokens * columns);
            let outs = weights.each_ref().map(|own| blank(tokens * own.rows.len()));
            let products =
                [0, 1, 2, 3].map(|i| Product { matrix: &weights[i].matrix, bias: biases[i].as_ref(), out: &outs[i] });
            queue
                .project(Input { values: &tensor(&x), tokens, norm: Some(&tensor(&norm)), eps: EPS }, &products)
                .unwrap();
            for (which, (weights, out)) in weights.iter().zip(&outs).enumerate() {
                let mut expected: Vec<f32> = x.chunks(columns).flat_map(|x| weights.times(&normed(x, &norm))).collect();
                if which == 0 {
                    expected.iter_mut().zip(bias.iter().cycle()).for_each(|(value, bias)| *value += bias);
                }
                let case = format!("{kind} × {columns}, {tokens} tokens, matrix {which}");
                match tokens {
                    ..=FEW_TOKENS => assert_holds(&mut queue, out, &expected, &case),
                    // A few values' errors do not average out, so a short matrix's results count as one row.
                    _ => assert_near(&mut queue, out, &expected, if which == 0 { 35 } else { expected.len() }, &case),
                }
            }
        }
    }
}

#[test]
fn accumulate_adds_to_the_residual_and_writes_nothing_past_it() {
    const ROWS: usize = 41;
    let mut random = Random::new();
    let mut queue = queue();
    for (kind, columns) in types_and_widths() {
        let weights = random.weights(kind, ROWS, columns);
        for tokens in TOKENS {
            let x = random.values(tokens * columns);
            let mut expected = random.values((tokens + 1) * ROWS);
            let residual = tensor(&expected);
            queue
                .accumulate(&tensor(&x), tokens, Product { matrix: &weights.matrix, bias: None, out: &residual })
                .unwrap();
            let (changed, past) = expected.split_at_mut(tokens * ROWS);
            changed
                .iter_mut()
                .zip(x.chunks(columns).flat_map(|x| weights.times(x)))
                .for_each(|(sum, more)| *sum += more);
            assert_rows(&mut queue, &residual, changed, tokens, &format!("{kind} × {columns}, {tokens} tokens"));
            assert_eq!(&residual.to_vec1::<f32>().unwrap()[changed.len()..], past);
        }
    }
}

/// Tokens' sizes differ by 2⁴⁰ in one step, and each must keep its own digits.
#[test]
fn every_type_adds_the_products_of_inputs_past_the_range_of_f16() {
    const ROWS: usize = 41;
    const COLUMNS: usize = 256;
    let mut random = Random::new();
    let mut queue = queue();
    let sized = |values: Vec<f32>, width: usize| {
        let size = |index: usize| 2f32.powi([0, 17, 40][index / width % 3]);
        Vec::from_iter(values.iter().enumerate().map(|(index, value)| value * size(index)))
    };
    for kind in weight_types() {
        let weights = random.weights(kind, ROWS, COLUMNS);
        for tokens in [11, 17] {
            let x = sized(random.values(tokens * COLUMNS), COLUMNS);
            let mut expected = sized(random.values(tokens * ROWS), ROWS);
            let residual = tensor(&expected);
            let product = Product { matrix: &weights.matrix, bias: None, out: &residual };
            queue.accumulate(&tensor(&x), tokens, product).unwrap();
            for (sum, more) in expected.iter_mut().zip(x.chunks(COLUMNS).flat_map(|x| weights.times(x))) {
                *sum += more;
            }
            assert_near(&mut queue, &residual, &expected, ROWS, &format!("{kind}, {tokens} tokens"));
        }
    }
}

#[test]
fn a_feed_forward_takes_matrices_of_one_type_or_of_several() {
    let mut random = Random::new();
    let mut queue = queue();
    let alike = weight_types().map(|kind| [kind, kind, F32]);
    for kinds in alike.chain([[Q4_K, Q4_0, BF16], [BF16, Q6_K, BF16]]) {
        let weights = random.feed_forward(kinds, 256, 72);
        let norm = random.values(256);
        for tokens in TOKENS {
            let mut expected = random.values(tokens * norm.len());
            let residual = tensor(&expected);
            let input = Input { values: &residual, tokens, norm: Some(&tensor(&norm)), eps: EPS };
            queue.feed_forward(input, &weights.matrices()).unwrap();
            for row in expected.chunks_mut(norm.len()) {
                let change = weights.apply(&normed(row, &norm));
                row.iter_mut().zip(change).for_each(|(sum, more)| *sum += more);
            }
            assert_rows(&mut queue, &residual, &expected, tokens, &format!("{kinds:?}, {tokens} tokens"));
        }
    }
}
