//! Each type against the `gguf` Python package or llama.cpp's library, whose answers `fixtures/make_blocks.py` recorded.

use tare_quant::BlockType::{self, *};

fn fixture(name: &str) -> Vec<u8> {
    let path = format!("{}/../../fixtures/types/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::read(&path).unwrap_or_else(|cause| panic!("{path}: {cause}"))
}

fn floats(name: &str) -> Vec<f32> {
    fixture(name).as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn values() -> Vec<f32> {
    floats("values.f32")
}

fn decoded(kind: BlockType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / kind.block_bytes() * kind.block_values()];
    kind.decoder().unwrap()(bytes, &mut values);
    values
}

fn encoded(kind: BlockType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xa5; kind.bytes(values.len())];
    kind.encoder().unwrap()(values, &mut bytes);
    bytes
}

#[test]
fn decoding_is_bit_exact() {
    for &kind in BlockType::ALL.iter().filter(|kind| kind.decoder().is_some() && ![F32, F8_E4M3].contains(kind)) {
        let (values, sums) = (decoded(kind, &fixture(&format!("{kind}.blocks"))), fixture(&format!("{kind}.crc32")));
        assert_eq!(values.len() / kind.block_values(), sums.len() / 4);
        for (at, (block, sum)) in values.chunks(kind.block_values()).zip(sums.chunks(4)).enumerate() {
            let bytes: Vec<u8> = block.iter().flat_map(|value| value.to_le_bytes()).collect();
            assert_eq!(crc32fast::hash(&bytes).to_le_bytes(), sum, "{kind}, block {at}");
        }
    }
}

#[test]
fn encodings_are_the_packages_own() {
    for kind in [F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, MXFP4] {
        assert!(encoded(kind, &values()) == fixture(&format!("{kind}.encoded")), "{kind}");
    }
}

/// The package has no K encoder, so these are held to the simpler types of the same or a little more size.
#[test]
fn k_blocks_round_better_than_plain_blocks_of_their_size() {
    let values = values();
    let error = |kind, bytes: &[u8]| -> f32 {
        decoded(kind, bytes).iter().zip(&values).skip(256).map(|(got, want)| (got - want).powi(2)).sum()
    };
    for (kind, plain, share) in [(Q4_K, Q4_0, 0.8), (Q5_K, Q5_0, 0.8), (Q6_K, Q5_0, 0.25)] {
        let (ours, theirs) =
            (error(kind, &encoded(kind, &values)), error(plain, &fixture(&format!("{plain}.encoded"))));
        assert!(ours < share * theirs, "{kind}: {ours} beside {theirs}");
    }
}

#[test]
fn a_search_rounds_as_well_as_llama_cpps() {
    let (values, importance) = (floats("searched.f32"), floats("importance.f32").repeat(24));
    let error = |kind, bytes: &[u8], importance: &[f32]| -> f32 {
        let gaps = decoded(kind, bytes).into_iter().zip(&values).map(|(got, want)| (got - want).powi(2));
        gaps.zip(importance).map(|(gap, importance)| gap * importance).sum()
    };
    for kind in [Q2_K, Q3_K, IQ4_NL, IQ4_XS] {
        let both = [encoded(kind, &values), fixture(&format!("{kind}.searched"))];
        let [ours, theirs] = both.map(|bytes| error(kind, &bytes, &[1.0; 24 * 256]));
        assert!(ours <= theirs, "{kind}: {ours} beside {theirs}");
    }
    for &kind in BlockType::ALL.iter().filter(|kind| kind.fitter().is_some()) {
        let mut fitted = vec![0xa5; kind.bytes(values.len())];
        kind.fitter().unwrap()(&values, &importance, &mut fitted);
        let all = [fitted, fixture(&format!("{kind}.fitted")), encoded(kind, &values)];
        let [ours, theirs, unweighted] = all.map(|bytes| error(kind, &bytes, &importance));
        assert!(ours <= theirs && ours < unweighted, "{kind}: {ours} beside {theirs} and {unweighted}");
    }
}

#[test]
fn columns_that_were_never_used_still_keep_their_values() {
    let values = values();
    for &kind in BlockType::ALL.iter().filter(|kind| kind.fitter().is_some()) {
        let [unused, even] = [0.0, 1.0].map(|importance| {
            let mut bytes = vec![0; kind.bytes(values.len())];
            kind.fitter().unwrap()(&values, &[importance; 1024], &mut bytes);
            bytes
        });
        assert!(unused == even, "{kind}");
    }
}

#[test]
fn searched_blocks_hold_zeros_and_constants() {
    for kind in [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS] {
        for value in [0.0, 0.5, -0.5, 1e-30] {
            for got in decoded(kind, &encoded(kind, &[value; 256])) {
                assert!((got - value).abs() <= 2e-3 * value.abs() + 1e-29, "{kind}: {got} for {value}");
            }
        }
    }
}

/// The landmarks are from table 1 of "FP8 Formats for Deep Learning" (Micikevicius et al., 2022).
#[test]
fn fp8_has_its_published_landmarks() {
    let got = decoded(F8_E4M3, &[0x7e, 0xfe, 0x08, 0x07, 0x01, 0x00, 0x38, 0x7f, 0xff]);
    assert_eq!(got[..7], [448.0, -448.0, 1.0 / 64.0, 0.875 / 64.0, 1.0 / 512.0, 0.0, 1.0]);
    assert!(got[7].is_nan() && got[8].is_nan());
}
