//! `quantize --imatrix`.

use tare_formats::{Spec, Weights};
use tare_tests::gguf::{F32, Gguf, Taken};

use crate::quantize::quantized;
use crate::{file, name, refuses, succeeds};

const STACK: &str = "blk.0.ffn_up_exps.weight";

/// A source in floats, and the shape of [`STACK`].
fn source() -> (tempfile::TempPath, [usize; 3]) {
    let model = quantized(tare_tests::BLOCKS_MODEL, "F32");
    let shape = Spec::open(&model).unwrap().tensor(STACK).unwrap().shape.clone();
    (model, [0, 1, 2].map(|axis| shape[axis] as usize))
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn older_form(tensor: &str, values: &[f32]) -> Vec<u8> {
    let count = |count: usize| (count as u32).to_le_bytes();
    [&count(1)[..], &count(tensor.len()), tensor.as_bytes(), &count(1), &count(values.len()), &bytes(values)].concat()
}

fn expert(model: &tempfile::TempPath, expert: usize) -> Vec<Vec<f32>> {
    let spec = Spec::open(model).unwrap();
    let weight = spec.runnable().unwrap().weights.iter().find(|weight| weight.name == STACK).unwrap().clone();
    let stored = Weights::map(&spec).unwrap().stored(&weight, expert).unwrap();
    let mut rows = vec![vec![0.0; stored.columns]; stored.rows];
    rows.iter_mut().enumerate().for_each(|(row, values)| stored.decode_row(row, values));
    rows
}

#[test]
fn each_experts_own_columns_are_rounded_with_more_care_from_either_form() {
    let (model, [experts, _, columns]) = source();
    let counts = |expert: usize, column: usize| column % 16 == expert % 16;
    let values =
        Vec::from_iter((0..experts * columns).map(|at| if counts(at / columns, at % columns) { 900.0 } else { 1.0 }));
    let sums = Taken { shape: vec![experts as u64, columns as u64], kind: F32, bytes: bytes(&values) };
    let newer = Gguf::default().text("general.type", "imatrix").put(&format!("{STACK}.in_sum2"), sums).bytes();
    for kind in ["Q4_0", "Q4_K_M", "IQ4_XS", "Q2_K"] {
        let [one, other] = [newer.clone(), older_form(STACK, &values)].map(|form| {
            let (matrix, out) = (file(form), file(""));
            let ran = succeeds(&["quantize", name(&model), name(&out), "--type", kind, "--imatrix", name(&matrix)]);
            assert!(ran.stderr.contains("rounded without it"), "{ran:?}");
            out
        });
        let plain = quantized(name(&model), kind);
        for index in 0..experts {
            let error = |small| -> f32 {
                let pairs = expert(small, index).concat().into_iter().zip(expert(&model, index).concat()).enumerate();
                pairs.filter(|(at, _)| counts(index, at % columns)).map(|(_, (got, want))| (got - want).powi(2)).sum()
            };
            assert!(error(&one) < 0.5 * error(&plain) && error(&one) == error(&other), "{kind}, expert {index}");
        }
    }
}

#[test]
fn a_file_of_another_model_or_a_damaged_one_is_refused() {
    let (model, [experts, _, columns]) = source();
    let sound = older_form(STACK, &vec![1.0; experts * columns]);
    let out = file("old");
    for (content, cause) in [
        (older_form(STACK, &[1.0; 7]), "7 values"),
        (older_form("blk.99.attn_q.weight", &[1.0; 7]), "none of"),
        (older_form(STACK, &vec![f32::NAN; experts * columns]), "NaN"),
        (sound[..sound.len() - 1].to_vec(), "not a whole importance matrix"),
        (b"Some text to calibrate on.".to_vec(), "not a whole importance matrix"),
        (std::fs::read(&model).unwrap(), "not a whole importance matrix"),
        (Vec::new(), ""),
    ] {
        let matrix = file(content);
        refuses(
            &["quantize", name(&model), name(&out), "--type", "Q4_0", "--imatrix", name(&matrix)],
            &[name(&matrix), cause],
        );
    }
    let matrix = file(sound);
    refuses(&["quantize", name(&model), name(&matrix), "--type", "Q4_0", "--imatrix", name(&matrix)], &["its input"]);
    assert_eq!(std::fs::read(&out).unwrap(), b"old");
}
