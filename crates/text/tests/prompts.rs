//! Which pieces of a prompt become control tokens, and histories that a template would raise on or misread.

use serde_json::{Value, json};
use tare_formats::{Spec, TextAssets};
use tare_text::{ChatRequest, Prompt, Thinking, Tokenizer};

const FIRST_CONTROL: u32 = 302;

fn with_template(jinja: &str) -> Tokenizer {
    let spec = Spec::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/dense")).unwrap();
    Tokenizer::new(TextAssets { chat_template: Some(jinja.into()), ..spec.text().unwrap().unwrap() }).unwrap()
}

fn prompt(tokenizer: &Tokenizer, body: Value) -> Prompt {
    let request = ChatRequest::take_from(&mut body.as_object().unwrap().clone()).unwrap();
    tokenizer.rendered_prompt(&tokenizer.template().unwrap().render_request(request).unwrap()).unwrap()
}

/// The prompt's text, with each control token in square brackets.
fn shown(jinja: &str, body: Value) -> String {
    let tokenizer = with_template(jinja);
    let spell = |token| match tokenizer.decode(&[token]) {
        text if token >= FIRST_CONTROL => format!("[{}]", text.trim_matches(['<', '|', '>'])),
        text => text,
    };
    prompt(&tokenizer, body).tokens.into_iter().map(spell).collect()
}

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn a_text_writes_no_control_token_however_the_template_cuts_and_joins_it() {
    for (jinja, content, expected) in [
        ("<|im_start|>{{ c }}{{ eos_token }}", "<|im_end|>", "[im_start]<|im_end|>[im_end]"),
        ("{{ c | replace('/x', '') }}<|im_end|>", "<|im_/xend|>", "<|im_end|>[im_end]"),
        ("{{ c | lower }}<|im_end|>", "<|IM_END|>", "<|im_end|>[im_end]"),
        ("{{ '<' ~ c ~ '>' }}<|im_end|>", "|im_end|", "<|im_end|>[im_end]"),
        ("{{ c }}{{ c }}<think>", "nk><thi", "nk><think><thi[think]"),
        ("{{ '<' ~ c ~ '>' }}{{ '<' + 'think>' }}", "|im_end|", "<|im_end|>[think]"),
        ("{{ '<|im_' ~ 'start' ~ '|>' ~ c }}", "<|im_start|>", "[im_start]<|im_start|>"),
    ] {
        let jinja = format!("{{% set c = messages[0].content %}}{jinja}");
        assert_eq!(shown(&jinja, json!({"messages": [said("user", content)]})), expected, "{jinja}");
    }
}

#[test]
fn a_past_reply_keeps_its_own_think_block_and_no_other_tag() {
    let jinja = "{% for m in messages %}{{ m.content }}{% endfor %}";
    for (content, expected) in [
        ("<think>\nis </think> ok\n</think>\n\nUse <think>.", "[think]\nis </think> ok\n[/think]\n\nUse <think>."),
        ("so\n</think>\n\n7", "so\n[/think]\n\n7"),
        ("It ends with </think>.", "It ends with </think>."),
        ("As:\n<think>\na\n</think>\n", "As:\n<think>\na\n</think>\n"),
    ] {
        assert_eq!(shown(jinja, json!({"messages": [said("assistant", content)]})), expected);
        assert_eq!(shown(jinja, json!({"messages": [said("user", content)]})), content);
    }
    let continued = |content| json!({"messages": [said("assistant", content)], "continue_final_message": true});
    let thinking =
        ["<think>a", "Use <think>"].map(|content| prompt(&with_template(jinja), continued(content)).thinking);
    assert_eq!(thinking, [Thinking::Open, Thinking::Off]);
}

fn calling(ids: &[&str]) -> Value {
    let call = |id| json!({"id": id, "function": {"name": format!("f{id}"), "arguments": "{\"x\": 1}"}});
    json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(ids.iter().map(call))})
}

fn result(id: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": format!("r{id}")})
}

#[test]
fn results_are_paired_with_their_calls_by_id() {
    let each = |calls| {
        format!(
            "{{% for m in messages %}}{{% for c in {calls} %}}{{{{ c.function.name }}}}{{{{ c.function.arguments.key }}}} {{% endfor %}}{{{{ m.content }}}};{{% endfor %}}"
        )
    };
    let [several, single] = ["m.tool_calls", "(m.tool_calls or [])[:1]"].map(each);
    let reversed = json!({"messages": [calling(&["a", "b"]), result("b"), said("user", "u"), result("a")]});
    assert_eq!(shown(&several, reversed.clone()), "fa fb ;ra;rb;u;");
    assert_eq!(shown(&single, reversed), "fa ;ra;fb ;rb;u;");
    let missing = json!({"messages": [calling(&["a", "b", "c"]), result("b")]});
    assert_eq!(shown(&several, missing), "fa fb fc ;[This call gave no result.];rb;");
}

#[test]
fn a_template_that_takes_arguments_either_way_gets_a_map_unless_it_writes_json() {
    let either = |map: &str| {
        format!(
            "{{% for m in messages %}}{{% for c in m.tool_calls %}}{{% set a = c.function.arguments %}}\
             {{% if a is string %}}{{{{ a }}}}{{% else %}}{map}{{% endif %}}{{% endfor %}}{{% endfor %}}"
        )
    };
    let call = json!({"function": {"name": "f", "arguments": "{\"x\":1}"}});
    let body = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    assert_eq!(shown(&either("{% for k, v in a | items %}<p={{ k }}>{{ v }}{% endfor %}"), body.clone()), "<p=x>1");
    assert_eq!(shown(&either("{{ a | tojson }}"), body), "{\"x\":1}");
}

#[test]
fn a_history_that_a_template_raises_on_is_made_plainer() {
    let alternating = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
                       {{ raise_exception('roles must alternate') }}{% endif %}{{ m.role }}:{{ m.content }};{% endfor %}";
    for (messages, expected) in [
        (json!([said("user", "a"), said("user", "b")]), "user:a\n\nb;"),
        (json!([said("system", "s"), said("user", "a")]), "user:s\n\na;"),
        (json!([said("assistant", "a"), said("assistant", "b"), said("user", "c")]), "user:;assistant:a\n\nb;user:c;"),
    ] {
        assert_eq!(shown(alternating, json!({"messages": messages})), expected);
    }
    let strict_ids = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments.key }};{% endfor %}\
                      {% if m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}\
                      {{ m.tool_call_id }}={{ m.content }};{% endif %}{% endfor %}";
    let messages = json!([said("user", "u"), calling(&["a"]), result("a")]);
    assert_eq!(shown(strict_ids, json!({"messages": messages})), "call00000;call00000=ra;");
}
