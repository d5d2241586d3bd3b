use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use tare_formats::{Result, Source, Spec, Weights, read_text};
use tare_models::{FeedForward, RopeScaling, Shape};
use tare_tests::{copy_of, fixtures};

use crate::{says, shape_of, stored};

fn edit(path: &Path, changes: &Value) {
    let mut map: Map<String, Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    map.extend(changes.as_object().unwrap().clone());
    fs::write(path, Value::Object(map).to_string()).unwrap();
}

fn changed(model: &str, changes: Value) -> Result<Shape> {
    let copy = copy_of(model);
    edit(&copy.path().join("config.json"), &changes);
    shape_of(&Spec::open(&copy)?)
}

fn config(keys: Value) -> Result<Shape> {
    let mut base = json!({
        "model_type": "qwen3_moe", "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32,
        "num_hidden_layers": 6, "num_attention_heads": 4, "head_dim": 32, "vocab_size": 100,
        "max_position_embeddings": 40960, "num_experts_per_tok": 2,
    });
    base.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("any name"), format!("\u{feff}{base:#}\n").replace('\n', "\r\n")).unwrap();
    shape_of(&Spec::open(folder.path().join("any name"))?)
}

#[test]
fn both_config_layouts_mean_the_same() {
    let old = config(json!({
        "rope_theta": 1000000, "torch_dtype": "bfloat16", "num_experts": 8,
        "rope_scaling": { "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768 },
    }));
    let new = config(json!({
        "dtype": "bfloat16", "num_local_experts": 8,
        "rope_parameters":
            { "rope_theta": 1e6, "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768 },
    }));
    let (old, new) = (old.unwrap(), new.unwrap());
    assert_eq!(old, new);
    let rope = new.rope.unwrap();
    assert_eq!((new.window_tokens, rope.theta), (Some(131_072), 1e6));
    assert!(
        matches!(rope.scaling, RopeScaling::Yarn { attention_factor, .. } if (attention_factor - 1.1386).abs() < 1e-4)
    );
    says(config(json!({ "num_experts": 8 })), &["rope_theta", "missing"]);
}

#[test]
fn the_config_decides_which_layers_are_sparse() {
    let keys = json!({ "rope_theta": 1, "num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [3] });
    let (dense, routed) =
        (FeedForward::Dense { width: 96 }, FeedForward::Routed { width: 32, experts: 8, active: 2, normalize: false });
    let layers = config(keys).unwrap().layers;
    assert_eq!(
        Vec::from_iter(layers.iter().map(|layer| layer.feed_forward)),
        [dense, routed, dense, dense, dense, routed]
    );
}

#[test]
fn what_would_run_wrongly_is_refused_by_name() {
    let cases = [
        (json!({ "tie_word_embeddings": false }), "lm_head.weight"),
        (json!({ "hidden_act": "gelu" }), "gelu"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial rotary"),
        (json!({ "rope_scaling": { "rope_type": "dynamic", "factor": 2 } }), "dynamic"),
        (json!({ "rope_scaling": { "factor": 2 } }), "rope_type"),
        (json!({ "quantization_config": { "quant_method": "fp8" } }), "FP8"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "AWQ; use the model's GGUF"),
        (json!({ "quantization_config": { "quant_method": "fp8", "weight_block_size": [64, 128] } }), "[128, 128]"),
        (json!({ "quantization_config": { "quant_method": "gptq" } }), "GPTQ"),
        (json!({ "model_type": "gemma2" }), "gemma2"),
        (json!({ "head_dim": 33 }), "even"),
        (json!({ "hidden_size": 0 }), "hidden_size"),
        (json!({ "hidden_size": "64" }), "hidden_size"),
        (json!({ "num_hidden_layers": 1 }), "beyond"),
        (json!({ "vocab_size": 7 }), "embed_tokens"),
    ];
    for (changes, word) in cases {
        says(changed("dense", changes), &[word]);
    }
    says(changed("llama", json!({ "mlp_bias": true })), &["gate_proj.bias", "missing"]);
    says(changed("moe", json!({ "num_experts_per_tok": 99 })), &["99 experts"]);
    assert!(
        changed("qwen2", json!({ "use_sliding_window": false, "sliding_window": 8, "max_window_layers": 0 })).is_ok()
    );
}

#[test]
fn an_fp8_block_of_2_under_a_scale_of_a_quarter_is_a_half_and_needs_that_scale() {
    let (copy, name) = (copy_of("fp8"), "model.layers.0.mlp.experts.0.up_proj.weight");
    let (file, spec) = (copy.path().join("model.safetensors"), Spec::open(&copy).unwrap());
    let mut bytes = fs::read(&file).unwrap();
    let [values, scales] = [name, &format!("{name}_scale_inv")].map(|name| spec.tensor(name).unwrap().offset as usize);
    bytes[values..][..160].fill(0x40);
    bytes[scales..][..8].copy_from_slice([0.25f32, 3.0].map(f32::to_le_bytes).as_flattened());
    fs::write(&file, &bytes).unwrap();
    let mut row = [0.0; 160];
    stored(&spec, &Weights::map(&spec).unwrap(), "blk.0.ffn_up_exps.weight", 0).decode_row(0, &mut row);
    assert_eq!((&row[..128], &row[128..]), (&[0.5; 128][..], &[6.0; 32][..]));

    let suffix = bytes.windows(10).position(|window| window == b"_scale_inv").unwrap();
    bytes[suffix + 1] = b'S';
    fs::write(&file, &bytes).unwrap();
    says(shape_of(&Spec::open(&copy).unwrap()), &["_scale_inv` is missing"]);
}

#[test]
fn any_file_of_a_checkpoint_names_it_and_shards_stay_in_the_folder() {
    let copy = copy_of("moe-step");
    let (shard, index) =
        (copy.path().join("model-00002-of-00003.safetensors"), copy.path().join("model.safetensors.index.json"));
    let whole = Spec::open(&copy).unwrap();
    for entry in [&shard, &index] {
        assert_eq!(Spec::open(entry).unwrap().tensors, whole.tensors);
    }
    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    says(Spec::open(&copy), &["model-00002-of-00003", "incomplete download"]);
    fs::write(&shard, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    says(Spec::open(&copy), &["model-00002-of-00003", "Git LFS"]);
    fs::remove_file(&shard).unwrap();
    says(Spec::open(&copy), &["model-00002-of-00003", "missing"]);
    for name in ["../other.safetensors", "/other.safetensors"] {
        edit(&index, &json!({ "weight_map": { "x": name } }));
        says(Spec::open(&copy), &[name, "leaves the model's folder"]);
    }
}

/// Writes the fixture again with each layer's experts in two tensors, as transformers 5 holds them.
#[test]
fn fused_experts_give_the_same_matrices() {
    let (copy, spec) = (copy_of("moe-tied"), Spec::open(fixtures().join("moe-tied")).unwrap());
    let (weights, shape) = (Weights::map(&spec).unwrap(), shape_of(&spec).unwrap());
    let file = fs::read(copy.path().join("model.safetensors")).unwrap();
    let (mut header, mut data, mut matrices) = (Map::new(), Vec::new(), Vec::new());
    let mut add = |name: String, shape: Value, bytes: &[u8]| {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name, json!({ "dtype": "BF16", "shape": shape, "data_offsets": offsets }));
        data.extend_from_slice(bytes);
    };
    for tensor in spec.tensors.iter().filter(|tensor| !tensor.name.contains(".experts.")) {
        add(tensor.name.clone(), json!(tensor.shape), &file[tensor.offset as usize..][..tensor.bytes as usize]);
    }
    for (layer, feed_forward) in shape.layers.iter().map(|layer| layer.feed_forward).enumerate() {
        let FeedForward::Routed { width, experts, .. } = feed_forward else { continue };
        let stacks = [
            ("gate_up_proj", &["gate", "up"][..], [experts, 2 * width, shape.hidden]),
            ("down_proj", &["down"], [experts, shape.hidden, width]),
        ];
        for (name, parts, dimensions) in stacks {
            let stack: Vec<_> = (0..experts)
                .flat_map(|expert| {
                    parts.iter().map(move |part| (format!("blk.{layer}.ffn_{part}_exps.weight"), expert))
                })
                .collect();
            let bytes: Vec<u8> = stack
                .iter()
                .flat_map(|(name, expert)| stored(&spec, &weights, name, *expert).bytes().to_vec())
                .collect();
            add(format!("model.layers.{layer}.mlp.experts.{name}"), json!(dimensions), &bytes);
            matrices.extend(stack);
        }
    }
    let header = Value::Object(header).to_string();
    let fused = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(copy.path().join("model.safetensors"), fused).unwrap();

    let fused = Spec::open(&copy).unwrap();
    assert_eq!(shape_of(&fused).unwrap(), shape);
    assert!(!matrices.is_empty());
    for (name, expert) in matrices {
        let found = stored(&fused, &Weights::map(&fused).unwrap(), &name, expert);
        let expected = stored(&spec, &weights, &name, expert);
        assert_eq!((found.rows, found.columns, found.bytes()), (expected.rows, expected.columns, expected.bytes()));
    }
}

#[test]
fn a_template_file_wins_and_generation_settings_are_read() {
    let copy = copy_of("dense");
    fs::write(copy.path().join("chat_template.jinja"), "\u{feff}{{ y }}").unwrap();
    edit(&copy.path().join("generation_config.json"), &json!({ "eos_token_id": [9, 8], "top_k": 20, "top_p": 0.5 }));
    let text = Spec::open(&copy).unwrap().text().unwrap().unwrap();
    assert_eq!((text.chat_template.as_deref(), &text.end_tokens[..2]), (Some("{{ y }}"), &[9, 8][..]));
    assert_eq!((text.sampling.top_k, text.sampling.top_p), (Some(20), Some(0.5)));
    fs::write(copy.path().join("latin"), b"ok\ncaf\xe9").unwrap();
    says(read_text(copy.path().join("latin")), &["latin", "line 2", "UTF-8"]);
}

#[test]
fn sources_without_weights_say_so() {
    let fetch = |text: &str| Source::parse(text)?.fetch(&mut |_, _, _| {});
    says(fetch(fixtures().join("dense/config.json").to_str().unwrap()), &["config.json", "no weights"]);
    says(fetch("https://example.invalid/m.gguf?signature=x"), &["m.gguf: ", "only headers"]);
    for path in ["absent.gguf", "models/absent.GGUF", "./owner/model", "../model", "a/b/c", ""] {
        says(Source::parse(path), &["no such file"]);
    }
    assert!(matches!(Source::parse("unsloth/Qwen3-8B-GGUF:q4_k_m"), Ok(Source::Hub(model)) if model.tag.is_some()));
}
