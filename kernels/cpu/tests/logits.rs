//! The passes over logits, on every instruction set, against a sort and a plain sum in f64.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cpu::Isa;
use tare_cpu::logits::{Softmax, Spans};

#[test]
fn floors_and_masses_match_a_sort() {
    let rng = &mut StdRng::seed_from_u64(9);
    for (length, spread, step) in
        [(1, 1.0f32, 1e-6f32), (37, 1e30, 1e-6), (3001, 8.0, 1e-6), (3001, 8.0, 0.5), (900, 1e-3, 1e-9)]
    {
        let mut logits: Vec<f32> =
            (0..length).map(|_| (rng.random_range(-spread..spread) / step).round() * step).collect();
        for (index, logit) in logits.iter_mut().enumerate().skip(1).step_by(7) {
            *logit = if index % 2 == 0 { f32::NAN } else { f32::NEG_INFINITY };
        }
        let mut sorted = Vec::from_iter(logits.iter().copied().filter(|logit| logit.is_finite()));
        sorted.sort_by(|a, b| b.total_cmp(a));
        for isa in Isa::available() {
            let spans = Spans::new(isa, &logits);
            assert_eq!(spans.top(), sorted[0]);
            for count in [1, 2, 11, 12, 13, 500, 2500, usize::MAX] {
                let last = sorted[count.min(sorted.len()) - 1];
                let wanted = Vec::from_iter((0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= last));
                let floor = spans.floor_of_largest(count);
                assert_eq!(Vec::from_iter(spans.from(floor)), wanted, "{isa:?}: {count} of {length}");

                let mass: f64 = wanted.iter().map(|&(_, logit)| (f64::from(logit - sorted[0]) / 0.7).exp()).sum();
                let found: f32 = spans.masses(Softmax::new(sorted[0], 0.7), floor).iter().sum();
                assert!((f64::from(found) / mass - 1.0).abs() < 1e-5, "{isa:?}: {found} for {mass}");
            }
        }
    }
}
