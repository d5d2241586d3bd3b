use serde_json::{Value, from_value};
use tare_plan::CacheType::{self, T2, T3, T4};
use tare_tests::worst_error;

fn oracle() -> Value {
    serde_json::from_str(include_str!("../../../fixtures/rows.json")).unwrap()
}

fn encoded(kind: CacheType, values: &[f32]) -> Vec<u8> {
    let mut row = vec![0; kind.row_format().bytes(values.len())];
    kind.row_format().encode(values, &mut row);
    row
}

#[test]
fn blocks_are_the_gguf_packages_to_the_byte() {
    let row: Vec<f32> = from_value(oracle()["row"].clone()).unwrap();
    for name in ["Q8_0", "Q5_0", "Q4_0"] {
        let expected: Vec<u8> = from_value(oracle()["blocks"][name].clone()).unwrap();
        assert_eq!(encoded(name.parse().unwrap(), &row), expected, "{name}");
    }
}

#[test]
fn a_value_takes_the_nearest_lloyd_max_level_and_a_row_keeps_its_energy() {
    // Its tails reach the outermost of 16 levels.
    let row: Vec<f32> = (0..128).map(|at| (at * 37 % 128) as f32 + 0.5).map(|at| (at / (128.0 - at)).ln()).collect();
    let dot = |other: &[f32]| row.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
    let spread = (dot(&row) / 128.0).sqrt();
    for kind in [T4, T3, T2] {
        let levels: Vec<f32> = from_value(oracle()["levels"][kind.name()].clone()).unwrap();
        let nearest = |value: &f32| {
            let miss = |level: &f32| (level - value / spread).abs();
            levels.iter().copied().min_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap()
        };
        let expected: Vec<f32> = row.iter().map(nearest).collect();
        assert!(levels.iter().all(|level| expected.contains(level)), "{kind}");

        let (mut stored, mut found) = (encoded(kind, &row), vec![0.0; 128]);
        kind.row_format().decode(&stored, &mut found);
        assert!((dot(&found) / dot(&row) - 1.0).abs() < 1e-3, "{kind}");
        // A scale of 1 in f16 leaves the bare levels.
        stored[..2].copy_from_slice(&[0x00, 0x3c]);
        kind.row_format().decode(&stored, &mut found);
        assert!(worst_error(&found, &expected) < 2e-6, "{kind}: {}", worst_error(&found, &expected));
    }
}
