//! The key, the `Host` and `Origin` checks, and the limits on a body.

use serde_json::json;

use crate::server::{CHAT, Server, TEXT, chat, with};

#[test]
fn the_key_guards_everything_but_health_and_the_pages_own_code() {
    let server = Server::start(&["scripted", "--api-key", "sesame"]);
    assert!(server.url.starts_with("http://127.0.0.1:"));
    assert_eq!(server.get("/health").status, 200);
    let status = |path, key| server.send("GET", path, &[("authorization", key)], b"").status;
    for path in ["/", "/metrics", "/v1/models", "/v1/memory"] {
        assert_eq!(server.get(path).error(401)["code"], "invalid_api_key");
        // The last is `user:sesame`.
        let keys = ["Bearer sesam", "Bearer sesame1", "sesame", "Bearer sesame", "Basic dXNlcjpzZXNhbWU="];
        assert_eq!(keys.map(|key| status(path, key)), [401, 401, 401, 200, 200], "{path}");
    }
    server.post(TEXT, &json!({"prompt": "a"})).error(401);
    server.post("/markdown", &json!({"text": "a"})).error(401);
    server.get("/unknown").error(401);

    let page = server.send("GET", "/", &[("accept", "text/html,*/*")], b"");
    assert!(page.status == 401 && page.text.contains("API key"), "{}", page.text);
    assert_eq!(server.get("/page.js").status, 200);
}

#[test]
fn a_foreign_host_or_origin_needs_leave() {
    let strict = Server::start(&["scripted"]);
    let lenient = Server::start(&[
        "scripted",
        "--allow-host",
        "llm.test",
        "--allow-origin",
        "https://app.test/",
        "--api-key",
        "k",
    ]);
    for (name, value, expected) in [
        ("host", "localhost:1", [200, 200]),
        ("host", "[::1]", [200, 200]),
        ("host", "LLM.test:443", [403, 200]),
        ("host", "localhost.other.test", [403, 403]),
        ("host", "other.test@localhost", [403, 403]),
        ("origin", "https://app.test", [403, 200]),
        ("origin", "http://127.0.0.1:1", [403, 403]),
        ("origin", "null", [403, 403]),
        ("origin", &strict.url, [200, 403]),
    ] {
        let headers = [(name, value), ("authorization", "Bearer k")];
        let statuses =
            [&strict, &lenient].map(|server| server.send("POST", TEXT, &headers, br#"{"prompt": "a"}"#).status);
        assert_eq!(statuses, expected, "{name}: {value}");
    }
    let preflight = [("origin", "https://app.test"), ("access-control-request-method", "POST")];
    assert_eq!(
        lenient.send("OPTIONS", TEXT, &preflight, b"").headers["access-control-allow-origin"],
        "https://app.test"
    );
    assert!(!strict.send("OPTIONS", TEXT, &preflight, b"").headers.contains_key("access-control-allow-origin"));
}

#[test]
fn a_body_is_limited_in_bytes_and_in_values() {
    let server = Server::start(&["scripted"]);
    let padded = |bytes: usize| format!(r#"{{"prompt": "a"}}{}"#, " ".repeat(bytes - 15));
    assert_eq!(server.send("POST", TEXT, &[], padded(1 << 20).as_bytes()).status, 200);
    for bytes in [(1 << 20) + 1, 40 << 20] {
        for headers in [&[][..], &[("transfer-encoding", "chunked")]] {
            let error = server.send("POST", TEXT, headers, padded(bytes).as_bytes()).error(413);
            assert!(error["message"].as_str().unwrap().contains("1048576"));
        }
    }
    assert_eq!(server.post(TEXT, &json!({"prompt": vec![[0; 0]; 20_000]})).error(400)["code"], "too_many_values");
}

#[test]
fn a_reply_that_can_never_fit_the_buffers_is_refused_and_gives_them_back() {
    let server = Server::start(&["scripted", "--slots", "1", "--queue", "0", "-c", "512"]);
    let stated = json!({"prompt": "#", "temperature": 0, "max_tokens": 500, "n": 64, "logprobs": 20});
    let in_chat = chat(json!({"max_tokens": 400, "n": 128, "logprobs": true, "top_logprobs": 20}));
    for (path, request) in [(TEXT, &stated), (CHAT, &in_chat)] {
        assert_eq!(server.post(path, request).error(400)["code"], "reply_too_large");
    }
    assert_eq!(server.metric("tare_completion_tokens_total"), 0.0);
    // With no limit the replies may be short, so this is known only later. Trying again would not help.
    assert_eq!(server.post(TEXT, &with(&stated, json!({"max_tokens": -1}))).error(400)["code"], "reply_too_large");
    server.ask(CHAT, &with(&in_chat, json!({"max_tokens": 32_000})));
    server.await_memory(|memory| memory["ledger"]["request_buffers_bytes"] == 0);
}
