use std::fs;

use tare_formats::{Result, Role, Spec, TokenizerSource, Weights};
use tare_models::{FeedForward, RopeScaling, Shape};
use tare_tests::fixtures;
use tare_tests::gguf::{Gguf, IQ4_NL, Q4_K, string};

use crate::{says, shape_of, stored};

fn read(gguf: &Gguf) -> Result<Spec> {
    read_bytes(&gguf.bytes())
}

fn read_bytes(bytes: &[u8]) -> Result<Spec> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("m.gguf"), bytes).unwrap();
    Spec::open(folder.path().join("m.gguf"))
}

fn shape(gguf: &Gguf) -> Result<Shape> {
    shape_of(&read(gguf)?)
}

#[test]
fn a_gguf_and_its_checkpoint_give_one_shape() {
    for model in ["dense", "moe-tied", "yarn", "qwen2", "llama"] {
        let [checkpoint, mut gguf] =
            ["", "model.gguf"].map(|file| shape_of(&Spec::open(fixtures().join(model).join(file)).unwrap()).unwrap());
        assert_eq!(std::mem::take(&mut gguf.rope.as_mut().unwrap().interleaved), model == "llama");
        // Only an encoder has such a table, and only a config gives its size.
        gguf.position_rows = checkpoint.position_rows;
        assert_eq!(gguf, checkpoint, "{model}");
    }
}

#[test]
fn a_moe_gguf_normalises_its_router_weights() {
    let shape = shape_of(&Spec::open(fixtures().join("moe-tied/model.gguf")).unwrap()).unwrap();
    assert!(
        shape.tied
            && shape
                .layers
                .iter()
                .any(|layer| matches!(layer.feed_forward, FeedForward::Routed { normalize: true, .. }))
    );
}

#[test]
fn the_magic_decides_and_not_the_name() {
    let folder = tempfile::Builder::new().prefix("mödel files ").tempdir().unwrap();
    for name in ["M.GGUF", "sha256-abc", "m.safetensors"] {
        assert_eq!(Spec::open(Gguf::qwen3(1).write(&folder, name)).unwrap().architecture, "qwen3");
    }
}

#[test]
fn every_alignment_gives_the_same_tensors() {
    let folder = tempfile::tempdir().unwrap();
    for alignment in [16, 32, 64, 4096] {
        let gguf = Gguf::model("qwen3", 1).aligned(alignment).floats("rope_factors_long", &[3]).with_qwen3_tensors(1);
        let (_, _, _, offset) = gguf.tensors.last().unwrap();
        let (mut bytes, start) = (gguf.bytes(), gguf.header().len() + *offset as usize);
        bytes[start..start + 256].fill(7);
        fs::write(folder.path().join("m"), bytes).unwrap();
        let spec = Spec::open(folder.path().join("m")).unwrap();
        let norm = stored(&spec, &Weights::map(&spec).unwrap(), "output_norm.weight", 0);
        assert_eq!((norm.rows, norm.columns, norm.bytes()), (1, 64, &[7; 256][..]));
    }
    says(read(&Gguf::qwen3(1).number("general.alignment", 24)), &["general.alignment", "power of two"]);
    says(read(&Gguf::qwen3(1).number("general.alignment", 0)), &["general.alignment"]);
}

#[test]
fn any_shard_names_the_set_and_a_missing_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let whole = Gguf::qwen3(2);
    let mut shards = [Gguf::model("qwen3", 2).shard(0, 3), Gguf::default().shard(1, 3), Gguf::default().shard(2, 3)];
    for (index, (name, shape, ..)) in whole.tensors.iter().enumerate() {
        shards[1 + index % 2] = shards[1 + index % 2].clone().floats(name, shape);
    }
    let paths = [1, 2, 3].map(|number| shards[number - 1].write(&folder, &format!("m-0000{number}-of-00003.gguf")));
    let bytes = |spec: &Spec| spec.tensors.iter().map(|tensor| tensor.bytes).sum::<u64>();
    let whole = read(&whole).unwrap();
    for path in paths.iter().map(|path| path.as_path()).chain([folder.path()]) {
        let spec = Spec::open(path).unwrap();
        assert_eq!((bytes(&spec), shape_of(&spec).unwrap()), (bytes(&whole), shape_of(&whole).unwrap()));
        assert_eq!(stored(&spec, &Weights::map(&spec).unwrap(), "blk.1.ffn_down.weight", 0).bytes().len(), 64 * 96 * 4);
    }
    fs::rename(&paths[1], folder.path().join("renamed.gguf")).unwrap();
    says(Spec::open(&paths[2]), &["m-00002-of-00003.gguf", "missing"]);
    says(Spec::open(folder.path().join("renamed.gguf")), &["shard 2 of 3"]);
}

#[test]
fn what_would_run_wrongly_is_refused_by_name_and_still_read() {
    let model = || Gguf::qwen3(1);
    let retyped = |kind| {
        let mut gguf = model();
        gguf.tensors[1].2 = kind;
        gguf
    };
    let cases: [(Gguf, &[&str]); 12] = [
        (retyped(144), &["blk.0.attn_q.weight", "type 144"]),
        (retyped(24), &["blk.0.attn_q.weight", "I8"]),
        (Gguf::model("mamba", 1), &["`mamba`"]),
        (model().without("qwen3.rope.freq_base"), &["freq_base"]),
        (model().text("qwen3.rope.scaling.type", "longrope"), &["longrope"]),
        (model().number("qwen3.rope.dimension_count", 16), &["partial rotary"]),
        (model().number("qwen3.attention.sliding_window", 128), &["sliding window"]),
        (model().number("qwen3.attention.head_count_kv", 3), &["4 heads", "3 KV heads"]),
        (model().number("qwen3.feed_forward_length", 64), &["ffn_gate", "[96, 64]", "[64, 64]"]),
        (model().number("qwen3.block_count", 2), &["blk.1.attn_norm.weight", "missing"]),
        (model().floats("blk.0.attn_sinks.weight", &[4]), &["attn_sinks"]),
        (model().number("qwen3.pooling_type", 3), &["embedding model"]),
    ];
    for (gguf, words) in cases {
        says(shape_of(&read(&gguf).unwrap()), words);
    }
    says(shape(&Gguf::qwen3(2).number("qwen3.block_count", 1)), &["beyond its 1 layers"]);
}

#[test]
fn a_prediction_layer_is_set_apart_and_the_rest_runs() {
    let gguf = Gguf::qwen3(3).number("qwen3.nextn_predict_layers", 1).floats("blk.2.nextn.eh_proj.weight", &[64, 128]);
    let spec = read(&gguf).unwrap();
    assert_eq!(shape_of(&spec).unwrap().layers.len(), 2);
    assert_eq!(spec.tensors.iter().filter(|tensor| tensor.role == Role::Prediction).count(), 12);
}

#[test]
fn stored_rope_divisors_are_used() {
    assert_eq!(
        shape(&Gguf::qwen3(1).floats("rope_freqs.weight", &[16])).unwrap().rope.unwrap().scaling,
        RopeScaling::Stored
    );
}

#[test]
fn things_mistaken_for_a_model_are_named() {
    let whole = Gguf::qwen3(1).bytes();
    let cases: [(&[u8], &str); 8] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"", "empty"),
        (b"PK\x03\x04", "zip"),
        (&whole[..whole.len() - 1], "incomplete download"),
        (&whole[..100], "incomplete download"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ];
    for (bytes, words) in cases {
        says(read_bytes(bytes), &["m.gguf", words]);
    }
}

#[test]
fn claims_past_a_limit_and_impossible_tensors_are_errors() {
    let with = |change: fn(&mut (String, Vec<u64>, u32, u64))| {
        let mut gguf = Gguf::qwen3(1);
        change(&mut gguf.tensors[2]);
        gguf
    };
    let nested = [9u32.to_le_bytes().to_vec(), 1u64.to_le_bytes().to_vec()].concat().repeat(50);
    let cases = [
        (with(|tensor| tensor.3 -= 32), "overlap"),
        (with(|tensor| tensor.3 += 4), "not aligned"),
        (with(|tensor| tensor.3 = u64::MAX - 31), "out of range"),
        (with(|tensor| tensor.1 = vec![1 << 40, 1 << 40]), "limit"),
        (with(|tensor| tensor.1 = vec![1; 9]), "9 dimensions"),
        (with(|tensor| tensor.2 = Q4_K), "not whole Q4_K blocks"),
        (with(|tensor| tensor.0 = "blk.0.attn_q.weight".into()), "twice"),
        (Gguf::qwen3(1).raw("x", 8, u64::MAX.to_le_bytes().into()), "limit"),
        (Gguf::qwen3(1).raw("x", 9, nested), "nest"),
        (Gguf::qwen3(1).raw("x", 13, string("")), "metadata type 13"),
        (Gguf::qwen3(1).number("qwen3.block_count", u32::MAX), "block_count"),
        (Gguf::qwen3(1).number("qwen3.attention.head_count", 0), "head_count"),
        (Gguf::qwen3(1).float("qwen3.rope.freq_base", f32::NAN), "freq_base"),
        (Gguf::qwen3(1).without("qwen3.attention.key_length").number("qwen3.attention.head_count", 6), "64 ÷ 6"),
    ];
    for (gguf, words) in cases {
        says(read(&gguf), &["m.gguf", words]);
    }
    says(read_bytes(&[&b"GGUF\x03\0\0\0"[..], &[0xff; 16]].concat()), &["tensor count", "limit"]);
}

#[test]
fn control_characters_are_spelled_out() {
    let spec = read(&Gguf::model("evil\x1b[2J", 1)).unwrap();
    assert_eq!(spec.architecture, "evil\\u{1b}[2J");
    says(read(&Gguf::default().tensor("a\x07\n", &[3], IQ4_NL, 32)), &["`a\\u{7}\\n`"]);
}

#[test]
fn text_comes_from_the_metadata() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(Spec::open(Gguf::qwen3(1).write(&folder, "bare")).unwrap().text().unwrap(), None);
    let words = ["a", "<|endoftext|>", "<|im_end|>"].map(String::from);
    let gguf = (Gguf::qwen3(1).text("tokenizer.ggml.model", "gpt2").text("tokenizer.ggml.pre", "qwen2"))
        .texts("tokenizer.ggml.tokens", &words)
        .text("tokenizer.chat_template", "{{ x }}")
        .float("general.sampling.temp", 0.6);
    let text = |eos| Spec::open(gguf.clone().number("tokenizer.ggml.eos_token_id", eos).write(&folder, "m"))?.text();
    let assets = text(2).unwrap().unwrap();
    assert_eq!((assets.end_tokens, assets.eos_token.as_deref()), (vec![2, 1], Some("<|im_end|>")));
    assert_eq!((assets.chat_template.as_deref(), assets.sampling.temperature), (Some("{{ x }}"), Some(0.6)));
    assert!(matches!(assets.tokenizer, TokenizerSource::Gguf { tokens, .. } if tokens == words));
    says(text(3), &["eos_token_id"]);
}
