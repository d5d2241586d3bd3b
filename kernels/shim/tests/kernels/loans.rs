use std::sync::Arc;

use tare_cuda::{Driver, Loans, Product, Stored};
use tare_quant::BlockType::{F16, Q8_0};
use tare_shim::Shim;

use crate::{Random, assert_holds, dot, queue_on, tensor};

const COLUMNS: usize = 32;

/// Two loans that lie end to end at an odd address: three matrices of whole 16 bytes, and then two of 34.
fn lent(bytes: &[u8]) -> Vec<Vec<Stored<'_>>> {
    let (first, second) = bytes[1..].split_at(3 * 64);
    let matrix = |kind, bytes| Stored { kind, rows: 1, columns: COLUMNS, bytes, scales: None };
    vec![first.chunks(64).map(|it| matrix(F16, it)).collect(), second.chunks(34).map(|it| matrix(Q8_0, it)).collect()]
}

#[test]
fn matrices_that_lie_together_are_one_copy_and_each_loan_is_right_in_its_turn() {
    let mut random = Random::new();
    let mut bytes = vec![0; 1 + 3 * 64 + 2 * 34];
    F16.encoder().unwrap()(&random.values(3 * COLUMNS), &mut bytes[1..][..3 * 64]);
    Q8_0.encoder().unwrap()(&random.values(2 * COLUMNS), &mut bytes[1 + 3 * 64..]);
    let lender = Arc::new(bytes);
    let shim = Shim::default();
    let mut queue = queue_on(&shim);
    let driver: Arc<dyn Driver> = Arc::new(shim.clone());
    let (mut loans, matrices) = Loans::new(&driver, &lender, |bytes| lent(bytes)).unwrap();
    loans.pin();
    assert_eq!(shim.state().pinned.len(), 1);

    for (loan, transfers) in [(0, 1), (1, 3), (1, 3), (0, 4)] {
        loans.receive(&mut queue, loan).unwrap();
        assert_eq!(shim.state().transfers, transfers);
        for (matrix, stored) in matrices[loan].iter().zip(&lent(&lender)[loan]) {
            let mut weights = [0.0; COLUMNS];
            stored.kind.decoder().unwrap()(stored.bytes, &mut weights);
            let out = &tensor(&[0.0]);
            queue.accumulate(&tensor(&weights), 1, Product { matrix, bias: None, out }).unwrap();
            assert_holds(&mut queue, out, &[dot(&weights, &weights)], &format!("loan {loan}"));
        }
    }
    loans.request(&mut queue, 1).unwrap();
    drop(loans);
    let state = shim.state();
    assert!(state.pinned.is_empty() && state.unfinished.is_empty());
}
