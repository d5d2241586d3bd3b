//! Models that take turns under a bound that holds two of them.

use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tare_benches::{Ratio, median};

use crate::client::{CHAT, Server, TEXT, TOPICS, greedy, in_parallel, tare};

const REQUESTS: usize = 2000;
const CLIENTS: usize = 8;
const SIZE: [&str; 4] = ["--ctx", "2048", "--slots", "2"];
const LEFT_BYTES: f64 = 20e6;
const SWAP_TURNS: usize = 12;

/// A greedy request in one of the APIs, and where its answer is.
struct Case {
    path: &'static str,
    request: Value,
    pointer: &'static str,
}

impl Case {
    fn answer(&self, server: &Server) -> Result<Value> {
        let answer: Value = serde_json::from_str(&server.answer(self.path, &self.request)?)?;
        answer.pointer(self.pointer).cloned().with_context(|| format!("no {} in {answer}", self.pointer))
    }
}

fn cases(model: &str) -> Vec<Case> {
    let of_topic = |topic: &&str| {
        let question = format!("What is {topic} known for?");
        let messages = json!([{"role": "user", "content": question}]);
        let with = |path, pointer, mut request: Value| {
            request["model"] = model.into();
            request["temperature"] = 0.into();
            request["max_tokens"] = 3.into();
            request["stream"] = false.into();
            Case { path, request, pointer }
        };
        [
            with(TEXT, "/choices", json!({"prompt": question, "logprobs": 1})),
            with(CHAT, "/choices", json!({"messages": messages, "logprobs": true})),
            with("/v1/messages", "/content", json!({"messages": messages})),
            with("/api/chat", "/message", json!({"messages": messages})),
        ]
    };
    TOPICS[..3].iter().flat_map(of_topic).collect()
}

fn unload(server: &Server, model: &str) -> Result<()> {
    server.answer("/api/generate", &json!({"model": model, "keep_alive": 0})).map(drop)
}

pub fn run(folder: &str) -> Result<()> {
    let mut models = Vec::new();
    for entry in Path::new(folder).read_dir()? {
        models.extend(entry?.file_name().into_string().ok().filter(|name| name.ends_with(".gguf")));
    }
    models.sort();
    ensure!(models.len() > 2, "{folder} needs three GGUFs or more");
    let start = |flags: &[&str]| Server::start(&[&["--models", folder], &SIZE[..], flags].concat());

    let mut lone = Vec::new();
    let mut plans = Vec::new();
    let mut without_model = 0.0;
    for model in &models {
        let server = start(&[])?;
        without_model = server.figure("/plan/total_bytes")?;
        for case in cases(model) {
            lone.push((case.answer(&server)?, case));
        }
        plans.push(server.figure("/plan/total_bytes")? - without_model);
    }
    plans.sort_by(|a, b| b.total_cmp(a));
    let bound = without_model + plans[0] + plans[1];
    let server = start(&["--memory", &bound.to_string()])?;
    mix(&server, &models, &lone, bound)?;
    drop(server);
    let room_for_one = start(&["--memory", &(without_model + plans[0]).to_string()])?;
    time_swaps(&room_for_one, folder, &models)
}

fn mix(server: &Server, models: &[String], lone: &[(Value, Case)], bound: f64) -> Result<()> {
    let at_start = server.figure("/ledger/rss_bytes")?;
    let started = Instant::now();
    let sent = AtomicUsize::new(0);
    let most_loaded = AtomicUsize::new(0);
    in_parallel(CLIENTS, |_| {
        while let number @ ..REQUESTS = sent.fetch_add(1, Ordering::Relaxed) {
            let (expected, case) = &lone[(number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) % lone.len()];
            ensure!(case.answer(server)? == *expected, "{} differs from its lone answer", case.request);
            let memory: Value = serde_json::from_str(&server.get("/v1/memory")?)?;
            most_loaded.fetch_max(memory["models"].as_array().map_or(0, Vec::len), Ordering::Relaxed);
        }
        Ok(())
    })?;
    let seconds = started.elapsed().as_secs_f64();
    models.iter().try_for_each(|model| unload(server, model))?;
    std::thread::sleep(Duration::from_secs(1));
    let peak = server.figure("/ledger/peak_rss_bytes")?;
    let left = server.figure("/ledger/rss_bytes")? - at_start;
    println!("{REQUESTS} requests to {} models in {seconds:.0} s, each with its lone answer", models.len());
    println!("up to {} loaded; a peak of {:.0} MB within {:.0}", most_loaded.into_inner(), peak / 1e6, bound / 1e6);
    println!("after the last unload, {:.1} MB over the {:.1} at the start", left / 1e6, at_start / 1e6);
    ensure!(peak <= bound, "the peak is over the bound");
    ensure!(left <= LEFT_BYTES, "over 20 MB is left");
    Ok(())
}

/// From the request to its one token, with another model to unload first.
fn time_swaps(server: &Server, folder: &str, models: &[String]) -> Result<()> {
    let seconds = |work: &dyn Fn() -> Result<()>| {
        let started = Instant::now();
        work().map(|()| started.elapsed().as_secs_f64())
    };
    let mut pairs = Vec::new();
    for model in models.iter().cycle().take(SWAP_TURNS + 1) {
        let mut request = greedy(TOPICS[0], 1);
        request["model"] = model.as_str().into();
        let swap = seconds(&|| server.text(&request).map(drop))?;
        // An idle server packs, which would slow the command down.
        while server.figure("/models/0/ledger/packed_bytes")? < server.figure("/models/0/plan/packed_bytes")? {
            std::thread::sleep(Duration::from_millis(50));
        }
        let run = seconds(&|| {
            let mut command = tare("run")?;
            command.arg(Path::new(folder).join(model)).args([TOPICS[0], "--raw", "-n", "1", "--ctx", "2048"]);
            let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status()?;
            ensure!(status.success(), "`tare run` failed");
            Ok(())
        })?;
        pairs.push([swap, run]);
    }
    // The first had nothing to unload.
    let pairs = &pairs[1..];
    let [swap, run] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side]).collect()));
    let Ratio { estimate, low, high } = Ratio::of(pairs);
    println!("a swap takes {swap:.3} s and `tare run` {run:.3} s: {estimate:.2} times as long ({low:.2} to {high:.2})");
    ensure!(estimate <= 1.2, "a swap takes over 20% longer than `tare run`");
    Ok(())
}
