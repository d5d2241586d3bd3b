//! A model's own settings are obeyed wherever they are kept, or the model is refused by their name.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tare_engine::{Sampling, Spec, Tokenizer};
use tare_tests::gguf::Gguf;
use tare_tests::{copy_of, edit_json, fixtures, ollama};
use tempfile::{TempDir, tempdir};

use crate::{Ran, command, file, finish, name, refuses, succeeds};

fn sampling(model: impl AsRef<Path>) -> Sampling {
    Tokenizer::load(&Spec::open(model).unwrap()).unwrap().sampling_defaults().into()
}

/// A copy of a fixture with no `generation_config.json`, and with `keys` added at `pointer` in one of its files.
fn with_keys(model: &str, file: &str, pointer: &str, keys: Value) -> TempDir {
    let copy = copy_of(model);
    fs::remove_file(copy.path().join("model.gguf")).unwrap();
    fs::write(copy.path().join("generation_config.json"), "{}").unwrap();
    edit_json(&copy.path().join(file), |whole| {
        whole.pointer_mut(pointer).unwrap().as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    });
    copy
}

fn dense() -> Gguf {
    Gguf::read(&fixtures().join("dense/model.gguf"))
}

fn in_store(store: &TempDir, arguments: &[&str]) -> Ran {
    finish(command(arguments).env("OLLAMA_MODELS", store.path()))
}

const PENALISED: Sampling = Sampling {
    logit_bias: Vec::new(),
    min_tokens: 0,
    grammar: None,
    penalty_window: None,
    top_logprobs: None,
    repetition_penalty: 1.25,
    presence_penalty: 1.5,
    frequency_penalty: 0.5,
    temperature: 0.75,
    top_k: 7,
    top_p: 0.5,
    min_p: 0.125,
    seed: None,
};

#[test]
fn sampling_keys_are_read_from_every_file_of_a_checkpoint_and_kept_by_quantize() {
    let keys = json!({
        "repetition_penalty": 1.25, "presence_penalty": 1.5, "frequency_penalty": 0.5, "temperature": 0.75, "top_k": 7,
        "top_p": 0.5, "min_p": 0.125, "stop_strings": "END",
    });
    for (place, pointer) in [("generation_config.json", ""), ("config.json", ""), ("config.json", "/text_config")] {
        let model = with_keys("hybrid", place, pointer, keys.clone());
        let out = file("");
        succeeds(&["quantize", name(&model), name(&out), "--type", "F16"]);
        for path in [model.path(), &out] {
            assert_eq!(sampling(path), PENALISED, "{place}{pointer}");
            assert_eq!(Spec::open(path).unwrap().text().unwrap().unwrap().stop, ["END"]);
        }
    }
}

#[test]
fn the_generation_config_comes_first_and_filled_in_defaults_count_for_nothing() {
    let model = with_keys("dense", "config.json", "", json!({"temperature": 0.25, "top_k": 3, "seed": 7}));
    fs::write(model.path().join("generation_config.json"), r#"{"temperature": 0.5}"#).unwrap();
    let Sampling { temperature, top_k, seed, .. } = sampling(&model);
    assert_eq!((temperature, top_k, seed), (0.5, 3, None));

    let filled_in = json!({
        "do_sample": false, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0, "typical_p": 1.0,
        "num_beams": 1, "num_beam_groups": 1, "min_length": 0, "no_repeat_ngram_size": 0, "bad_words_ids": null,
    });
    let [filled, bare] = [filled_in, json!({})].map(|keys| with_keys("hybrid", "config.json", "/text_config", keys));
    assert_eq!(sampling(&filled), sampling(&bare));
}

#[test]
fn ollamas_parameters_and_system_prompt_are_obeyed_and_kept_by_quantize() {
    let store = tempdir().unwrap();
    let parameters = json!({
        "repeat_penalty": 1.25, "presence_penalty": 1.5, "frequency_penalty": 0.5, "temperature": 0.75, "top_k": 7,
        "top_p": 0.5, "seed": 3, "num_ctx": 8192, "stop": ["<|im_start|>user", "<think>", "END"],
    });
    let system = "Say \"é\" %} {{ 1 }}\n\\.";
    let turns = json!([{"role": "user", "content": "One?"}, {"role": "assistant", "content": "1"}]);
    let gguf = dense().float("general.sampling.temp", 9.0).float("general.sampling.min_p", 0.125);
    let layers = [("params", &*parameters.to_string()), ("system", system), ("messages", &turns.to_string())];
    ollama::store(store.path(), "m", &gguf, &layers);
    let out = file("");
    assert_eq!(in_store(&store, &["quantize", "ollama:m", name(&out), "--type", "BF16"]).status, Some(0));
    assert_eq!(sampling(&out), Sampling { seed: Some(3), ..PENALISED });
    assert_eq!(Spec::open(&out).unwrap().text().unwrap().unwrap().stop, ["END"]);

    let ids = |model: &str, messages: Value| {
        let chat = file(json!({"messages": messages}).to_string());
        let ran = in_store(&store, &["tokenize", model, "--chat", name(&chat)]);
        assert_eq!(ran.status, Some(0), "{ran:?}");
        ran.stdout
    };
    let user = json!({"role": "user", "content": "Two?"});
    let [stores, own] = [system, "Own."].map(|content| json!({"role": "system", "content": content}));
    for model in ["ollama:m", name(&out)] {
        assert_eq!(ids(model, json!([user])), ids("dense", json!([stores, turns[0], turns[1], user])));
        assert_eq!(ids(model, json!([own, user])), ids("dense", json!([own, turns[0], turns[1], user])));
    }
}

#[test]
fn an_adapter_in_ollamas_store_is_refused() {
    let store = tempdir().unwrap();
    ollama::store(store.path(), "m", &dense(), &[("adapter", "")]);
    let ran = in_store(&store, &["run", "ollama:m", "Hi"]);
    assert!(ran.status == Some(2) && ran.stderr.contains("LoRA adapter"), "{ran:?}");
}

#[test]
fn a_setting_that_cannot_be_obeyed_is_refused_until_it_is_waived() {
    let own_code = json!({"AutoModelForCausalLM": "modeling.Qwen3ForCausalLM"});
    for (place, keys, key) in [
        ("generation_config.json", json!({"no_repeat_ngram_size": 3}), "no_repeat_ngram_size"),
        ("config.json", json!({"suppress_tokens": [0]}), "suppress_tokens"),
        ("config.json", json!({"rope_traditional": true}), "rope_traditional"),
        ("config.json", json!({"auto_map": {"AutoModelForCausalLM": "modeling.Looped"}}), "auto_map"),
        ("config.json", json!({"auto_map": own_code, "scale_emb": 12}), "scale_emb"),
    ] {
        let model = with_keys("dense", place, "", keys);
        let run = ["run", name(&model), "Hi", "-n", "1"];
        refuses(&run, &[place, &format!("`{key}`"), "TARE_IGNORE_KEYS"]);
        assert!(crate::json(&["inspect", name(&model)])["refusal"].as_str().unwrap().contains(key));
        assert_eq!(finish(command(&run).env("TARE_IGNORE_KEYS", format!("other, {key}"))).status, Some(0), "{key}");
    }

    let forked = file(dense().number("acme.a", 1).number("acme.b", 2).bytes());
    let status =
        |waived| finish(command(&["run", name(&forked), "Hi", "-n", "1"]).env("TARE_IGNORE_KEYS", waived)).status;
    assert_eq!(["", "acme.a", "acm", "acme"].map(status), [2, 2, 2, 0].map(Some));

    let rotated = with_keys("dense", "config.json", "", json!({}));
    fs::write(rotated.path().join("hadamard_packing.json"), "{}").unwrap();
    refuses(&["run", name(&rotated), "Hi"], &["hadamard_packing.json"]);
}

#[test]
fn a_key_that_transformers_passes_over_is_named_once() {
    let model = copy_of("yarn");
    assert!(!succeeds(&["run", name(&model), "Hi", "-n", "1"]).stderr.contains("warning"));
    edit_json(&model.path().join("config.json"), |config| {
        config["rope_parameters"]["attn_factor"] = json!(0.878);
        (config["final_logit_softcapping"], config["rope_interleaved"]) = (json!(30), json!(false));
    });
    let said = succeeds(&["run", name(&model), "Hi", "-n", "1"]).stderr;
    let keys = ["attn_factor", "final_logit_softcapping", "rope_interleaved"];
    assert_eq!(keys.map(|key| said.matches(key).count()), [1, 1, 0], "{said}");
}

#[test]
fn inspect_names_the_command_that_takes_a_model_and_quantize_keeps_what_it_is_for() {
    for (model, task, verdict) in [
        ("dense", "text", "`tare run` takes this model."),
        ("embedding", "embeddings", "`tare serve` takes this model for embeddings."),
        ("embedding/model.gguf", "embeddings", "`tare serve` takes this model for embeddings."),
        ("reranker/model.gguf", "reranking", "`tare serve` takes this model for reranking."),
    ] {
        let out = file("");
        succeeds(&["quantize", model, name(&out), "--type", "F32"]);
        for model in [model, name(&out)] {
            assert_eq!(succeeds(&["inspect", model]).stdout.lines().nth(1), Some(verdict), "{model}");
            assert_eq!(crate::json(&["inspect", model])["task"], task);
        }
    }
}

#[test]
fn run_takes_a_models_penalties_seed_and_stop_strings_unless_a_flag_replaces_them() {
    let store = tempdir().unwrap();
    let parameters = json!({"presence_penalty": -3, "frequency_penalty": -2, "temperature": 2, "top_k": 0, "seed": 3});
    ollama::store(store.path(), "m", &dense(), &[("params", &parameters.to_string())]);
    let tokens = |model: &str, flags: &str| {
        let mut arguments = vec!["run", model, "Hi", "-n", "30", "--json"];
        arguments.extend(flags.split_whitespace());
        serde_json::from_str::<Value>(&in_store(&store, &arguments).stdout).unwrap()["tokens"].clone()
    };
    let flags = "--presence-penalty -3 --frequency-penalty -2 --temp 2 --top-k 0 --top-p 1 --seed 3";
    assert_eq!(tokens("ollama:m", ""), tokens("dense/model.gguf", flags));
    for flag in ["--presence-penalty 0", "--frequency-penalty 0", "--seed 4"] {
        assert_ne!(tokens("ollama:m", ""), tokens("ollama:m", flag), "{flag}");
    }

    let model = copy_of("scripted");
    edit_json(&model.path().join("generation_config.json"), |settings| settings["stop_strings"] = json!(["END"]));
    let text =
        |flags: &[&str]| crate::json(&[&["run", name(&model), "Hi", "--no-think"], flags].concat())["text"].clone();
    assert_eq!([text(&[]), text(&["--stop", "!"])], ["ok ", "ok END"]);
}

#[test]
fn a_models_own_window_confines_its_penalties() {
    let model = tare_tests::copy_of("dense");
    let settings = json!({"repetition_penalty": 1.1, "penalty_last_n": 64});
    std::fs::write(model.path().join("generation_config.json"), settings.to_string()).unwrap();
    assert_eq!(sampling(model.path()).penalty_window, Some(64));
}
