//! Seeded damage to sound input. Nothing may panic or allocate much, and whatever is accepted must be safe to use.
//!
//! `TARE_DAMAGE_CASES` sets the cases for each test.

use std::alloc::System;
use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tare_formats::{Conversion, Mix, Role, Spec, Weights};
use tare_plan::{Audit, Budget, Parameters, Plan, Settings};
use tare_tests::{copy_of, fixtures};
use tare_text::{CallStream, Chat, ChatRequest, ReplyStream, Thinking, Tokenizer};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;
/// The allocator counts every thread, so cases take turns.
static TURN: Mutex<()> = Mutex::new(());
const MOST_BYTES: usize = 128 << 20;

/// Runs cases that each say whether their input was accepted.
fn fuzz(mut case: impl FnMut(&mut SmallRng) -> bool) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let cases = std::env::var("TARE_DAMAGE_CASES").map_or(1000, |cases| cases.parse().unwrap());
    let mut accepted = 0;
    for seed in 0..cases {
        let region = Region::new(ALLOCATOR);
        accepted += u64::from(case(&mut SmallRng::seed_from_u64(seed)));
        assert!(region.change().bytes_allocated < MOST_BYTES, "case {seed}: {:?}", region.change());
    }
    assert!(0 < accepted && accepted < cases, "{accepted} accepted: the damage is too light or too heavy to tell");
}

/// Does what the commands do with a model, short of running it.
fn runs(entry: &Path) -> bool {
    let Ok(spec) = Spec::open(entry) else { return false };
    drop((Audit::of(&spec), Parameters::count(&spec), spec.with_mix(Mix::ALL[7])));
    if let Ok(plan) = Plan::new(&spec, &Settings { threads: 2, ..Settings::default() }) {
        Budget::new(vec![plan], 1 << 30).max_context();
    }
    let Ok(model) = spec.runnable() else { return false };
    let weights = Weights::map(&spec).unwrap();
    for weight in &model.weights {
        if weight.role == Role::Lookup {
            let table = weights.table(weight).unwrap();
            table
                .read_row(weight.shape[0] - 1, &mut vec![0; 4 * table.columns()], &mut vec![0.0; table.columns()])
                .unwrap();
            continue;
        }
        let stored = weights.stored(weight, 0).unwrap().gathered().unwrap();
        stored.decode_row(stored.rows - 1, &mut vec![0.0; stored.columns]);
    }
    let Ok(Some(text)) = spec.text() else { return false };
    drop(Conversion::new(&spec, Mix::ALL[7], Tokenizer::export(text.clone(), spec.vocab()).ok().as_ref()));
    let Ok(tokenizer) = Tokenizer::new(text) else { return false };
    tokenizer.chat_prompt(&Chat::user("Héllo 12")).map(|prompt| tokenizer.decode(&prompt.tokens)).is_ok()
}

fn damage_header(model: &str, name: &str, change: impl Fn(&mut [u8], &mut SmallRng)) {
    let copy = copy_of(model);
    let target = copy.path().join(name);
    let sound = fs::read(&target).unwrap()[..Spec::open(&target).unwrap().files[0].header_bytes as usize].to_vec();
    let mut file = fs::File::options().write(true).open(&target).unwrap();
    fuzz(|random| {
        let mut bytes = sound.clone();
        (0..random.random_range(1..4)).for_each(|_| change(&mut bytes, random));
        file.rewind().and_then(|()| file.write_all(&bytes)).unwrap();
        runs(&target)
    });
}

/// Replaces or drops one value, at any depth.
fn spoil(value: &mut Value, random: &mut SmallRng) {
    let deeper = random.random_ratio(7, 8);
    let (at, dropped) = (random.random::<u32>() as usize, random.random_ratio(1, 8));
    match value {
        Value::Object(pairs) if deeper && !pairs.is_empty() => {
            let key = pairs.keys().nth(at % pairs.len()).unwrap().clone();
            if dropped { drop(pairs.remove(&key)) } else { spoil(&mut pairs[&key], random) }
        }
        Value::Array(items) if deeper && !items.is_empty() => {
            let at = at % items.len();
            if dropped { drop(items.remove(at)) } else { spoil(&mut items[at], random) }
        }
        Value::Number(_) if deeper => *value = json!((1u64 << (at % 64)) - u64::from(random.random::<bool>())),
        _ => {
            let odd = json!([null, true, 0, -1, 0.5, 1e300, u64::MAX, "", "a b", "../x", "\u{1b}é", [], [0, 1], {}]);
            *value = odd.as_array().unwrap().choose(random).unwrap().clone();
        }
    }
}

fn spoiled(sound: &Value, random: &mut SmallRng) -> String {
    let mut value = sound.clone();
    (0..random.random_range(1..4)).for_each(|_| spoil(&mut value, random));
    value.to_string()
}

fn damage_json(files: &[(&str, &str)]) {
    let copies: Vec<_> = files.iter().map(|&(model, name)| (copy_of(model), name)).collect();
    fuzz(|random| {
        let (copy, name) = copies.choose(random).unwrap();
        let (path, sound) = (copy.path().join(name), fs::read(copy.path().join(name)).unwrap());
        let mut file = fs::File::options().write(true).open(path).unwrap();
        let mut put = |bytes: &[u8]| {
            file.rewind().and_then(|()| file.write_all(bytes)).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
        };
        put(spoiled(&serde_json::from_slice(&sound).unwrap(), random).as_bytes());
        let accepted = runs(copy.path());
        put(&sound);
        accepted
    });
}

#[test]
fn a_damaged_gguf_header() {
    let change = |bytes: &mut [u8], random: &mut SmallRng| {
        let (at, any) = (random.random_range(0..bytes.len() - 8), random.random());
        let word: u64 = *[0, 1, 0x80, 1 << 24, 1 << 32, 1 << 63, u64::MAX, any].choose(random).unwrap();
        let width = *[1, 1, 4, 8].choose(random).unwrap();
        bytes[at..at + width].copy_from_slice(&word.to_le_bytes()[..width]);
    };
    ["moe-tied", "flash-next"].into_iter().for_each(|model| damage_header(model, "model.gguf", change));
}

#[test]
fn a_damaged_safetensors_header() {
    let change = |bytes: &mut [u8], random: &mut SmallRng| {
        let digits: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
        bytes[*digits.choose(random).unwrap()] = *b"0123456789-e.".choose(random).unwrap();
    };
    ["fp8", "gpt-oss"].into_iter().for_each(|model| damage_header(model, "model.safetensors", change));
}

#[test]
fn a_damaged_config_or_index() {
    let configs = ["moe", "yarn", "llama", "fp8", "qwen4-moe", "gpt-oss"].map(|model| (model, "config.json"));
    damage_json(&[&configs[..], &[("moe-step", "model.safetensors.index.json")]].concat());
}

#[test]
fn a_config_that_claims_many_experts_is_planned_without_visiting_each() {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let copy = copy_of("moe");
    let path = copy.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    (config["num_hidden_layers"], config["num_experts"]) = (64.into(), 8192.into());
    fs::write(&path, config.to_string()).unwrap();
    for entry in [copy.path(), &path] {
        let region = Region::new(ALLOCATOR);
        Plan::new(&Spec::open(entry).unwrap(), &Settings::default()).unwrap();
        assert!(region.change().allocations < 64 * 8192, "{:?}", region.change());
    }
}

#[test]
fn a_damaged_tokenizer() {
    damage_json(&["tokenizer.json", "tokenizer_config.json", "generation_config.json"].map(|name| ("dense", name)));
}

#[test]
fn a_damaged_config_of_any_family() {
    let families: Value = serde_json::from_slice(&fs::read(fixtures().join("counts.json")).unwrap()).unwrap();
    let configs: Vec<&Value> = families.as_array().unwrap().iter().map(|family| &family["config"]).collect();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    fuzz(|random| {
        let config = spoiled(configs.choose(random).unwrap(), random);
        file.rewind().and_then(|()| file.write_all(config.as_bytes())).unwrap();
        file.as_file().set_len(config.len() as u64).unwrap();
        let Ok(spec) = Spec::open(file.path()) else { return false };
        drop((Audit::of(&spec), Parameters::count(&spec), spec.check_runs(), spec.with_mix(Mix::ALL[7])));
        let plan = Plan::new(&spec, &Settings { threads: 2, ..Settings::default() });
        plan.map(|plan| Budget::new(vec![plan], 1 << 30).max_context()).is_ok()
    });
}

#[test]
fn a_damaged_chat_request() {
    let call = json!({"type": "function", "function": {"name": "add", "arguments": "{\"a\": 1}"}});
    let request = json!({
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Add"}]},
            {"role": "assistant", "content": null, "reasoning": "One.", "tool_calls": [call]},
            {"role": "tool", "content": "1"},
            {"role": "assistant", "content": "It is"},
        ],
        "tools": [call],
        "chat_template_kwargs": {"enable_thinking": false},
        "reasoning": {"effort": "low"},
        "continue_final_message": true,
        "documents": [],
    });
    let tokenizer = {
        let _turn = TURN.lock();
        Tokenizer::load(&Spec::open(fixtures().join("dense")).unwrap()).unwrap()
    };
    fuzz(|random| {
        let Ok(mut body) = serde_json::from_str(&spoiled(&request, random)) else { return false };
        let Ok(request) = ChatRequest::take_from(&mut body) else { return false };
        let Ok(rendered) = tokenizer.template().unwrap().render_request(request) else { return false };
        tokenizer.rendered_prompt(&rendered).is_ok()
    });
}

#[test]
fn a_reply_of_any_pieces() {
    let pieces = b"<think>|</think>|<tool_call>\n{\"name\": \"a\", \"arguments\": {|</tool_call>|<|{|}|[|\"|\\|\n| |E|ND|\xf0\x9f|\xa6\x80";
    let pieces: Vec<&[u8]> = pieces.split(|&byte| byte == b'|').collect();
    fuzz(|random| {
        let thinking = Thinking::after(["", "<think>\n"].choose(random).unwrap());
        let (mut reply, mut calls) = (ReplyStream::new(thinking, &["END".into()]), CallStream::new(random.random()));
        for _ in 0..random.random_range(1..30) {
            calls.push(&reply.push(pieces.choose(random).unwrap()).content, false);
        }
        calls.push(&reply.finish().content, true);
        calls.calls() > 0
    });
}
