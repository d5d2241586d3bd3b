//! `--config`: models with settings of their own.

use std::fs;

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, chat, folder_of, ids, path, tare, with};

const CONFIG: &str = r#"
[models.terse]
model = "files/scripted"
ctx = "2k"
kv = "q8_0"
slots = 1
system = """
Be terse.
Always."""
think = false
stop = ["!"]

[models."warm.1"]
model = "files/dense"
temperature = 2
seed = 7
max_tokens = 5

[models.hasty]
model = "files/scripted"
thinking_budget = 0
keep_alive = -1
"#;

#[test]
fn each_model_has_its_own_settings_however_the_file_was_saved() {
    let folder = folder_of(&[("files/scripted", "scripted"), ("files/dense", "dense")]);
    let config = folder.path().join("models.toml");
    let plain = Server::start(&["scripted", "dense", "-c", "2k"]);
    for text in [CONFIG.into(), format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"))] {
        fs::write(&config, text).unwrap();
        let server = Server::start(&["--config", path(&config)]);
        let said = |request: Value| server.ask(CHAT, &chat(request))["choices"][0]["message"].take();
        assert_eq!(said(json!({"model": "terse"}))["content"], "ok END");
        assert_eq!(said(json!({"model": "terse", "think": true}))["reasoning_content"], "sum");
        assert_eq!(said(json!({"model": "hasty"}))["reasoning_content"], Value::Null);

        let tokens = |server: &Server, model: &str, messages: Value| {
            server.ask("/tokenize", &json!({"model": model, "messages": messages, "think": true}))["tokens"].take()
        };
        let user = json!({"role": "user", "content": "hi"});
        let under = |system: &str| json!([{"role": "system", "content": system}, user]);
        assert_eq!(tokens(&server, "terse", json!([user])), tokens(&plain, "scripted", under("Be terse.\nAlways.")));
        assert_eq!(tokens(&server, "terse", under("Mine")), tokens(&plain, "scripted", under("Mine")));

        let request = json!({"model": "warm.1", "prompt": ids(1, 8)});
        let spelt_out = with(&request, json!({"model": "dense", "temperature": 2, "seed": 7, "max_tokens": 5}));
        assert_eq!(server.ask(TEXT, &request)["choices"], plain.ask(TEXT, &spelt_out)["choices"]);

        let models = server.get("/v1/memory").json()["models"].take();
        let plan = &models[0]["plan"];
        // 2 heads of 32 keys and as many values, each head in a block of 34 bytes.
        assert_eq!(json!([plan["context_tokens"], plan["slots"], plan["page_bytes"]]), json!([2048, 1, 64 * 4 * 34]));
        assert!(models[0]["expires_s"].is_number() && models[1]["expires_s"].is_null(), "{models}");
    }
}

#[test]
fn a_fault_is_named_with_its_line() {
    let folder = folder_of(&[("m", "scripted")]);
    let config = folder.path().join("models.toml");
    // With a file that was wrongly accepted, the server still stops.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (text, words) in [
        ("[models.a]\nmodel = 'm'\n\ntemprature = 1", "line 4: unknown field `temprature`"),
        ("port = 1", "line 1: unknown field `port`"),
        ("[models.a]\nmodel = 'm'\nctx = 'long'", "line 3: expected a count of tokens"),
        ("[models.a]\nmodel = 'm'\nkv = 'q9'", "line 3"),
        ("\n[models.a]\nmodel = 'm'\ntop_p = 3", "line 2: a: top-p"),
        ("\n[models.a]\nmodel = './absent.gguf'", "line 2: a: ./absent.gguf"),
        ("[models.a]\nctx = 1", "missing field `model`"),
        ("[models.a]\nmodel = 'm'\n[models.a]", "line 3"),
        ("version = 2", "version 2"),
    ] {
        fs::write(&config, text).unwrap();
        let ran = tare(&["serve", "--host", "127.0.0.1", "--port", &port, "--config", path(&config)]).output().unwrap();
        let message = String::from_utf8_lossy(&ran.stderr);
        assert!(ran.status.code() == Some(2) && message.contains(words), "{text}: {message}");
    }
}
