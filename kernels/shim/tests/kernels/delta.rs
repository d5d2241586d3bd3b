use tare_cuda::{DeltaLayer, Kernel, Recurrence};
use tare_shim::Shim;

use crate::{EPS, Random, assert_holds, dot, normed, queue_on, sigmoid, silu, tensor};

const KEY_HEADS: usize = 2;
const VALUE_HEADS: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Case {
    key_dim: usize,
    value_dim: usize,
    taps: usize,
    is_tiled: bool,
    /// Of two sequences.
    tokens: [usize; 2],
}

const PLAIN: Case = Case { key_dim: 40, value_dim: 24, taps: 4, is_tiled: false, tokens: [37, 1] };

fn of_unit_length(x: &[f32]) -> Vec<f32> {
    x.iter().map(|value| value / (dot(x, x) + 1e-6).sqrt()).collect()
}

/// One token of one head. `matrix` is `[key channel][value channel]`.
fn rule(matrix: &mut [f32], [query, key, value]: [&[f32]; 3], fade: f32, strength: f32) -> Vec<f32> {
    let [query, key] = [query, key].map(of_unit_length);
    let of_column = |column: usize| {
        let mut state: Vec<f32> = matrix[column..].iter().step_by(value.len()).map(|held| fade * held).collect();
        let change = strength * (value[column] - dot(&key, &state));
        state.iter_mut().zip(&key).for_each(|(held, key)| *held += key * change);
        matrix[column..].iter_mut().step_by(value.len()).zip(&state).for_each(|(held, new)| *held = *new);
        dot(&query, &state) / (key.len() as f32).sqrt()
    };
    (0..value.len()).map(of_column).collect()
}

/// Checks the results, and both states after them.
fn step(shim: &Shim, case: Case) {
    let Case { key_dim, value_dim, taps, is_tiled, tokens } = case;
    let mut random = Random::new();
    let mut queue = queue_on(shim);
    let rows = tokens[0] + tokens[1];
    let key_width = KEY_HEADS * key_dim;
    let channels = 2 * key_width + VALUE_HEADS * value_dim;
    let inputs = [channels, VALUE_HEADS, VALUE_HEADS, VALUE_HEADS * value_dim].map(|width| random.values(rows * width));
    let [weights, step_bias, norm] = [taps * channels, VALUE_HEADS, value_dim].map(|count| random.values(count));
    let decay: Vec<f32> = random.values(VALUE_HEADS).iter().map(|value| -value.abs()).collect();
    let mut states =
        [(); 2].map(|()| [VALUE_HEADS * key_dim * value_dim, (taps - 1) * channels].map(|n| random.values(n)));

    let [mixed, strengths, steps, gates] = &inputs.each_ref().map(|values| tensor(values));
    let layer = DeltaLayer {
        mixed,
        strengths,
        steps,
        gates,
        gate: tare_cuda::Activation::Silu,
        out: gates,
        taps: &tensor(&weights).reshape((taps, channels)).unwrap(),
        step_bias: &tensor(&step_bias),
        decay: &tensor(&decay),
        norm: &tensor(&norm),
        eps: EPS,
        key_heads: KEY_HEADS,
        value_heads: VALUE_HEADS,
        key_dim,
        value_dim,
        is_tiled,
    };
    let held = states.each_ref().map(|own| own.each_ref().map(|values| tensor(values)));
    let spans = [0..tokens[0], tokens[0]..rows];
    let runs = [0, 1].map(|own| Recurrence { matrices: &held[own][0], past: &held[own][1], rows: spans[own].clone() });
    queue.delta(&layer, &runs).unwrap();

    let [mixed, strengths, steps, gates] = &inputs;
    let mut expected = Vec::new();
    for row in 0..rows {
        let [matrices, past] = &mut states[usize::from(row >= tokens[0])];
        past.extend(&mixed[row * channels..][..channels]);
        let convolved = |channel: usize| (channel..past.len()).step_by(channels).map(|at| past[at] * weights[at]).sum();
        let x: Vec<f32> = (0..channels).map(convolved).map(silu).collect();
        past.drain(..channels);
        for (head, matrix) in matrices.chunks_mut(key_dim * value_dim).enumerate() {
            let key_start = key_dim * if is_tiled { head % KEY_HEADS } else { head * KEY_HEADS / VALUE_HEADS };
            let [query, key] = [0, key_width].map(|start| &x[start + key_start..][..key_dim]);
            let value = &x[2 * key_width + head * value_dim..][..value_dim];
            let at = row * VALUE_HEADS + head;
            let fade = (decay[head] * (steps[at] + step_bias[head]).exp().ln_1p()).exp();
            let result = normed(&rule(matrix, [query, key, value], fade, sigmoid(strengths[at])), &norm);
            expected.extend(result.iter().zip(&gates[at * value_dim..]).map(|(result, &gate)| result * silu(gate)));
        }
    }
    assert_holds(&mut queue, layer.out, &expected, &format!("the results of {case:?}"));
    for (found, expected) in held.as_flattened().iter().zip(states.as_flattened()) {
        assert_holds(&mut queue, found, expected, &format!("a state after {case:?}"));
    }
}

#[test]
fn the_delta_rule_is_its_scalar_form_for_runs_shorter_and_longer_than_the_convolution() {
    for case in [
        PLAIN,
        Case { key_dim: 128, value_dim: 128, tokens: [2, 17], is_tiled: true, ..PLAIN },
        Case { key_dim: 16, value_dim: 16, taps: 8, tokens: [16, 5], ..PLAIN },
        Case { taps: 2, tokens: [1, 1], ..PLAIN },
    ] {
        step(&Shim::default(), case);
    }
}

/// The second barrier keeps a warp from staging the next tokens over those that another still reads.
#[test]
#[should_panic = "the results of"]
fn the_shuffled_order_shows_a_missing_barrier() {
    let shim = Shim::default();
    shim.state().removed_barrier = Some((Kernel::Delta, 2));
    step(&shim, PLAIN);
}
