//! No request takes the server and its helper past the plan, by the operating system's count.
//!
//! `TARE_DAMAGE_CASES` sets the random schemas, of which there is one for every ten cases.
#![cfg(target_os = "linux")]

use std::fs;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tare_tests::copy_of;

use crate::server::{CHAT, Server, TEXT, chat, format, unthinking, with};

fn status_bytes(process: &str, key: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    1024 * status.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse().ok()).unwrap_or(0)
}

/// Runs `work`, and holds the server's peak and the highest that was seen of its helpers' against the plan.
#[track_caller]
fn within_the_plan(server: &Server, work: impl FnOnce() + Send) {
    let mut helper_bytes = 0;
    std::thread::scope(|scope| {
        let working = scope.spawn(work);
        while !working.is_finished() {
            for thread in fs::read_dir(format!("/proc/{}/task", server.id())).unwrap().flatten() {
                let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
                let is_helper =
                    |id: &&str| fs::read_to_string(format!("/proc/{id}/cmdline")).is_ok_and(|it| it.contains("helper"));
                // Its code is the server's own pages.
                let own = |id| status_bytes(id, "VmHWM:").saturating_sub(status_bytes(id, "RssFile:"));
                helper_bytes = children.split_whitespace().filter(is_helper).map(own).fold(helper_bytes, u64::max);
            }
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    let plan = server.get("/v1/memory").json()["plan"].take();
    let peak = status_bytes(&server.id().to_string(), "VmHWM:") + helper_bytes;
    assert!(peak <= plan["total_bytes"].as_u64().unwrap(), "{peak} of {plan}");
    assert!(helper_bytes <= plan["server"]["helper_bytes"].as_u64().unwrap(), "{helper_bytes} of {plan}");
}

fn words(count: usize) -> Vec<String> {
    (0..count).map(|at| format!("w{at}")).collect()
}

fn properties(count: usize, schema: Value) -> Value {
    words(count).into_iter().map(|name| (name, schema.clone())).collect()
}

/// Compiling it makes 512 copies of a long list.
fn multiplying() -> Value {
    let either = |at: usize| json!({"anyOf": [{"required": [format!("a{at}")]}, {"required": [format!("b{at}")]}]});
    json!({"type": "object", "allOf": (0..9).map(either).collect::<Value>(), "properties": {"p": {"enum": words(12_000)}}})
}

#[test]
fn a_costly_schema_is_refused_inside_the_plan_and_its_memory_goes_back() {
    let server = Server::start(&["dense", "--slots", "1"]);
    server.ask(CHAT, &unthinking(format(json!({"const": 1}))));
    let resident = |memory: &Value| memory["ledger"]["rss_bytes"].as_u64().unwrap();
    let before = resident(&server.get("/v1/memory").json());
    within_the_plan(&server, || {
        let tool = |strict| json!([{"type": "function", "function": {"name": "f", "parameters": multiplying(), "strict": strict}}]);
        let forced = |strict| json!({"tools": tool(strict), "tool_choice": "required"});
        for more in [format(multiplying()), forced(true), forced(false)] {
            let error = server.post(CHAT, &chat(more)).error(400);
            assert!(error["message"].as_str().unwrap().contains("than the limit"), "{error}");
        }
        let letters = json!({"type": "string", "pattern": "\\p{L}".repeat(15_000)});
        assert!([200, 400].contains(&server.post(CHAT, &unthinking(format(letters))).status));
        server.ask(CHAT, &unthinking(format(json!({"enum": words(12_000)}))));
    });
    server.await_memory(|memory| resident(memory) < before + 4_000_000);
}

#[test]
fn the_stated_limit_on_properties_is_the_real_one() {
    let server = Server::start(&["dense"]);
    let object = |count, required: Vec<String>| {
        let properties = properties(count, json!({"type": "boolean"}));
        unthinking(format(
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false}),
        ))
    };
    within_the_plan(&server, || {
        for request in [object(510, Vec::new()), object(1000, Vec::new()), object(1000, words(1000))] {
            for seed in 0..3 {
                server.ask(CHAT, &with(&request, json!({"seed": seed, "temperature": 2, "top_k": 0})));
            }
        }
    });
    let error = server.post(CHAT, &object(1001, Vec::new())).error(400);
    assert!(
        error["message"].as_str().unwrap().contains("1001 properties to enforce, and the limit is 1000"),
        "{error}"
    );
}

#[test]
fn hundreds_of_strict_tools_are_enforced_inside_the_plan() {
    let parameters = json!({"type": "object", "properties": properties(8, json!({"type": "string", "maxLength": 2})), "required": words(8)});
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": parameters, "strict": true}});
    let request = json!({
        "tools": Value::from_iter(words(259).into_iter().map(tool)),
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "max_tokens": 1000,
    });
    for tags in ["<tool_call>", "<tool_call><function="] {
        let model = copy_of("dense");
        let template = format!("{{# tools {tags} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}");
        fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        let server = Server::start(&[model.path().to_str().unwrap(), "--slots", "1"]);
        within_the_plan(&server, || {
            let reply = server.ask(CHAT, &chat(request.clone()));
            let arguments = reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].as_str();
            let arguments: Value = serde_json::from_str(arguments.unwrap_or_else(|| panic!("{reply}"))).unwrap();
            assert_eq!(Vec::from_iter(arguments.as_object().unwrap().keys().cloned()), words(8));
        });
    }
}

#[test]
fn the_most_json_values_are_read_inside_the_plan() {
    let server = Server::start(&["dense", "-c", "256k", "--slots", "1"]);
    let with_messages = |count| json!({"messages": vec![json!({"role": "user", "content": "a"}); count]});
    within_the_plan(&server, || {
        // A message is three values, and the limit is one for each token of context.
        let within = server.post(CHAT, &with_messages(87_000)).error(400);
        assert!(!within["message"].as_str().unwrap().contains("JSON values"), "{within}");
        let past = server.post(CHAT, &with_messages(88_000)).error(400);
        assert!(past["message"].as_str().unwrap().contains("262144"), "{past}");
    });
}

#[test]
fn a_vast_prompt_is_refused_before_it_is_tokenized_whole() {
    let server = Server::start(&["dense", "-c", "4096"]);
    let text = "one value ".repeat(100_000);
    within_the_plan(&server, || {
        let in_chat = json!({"messages": [{"role": "user", "content": text}]});
        for (path, request) in [(TEXT, json!({"prompt": text})), (CHAT, in_chat)] {
            let error = server.post(path, &request).error(400);
            let words: Vec<_> = error["message"].as_str().unwrap().split(' ').collect();
            assert!(words[4].parse::<usize>().unwrap() < 20_000 && words.ends_with(&["not", "counted"]), "{error}");
        }
        server.post(TEXT, &json!({"prompt": vec![1; 500_000]})).error(400);
    });
}

#[test]
fn a_template_that_takes_all_the_memory_fails_only_its_request() {
    let model = tare_tests::copy_of("scripted");
    let grow =
        "{% set n = namespace(s='ab') %}{% for i in range(messages[0].content | int) %}{% set n.s = n.s ~ n.s %}";
    fs::write(model.path().join("chat_template.jinja"), format!("{grow}{{% endfor %}}E")).unwrap();
    let server = Server::start(&[model.path().to_str().unwrap(), "--slots", "1"]);
    let doubled = |times: &str| chat(json!({"messages": [{"role": "user", "content": times}]}));
    within_the_plan(&server, || {
        assert!(server.post(CHAT, &doubled("60")).error(400)["message"].as_str().unwrap().contains("memory"));
        assert_eq!(server.ask(CHAT, &doubled("1"))["choices"][0]["message"]["content"], "ND!");
    });
}

/// Made of the keywords whose cost grows fastest, at sizes from ordinary to absurd.
fn random_schema(random: &mut SmallRng, depth: usize) -> Value {
    let size = *[1, 2, 3, 9, 40, 400, 5000].choose(random).unwrap();
    let several =
        |random: &mut SmallRng| (0..size.min(9)).map(|_| random_schema(random, depth - 1)).collect::<Vec<_>>();
    match random.random_range(0..if depth == 0 { 7 } else { 14 }) {
        0 => json!({"enum": words(size)}),
        1 => json!({"type": "string", "minLength": size / 2, "maxLength": size * size}),
        2 => {
            let piece =
                *["\\p{L}", "(a|b)*a(a|b){24}", "\\w{1,40}", "(x+y?)*", "[^a]{999}", ".*\\d"].choose(random).unwrap();
            json!({"type": "string", "pattern": piece.repeat(size)})
        }
        3 => json!({"type": "number", "minimum": -1e15, "maximum": size, "multipleOf": size as f64 / 100.0}),
        4 => {
            json!({"type": "object", "properties": properties(size.min(400), json!({})), "minProperties": 1, "additionalProperties": false})
        }
        5 => json!({"anyOf": [{"required": ["a"]}, {"required": [format!("b{}", random.random::<u8>())]}]}),
        6 => json!({"$ref": "#"}),
        7 | 8 => json!({"allOf": several(random)}),
        9 => json!({"anyOf": several(random)}),
        10 => {
            json!({"type": "array", "items": random_schema(random, depth - 1), "minItems": size, "maxItems": size * size})
        }
        11 => json!({"type": "array", "prefixItems": several(random)}),
        12 => json!({"type": "object", "patternProperties": {"^a.*b": random_schema(random, depth - 1)}}),
        _ => {
            json!({"type": "object", "properties": words(9).into_iter().zip(several(random)).collect::<Value>(), "required": ["w0"]})
        }
    }
}

#[test]
fn random_schemas_are_enforced_or_refused_inside_the_plan() {
    let server = Server::start(&["dense", "--slots", "1", "--queue", "0", "-c", "512"]);
    let cases = std::env::var("TARE_DAMAGE_CASES").map_or(1000, |cases| cases.parse().unwrap()) / 10;
    let mut statuses = Vec::new();
    within_the_plan(&server, || {
        for seed in 0..cases {
            let schema = random_schema(&mut SmallRng::seed_from_u64(seed), 2);
            let request = with(&unthinking(format(schema)), json!({"seed": seed, "temperature": 2, "max_tokens": 100}));
            statuses.push(server.post(CHAT, &request).status);
        }
    });
    assert!(statuses.iter().all(|status| [200, 400].contains(status)), "{statuses:?}");
    assert!(statuses.contains(&200) && statuses.contains(&400), "too light or too heavy to tell: {statuses:?}");
}

#[test]
fn the_largest_text_is_tokenized_or_refused_inside_the_plan() {
    let server = Server::start(&["dense", "--slots", "1"]);
    let refusal = server.post("/tokenize", &json!({"content": "a".repeat(20_000_000)})).error(413);
    let most: usize = refusal["message"].as_str().unwrap().split(' ').find_map(|word| word.parse().ok()).unwrap();
    within_the_plan(&server, || {
        // Each byte is a token.
        let request = |bytes: usize| json!({"content": "🦀".repeat(bytes / 4)});
        assert_eq!(server.ask("/tokenize", &request(most / 2))["count"], most / 8 * 4);
        assert_eq!(server.post("/tokenize", &request(most - 100)).error(400)["param"], "content");
        server.ask("/tokenize", &with(&request(most / 4), json!({"with_pieces": true})));
    });
}

#[test]
fn the_costliest_markdown_is_parsed_or_refused_inside_the_plan() {
    let server = Server::start(&["dense", "--slots", "1", "--queue", "0", "-c", "64"]);
    // A row with one cell is filled out to the width of the head.
    let wide = format!("{}\n{}\n", "|a".repeat(8000), "|-".repeat(8000)) + &"a\n".repeat(16_000);
    // Each use repeats the whole address.
    let links = format!("[a]: {}\n\n", "b".repeat(30_000)) + &"[a] ".repeat(8000);
    within_the_plan(&server, || {
        for text in [wide, links, ">".repeat(65_536), "*a* ".repeat(16_384), "- ".repeat(32_768), "[".repeat(65_536)] {
            let answer = server.post("/markdown", &json!({"text": text}));
            assert!([200, 400].contains(&answer.status), "{}", answer.text);
        }
    });
}
