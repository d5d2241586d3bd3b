//! The fixtures, rewritten as Ollama's and llama.cpp's converters write such models, against transformers' logits.

use std::fs::{self, File};

use tare_engine::{Chat, Kernel, Spec, Tokenizer};
use tare_files::gguf::header;
use tare_files::{Location, Opener};
use tare_formats::Conversion;
use tare_tests::gguf::{BF16, Gguf, Taken};
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::{expected_logits, fixtures, ollama, tokens};
use tempfile::{NamedTempFile, TempPath};

use crate::hybrid_files::converted;
use crate::{all_logits, hybrid_kernels, load, options, spec};

const UNROUNDED: &str = "gpt-oss-bf16";

fn fixture(model: &str) -> Gguf {
    Gguf::read(&fixtures().join(model).join("model.gguf"))
}

fn saved(gguf: &Gguf) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, gguf.bytes()).unwrap();
    path
}

fn logits(gguf: &Gguf, model: &str, kernel: Kernel) -> Vec<f32> {
    let path = saved(gguf);
    all_logits(&mut load(path.to_str().unwrap(), &options(kernel, "f32", 37)), &tokens(model))
}

#[track_caller]
fn assert_is(gguf: &Gguf, model: &str) {
    tolerance::F32.assert(&logits(gguf, model, Kernel::Reference), &expected_logits(model), model);
}

#[track_caller]
fn assert_is_not(gguf: &Gguf, model: &str) {
    assert!(tolerance::HALF.exceeded(&logits(gguf, model, Kernel::Reference), &expected_logits(model)).is_some());
}

fn refusal(gguf: &Gguf) -> String {
    Spec::open(saved(gguf)).and_then(|spec| spec.check_runs()).unwrap_err().to_string()
}

/// What `quantize` makes of a file, in F32.
fn quantized(gguf: &Gguf) -> Gguf {
    let [source, out] = [saved(gguf), NamedTempFile::new().unwrap().into_temp_path()];
    let conversion = Conversion::new(&Spec::open(&source).unwrap(), "F32".parse().unwrap(), None).unwrap();
    conversion.write(&mut File::create(&out).unwrap(), "out").unwrap();
    Gguf::read(&out)
}

fn ollamas_hybrids() -> [(&'static str, Gguf); 3] {
    [
        ("hybrid", ollama::hybrid("hybrid", "qwen35", &[0, 0, 0, 2])),
        ("hybrid-moe", ollama::hybrid("hybrid-moe", "qwen35moe", &[0, 2, 0])),
        ("next", ollama::hybrid("next", "qwen3next", &[0, 2])),
    ]
}

#[test]
fn ollamas_hybrids_run_and_are_written_again_in_llama_cpps_names() {
    for (model, gguf) in ollamas_hybrids() {
        assert_is(&gguf, model);
        let error = Spec::open(saved(&gguf)).unwrap().predictor().unwrap_err().to_string();
        assert!(error.contains("no prediction layer that tare can run"), "{error}");
        let again = quantized(&gguf);
        assert_is(&again, model);
        assert!(again.tensors.iter().any(|(name, ..)| name == "blk.0.ssm_dt.bias"), "{model}");
    }
}

/// llama.cpp's converter counts that layer among the blocks, with or without its tensors.
#[test]
fn a_prediction_layer_may_be_missing_and_is_not_claimed_once_left_out() {
    let mut gguf = fixture("hybrid");
    let again = saved(&quantized(&gguf));
    let mut stream = Opener::default().open(&Location::Path(again.to_path_buf())).unwrap();
    let keys = header::parse(&mut stream, None).unwrap().metadata;
    assert_eq!((keys["qwen35.block_count"].as_u64(), keys.get("qwen35.nextn_predict_layers")), (Some(4), None));

    gguf.tensors.retain(|(name, ..)| !name.starts_with("blk.4."));
    assert_is(&gguf, "hybrid");
}

#[test]
fn ollamas_keys_for_the_order_of_heads_and_for_routing_are_obeyed() {
    let [(_, dense), _, (_, next)] = ollamas_hybrids();
    assert_is_not(&dense.flag("qwen35.ssm.v_head_reordered", false), "hybrid");
    assert_is_not(&next.clone().flag("qwen3next.norm_top_k_prob", false), "next");
    // Its newer converter gives Qwen3-Next this architecture, and leaves the heads in their order.
    assert_is(&next.of_architecture("qwen3next", "qwen35moe"), "next");
}

#[test]
fn ollamas_gpt_oss_runs_with_the_models_own_yarn() {
    let mut gguf = ollama::gpt_oss(converted(UNROUNDED, "F32").path());
    // The fixture's values are BF16's, as Ollama keeps the experts' biases.
    for name in ["gate", "up", "down"].map(|part| format!("blk.0.ffn_{part}_exps.bias")) {
        let Taken { shape, bytes, .. } = gguf.take(&name).unwrap();
        let bytes = bytes.chunks(4).flat_map(|float| [float[2], float[3]]).collect();
        gguf = gguf.put(&name, Taken { shape, kind: BF16, bytes });
    }
    assert_is(&gguf, UNROUNDED);
    let again = quantized(&gguf);
    assert_is(&again, UNROUNDED);
    assert_eq!(Spec::open(saved(&again)).unwrap().architecture, "gpt-oss");
    assert!(refusal(&gguf.clone().float("gptoss.rope.scaling.factor", 0.0)).contains("`rope.scaling.factor` is 0"));
    assert!(refusal(&gguf.renamed("ffn_gate_exps", "ffn_gate_up_exps")).contains("pull the model again"));
}

#[test]
fn gpt_oss_rounds_yarns_ramp_only_where_its_file_says_so() {
    let gguf = Gguf::read(converted(UNROUNDED, "F32").path());
    assert_is(&gguf.clone().without("gpt-oss.rope.scaling.yarn_truncate"), UNROUNDED);
    assert_is_not(&gguf.flag("gpt-oss.rope.scaling.yarn_truncate", true), UNROUNDED);
    assert_is(&fixture("yarn").without("qwen3.rope.scaling.yarn_truncate"), "yarn");
}

/// DeepSeek-R1-0528-Qwen3-8B's `attn_factor`, which transformers and llama.cpp both pass over.
#[test]
fn a_configs_attn_factor_is_not_taken_for_yarns_whole_scale() {
    assert_is(&fixture("yarn").float("qwen3.rope.scaling.yarn_attn_factor", 0.878_248_9), "yarn");
}

#[test]
fn ollamas_gpt_oss_has_o200ks_splitting_and_harmony() {
    let gguf = ollama::gpt_oss(&fixtures().join("gpt-oss/model.gguf"));
    let checkpoint = Tokenizer::load(&spec("gpt-oss")).unwrap();
    for gguf in [quantized(&gguf), gguf] {
        let path = saved(&gguf);
        let tokenizer = Tokenizer::load(&Spec::open(&path).unwrap()).unwrap();
        let text = "It's theAnswer: 12345, and they're\r\n/here";
        assert_eq!(tokenizer.encode(text).unwrap(), checkpoint.encode(text).unwrap());
        let prompt = tokenizer.decode(&tokenizer.chat_prompt(&Chat::user("Hi")).unwrap().tokens);
        assert!(tokenizer.speaks_harmony() && prompt.ends_with("<|start|>user<|message|>Hi<|end|><|start|>assistant"));
    }
}

/// As llama.cpp's `--fuse-qkv` does.
fn with_qkv_fused(mut gguf: Gguf) -> Gguf {
    for (layer, ending) in (0..4).flat_map(|layer| [(layer, "weight"), (layer, "bias")]) {
        let parts = ["q", "k", "v"].map(|part| gguf.take(&format!("blk.{layer}.attn_{part}.{ending}")));
        let [Some(mut whole), Some(keys), Some(values)] = parts else { continue };
        for part in [keys, values] {
            whole.shape[0] += part.shape[0];
            whole.bytes.extend(part.bytes);
        }
        gguf = gguf.put(&format!("blk.{layer}.attn_qkv.{ending}"), whole);
    }
    assert!(gguf.tensors.iter().all(|(name, ..)| !name.contains("attn_k.")));
    gguf
}

#[test]
fn fused_queries_keys_and_values_run_in_every_family_with_their_biases() {
    let plain = ["dense", "moe-tied", "qwen2", "llama"].map(|model| (model, fixture(model)));
    for (model, gguf) in plain.into_iter().chain([(UNROUNDED, Gguf::read(converted(UNROUNDED, "F32").path()))]) {
        let fused = with_qkv_fused(gguf);
        assert_is(&fused, model);
        assert_is(&quantized(&fused), model);
        for kernel in hybrid_kernels() {
            Tolerance::rounded(model).assert(&logits(&fused, model, kernel), &expected_logits(model), model);
        }
    }
}

#[test]
fn a_key_that_no_reader_knows_is_refused_by_name() {
    let dense = || fixture("dense");
    let cases = [
        ("prism.hadamard.version", dense().number("prism.hadamard.version", 1)),
        ("prism.hadamard.transform", dense().text("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")),
        ("acme.block_size", dense().number("acme.block_size", 512)),
        ("qwen3.next_years_key", dense().flag("qwen3.next_years_key", true)),
        ("qwen3.logit_scale", dense().float("qwen3.logit_scale", 0.5)),
        ("qwen3.hidden_activation", dense().text("qwen3.hidden_activation", "gelu")),
        ("qwen3.attention.rope_pattern", dense().numbers("qwen3.attention.rope_pattern", &[1, 0])),
        ("qwen3.ssm.conv_kernel", dense().number("qwen3.ssm.conv_kernel", 4)),
        ("rope.freq_base_swa", fixture("gpt-oss").float("gpt-oss.rope.freq_base_swa", 5.0)),
        ("qwen3moe.expert_gating_func", fixture("moe-tied").number("qwen3moe.expert_gating_func", 2)),
        ("qwen35.attention.sliding_window", fixture("hybrid").number("qwen35.attention.sliding_window", 8)),
    ];
    for (key, gguf) in cases {
        let refusal = refusal(&gguf);
        assert!(refusal.contains(&format!("`{key}`")), "{refusal}");
    }
}

#[test]
fn publishers_notes_and_keys_that_ask_for_nothing_change_nothing() {
    let gguf = fixture("moe-tied")
        .text("mradermacher.quantize_version", "2")
        .text("acme.built_by", "a script")
        .number("general.base_model.count", 1)
        .number("quantize.imatrix.chunks_count", 125)
        .number("qwen3moe.quantize.imatrix.entries_count", 8)
        .number("qwen3moe.expert_gating_func", 1)
        .float("qwen3moe.expert_weights_scale", 1.0)
        .numbers("qwen3moe.attention.rope_pattern", &[1, 1])
        .number("qwen3moe.expert_shared_feed_forward_length", 0)
        .number("qwen3moe.rope.scaling.original_context_length", 64);
    assert_is(&gguf, "moe-tied");
}
