use tare_cuda::{Activation, Operation, Rows, RunNorm};

use crate::{EPS, Random, assert_holds, blank, normed, queue, sigmoid, silu, tensor};

#[test]
fn each_operation_is_its_scalar_form() {
    const WIDTH: usize = 150;
    let mut random = Random::new();
    let mut queue = queue();
    let [left, right, column, run, shares] = [3 * WIDTH, 3 * WIDTH, 3, 3 * 50, 3 * 3].map(|count| random.values(count));
    let tensors = [&left, &right, &column, &run, &shares].map(|values| tensor(values));
    let wide = Rows { tensor: &tensors[1], width: WIDTH };
    let narrow = Rows { tensor: &tensors[2], width: 1 };
    let change = Rows { tensor: &tensors[3], width: 50 };
    let of_runs = Rows { tensor: &tensors[4], width: 3 };
    let blend = |at: usize| {
        (0..3).map(|run| at / 50 * WIDTH + 50 * run + at % 50).map(|at| sigmoid(left[at]) * right[at]).sum::<f32>()
    };
    let each = |work: &dyn Fn(usize, f32) -> f32| Vec::from_iter(left.iter().enumerate().map(|(at, &x)| work(at, x)));
    let selected = left.chunks(50).flat_map(|period| &period[7..20]).copied().collect();
    let joined = left.chunks(WIDTH).zip(&column).flat_map(|(row, last)| row.iter().chain([last])).copied().collect();
    let cases = [
        (Operation::Activate(Activation::Silu), each(&|_, x| silu(x))),
        (Operation::Activate(Activation::Sigmoid), each(&|_, x| sigmoid(x))),
        (Operation::Add(wide), each(&|at, x| x + right[at])),
        (Operation::Multiply(wide), each(&|at, x| x * right[at])),
        (Operation::Multiply(narrow), each(&|at, x| x * column[at / WIDTH])),
        (Operation::Select { period: 50, first: 7, count: 13 }, selected),
        (Operation::Join(narrow), joined),
        (Operation::Times(0.3), each(&|_, x| 0.3 * x)),
        (Operation::Multiply(of_runs), each(&|at, x| x * shares[at / 50])),
        (Operation::Repeat, left.chunks(WIDTH).flat_map(|row| row.repeat(2)).collect()),
        (Operation::Blend { streams: wide, factor: 0.3 }, (0..150).map(|at| 0.3 * blend(at)).collect()),
        (
            Operation::Spread { change, shares: of_runs },
            each(&|at, x| x + run[at / WIDTH * 50 + at % 50] * shares[at / 50]),
        ),
    ];
    for (case, (operation, expected)) in cases.into_iter().enumerate() {
        let out = blank(expected.len());
        queue
            .elementwise(
                operation,
                Rows { tensor: &tensors[0], width: WIDTH },
                3,
                Rows { tensor: &out, width: expected.len() / 3 },
            )
            .unwrap();
        assert_holds(&mut queue, &out, &expected, &format!("case {case}"));
    }
}

#[test]
fn each_run_is_normed_by_the_same_weights_or_by_its_own() {
    let mut random = Random::new();
    let mut queue = queue();
    let x = random.values(3 * 150);
    for weights in [50, 150].map(|count| random.values(count)) {
        let expected =
            Vec::from_iter(x.chunks(50).zip(weights.chunks(50).cycle()).flat_map(|(run, own)| normed(run, own)));
        let out = blank(x.len());
        let norm = RunNorm { weights: &tensor(&weights), run_width: 50, eps: EPS };
        queue.norm(norm, Rows { tensor: &tensor(&x), width: 150 }, 3, &out).unwrap();
        assert_holds(&mut queue, &out, &expected, &format!("{} weights", weights.len()));
    }
}
