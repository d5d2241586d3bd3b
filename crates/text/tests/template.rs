//! Expected values are transformers' own, written by `fixtures/make_text.py`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tare_text::{Chat, ChatTemplate, Error};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const OWN: &str = include_str!("../../../fixtures/chat_template.jinja");

fn expected() -> Value {
    serde_json::from_str(include_str!("../../../fixtures/text/expected.json")).unwrap()
}

fn chat(name: &str) -> Chat {
    let chats: Value = serde_json::from_str(include_str!("../../../fixtures/text/chats.json")).unwrap();
    Chat::from_request(&chats[name].to_string()).unwrap()
}

fn render(source: &str, chat: &Chat) -> Result<String, Error> {
    ChatTemplate::new(source.into(), Some("<|endoftext|>".into()), Some("<|im_end|>".into())).render(chat)
}

fn render_body(source: &str, body: Value) -> Result<String, Error> {
    render(source, &Chat::from_request(&body.to_string())?)
}

#[test]
fn a_role_may_be_in_any_letter_case() {
    let body = json!({"messages": [{"role": "User ", "content": "Hi"}]});
    assert_eq!(render_body("{{ messages[0].role }}", body).unwrap(), "user");
}

#[test]
fn our_template_renders_as_in_transformers() {
    for (name, text) in expected()["own"].as_object().unwrap() {
        assert_eq!(render(OWN, &chat(name)).unwrap(), *text, "{name}");
        assert_eq!(render(&OWN.replace('\n', "\r\n"), &chat(name)).unwrap(), *text, "{name}, CRLF");
    }
}

#[test]
fn published_templates_render_as_in_transformers() {
    let folder = Path::new(ROOT).join("../shared/data/templates");
    if !folder.exists() {
        return eprintln!("skipped: no published templates in {}", folder.display());
    }
    for (file, checksums) in expected()["published_crc32"].as_object().unwrap() {
        let source = fs::read_to_string(folder.join(file)).unwrap();
        for (name, checksum) in checksums.as_object().unwrap() {
            let mut chat = chat(name);
            chat.variables.insert("date_string".into(), "1 Jan 2025".into());
            let text = render(&source, &chat);
            let found = text.as_ref().ok().map(|text| u64::from(crc32fast::hash(text.as_bytes())));
            assert_eq!(found, checksum.as_u64(), "{file}, {name}: {text:?}");
        }
    }
}

#[test]
fn tojson_is_pythons() {
    let (expected, mut chat) = (expected(), Chat::user(""));
    chat.variables.insert("value".into(), expected["json_value"].clone());
    for (filter, text) in expected["json"].as_object().unwrap() {
        assert_eq!(render(&format!("{{{{ value | {filter} }}}}"), &chat).unwrap(), *text, "{filter}");
    }
    assert_eq!(render(r#"{{ {"z":"a<b & é","a":1} | tojson }}"#, &chat).unwrap(), r#"{"z": "a<b & é", "a": 1}"#);
}

#[test]
fn the_apis_other_spellings_give_the_same_prompt() {
    let call = |arguments: Value| json!([{"function": {"name": "f", "arguments": arguments}}]);
    let plain = json!({"messages": [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": call(json!({"x": 1}))},
    ]});
    let spelled = json!({"model": "m", "tools": null, "messages": [
        {"role": "developer", "content": "s", "tool_calls": null},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "tool_calls": call(json!(r#"{"x":1}"#))},
    ]});
    assert_eq!(render_body(OWN, spelled).unwrap(), render_body(OWN, plain).unwrap());
}

#[test]
fn what_a_template_would_drop_is_refused() {
    let user = json!({"role": "user", "content": "a"});
    for (body, cause) in [
        (json!([user]), "a JSON object"),
        (json!({"prompt": "a"}), "`messages`"),
        (json!({"messages": []}), "empty"),
        (json!({"messages": [user, {"content": "a"}]}), "messages[1] has no `role`"),
        (json!({"messages": [{"role": "user"}]}), "no `content`"),
        (json!({"messages": [{"role": "user", "content": 7}]}), "neither"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "image_url"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}), "function.name"),
        (json!({"messages": [{"role": "human", "content": "a"}]}), "\"human\""),
        (json!({"messages": [user], "chat_template_kwargs": {"enable_thinking": "false"}}), "true or false"),
    ] {
        let error = render_body("{{ messages }}", body).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn faulty_templates_are_errors() {
    let error = |source: &str| render(source, &Chat::user("a")).unwrap_err();
    assert!(error("{{ raise_exception('no system role') }}").to_string().contains("no system role"));
    assert!(matches!(error("{% if %}"), Error::Template(_)));
    assert!(matches!(error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), Error::Template(_)));
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    assert!(matches!(error(endless), Error::TemplateFuel));
}

#[test]
fn templates_can_ask_for_the_date() {
    let year: u32 = render("{{ strftime_now('%Y') }}", &Chat::user("")).unwrap().parse().unwrap();
    assert!(year >= 2025);
}
