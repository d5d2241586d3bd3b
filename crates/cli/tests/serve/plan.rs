//! What `--memory` buys, and the plan beside the ledger.

use serde_json::{Value, json};

use crate::server::{Server, TEXT, ids, tare};

/// `dense` has 2 layers of 2 heads of 32 keys and as many values, in f16.
const TOKEN_BYTES: u64 = 2 * 2 * 2 * 32 * 2;

fn memory(arguments: &[&str]) -> Value {
    Server::start(&[arguments, &["--device", "cpu"]].concat()).get("/v1/memory").json()
}

fn sizes(memory: &Value, model: usize) -> [u64; 3] {
    ["slots", "context_tokens", "cache_tokens"].map(|key| memory["models"][model]["plan"][key].as_u64().unwrap())
}

fn total(memory: &Value) -> u64 {
    memory["plan"]["total_bytes"].as_u64().unwrap()
}

#[test]
fn memory_sets_the_pool_and_then_the_slots() {
    assert_eq!(sizes(&memory(&["dense"]), 0), [4, 32_768, 32_768]);
    assert_eq!(sizes(&memory(&["dense", "--slots", "1"]), 0), [1, 32_768, 32_768]);
    assert_eq!(sizes(&memory(&["dense", "--cache-tokens", "100k"]), 0), [4, 40_960, 102_400]);
    let roomy = memory(&["dense", "scripted", "--memory", "4GB"]);
    assert_eq!([sizes(&roomy, 0), sizes(&roomy, 1)], [[16, 40_960, 16 * 40_960], [16, 4096, 16 * 4096]]);
    for (slots, pool) in [(4, 20_480), (2, 8192), (1, 1024)] {
        let models = ["dense", "dense/model.gguf"];
        let fixed =
            memory(&[&models[..], &["--slots", &slots.to_string(), "--cache-tokens", &pool.to_string()]].concat());
        let chosen = memory(&[&models[..], &["--memory", &total(&fixed).to_string()]].concat());
        assert_eq!((sizes(&chosen, 0), total(&chosen)), ([slots, pool, pool], total(&fixed)));
        let less = memory(&[&models[..], &["--memory", &(total(&fixed) - 1).to_string()]].concat());
        assert!(total(&less) < total(&fixed));
    }
    assert_eq!(sizes(&memory(&["dense", "--memory", "4GB", "--slots", "3", "-c", "100"]), 0), [3, 100, 3 * 128]);
}

#[test]
fn kv_auto_shrinks_the_cache_before_the_context() {
    let in_f16 = memory(&["dense"]);
    let auto = memory(&["dense", "--kv", "auto", "--memory", &(total(&in_f16) - 1).to_string()]);
    assert!(sizes(&auto, 0)[0] == 4 && sizes(&auto, 0)[2] > sizes(&in_f16, 0)[2], "{auto}");
}

#[test]
fn what_cannot_be_served_is_refused_before_listening() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (arguments, status, words) in [
        (&["dense", "--memory", "10MB"][..], 1, "does not fit"),
        (
            &["dense", "--memory", "300MB", "--slots", "4", "-c", "256k", "--device", "cpu"],
            1,
            "a shorter context: --ctx",
        ),
        (&["dense", "-c", "2k", "--cache-tokens", "1k"], 2, "does not fit in --cache-tokens"),
        (&["dense", "--cache-dir", "README.md"], 2, "cannot keep prefixes in README.md"),
        (&["dense", "dense"], 2, "--alias"),
        (&["dense", "--api-key", ""], 2, "API key"),
        (&["dense", "--allow-origin", "app.test"], 2, "not an origin"),
        (&["dense", "--port", &port], 2, "cannot listen"),
        (&["./missing.gguf"], 2, "missing.gguf"),
    ] {
        let ran = tare(&[&["serve", "--port", "0"], arguments].concat()).output().unwrap();
        assert_eq!(ran.status.code(), Some(status), "{ran:?}");
        assert!(ran.stdout.is_empty() && String::from_utf8_lossy(&ran.stderr).contains(words), "{ran:?}");
    }
}

#[test]
fn the_ledger_follows_each_models_cache() {
    let server =
        Server::start(&["scripted", "dense", "--alias", "a/\"b\"", "--alias", "d", "--slots", "2", "-c", "300"]);
    assert_eq!(server.get("/v1/models").json()["data"][1]["id"], "d");
    assert_eq!(server.get("/v1/models/a/%22b%22").json()["id"], "a/\"b\"");
    assert_eq!(server.post(TEXT, &json!({"prompt": "a"})).error(400)["param"], "model");
    server.ask(TEXT, &json!({"model": "d", "prompt": ids(1, 100), "max_tokens": 11, "ignore_eos": true}));
    let models =
        server.await_memory(|memory| memory["models"][1]["ledger"]["slots"][0]["tokens"] == 110)["models"].take();
    let (plan, ledger) = (&models[1]["plan"], &models[1]["ledger"]);
    assert_eq!([&plan["kv_used_bytes"], &ledger["kv_used_bytes"]], [110 * TOKEN_BYTES; 2]);
    assert_eq!(ledger["kv_allocated_bytes"], 2 * 320 * TOKEN_BYTES);
    assert_eq!(models[0]["ledger"]["kv_used_bytes"], 0);
    assert_eq!(server.metric("tare_completion_tokens_total{model=\"d\"}"), 11.0);
    assert_eq!(server.metric(r#"tare_slots{model="a/\"b\""}"#), 2.0);
}

#[test]
fn each_model_can_have_its_own_context_and_cache_type() {
    let arguments = ["dense", "scripted", "--slots", "2", "--for", "2:ctx=512,kv=s4"];
    let served = memory(&arguments);
    assert_eq!([sizes(&served, 0), sizes(&served, 1)], [[2, 32_768, 32_768], [2, 512, 2 * 576]]);
    let fit = tare(&[&["fit", "--serve", "--json", "--device", "cpu"], &arguments[..]].concat()).output().unwrap();
    let fit: Value = serde_json::from_slice(&fit.stdout).unwrap();
    assert_eq!(
        json!([fit["total_bytes"], fit["models"][0]["kv"], fit["models"][1]["kv"]]),
        json!([total(&served), "f16", "s4"])
    );
}

#[test]
fn a_model_is_quantised_as_it_loads_within_the_smaller_plan() {
    let weights = |flags: &[&str]| total(&memory(&[&["dense/model.gguf", "--slots", "1", "-c", "64"], flags].concat()));
    let [whole, small, own] =
        [&[][..], &["--quant", "Q4_0"], &["--quant", "F32", "--for", "1:quant=Q4_0"]].map(weights);
    assert!(small < whole && small == own, "{whole} {small} {own}");
    let wrong = tare(&["serve", "dense/model.gguf", "--port", "0", "--for", "1:quant=IQ1_S"]).output().unwrap();
    assert!(
        wrong.status.code() == Some(2) && String::from_utf8_lossy(&wrong.stderr).contains("not written"),
        "{wrong:?}"
    );
}
