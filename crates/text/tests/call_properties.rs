//! Seeded properties of calls in every format, streamed in random pieces. serde_json is the oracle for their arguments.

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};
use tare_text::harmony::MARKERS;
use tare_text::{CallStream, Flow, Piece, ReplyStream, Thinking, ToolTypes};

const CASES: u64 = 600;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Json,
    Xml,
    Harmony,
}

const TYPES: [(&str, &str); 7] = [
    ("path", "string"),
    ("content", "string"),
    ("count", "integer"),
    ("share", "number"),
    ("flag", "boolean"),
    ("list", "array"),
    ("options", "object"),
];

fn tools() -> Arc<ToolTypes> {
    let properties: Value = TYPES.iter().map(|&(key, kind)| (key, json!({"type": kind}))).collect();
    let mut tools = ToolTypes::default();
    tools.add("write", &json!({"properties": properties}));
    Arc::new(tools)
}

#[rustfmt::skip]
const WORDS: [&str; 34] = [
    "a", " word ", "é🦀", "\n", "\n\n", "\r\n", "\t", "\"", "'", "\\", "\\n", "{", "}", "[", "]", ",", ":", "<", ">", "`", "\n```\n",
    "7", "null", "<think>", "</think>", "<|im_start|>", "<|end|>", "<|message|>", "\u{1}", "\", \"path\": \"x", "\"}}",
    "<a href=\"x\">", "</b>", "    ",
];

/// XML escapes nothing, so a few values read exactly as other calls do. A tag with a word on each side is in none of them.
const TAGS: [&str; 7] = [
    "<tool_call>",
    "</tool_call>",
    "<function=write>",
    "</function>",
    "<parameter=path>",
    "<parameter=other>",
    "</parameter>",
];

fn text(random: &mut SmallRng, depth: usize) -> String {
    let part = |random: &mut SmallRng| match random.random_range(0..12) {
        0 => format!("see {} here", TAGS.choose(random).unwrap()),
        1 if depth > 0 => {
            let example = json!({"path": "example", "content": WORDS.choose(random).unwrap()});
            format!("\n{}\n", written(*[Format::Json, Format::Xml].choose(random).unwrap(), &example))
        }
        _ => WORDS.choose(random).unwrap().to_string(),
    };
    (0..random.random_range(0..7)).map(|_| part(random)).collect()
}

fn arguments(random: &mut SmallRng) -> Value {
    let mut keys = TYPES.to_vec();
    keys.shuffle(random);
    keys.truncate(random.random_range(0..5));
    let value = |random: &mut SmallRng, kind| match kind {
        "string" => text(random, 1).into(),
        "integer" => random.random::<i64>().into(),
        "number" => (random.random::<f64>() * 1e9).into(),
        "boolean" => random.random::<bool>().into(),
        "array" => json!([text(random, 0), [], {"a": null}]),
        _ => json!({text(random, 0): text(random, 0)}),
    };
    keys.into_iter().map(|(key, kind)| (key, value(random, kind))).collect()
}

/// A call as the models' templates write it. In Harmony, `§` stands before and after each marker.
fn written(format: Format, arguments: &Value) -> String {
    match format {
        Format::Json => format!("<tool_call>\n{{\"name\": \"write\", \"arguments\": {arguments}}}\n</tool_call>"),
        Format::Xml => {
            let each = arguments.as_object().unwrap().iter().map(|(key, value)| {
                let value = value.as_str().map_or(value.to_string(), String::from);
                format!("<parameter={key}>\n{value}\n</parameter>\n")
            });
            format!("<tool_call>\n<function=write>\n{}</function>\n</tool_call>", String::from_iter(each))
        }
        Format::Harmony => {
            let arguments = MARKERS.iter().fold(arguments.to_string(), |json, it| json.replace(it, &format!("§{it}§")));
            format!("§<|channel|>§commentary to=functions.write §<|constrain|>§json§<|message|>§{arguments}§<|end|>§")
        }
    }
}

#[derive(Debug, Default, PartialEq)]
struct Found {
    reasoning: String,
    text: String,
    calls: Vec<(String, String)>,
    has_only_whole_calls: bool,
}

impl Found {
    fn add(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            match piece {
                Piece::Text(text) => self.text += &text,
                Piece::Call(name) => self.calls.push((name, String::new())),
                Piece::Arguments(json) => self.calls.last_mut().unwrap().1 += &json,
            }
        }
    }

    fn arguments(&self) -> Vec<Value> {
        self.calls.iter().map(|(_, json)| serde_json::from_str(json).unwrap_or_else(|_| json.as_str().into())).collect()
    }
}

/// Reads a reply as the server does, in pieces of up to `most_bytes`.
fn read_in(
    format: Format,
    thinking: Thinking,
    reply: &str,
    is_streamed: bool,
    most_bytes: usize,
    random: &mut SmallRng,
) -> Found {
    let mut stream = ReplyStream::new(thinking, &[]);
    let mut calls = CallStream::xml(false, tools());
    if format == Format::Harmony {
        stream = ReplyStream::new(Thinking::Possible, &[]);
        stream.read_harmony(true);
        calls = CallStream::apart(false, tools());
    } else {
        stream.expect_think_tokens();
    }
    if !is_streamed {
        calls.hold_until_whole();
    }
    let mut found = Found::default();
    let mut follow = |stream: &mut ReplyStream, delta: tare_text::Delta, flow| {
        let is_closed = stream.thinking() != Thinking::Open;
        found.reasoning += &calls.push_thinking(&delta.reasoning, if is_closed { Flow::Cut } else { flow });
        found.add(calls.push_calls(stream.take_calls()));
        found.add(calls.push_content(&delta.content, flow));
    };
    for (index, part) in reply.split('§').enumerate() {
        let mut rest = part.as_bytes();
        while !rest.is_empty() {
            let delta = if index % 2 == 1 {
                rest = &[];
                stream.push_added(part, true)
            } else {
                stream.push(rest.split_off(..random.random_range(1..=most_bytes).min(rest.len())).unwrap())
            };
            follow(&mut stream, delta, Flow::Open);
        }
    }
    let delta = stream.finish();
    follow(&mut stream, delta, Flow::Ended);
    Found { has_only_whole_calls: calls.has_only_whole_calls(), ..found }
}

/// The same outcome in pieces of any size.
#[track_caller]
fn read(format: Format, thinking: Thinking, reply: &str, is_streamed: bool, random: &mut SmallRng) -> Found {
    let [bytes, tokens, whole] =
        [1, 9, 1 << 20].map(|most| read_in(format, thinking, reply, is_streamed, most, random));
    assert_eq!(bytes, tokens, "{reply:?}");
    assert_eq!(bytes, whole, "{reply:?}");
    whole
}

fn each_case(formats: &[Format], check: impl Fn(Format, &mut SmallRng)) {
    for seed in 0..CASES {
        check(formats[seed as usize % formats.len()], &mut SmallRng::seed_from_u64(seed));
    }
}

#[test]
fn any_value_written_as_a_call_comes_back_the_same() {
    each_case(&[Format::Json, Format::Xml, Format::Xml, Format::Harmony], |format, random| {
        let calls: Vec<Value> = (0..random.random_range(1..3)).map(|_| arguments(random)).collect();
        let leads =
            ["", "I will write it.\n\n", "Here:\n```sh\nls\n```\n", "Never closed:\n```\nls\n", "A stray ` tick.\n"];
        let lead = if format == Format::Harmony { "" } else { leads.choose(random).unwrap() };
        let spelled = Vec::from_iter(calls.iter().map(|call| written(format, call)));
        let reply = format!("{lead}{}", spelled.join("\n"));
        let found = read(format, Thinking::Off, &reply, random.random(), random);
        assert_eq!(found.arguments(), calls, "{reply}");
        assert_eq!((found.text.as_str(), found.has_only_whole_calls), (lead.trim_end(), true), "{reply}");
    });
}

#[test]
fn any_quoted_call_comes_back_as_the_same_text() {
    each_case(&[Format::Json, Format::Xml], |format, random| {
        let call = written(format, &arguments(random));
        let one_line = written(format, &json!({"path": "a", "count": 1})).replace('\n', "");
        let quotations = [
            format!("For example:\n```xml\n{call}\n```"),
            format!("```\n{call}\n{call}\n```\nThat is all."),
            format!("1. Write:\n   ~~~~\n{call}\n   ~~~~\n2. Wait."),
            format!("````md\n```\nls\n```\n{call}\n````"),
            format!("```markdown\n```sh\nls\n```\n{call}\n```"),
            format!("Like this: ```\n{call}```"),
            format!("Write `{call}` to call it."),
            format!("Write \"{call}\" to call it."),
            format!("<pre>\n{call}\n</pre>"),
            format!("It would be\n\n    {}\n", one_line),
            format!("> {one_line}\n"),
            format!("- {call}"),
            format!("A call such as {one_line} would write it."),
            format!("{one_line} is a call."),
            "Use `<function=write>`, then <parameter=path> and </function>.".into(),
        ];
        let quoted = quotations.choose(random).unwrap();
        let found = read(format, Thinking::Off, quoted, random.random(), random);
        assert_eq!((&found.text, found.calls.len()), (quoted, 0));

        let real = json!({"path": "real"});
        let reply = format!("{quoted}\n\n{}", written(format, &real));
        let found = read(format, Thinking::Off, &reply, random.random(), random);
        assert_eq!((found.text.as_str(), found.arguments()), (quoted.trim_end(), vec![real]), "{reply}");
    });
}

#[test]
fn a_call_in_thinking_is_one_only_if_the_reply_ends_with_it() {
    each_case(&[Format::Json, Format::Xml], |format, random| {
        let arguments = arguments(random);
        let call = written(format, &arguments);
        let thought = format!("Maybe\n{call}\nor not.");
        let found = read(format, Thinking::Open, &format!("{thought}\n{call}\n§</think>§\n\nNo."), true, random);
        assert_eq!((found.reasoning, &*found.text, found.calls.len()), (format!("{thought}\n{call}"), "No.", 0));

        let found = read(format, Thinking::Open, &format!("I will.\n{call}"), true, random);
        assert_eq!((found.reasoning.as_str(), found.arguments()), ("I will.", vec![arguments]), "{call}");
    });
}

/// Calls with parts cut out or put in, among other text. Each numbered word has to come out somewhere.
#[test]
fn no_text_is_dropped_and_a_whole_call_always_parses() {
    each_case(&[Format::Json, Format::Xml, Format::Harmony], |format, random| {
        let call = written(
            format,
            &json!({"path": "KEPT0", "list": ["KEPT1"], "content": format!("{}KEPT2", text(random, 1))}),
        );
        let mut parts: Vec<String> = call.split_inclusive(['\n', '"', ' ', '>']).map(String::from).collect();
        if format == Format::Harmony {
            parts = call
                .split('§')
                .enumerate()
                .map(|(at, it)| if at % 2 == 1 { format!("§{it}§") } else { it.into() })
                .collect();
        }
        for word in 3..random.random_range(3..7) {
            let at = random.random_range(0..parts.len());
            match random.random_range(0..4) {
                0 => _ = parts.remove(at),
                1 => parts.truncate(at + 1),
                2 => parts.insert(at, text(random, 1)),
                _ => parts.insert(at, format!(" so KEPT{word} ")),
            }
            parts.push(String::new());
        }
        let reply = parts.concat();
        let found = read(format, Thinking::Off, &reply, random.random(), random);
        let all = format!("{found:?}");
        for word in (0..7).map(|word| format!("KEPT{word}")).filter(|word| reply.contains(word)) {
            assert!(all.contains(&word), "{word} of {reply:?} is not in {all}");
        }
        if found.has_only_whole_calls {
            let parses = |(_, json): &(String, String)| serde_json::from_str::<Map<_, _>>(json).is_ok();
            assert!(found.calls.iter().all(parses), "{reply:?} gives {all}");
        }
    });
}
