use serde_json::{Value, json};

use crate::{command, file, finish, json as answer, name, refuses, succeeds};

/// Qwen3-30B-A3B's published shape.
fn large_moe() -> tempfile::TempPath {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
        "max_position_embeddings": 40_960, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "hidden_act": "silu",
        "tie_word_embeddings": false, "torch_dtype": "bfloat16",
    });
    file(config.to_string())
}

fn fit(config: &str, more: &[&str]) -> (Option<i32>, Value) {
    let ran = finish(&mut command(&[&["fit", config, "--memory", "128GB", "--json"], more].concat()));
    (ran.status, serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}")))
}

#[test]
fn fit_plans_for_a_gpu_that_is_not_here() {
    let config = large_moe();
    let (status, plan) = fit(name(&config), &["--gpu-memory", "80GB"]);
    let (host, gpu) = (&plan["models"][0], &plan["models"][0]["gpu"]);
    // Of 30,532,122,624 parameters, the embedding and the norms stay behind.
    let behind = 151_936 * 2048 + 48 * (2 * 2048 + 2 * 128) + 2048u64;
    assert_eq!((status, &host["weights_bytes"], &host["kv_bytes"]), (Some(0), &json!(2 * behind), &json!(0)));
    assert_eq!(gpu["weights_bytes"], 2 * (30_532_122_624 - behind));
    assert_eq!(gpu["kv_bytes"], 98_304 * 4096);
    assert_eq!(gpu["basis"]["driver"], "estimated");

    let text = succeeds(&["fit", name(&config), "--memory", "128GB", "--gpu-memory", "80GB"]).stdout;
    assert!(["on the host", "on the GPU", "driver", "of 80"].iter().all(|words| text.contains(words)), "{text}");
}

#[test]
fn the_splits_that_fit_suggests_do_fit_and_are_the_largest_that_do() {
    let config = large_moe();
    let fit = |more: &[&str]| fit(name(&config), &[&["--gpu-memory", "24GB"], more].concat());
    let (status, plan) = fit(&[]);
    let advice = plan["advice"].as_array().unwrap();
    assert!(status == Some(1) && advice.iter().any(|remedy| remedy["cpu_moe"] == true), "{advice:?}");
    assert_eq!(fit(&["--cpu-moe"]).0, Some(0));
    let layers = advice.iter().find_map(|remedy| remedy["gpu_layers"].as_u64()).unwrap();
    assert_eq!([layers, layers + 1].map(|layers| fit(&["--gpu-layers", &layers.to_string()]).0), [Some(0), Some(1)]);

    let context = fit(&["--gpu-layers", &layers.to_string()]).1["memory_context"].as_u64().unwrap();
    let at = |context: u64| fit(&["--gpu-layers", &layers.to_string(), "-c", &context.to_string()]).0;
    assert_eq!([at(context), at(context + 1)], [Some(0), Some(1)]);
}

#[test]
fn a_split_model_answers_as_the_whole_one_does_and_kv_shows_the_split() {
    let run = |more: &[&str]| {
        answer(&[&["run", "moe", "Hello", "--raw", "-n", "6", "--temp", "0", "--device", "cpu"], more].concat())
    };
    let split = run(&["--kernel", "portable", "--cpu-moe", "--gpu-layers", "2"]);
    assert_eq!((&split["kernel"], &split["tokens"]), (&json!("portable"), &run(&["--kernel", "reference"])["tokens"]));

    let kv = answer(&["kv", "moe", "Hello", "--device", "cpu", "--kernel", "portable", "--gpu-layers", "1"]);
    let places: Vec<_> = kv["layers"].as_array().unwrap().iter().map(|layer| layer["on_gpu"].clone()).collect();
    assert_eq!((&kv["match"], json!(places)), (&json!(true), json!([false, false, true])));
}

#[test]
fn fit_suggests_the_fewest_layers_of_experts_that_have_to_stay() {
    let config = large_moe();
    let fit = |more: &[&str]| fit(name(&config), &[&["--quant", "Q4_K_M", "--gpu-memory", "12GB"], more].concat());
    let advice = fit(&[]).1["advice"].clone();
    let layers = advice.as_array().unwrap().iter().find_map(|remedy| remedy["n_cpu_moe"].as_u64()).unwrap();
    let [(fitting, plan), (one_fewer, _)] = [layers, layers - 1].map(|it| fit(&["--n-cpu-moe", &it.to_string()]));
    assert_eq!((fitting, one_fewer, &plan["models"][0]["gpu"]["n_cpu_moe"]), (Some(0), Some(1), &json!(layers)));
    // A layer's experts are under 420 MB.
    assert!(plan["gpu_bytes"].as_u64().unwrap() > 11_580_000_000, "{plan}");
    assert_eq!(fit(&["--n-cpu-moe", "48"]).1["gpu_bytes"], fit(&["--cpu-moe"]).1["gpu_bytes"]);
    refuses(&["fit", "moe", "--cpu-moe", "--n-cpu-moe", "1"], &["--cpu-moe", "--n-cpu-moe"]);
}

#[test]
fn bench_counts_every_sequence_of_a_batch() {
    let row = |batch| answer(&["bench", "hybrid", "-p", "8", "-n", "4", "-d", "5", "--batch", batch])[0].clone();
    let [one, many] = ["1", "16"].map(row);
    assert_eq!((&one["batch"], &many["batch"]), (&json!(1), &json!(16)));
    assert!(many["planned_bytes"].as_u64() > one["planned_bytes"].as_u64(), "{many}");
    assert!(many["decode_tokens_per_s"].as_f64() > Some(0.0), "{many}");
    refuses(&["bench", "dense", "--batch", "0"], &["--batch"]);
}

#[test]
fn what_needs_a_gpu_says_so() {
    let how = if cfg!(feature = "cuda") { "nvidia-smi" } else { "scripts/build-cuda" };
    for subject in [&["run", "dense", "Hi"][..], &["kv", "dense", "Hi"], &["fit", "dense"], &["bench", "dense"]] {
        refuses(&[subject, &["--device", "cuda:99"]].concat(), &["cuda:99", how]);
        refuses(&[subject, &["--device", "cpu", "--cpu-moe"]].concat(), &["--cpu-moe", "GPU"]);
    }
    refuses(&["run", "dense", "Hi", "--device", "cpu", "--kernel", "tuned"], &["tuned", "cpu"]);
    refuses(&["run", "dense", "Hi", "--device", "cuda", "--kernel", "scalar"], &["scalar", "cuda:0"]);
    refuses(&["fit", "dense", "--device", "cpu", "--gpu-memory", "8GB"], &["--gpu-memory"]);
    assert_eq!(answer(&["run", "dense", "Hi", "-n", "1", "--gpu-layers", "0"])["device"], "cpu");
}
