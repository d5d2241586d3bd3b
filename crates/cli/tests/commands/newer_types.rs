//! Whole files in the ternary types and NVFP4, beside the same weights in floats. `tare-quant` holds each decoder to its oracle.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_formats::Spec;
use tare_quant::BlockType::{self, NVFP4, PQ2_0, Q1_0, Q2_0, TQ1_0, TQ2_0};
use tare_tests::gguf::{F32, Gguf, Taken};
use tare_tests::{BLOCKS_MODEL, read_f32, relative_error};

use crate::quantize::quantized;
use crate::{file, json, name, refuses, succeeds};

fn floats(shape: Vec<u64>, values: &[f32]) -> Taken {
    Taken { shape, kind: F32, bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect() }
}

/// A mixture whose matrices are random blocks of a type, under the number `id`, and the same model in floats.
fn pair(kind: BlockType, id: u32) -> [Gguf; 2] {
    // Each token takes all four experts, so that rounding cannot swap two of them.
    let mut source = Gguf::read(&quantized(BLOCKS_MODEL, "F32")).number("qwen3moe.expert_used_count", 4);
    let mut rng = StdRng::seed_from_u64(id.into());
    let [mut small, mut whole] = [source.without_tensors(), source.without_tensors()];
    for (tensor, ..) in source.tensors.clone() {
        let Taken { shape, bytes, .. } = source.take(&tensor).unwrap();
        let mut values = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        if shape.len() == 1 || tensor.contains("gate_inp") || kind.checked_bytes(shape[shape.len() - 1]).is_none() {
            small = small.put(&tensor, floats(shape.clone(), &values));
        } else {
            let mut blocks = vec![0; kind.bytes(values.len())];
            rng.fill(&mut blocks[..]);
            for block in blocks.chunks_mut(kind.block_bytes()) {
                // The scale's high byte, for about 1/32.
                block[if matches!(kind, TQ1_0 | TQ2_0) { kind.block_bytes() - 1 } else { 1 }] = 0x28;
            }
            kind.decoder().unwrap()(&blocks, &mut values);
            small = small.put(&tensor, Taken { shape: shape.clone(), kind: id, bytes: blocks });
            if kind == NVFP4 {
                let matrices = if shape.len() == 3 { shape[0] } else { 1 };
                let scales = Vec::from_iter((0..matrices).map(|_| rng.random_range(0.5e-4..2e-4)));
                let size = values.len() / scales.len();
                values.iter_mut().enumerate().for_each(|(at, value)| *value *= scales[at / size]);
                for word in ["scale", "input_scale"] {
                    small = small.put(&tensor.replace("weight", word), floats(vec![matrices], &scales));
                }
            }
        }
        whole = whole.put(&tensor, floats(shape, &values));
    }
    [small, whole]
}

fn logits(model: &tempfile::TempPath, flags: &[&str]) -> Vec<f32> {
    let out = file("");
    let usual = ["logits", name(model), "--tokens", "blocks/tokens.txt", "--out", name(&out), "--kv", "f32"];
    succeeds(&[&usual[..], flags].concat());
    read_f32(&out)
}

#[test]
fn each_gives_the_logits_of_its_values_and_q2_0_is_told_by_its_size() {
    for (kind, id) in [(TQ1_0, 34), (TQ2_0, 35), (NVFP4, 40), (Q1_0, 41), (Q2_0, 42), (PQ2_0, 42), (PQ2_0, 142)] {
        let [small, whole] = pair(kind, id).map(|model| file(model.bytes()));
        let report = json(&["inspect", name(&small)]);
        assert!(report["adds_up"] == true && report.to_string().contains(&format!("\"{kind}\"")), "{report}");
        let exact = logits(&whole, &["--kernel", "reference"]);
        let widened = quantized(name(&small), "F32");
        for (model, kernel) in [(&small, "reference"), (&widened, "reference"), (&small, "portable")] {
            assert!(relative_error(&logits(model, &["--kernel", kernel]), &exact) < 1e-4, "{kind} {kernel}");
        }
        let vocab = Spec::open(&small).unwrap().vocab();
        let fast = logits(&small, &["--device", "cpu"]);
        // Another chunk changes the rounding of attention, and so the bits.
        for found in [&fast, &logits(&small, &["--device", "cpu", "--chunk", "1"])] {
            let errors =
                Vec::from_iter(found.chunks(vocab).zip(exact.chunks(vocab)).map(|(a, b)| relative_error(a, b)));
            assert!(errors.iter().all(|&error| error < 0.05), "{kind}: {errors:?}");
        }
        for flags in [&["--pack", "off"][..], &["--stream-experts"]] {
            assert!(logits(&small, &[flags, &["--device", "cpu"]].concat()) == fast, "{kind} {flags:?}");
        }
    }
}

#[test]
fn a_cut_file_is_not_taken_for_the_smaller_layout() {
    let bytes = pair(Q2_0, 42)[0].bytes();
    refuses(&["inspect", name(&file(&bytes[..bytes.len() * 17 / 18]))], &["truncated"]);
}

#[test]
fn another_type_is_refused_by_its_name() {
    for (id, words) in [(139, "ik_llama.cpp's IQ4_K"), (31, "Q4_0_4_4"), (999, "type 999")] {
        let mut model = Gguf::qwen3(1);
        model.tensors[1].2 = id;
        refuses(
            &["logits", name(&file(model.bytes())), "--tokens", "dense/tokens.txt", "--out", name(&file(""))],
            &[words],
        );
    }
}
