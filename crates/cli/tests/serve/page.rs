//! What the page asks of the server. `tests/clients/test_page.py` has the page itself.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, chat, joined};

#[test]
fn markdown_comes_as_tags_and_text_and_markup_stays_text() {
    let server = Server::start(&["scripted"]);
    for (text, pieces) in [
        ("a *b*", json!([["p"], "a ", ["em"], "b", null, null])),
        ("```rust\n<i>\n", json!([["pre"], "<i>\n", null])),
        ("3. x", json!([["ol", "3"], ["li"], "x", null, null])),
        ("a <b>", json!([["p"], "a ", "<b>", null])),
        ("![a](b)", json!([["p"], ["a", "b"], "a", null, null])),
        (
            "|a|\n|-:|\n|1|",
            json!([
                ["table"],
                ["tr"],
                ["th", "right"],
                "a",
                null,
                null,
                ["tr"],
                ["td", "right"],
                "1",
                null,
                null,
                null
            ]),
        ),
    ] {
        assert_eq!(server.ask("/markdown", &json!({"text": text})), pieces, "{text}");
    }
    assert_eq!(server.post("/markdown", &json!({"text": "a".repeat(65_537)})).error(400)["param"], "text");
    assert_eq!(server.log().matches("/markdown").count(), 1);
}

#[test]
fn a_stream_reports_the_prompts_progress_only_if_asked() {
    let server = Server::start(&["scripted", "--chunk", "16"]);
    let messages = json!([{"role": "user", "content": "#".repeat(100)}]);
    let request =
        |asks| chat(json!({"messages": messages, "return_progress": asks, "stream_options": {"include_usage": true}}));
    let chunks = server.stream(CHAT, &request(true));
    let reports = Vec::from_iter(chunks.iter().map_while(|chunk| chunk.get("prompt_progress")));
    let total = &chunks.last().unwrap()["usage"]["prompt_tokens"];
    assert!(reports.iter().all(|report| &report["total"] == total && report["cache"] == 0), "{reports:?}");
    assert_eq!([&reports[0]["processed"], &reports[1]["processed"]], [0, 16]);
    assert_eq!(joined(&chunks, "/delta/content"), "7🦀");
    assert!(server.stream(CHAT, &request(false)).iter().all(|chunk| chunk.get("prompt_progress").is_none()));
}

#[test]
fn each_model_says_whether_it_chats_and_thinks() {
    let plain = tare_tests::copy_of("scripted");
    std::fs::write(plain.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let server = Server::start(&["scripted", plain.path().to_str().unwrap(), "embedding"]);
    let models = server.get("/v1/memory").json()["models"].take();
    let column = |key: &str| Value::from_iter(models.as_array().unwrap().iter().map(|model| model[key].clone()));
    assert_eq!(column("chats"), json!([true, true, false]));
    assert_eq!([&column("thinks")[0], &column("thinks")[1]], [true, false]);
}
