use tare_cuda::{Operation, Rows};

use crate::{Random, assert_holds, blank, queue, sigmoid, silu, tensor};

#[test]
fn each_operation_is_its_scalar_form() {
    const WIDTH: usize = 150;
    let mut random = Random::new();
    let mut queue = queue();
    let [left, right, column] = [3 * WIDTH, 3 * WIDTH, 3].map(|count| random.values(count));
    let tensors = [&left, &right, &column].map(|values| tensor(values));
    let wide = Rows { tensor: &tensors[1], width: WIDTH };
    let narrow = Rows { tensor: &tensors[2], width: 1 };
    let each = |work: &dyn Fn(usize, f32) -> f32| Vec::from_iter(left.iter().enumerate().map(|(at, &x)| work(at, x)));
    let selected = left.chunks(50).flat_map(|period| &period[7..20]).copied().collect();
    let joined = left.chunks(WIDTH).zip(&column).flat_map(|(row, last)| row.iter().chain([last])).copied().collect();
    let cases = [
        (Operation::Silu, each(&|_, x| silu(x))),
        (Operation::Sigmoid, each(&|_, x| sigmoid(x))),
        (Operation::Add(wide), each(&|at, x| x + right[at])),
        (Operation::Multiply(wide), each(&|at, x| x * right[at])),
        (Operation::Multiply(narrow), each(&|at, x| x * column[at / WIDTH])),
        (Operation::Select { period: 50, first: 7, count: 13 }, selected),
        (Operation::Join(narrow), joined),
    ];
    for (case, (operation, expected)) in cases.into_iter().enumerate() {
        let out = blank(expected.len());
        queue.elementwise(operation, Rows { tensor: &tensors[0], width: WIDTH }, 3, &out).unwrap();
        assert_holds(&mut queue, &out, &expected, &format!("case {case}"));
    }
}
