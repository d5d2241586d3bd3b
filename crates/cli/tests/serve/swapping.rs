//! Models that are loaded when a request wants them, and that go to make room.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::{Server, TEXT, endless, folder_of, ids, path, read_all, tare, with};

/// Each model's plan is then mostly its pool.
const SIZE: [&str; 6] = ["-c", "256k", "--slots", "2", "--device", "cpu"];

fn ask(server: &Server, model: &str) {
    let answer = server.ask(TEXT, &json!({"model": model, "prompt": "E", "temperature": 0}));
    assert_eq!(answer["choices"][0]["text"], "ND!");
}

fn memory(server: &Server) -> Value {
    server.get("/v1/memory").json()
}

/// The least `--memory` in which these models fit together.
fn room_for(folder: &TempDir, models: &[&str]) -> u64 {
    let server = Server::start(&[&["--models", path(folder)], &SIZE[..]].concat());
    for model in models {
        server.ask(TEXT, &json!({"model": model, "prompt": "E", "max_tokens": 1}));
    }
    memory(&server)["plan"]["total_bytes"].as_u64().unwrap()
}

fn bounded(folder: &TempDir, bytes: u64) -> Server {
    Server::start(&[&["--models", path(folder), "--memory", &bytes.to_string()], &SIZE[..]].concat())
}

fn three() -> TempDir {
    folder_of(&[("a", "scripted"), ("b", "scripted"), ("c", "scripted")])
}

/// A reply that goes on for as long as the stream is kept.
fn busy(server: &Server, model: &str) -> TcpStream {
    let mut stream = server.open(TEXT, &endless(json!({"model": model, "stream": true})));
    stream.read_exact(&mut [0; 64]).unwrap();
    stream
}

fn await_waiters(server: &Server, count: usize) {
    server.await_memory(|memory| {
        memory["offered"].as_array().unwrap().iter().filter(|it| it["state"] == "waiting").count() == count
    });
}

#[test]
fn the_least_recently_used_goes_and_only_if_a_byte_is_lacking() {
    let folder = three();
    let two = room_for(&folder, &["a", "b"]);
    let server = bounded(&folder, two);
    assert!(server.loaded().is_empty());
    for (model, loaded) in
        [("a", &["a"][..]), ("b", &["a", "b"]), ("a", &["a", "b"]), ("c", &["a", "c"]), ("b", &["b", "c"])]
    {
        ask(&server, model);
        assert_eq!(server.loaded(), loaded, "after {model}");
    }
    let server = bounded(&folder, two - 1);
    ask(&server, "a");
    ask(&server, "b");
    assert_eq!(server.loaded(), ["b"]);
}

#[test]
fn an_older_model_stays_if_a_larger_one_has_to_go_anyway() {
    let folder = folder_of(&[("small", "scripted"), ("large", "dense"), ("other", "dense")]);
    let server = bounded(&folder, room_for(&folder, &["small", "large"]));
    for model in ["small", "large", "other"] {
        server.ask(TEXT, &json!({"model": model, "prompt": "E", "max_tokens": 1}));
    }
    assert_eq!(server.loaded(), ["other", "small"]);
}

#[test]
fn a_busy_model_finishes_its_replies_and_takes_no_more_while_another_waits() {
    let folder = three();
    let server = bounded(&folder, room_for(&folder, &["a"]));
    let running = busy(&server, "a");
    let request = |model: &str| server.open(TEXT, &json!({"model": model, "prompt": "E", "temperature": 0}));
    let first = request("b");
    await_waiters(&server, 1);
    let second = request("a");
    while server.metric("vllm:num_requests_waiting") < 2.0 {}
    assert_eq!((server.loaded(), server.metric("vllm:num_requests_running")), (vec!["a".into()], 1.0));
    drop(running);
    assert!([first, second].map(read_all).iter().all(|answer| answer.contains("ND!")));
    let log = server.log();
    let loads = Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once(": loaded in")?.0)));
    assert_eq!(loads, ["a", "b", "a"]);
}

#[test]
fn a_waiter_that_leaves_holds_no_one_up_and_an_idle_model_goes_before_a_busy_one() {
    let folder = three();
    let server = bounded(&folder, room_for(&folder, &["a", "b"]));
    let _oldest = busy(&server, "a");
    ask(&server, "b");
    ask(&server, "c");
    assert_eq!(server.loaded(), ["a", "c"]);
    let _other = busy(&server, "c");
    let leaver = server.open(TEXT, &json!({"model": "b", "prompt": "E"}));
    await_waiters(&server, 1);
    ask(&server, "c");
    drop(leaver);
    ask(&server, "a");
    assert_eq!(server.loaded(), ["a", "c"]);
}

#[test]
fn what_cannot_load_is_refused_and_harms_nothing() {
    let folder =
        folder_of(&[("a", "scripted"), ("large", "dense"), ("damaged", "scripted"), ("cut.gguf", "dense/model.gguf")]);
    fs::write(folder.path().join("damaged/tokenizer.json"), "{").unwrap();
    fs::File::options().write(true).open(folder.path().join("cut.gguf")).unwrap().set_len(20_000).unwrap();
    let server = bounded(&folder, room_for(&folder, &["a"]));
    ask(&server, "a");
    let refusal = |model: &str, status| server.post(TEXT, &json!({"model": model, "prompt": "E"})).error(status);
    let large = refusal("large", 400);
    assert!(large["code"] == "model_too_large" && large["message"].as_str().unwrap().contains("--ctx"), "{large}");
    assert!(refusal("cut.gguf", 400)["message"].as_str().unwrap().contains("truncated"));
    for stranger in
        ["Qwen/Qwen3-0.6B", "scripted", "../scripted", path(&folder.path().join("a")), "http://127.0.0.1:9/m.gguf"]
    {
        assert_eq!(refusal(stranger, 404)["code"], "model_not_found");
    }
    assert_eq!(server.loaded(), ["a"]);
    assert!(refusal("damaged", 500)["message"].as_str().unwrap().contains("tokenizer"));
    ask(&server, "a");
}

#[test]
fn an_idle_model_goes_after_its_time_and_ps_shows_the_rest() {
    let folder = three();
    let server = Server::start(&["--models", path(&folder), "--keep-alive", "50ms"]);
    let ask_keeping =
        |model: &str, time: Value| server.post(TEXT, &json!({"model": model, "prompt": "E", "keep_alive": time}));
    ask(&server, "a");
    ask_keeping("b", json!(-1));
    ask_keeping("c", json!("1h"));
    assert_eq!(ask_keeping("c", json!("soon")).error(400)["param"], "keep_alive");
    let models = server.await_memory(|memory| memory["models"].as_array().unwrap().len() == 2)["models"].take();
    let rows: Value = serde_json::from_slice(&tare(&["ps", "--url", &server.url]).output().unwrap().stdout).unwrap();
    assert_eq!(json!([rows[0]["model"], rows[0]["expires_s"], rows[1]["model"]]), json!(["b", null, "c"]));
    assert!((3000.0..3600.0).contains(&rows[1]["expires_s"].as_f64().unwrap()), "{rows}");
    assert_eq!(rows[0]["bytes"], models[0]["plan"]["total_bytes"]);
    ask_keeping("b", json!(0));
    assert_eq!(server.loaded(), ["c"]);
    let url = server.url.clone();
    drop(server);
    assert_eq!(tare(&["ps", "--url", &url]).output().unwrap().status.code(), Some(2));
}

#[test]
fn models_come_and_go_with_their_files() {
    let folder = folder_of(&[
        ("maker/one/Tiny-Q8_0.gguf", "dense/model.gguf"),
        ("maker/one/mmproj-F16.gguf", "dense/model.gguf"),
    ]);
    let server = Server::start(&["--models", path(&folder)]);
    let offered = || {
        Vec::from_iter(server.get("/v1/models").json()["data"].as_array().unwrap().iter().map(|it| it["id"].clone()))
    };
    let text = |model: &str| {
        server.ask(TEXT, &json!({"model": model, "prompt": ids(1, 9), "temperature": 0}))["choices"][0]["text"].take()
    };
    assert_eq!(offered(), ["maker/one/Tiny-Q8_0.gguf"]);
    let dense = text("tiny");

    let added = folder.path().join("new.gguf");
    fs::copy(tare_tests::fixtures().join("moe-tied/model.gguf"), &added).unwrap();
    let moe = text("new");
    assert_ne!(moe, dense);
    fs::rename(&added, folder.path().join("maker/one/Tiny-Q8_0.gguf")).unwrap();
    assert_eq!((offered().len(), text("tiny")), (1, moe));
}

#[test]
fn named_models_that_do_not_fit_together_take_turns() {
    let folder = three();
    let [a, b] = ["a", "b"].map(|name| folder.path().join(name));
    let bytes = room_for(&folder, &["a"]).to_string();
    let server = Server::start(&[&[path(&a), path(&b), "--memory", &bytes], &SIZE[..]].concat());
    ask(&server, "a");
    ask(&server, path(&b));
    assert_eq!(server.loaded(), ["b"]);
    assert_eq!(server.post(TEXT, &json!({"model": "c", "prompt": "E"})).status, 404);
}

#[cfg(target_os = "linux")]
#[test]
fn under_mixed_requests_the_peak_stays_in_the_bound_and_answers_are_the_lone_ones() {
    const MODELS: [&str; 4] = ["dense", "moe", "hybrid", "qwen2"];
    let folder = folder_of(&MODELS.map(|name| (name, name)));
    let request = |model: &str, seed| json!({"model": model, "prompt": ids(seed, 20), "temperature": 0, "max_tokens": 6, "logprobs": 1});
    let lone = MODELS.map(|model| {
        let server = Server::start(&[&[model], &SIZE[..]].concat());
        [0, 1, 2].map(|seed| server.ask(TEXT, &request(model, seed))["choices"].take())
    });
    let bound = room_for(&folder, &MODELS) * 2 / 3;
    let server = bounded(&folder, bound);
    let at_start = memory(&server)["ledger"]["rss_bytes"].as_u64().unwrap();
    std::thread::scope(|scope| {
        for client in 0..6 {
            let (server, lone) = (&server, &lone);
            scope.spawn(move || {
                for turn in 0..12 {
                    let (model, seed) = ((client + turn * (client + 1)) % MODELS.len(), turn % 3);
                    assert_eq!(server.ask(TEXT, &request(MODELS[model], seed))["choices"], lone[model][seed]);
                    assert!(memory(server)["plan"]["total_bytes"].as_u64().unwrap() <= bound);
                }
            });
        }
    });
    for model in MODELS {
        server.ask(TEXT, &with(&request(model, 0), json!({"keep_alive": 0})));
    }
    let ledger = server.await_memory(|memory| memory["ledger"]["rss_bytes"].as_u64().unwrap() < at_start + 20_000_000);
    assert!(ledger["ledger"]["peak_rss_bytes"].as_u64().unwrap() <= bound);
    assert!(server.log().matches("needs the room").count() > MODELS.len());
}
