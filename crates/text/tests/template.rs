//! Expected values are transformers' own, written by `fixtures/make_text.py`.

use serde_json::{Value, json};
use tare_text::{Chat, ChatRequest, ChatTemplate, Error, Rendered, Thinking};

const OWN: &str = include_str!("../../../fixtures/chat_template.jinja");

fn expected() -> Value {
    serde_json::from_str(include_str!("../../../fixtures/text/expected.json")).unwrap()
}

fn chat(name: &str) -> Value {
    serde_json::from_str::<Value>(include_str!("../../../fixtures/text/chats.json")).unwrap()[name].take()
}

fn rendered(source: &str, body: Value) -> Rendered {
    let request = ChatRequest::take_from(&mut body.as_object().unwrap().clone()).unwrap();
    ChatTemplate::new(source.into(), None, None).render_request(request).unwrap()
}

fn render(source: &str, chat: &Chat) -> Result<String, Error> {
    ChatTemplate::new(source.into(), Some("<|endoftext|>".into()), Some("<|im_end|>".into())).render(chat)
}

fn render_body(source: &str, body: Value) -> Result<String, Error> {
    let request = ChatRequest::take_from(&mut body.as_object().unwrap().clone());
    render(source, &request.map_err(|fault| Error::Chat(fault.to_string()))?.chat)
}

#[test]
fn a_role_may_be_in_any_letter_case() {
    let body = json!({"messages": [{"role": "User ", "content": "Hi"}]});
    assert_eq!(render_body("{{ messages[0].role }}", body).unwrap(), "user");
}

#[test]
fn our_template_renders_as_in_transformers() {
    for (name, text) in expected()["own"].as_object().unwrap() {
        assert_eq!(rendered(OWN, chat(name)).text, *text, "{name}");
        assert_eq!(rendered(&OWN.replace('\n', "\r\n"), chat(name)).text, *text, "{name}, CRLF");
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

/// Shows a message's reasoning and content, and hands each call's `arguments` to `spelling`.
fn calling(spelling: &str) -> String {
    let calls = format!(
        "{{% for c in m.tool_calls %}}{{% set a = c.function.arguments %}}<{{{{ c.function.name }}}}>{spelling}{{% endfor %}}"
    );
    format!("{{% for m in messages %}}{{{{ m.role }}}}:{{{{ m.thinking }}}}|{{{{ m.content }}}}{calls};{{% endfor %}}")
}

fn replayed(source: &str, reply: Value) -> String {
    let mut message = json!({"role": "assistant"});
    message.as_object_mut().unwrap().extend(reply.as_object().unwrap().clone());
    rendered(source, json!({"messages": [message]})).text
}

#[test]
fn a_past_calls_arguments_reach_each_kind_of_template_whole() {
    let [joins, dumps, walks] =
        ["{{ '' + a }}", "{{ a | tojson }}", "{% for k, v in a | items %}{{ k }}={{ v }}{% endfor %}"].map(calling);
    for (arguments, expected) in [
        (json!("{\"x\":1}"), ["{\"x\":1}", "{\"x\": 1}", "x=1"]),
        (json!({"x": 1}), ["{\"x\": 1}", "{\"x\": 1}", "x=1"]),
        (json!(""), ["{}", "{}", ""]),
        (json!(" \n"), ["{}", "{}", ""]),
        (Value::Null, ["{}", "{}", ""]),
        (json!("{\"x\": "), ["{\"x\": ", "\"{\\\"x\\\": \"", "arguments={\"x\": "]),
        (json!("\"{\\\"x\\\":1}\""), ["\"{\\\"x\\\":1}\"", "{\"x\": 1}", "x=1"]),
    ] {
        let function = json!({"name": "f", "arguments": arguments});
        for reply in [
            json!({"tool_calls": [{"function": function}]}),
            json!({"tool_calls": [function]}),
            json!({"function_call": function}),
        ] {
            let found = [&joins, &dumps, &walks].map(|source| replayed(source, reply.clone()));
            assert_eq!(found, expected.map(|text| format!("assistant:|<f>{text};")), "{reply}");
        }
    }
}

#[test]
fn past_reasoning_is_found_under_every_key_or_said_to_be_dropped() {
    for reply in [
        json!({"content": "7", "reasoning_content": "sum"}),
        json!({"content": "7", "reasoning_content": "", "reasoning": "sum"}),
        json!({"content": "7", "thinking": "sum", "tool_calls": [], "function_call": null}),
        json!({"content": "7", "reasoning_details": [{"type": "reasoning.text", "text": "sum"}]}),
        json!({"content": [{"type": "thinking", "thinking": "sum"}, {"type": "output_text", "text": "7"}]}),
        json!({"content": null, "refusal": "7", "thinking_blocks": [{"type": "thinking", "thinking": "sum"}]}),
    ] {
        assert_eq!(replayed(&calling(""), reply.clone()), "assistant:sum|7;", "{reply}");
    }
    let body = json!({"messages": [{"role": "assistant", "content": "7", "reasoning": "sum"}]});
    assert_eq!([&calling(""), OWN].map(|source| rendered(source, body.clone()).drops_reasoning), [false, true]);
}

#[test]
fn calls_and_results_reach_a_template_that_knows_neither() {
    let source = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.role }}:{{ m.content }};{% endfor %}";
    let messages = json!([
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\":1}"}}]},
        {"role": "tool", "content": {"y": [2]}},
        {"role": "tool", "content": null},
    ]);
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>";
    let results = "<tool_response>\n{\"y\": [2]}\n</tool_response>\n\n<tool_response>\n\n</tool_response>";
    assert_eq!(
        rendered(source, json!({"messages": messages})).text,
        format!("assistant:Wait.\n{call};user:{results};")
    );
}

/// The expected text is transformers'.
#[test]
fn a_generation_block_renders_its_body_and_keeps_its_variables() {
    let source = "{% set a = 1 %}\n  {%- generation %}\n{% set a = 2 %}{{ a }} {% endgeneration -%}\n{{ a }}{{ '{% generation %}' }}";
    assert_eq!(render(source, &Chat::user("")).unwrap(), "2 1{% generation %}");
    assert!(ChatTemplate::new("{% generation %}".into(), None, None).check().is_err());
}

#[test]
fn a_continued_message_leaves_the_think_block_where_it_was() {
    let source = "{% for m in messages %}<think>{{ m.reasoning_content }}</think>{{ m.content }}<end>{% endfor %}";
    for (reply, text, thinking) in [
        (json!({"role": "assistant", "content": "a "}), "<think></think>a ", Thinking::Off),
        (json!({"role": "assistant", "content": "<think>a"}), "<think></think><think>a", Thinking::Open),
        (json!({"role": "assistant", "content": null, "reasoning": "a"}), "<think>a", Thinking::Open),
    ] {
        let found = rendered(source, json!({"messages": [reply], "continue_final_message": true}));
        assert_eq!((found.text.as_str(), found.thinking), (text, thinking));
    }
}
