//! Ollama's API. `tests/clients` has its own clients try it.

use serde_json::{Value, json};
use tare_tests::fixtures;
use tare_tests::gguf::Gguf;

use crate::saying::saying;
use crate::server::{Answer, CHAT, Server, TEXT, chat, folder_of, path, with};

fn lines(answer: Answer) -> Vec<Value> {
    assert_eq!(answer.headers["content-type"], "application/x-ndjson", "{}", answer.text);
    answer.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn joined(lines: &[Value], pointer: &str) -> String {
    lines.iter().filter_map(|line| line.pointer(pointer)?.as_str()).collect()
}

#[track_caller]
fn error(answer: Answer, status: u16) -> String {
    assert_eq!(answer.status, status, "{}", answer.text);
    answer.json()["error"].as_str().unwrap().into()
}

fn greedy(more: Value) -> Value {
    with(&json!({"model": "scripted", "stream": false, "options": {"temperature": 0}}), more)
}

#[test]
fn a_chat_streams_unless_told_not_to_and_says_what_the_other_api_does() {
    let server = Server::start(&["scripted"]);
    let usage = server.ask(CHAT, &chat(json!({})))["usage"].take();
    let streamed = lines(server.post("/api/chat", &chat(json!({"model": "scripted:latest"}))));
    let whole = server.ask("/api/chat", &chat(json!({"stream": false})));
    assert_eq!([joined(&streamed, "/message/thinking"), joined(&streamed, "/message/content")], ["sum", "7🦀"]);
    assert_eq!(whole["message"], json!({"role": "assistant", "content": "7🦀", "thinking": "sum"}));
    let (last, earlier) = streamed.split_last().unwrap();
    assert!(earlier.iter().all(|line| line["done"] == false && line["model"] == "scripted:latest"));
    for end in [last, &whole] {
        let found = json!([end["done"], end["done_reason"], end["prompt_eval_count"], end["eval_count"]]);
        assert_eq!(found, json!([true, "stop", usage["prompt_tokens"], usage["completion_tokens"]]));
        assert!(end["total_duration"].as_u64() > end["prompt_eval_duration"].as_u64(), "{end}");
    }
}

#[test]
fn generate_takes_a_template_or_none() {
    let server = Server::start(&["scripted"]);
    let generate = |more: Value| server.post("/api/generate", &greedy(more));
    let as_go_sends = json!({"prompt": "hi", "suffix": "", "system": "", "template": "", "think": false});
    assert_eq!(generate(as_go_sends).json()["response"], "ok END!");
    assert_eq!(generate(json!({"prompt": "hi"})).json()["thinking"], "sum");
    assert_eq!(generate(json!({"prompt": "E", "raw": true})).json()["response"], "ND!");
    let cut = generate(json!({"prompt": "E", "raw": true, "options": {"temperature": 0, "num_predict": 2}})).json();
    assert_eq!([&cut["response"], &cut["done_reason"]], ["ND", "length"]);
    let counts = ["", "Be brief."]
        .map(|system| generate(json!({"prompt": "hi", "system": system})).json()["prompt_eval_count"].as_u64());
    assert!(counts[1] > counts[0]);
    let held = generate(json!({"prompt": "hi", "think": false, "format": {"enum": ["only"]}})).json();
    assert_eq!(held["response"], "\"only\"");
    for (key, value) in [("template", json!("{{ .System }}")), ("context", json!([1])), ("images", json!(["AAAA"]))] {
        assert!(error(generate(json!({"prompt": "hi", key: value})), 400).contains(key));
    }
}

#[test]
fn a_call_comes_whole_and_one_that_is_cut_short_is_text() {
    let model = saying(&[
        "<tool_call>",
        "\n<function=add>\n",
        "<parameter=a>\n9\n</parameter>\n",
        "</function>\n",
        "</tool_call>",
        "<|endoftext|>",
    ]);
    let server = Server::start(&[path(&model)]);
    let parameters = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let request = chat(json!({"tools": [{"type": "function", "function": {"name": "add", "parameters": parameters}}]}));
    let streamed = lines(server.post("/api/chat", &request));
    let calls = Vec::from_iter(streamed.iter().filter_map(|line| line["message"]["tool_calls"].as_array()).flatten());
    let function = json!({"index": 0, "name": "add", "arguments": {"a": 9}});
    assert_eq!(
        (calls.len(), &calls[0]["function"], &streamed.last().unwrap()["done_reason"]),
        (1, &function, &json!("stop"))
    );
    assert_eq!(
        server.ask("/api/chat", &with(&request, json!({"stream": false})))["message"]["tool_calls"][0]["function"],
        function
    );
    let cut = lines(server.post("/api/chat", &with(&request, json!({"options": {"num_predict": 2}}))));
    assert!(joined(&cut, "/message/content").starts_with(r#"{"name": "add""#), "{cut:?}");
    assert!(
        cut.iter().all(|line| line["message"]["tool_calls"].is_null())
            && cut.last().unwrap()["done_reason"] == "length"
    );
}

#[test]
fn num_ctx_bounds_the_conversation_or_has_the_model_loaded_with_more_or_is_refused() {
    let folder = folder_of(&[("scripted", "scripted")]);
    let server = Server::start(&["--models", path(&folder), "--memory", "400MB", "--device", "cpu"]);
    let generate = |server: &Server, prompt: &str, tokens: usize| {
        server.post(
            "/api/generate",
            &greedy(json!({"prompt": prompt, "raw": true, "options": {"temperature": 0, "num_ctx": tokens}})),
        )
    };
    let context = || server.get("/api/ps").json()["models"][0]["context_length"].as_u64().unwrap();
    let full = generate(&server, "#", 10).json();
    assert_eq!(json!([full["eval_count"], full["done_reason"]]), json!([10, "length"]));
    assert!(error(generate(&server, &"# ".repeat(20), 10), 400).contains("> 10 maximum"));
    let usual = context();
    assert_eq!(generate(&server, "E", usual as usize + 1).json()["response"], "ND!");
    let grown = context();
    generate(&server, "E", usual as usize + 2);
    generate(&server, "E", 10);
    assert!(grown > usual + 2 && context() == grown);
    assert!(error(generate(&server, "E", 10_000_000), 400).contains("`num_ctx` of 10000000"));
    assert_eq!(context(), grown);
    assert!(error(generate(&Server::start(&["scripted", "-c", "100"]), "E", 101), 400).contains("at most 100"));
}

#[test]
fn ollamas_own_store_is_listed_shown_loaded_and_unloaded() {
    let store = tempfile::tempdir().unwrap();
    for (name, fixture) in [("talker", "dense"), ("vectors", "embedding")] {
        tare_tests::ollama::store(store.path(), name, &Gguf::read(&fixtures().join(fixture).join("model.gguf")), &[]);
    }
    let server = Server::start_with(&[("OLLAMA_MODELS", path(&store))], &[]);
    let names = |route: &str| {
        Vec::from_iter(server.get(route).json()["models"].as_array().unwrap().iter().map(|it| it["name"].clone()))
    };
    assert_eq!(names("/api/tags"), ["talker:latest", "vectors:latest"]);
    let shown = server.ask("/api/show", &json!({"model": "", "name": "talker"}));
    assert_eq!(shown["capabilities"], json!(["completion", "thinking"]));
    assert_eq!(shown["model_info"]["qwen3.block_count"], 2);
    assert_eq!(server.ask("/api/show", &json!({"model": "vectors"}))["capabilities"], json!(["embedding"]));
    assert!(names("/api/ps").is_empty());

    assert_eq!(server.ask("/api/generate", &json!({"model": "talker"}))["done_reason"], "load");
    assert_eq!(server.ask("/api/embed", &json!({"model": "vectors"}))["embeddings"], json!([]));
    assert_eq!(names("/api/ps"), ["talker:latest", "vectors:latest"]);
    for model in ["talker", "vectors", "talker"] {
        assert_eq!(server.ask("/api/generate", &json!({"model": model, "keep_alive": 0}))["done_reason"], "unload");
    }
    assert!(names("/api/ps").is_empty());
    assert!(error(server.post("/api/chat", &chat(json!({"model": "absent"}))), 404).contains("talker"));
    assert!(error(server.post("/api/chat", &chat(json!({"model": "vectors"}))), 400).contains("cannot generate"));
    assert!(error(server.post("/api/pull", &json!({"model": "absent"})), 403).contains("tare pull"));
    assert_eq!(server.send("DELETE", "/api/delete", &[], b"").status, 403);
    assert_eq!(server.log().matches("loaded in").count(), 2);
}

#[test]
fn embeddings_are_the_other_apis_and_a_long_text_is_cut_only_if_it_may_be() {
    let server = Server::start(&["embedding", "-c", "16"]);
    let data = server.ask("/v1/embeddings", &json!({"input": ["one", "two"]}))["data"].take();
    let embed = |request: Value| server.post("/api/embed", &request);
    assert_eq!(
        embed(json!({"input": ["one", "two"]})).json()["embeddings"],
        json!([data[0]["embedding"], data[1]["embedding"]])
    );
    assert_eq!(server.ask("/api/embeddings", &json!({"prompt": "one"}))["embedding"], data[0]["embedding"]);
    let long = "word ".repeat(40);
    assert_eq!(embed(json!({"input": long})).json()["prompt_eval_count"], 16);
    assert!(error(embed(json!({"input": long, "truncate": false})), 400).contains("too long"));
}

#[test]
fn an_unknown_route_points_to_the_right_one() {
    let server = Server::start(&["scripted"]);
    for (wrong, right) in [
        ("/chat/completions", CHAT),
        ("/api/v1/chat/completions/", CHAT),
        ("/completion", TEXT),
        ("/v1/api/chat", "/api/chat"),
        ("/api/models", "/v1/models"),
        ("/v1/v1/messages", "/v1/messages"),
    ] {
        let answer = server.post(wrong, &json!({}));
        assert!(answer.status == 404 && answer.text.contains(&format!("did you mean {right}?")), "{}", answer.text);
    }
}
