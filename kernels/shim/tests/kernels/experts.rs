use candle_core::Tensor;
use tare_cuda::{Clamp, Input, Queue, Router, Rows, Stacks, Stored};
use tare_quant::BlockType::{self, BF16, F32, MXFP4, Q4_0, Q8_0};

use crate::{
    EPS, FeedForward, Random, Weights, assert_holds, assert_near, blank, normed, queue, sigmoid, tensor, weight_types,
};

struct Layer {
    norm: Vec<f32>,
    router: Weights,
    experts: Vec<FeedForward>,
    /// With its scale.
    shared: Option<(FeedForward, Weights)>,
    active: usize,
    normalize: bool,
}

impl Layer {
    fn new(random: &mut Random, kinds: [BlockType; 3], hidden: usize, width: usize, count: usize) -> Self {
        let experts = (0..count).map(|_| random.feed_forward(kinds, hidden, width)).collect();
        let router = random.weights(F32, count, hidden);
        Self { norm: random.values(hidden), router, experts, shared: None, active: 2, normalize: true }
    }

    fn with_shared(self, random: &mut Random, width: usize) -> Self {
        let hidden = self.norm.len();
        Self { shared: Some((random.feed_forward([BF16; 3], hidden, width), random.weights(F32, 1, hidden))), ..self }
    }

    /// The rows of `x` with their experts' results added.
    fn expected(&self, x: &[f32]) -> Vec<f32> {
        let mut sums = x.to_vec();
        for row in sums.chunks_mut(self.norm.len()) {
            let x = normed(row, &self.norm);
            let shares: Vec<f32> = self.router.times(&x).iter().map(|score| score.exp()).collect();
            let mut order: Vec<usize> = (0..shares.len()).collect();
            order.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
            let counted = if self.normalize { &order[..self.active] } else { &order };
            let total: f32 = counted.iter().map(|&expert| shares[expert]).sum();
            let chosen = order[..self.active].iter().map(|&expert| (&self.experts[expert], shares[expert] / total));
            let shared = self.shared.iter().map(|(expert, scale)| (expert, sigmoid(scale.times(&x)[0])));
            for (expert, weight) in chosen.chain(shared) {
                row.iter_mut().zip(expert.apply(&x)).for_each(|(sum, more)| *sum += weight * more);
            }
        }
        sums
    }

    fn run(&self, queue: &mut Queue, x: &[f32]) -> Tensor {
        let all = self.experts.iter().map(FeedForward::matrices).collect();
        let shared = self.shared.as_ref().map(|(expert, scale)| (expert.matrices(), scale.matrix.clone()));
        let experts = &queue.experts(Stacks { all, biases: None, clamp: None, shared }).unwrap();
        let residual = tensor(x);
        let norm = Some(&tensor(&self.norm));
        let input = Input { values: &residual, tokens: x.len() / self.norm.len(), norm, eps: EPS };
        let router = Router { matrix: &self.router.matrix, bias: None, active: self.active, normalize: self.normalize };
        queue.add_routed(input, router, experts).unwrap();
        residual
    }
}

#[test]
fn experts_are_chosen_weighed_and_added_on_the_device() {
    const HIDDEN: usize = 64;
    let mut random = Random::new();
    let mut queue = queue();
    for (count, active, normalize, shared_width, tokens) in
        [(128, 8, true, 0, 2), (5, 2, false, 0, 16), (70, 35, false, 0, 1), (9, 3, true, 72, 5), (9, 3, false, 8, 1)]
    {
        let mut layer = Layer { active, normalize, ..Layer::new(&mut random, [Q8_0, BF16, Q4_0], HIDDEN, 32, count) };
        if shared_width > 0 {
            layer = layer.with_shared(&mut random, shared_width);
        }
        let x = random.values(tokens * HIDDEN);
        let found = layer.run(&mut queue, &x);
        assert_holds(&mut queue, &found, &layer.expected(&x), &format!("{active} of {count}"));
    }
}

#[test]
fn a_tie_goes_to_the_lower_expert() {
    let mut random = Random::new();
    let mut queue = queue();
    let zeros = Stored { kind: F32, rows: 40, columns: 64, bytes: &[0; 4 * 40 * 64], scales: None };
    let router = Weights::of(zeros, &[0.0; 40 * 64]);
    let layer = Layer { router, active: 3, ..Layer::new(&mut random, [BF16; 3], 64, 32, 40) };
    let x = random.values(2 * 64);
    let found = layer.run(&mut queue, &x);
    assert_holds(&mut queue, &found, &layer.expected(&x), "all scores tie");
}

#[test]
fn experts_of_every_type_are_exact_for_a_token_and_cost_only_their_rounding_in_groups() {
    let mut random = Random::new();
    let mut queue = queue();
    for kind in weight_types() {
        let layer = Layer::new(&mut random, [kind; 3], 256, 256, 2);
        let x = random.values(17 * 256);
        let found = layer.run(&mut queue, &x[..256]);
        assert_holds(&mut queue, &found, &layer.expected(&x[..256]), kind.name());
        let found = layer.run(&mut queue, &x);
        assert_near(&mut queue, &found, &layer.expected(&x), 256, kind.name());
    }
}

/// Sizes that end inside a tile, with experts that take several groups of tokens, more than there are blocks, or none.
#[test]
fn grouped_experts_take_any_share_of_the_tokens() {
    let mut random = Random::new();
    let mut queue = queue();
    let layers = [
        (Layer::new(&mut random, [BF16, F32, Q8_0], 200, 96, 3).with_shared(&mut random, 136), 70),
        (Layer::new(&mut random, [F32; 3], 40, 72, 60), 17),
        (Layer::new(&mut random, [BF16; 3], 64, 32, 2), 800),
    ];
    for (layer, tokens) in layers {
        let x = random.values(tokens * layer.norm.len());
        let found = layer.run(&mut queue, &x);
        assert_near(&mut queue, &found, &layer.expected(&x), layer.norm.len(), &format!("{tokens} tokens"));
    }
}

/// The shared expert is the wider, so the others' rows end in whatever the buffer held before.
#[test]
fn grouped_experts_take_activations_past_the_range_of_f16_and_small_ones_after_them() {
    let mut random = Random::new();
    let mut queue = queue();
    let mut layer = Layer::new(&mut random, [Q8_0; 3], 64, 32, 2);
    layer.shared = Some((random.feed_forward([Q8_0; 3], 64, 96), random.weights(F32, 1, 64)));
    let router = Stored { kind: F32, rows: 2, columns: 64, bytes: &[0; 4 * 2 * 64], scales: None };
    layer.router = Weights::of(router, &[0.0; 2 * 64]);
    for gain in [1e6, 1.0] {
        layer.norm = vec![gain; 64];
        let x = random.values(20 * 64);
        let found = layer.run(&mut queue, &x);
        assert_near(&mut queue, &found, &layer.expected(&x), 64, &format!("a gain of {gain}"));
    }
}

/// The products reach past the limit on both sides. The choice and the experts are steps of their own, and have no norm.
#[test]
fn experts_take_biases_a_clamp_and_choices_that_were_made_before() {
    const HIDDEN: usize = 96;
    const WIDTH: usize = 160;
    const CLAMP: Clamp = Clamp { slope: 1.7, limit: 2.0 };
    let mut random = Random::new();
    let mut queue = queue();
    let layer = Layer::new(&mut random, [MXFP4; 3], HIDDEN, WIDTH, 5);
    let router_bias = random.values(5);
    let biases = [WIDTH, WIDTH, HIDDEN].map(|rows| random.values(5 * rows));
    let all = layer.experts.iter().map(FeedForward::matrices).collect();
    let stacks =
        Stacks { all, biases: Some(biases.each_ref().map(|own| tensor(own))), clamp: Some(CLAMP), shared: None };
    let experts = queue.experts(stacks).unwrap();
    let biased = |weights: &Weights, x: &[f32], biases: &[f32], expert: usize| {
        Vec::from_iter(weights.times(x).iter().zip(&biases[expert * weights.rows.len()..]).map(|(y, bias)| y + bias))
    };
    let gated = |(gate, up): (f32, f32)| {
        let gate = gate.min(CLAMP.limit);
        gate * sigmoid(CLAMP.slope * gate) * (up.clamp(-CLAMP.limit, CLAMP.limit) + 1.0)
    };
    for tokens in [1, 9, 21] {
        let x = random.values(tokens * HIDDEN);
        let mut wanted_choices = Vec::new();
        let mut expected = vec![0.0; x.len()];
        for (x, sums) in x.chunks(HIDDEN).zip(expected.chunks_mut(HIDDEN)) {
            let mut shares =
                Vec::from_iter(biased(&layer.router, x, &router_bias, 0).into_iter().map(f32::exp).enumerate());
            shares.sort_by(|(_, a), (_, b)| b.total_cmp(a));
            for &(expert, share) in &shares[..2] {
                let weight = share / (shares[0].1 + shares[1].1);
                wanted_choices.extend([expert as f32, weight]);
                let FeedForward { gate, up, down } = &layer.experts[expert];
                let both = biased(gate, x, &biases[0], expert).into_iter().zip(biased(up, x, &biases[1], expert));
                let result = biased(down, &Vec::from_iter(both.map(gated)), &biases[2], expert);
                sums.iter_mut().zip(result).for_each(|(sum, more)| *sum += weight * more);
            }
        }
        let input = Input { values: &tensor(&x), tokens, norm: None, eps: 0.0 };
        let router =
            Router { matrix: &layer.router.matrix, bias: Some(&tensor(&router_bias)), active: 2, normalize: true };
        let choices = blank(4 * tokens);
        let out = blank(x.len());
        queue.route(input, router, &choices).unwrap();
        assert_holds(&mut queue, &choices, &wanted_choices, "the choices");
        queue.mix(input, Rows { tensor: &choices, width: 4 }, &experts, &out).unwrap();
        if tokens <= tare_cuda::BATCH_TOKENS {
            assert_holds(&mut queue, &out, &expected, &format!("{tokens} tokens"));
        } else {
            assert_near(&mut queue, &out, &expected, HIDDEN, &format!("{tokens} tokens"));
        }
    }
}
