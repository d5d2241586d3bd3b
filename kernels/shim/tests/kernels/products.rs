use tare_cuda::{Input, Product, Routing, candle_type};
use tare_quant::BlockType::{self, BF16, F32, Q4_0, Q4_K, Q6_K, Q8_0};

use crate::{EPS, Random, Weights, assert_holds, blank, dot, normed, queue, tensor};

/// Each type that a GPU takes, with a row of under one round of a warp and one of several with some over.
fn types_and_widths() -> impl Iterator<Item = (BlockType, usize)> {
    let kinds = BlockType::ALL.iter().copied().filter(|&kind| candle_type(kind).is_some());
    kinds.flat_map(|kind| [0, 1280].map(|more| (kind, kind.block_values().max(8) + more)))
}

fn gated(gate: &Weights, up: &Weights, x: &[f32]) -> Vec<f32> {
    gate.times(x).iter().zip(up.times(x)).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

/// The rows of `x` with their experts' results added.
fn routed(
    x: &[f32],
    norm: &[f32],
    router: &Weights,
    experts: &[[Weights; 3]],
    active: usize,
    normalize: bool,
) -> Vec<f32> {
    let mut sums = x.to_vec();
    for row in sums.chunks_mut(norm.len()) {
        let x = normed(row, norm);
        let shares: Vec<f32> = router.times(&x).iter().map(|score| score.exp()).collect();
        let mut order: Vec<usize> = (0..experts.len()).collect();
        order.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        let total: f32 = order[..if normalize { active } else { experts.len() }].iter().map(|&e| shares[e]).sum();
        for &chosen in &order[..active] {
            let [gate, up, down] = &experts[chosen];
            let result = down.times(&gated(gate, up, &x));
            row.iter_mut().zip(result).for_each(|(sum, more)| *sum += shares[chosen] / total * more);
        }
    }
    sums
}

#[test]
fn project_norms_and_multiplies_three_matrices_of_odd_heights() {
    let (mut random, mut queue) = (Random::new(), queue());
    for (kind, columns) in types_and_widths() {
        let (x, norm, bias) = (random.values(3 * columns), random.values(columns), random.values(11));
        let weights = [(kind, 11), (F32, 1), (kind, 6)].map(|(kind, rows)| random.weights(kind, rows, columns));
        let (outs, biases) = ([33, 3, 18].map(blank), [Some(tensor(&bias)), None, None]);
        let products =
            [0, 1, 2].map(|i| Product { matrix: &weights[i].matrix, bias: biases[i].as_ref(), out: &outs[i] });
        queue.project(Input { values: &tensor(&x), tokens: 3, norm: &tensor(&norm), eps: EPS }, &products).unwrap();
        for (which, (weights, out)) in weights.iter().zip(&outs).enumerate() {
            let mut expected: Vec<f32> = x.chunks(columns).flat_map(|x| weights.times(&normed(x, &norm))).collect();
            if which == 0 {
                expected.iter_mut().zip(bias.iter().cycle()).for_each(|(value, bias)| *value += bias);
            }
            assert_holds(&mut queue, out, &expected, &format!("{kind} × {columns}, matrix {which}"));
        }
    }
}

#[test]
fn accumulate_adds_to_the_stream_and_writes_nothing_past_it() {
    let (mut random, mut queue) = (Random::new(), queue());
    for (kind, columns) in types_and_widths() {
        let (x, weights, mut expected) =
            (random.values(2 * columns), random.weights(kind, 9, columns), random.values(24));
        let stream = tensor(&expected);
        queue.accumulate(&tensor(&x), 2, Product { matrix: &weights.matrix, bias: None, out: &stream }).unwrap();
        expected.iter_mut().zip(x.chunks(columns).flat_map(|x| weights.times(x))).for_each(|(sum, more)| *sum += more);
        assert_holds(&mut queue, &stream, &expected, &format!("{kind} × {columns}"));
    }
}

#[test]
fn gate_takes_matrices_of_one_type_or_of_two() {
    let (mut random, mut queue) = (Random::new(), queue());
    let alike = types_and_widths().map(|(kind, columns)| (kind, kind, columns));
    for (first, second, columns) in alike.chain([(Q4_K, Q4_0, 512), (BF16, Q6_K, 256)]) {
        let (x, norm, inner) = (random.values(2 * columns), random.values(columns), blank(14));
        let [gate, up] = [first, second].map(|kind| random.weights(kind, 7, columns));
        let input = Input { values: &tensor(&x), tokens: 2, norm: &tensor(&norm), eps: EPS };
        queue.gate(input, &gate.matrix, &up.matrix, &inner).unwrap();
        let expected: Vec<f32> = x.chunks(columns).flat_map(|x| gated(&gate, &up, &normed(x, &norm))).collect();
        assert_holds(&mut queue, &inner, &expected, &format!("{first} and {second} × {columns}"));
    }
}

#[test]
fn experts_are_chosen_weighed_and_added_on_the_device() {
    const HIDDEN: usize = 64;
    let (mut random, mut queue) = (Random::new(), queue());
    // The last case's norm is zero but for a channel that the router ignores, so all its scores tie.
    for (count, active, normalize, tied) in
        [(128, 8, true, false), (5, 2, false, false), (70, 35, false, false), (40, 3, true, true)]
    {
        let mut expert =
            |_| [(Q8_0, 32, HIDDEN), (BF16, 32, HIDDEN), (Q4_0, HIDDEN, 32)].map(|(k, r, c)| random.weights(k, r, c));
        let experts: Vec<[Weights; 3]> = (0..count).map(&mut expert).collect();
        let (x, mut norm) = (random.values(2 * HIDDEN), random.values(HIDDEN));
        let mut router = random.weights(F32, count, HIDDEN);
        if tied {
            norm = (0..HIDDEN).map(|channel| if channel == 0 { 20.0 } else { 0.0 }).collect();
            router.rows.iter_mut().for_each(|row| row[0] = 0.0);
            router.matrix = tare_cuda::Matrix::Floats(tensor(&router.rows.concat()).reshape((count, HIDDEN)).unwrap());
        }

        let expected = routed(&x, &norm, &router, &experts, active, normalize);
        let table =
            queue.experts(experts.iter().map(|own| own.each_ref().map(|w| w.matrix.clone())).collect()).unwrap();
        let (stream, inner) = (tensor(&x), blank(2 * active * 32));
        let (scores, chosen) = (&blank(2 * count), &blank(4 * active));
        let routing =
            Routing { router: &router.matrix, experts: &table, scores, chosen, inner: &inner, active, normalize };
        queue.add_routed(Input { values: &stream, tokens: 2, norm: &tensor(&norm), eps: EPS }, routing).unwrap();
        assert_holds(&mut queue, &stream, &expected, &format!("{active} of {count}"));
    }
}

#[test]
fn grouped_experts_cost_only_their_rounding_to_bf16() {
    let (mut random, mut queue) = (Random::new(), queue());
    // Every type; then sizes that end inside a tile, with experts that take several tiles of tokens, or none.
    let each_type = types_and_widths().step_by(2).map(|(kind, _)| ([kind; 3], 256, 256, 2, 5));
    for (kinds, hidden, width, count, tokens) in
        each_type.chain([([BF16, F32, Q8_0], 200, 96, 3, 70), ([F32; 3], 8, 72, 30, 5)])
    {
        let shapes = [(kinds[0], width, hidden), (kinds[1], width, hidden), (kinds[2], hidden, width)];
        let experts: Vec<_> =
            (0..count).map(|_| shapes.map(|(kind, rows, columns)| random.weights(kind, rows, columns))).collect();
        let (x, norm, router) =
            (random.values(tokens * hidden), random.values(hidden), random.weights(F32, count, hidden));
        let table =
            queue.experts(experts.iter().map(|own| own.each_ref().map(|w| w.matrix.clone())).collect()).unwrap();
        let [scores, chosen, inner, results] = &[count, 4, 2 * width, 2 * hidden].map(|words| blank(tokens * words));
        let routing =
            Routing { router: &router.matrix, experts: &table, scores, chosen, inner, active: 2, normalize: true };
        let (stream, inputs) = (tensor(&x), x.chunks(hidden).flat_map(|x| normed(x, &norm)).collect::<Vec<_>>());
        let input = Input { values: &stream, tokens, norm: &tensor(&norm), eps: EPS };
        queue.add_grouped(input, routing, &tensor(&inputs), results).unwrap();

        let (mut found, expected) = (vec![0.0; x.len()], routed(&x, &norm, &router, &experts, 2, true));
        queue.read(&stream, &mut found).unwrap();
        for (found, expected) in found.chunks(hidden).zip(expected.chunks(hidden)) {
            let difference: Vec<f32> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
            let error = (dot(&difference, &difference) / dot(expected, expected)).sqrt();
            assert!(error < 0.015, "{kinds:?}, {hidden} × {width}: {error}");
        }
    }
}
