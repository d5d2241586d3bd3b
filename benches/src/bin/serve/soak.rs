//! Mixed requests in every dialect, from more clients than there are slots, in a pool that is too small for them.

use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::client::{CHAT, Server, TEXT, TOPICS, greedy, in_parallel};

const REQUESTS: usize = 10_000;
const CLIENTS: usize = 8;
const POOL_TOKENS: &str = "512";

/// A greedy request, and where its answer is.
struct Case {
    path: &'static str,
    request: Value,
    pointer: &'static str,
}

/// For each topic, one request of each sort. The topics share three system prompts, each of more than a page.
fn cases() -> Vec<Case> {
    let of_topic = |(index, topic): (usize, &&str)| {
        let system = format!("Rule {}. {}", index % 3, "Answer in a few plain words. ".repeat(9));
        let question = format!("What is {topic} known for?");
        let prompt = format!("{system}\n{question}");
        let user = json!({"role": "user", "content": question});
        let tokens = if index % 4 == 0 { 24 } else { 3 };
        let with = |path, pointer, mut request: Value| {
            request["model"] = "chat".into();
            request["temperature"] = 0.into();
            Case { path, request, pointer }
        };
        let messages = json!([{"role": "system", "content": system}, user]);
        [
            with(TEXT, "/choices", json!({"prompt": prompt, "max_tokens": tokens, "logprobs": 1})),
            with(TEXT, "/choices", json!({"prompt": question, "max_tokens": 0, "logprobs": 1, "echo": true})),
            with(CHAT, "/choices", json!({"messages": messages, "max_tokens": tokens, "logprobs": true})),
            with(
                "/v1/responses",
                "/output/0/content",
                json!({"instructions": system, "input": question, "max_output_tokens": tokens}),
            ),
            with("/v1/messages", "/content", json!({"system": system, "messages": [user], "max_tokens": tokens})),
            Case { path: "/v1/embeddings", request: json!({"input": [prompt, question]}), pointer: "/data" },
            Case {
                path: "/v1/rerank",
                request: json!({"model": "reranker", "query": question, "documents": [topic, "ok"]}),
                pointer: "/results",
            },
        ]
    };
    TOPICS.iter().enumerate().flat_map(of_topic).collect()
}

impl Case {
    fn answer(&self, server: &Server) -> Result<Value> {
        let mut answer: Value = serde_json::from_str(&server.answer(self.path, &self.request)?)?;
        Ok(answer.pointer_mut(self.pointer).with_context(|| format!("{} gave no {}", self.path, self.pointer))?.take())
    }
}

pub fn run(model: &str) -> Result<()> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("fixtures");
    let [embedding, reranker] = ["embedding", "reranker"].map(|name| fixtures.join(name).display().to_string());
    let names = ["--alias", "chat", "--alias", "embedding", "--alias", "reranker"];
    let start =
        || Server::start(&[&[model, &embedding, &reranker, "--cache-tokens", POOL_TOKENS], &names[..]].concat());
    let cases = cases();
    let alone = cases.iter().map(|case| case.answer(&start()?)).collect::<Result<Vec<_>>>()?;

    let (server, started) = (start()?, Instant::now());
    let [next, compared, different] = [(); 3].map(|()| AtomicUsize::new(0));
    in_parallel(CLIENTS, |_| {
        while let turn @ ..REQUESTS = next.fetch_add(1, Ordering::Relaxed) {
            if turn % 5 == 0 {
                troublesome(&server, turn / 5).with_context(|| format!("request {turn}"))?;
                continue;
            }
            let index = turn * 37 % cases.len();
            let answer = cases[index].answer(&server).with_context(|| format!("request {turn}"))?;
            compared.fetch_add(1, Ordering::Relaxed);
            different.fetch_add((answer != alone[index]).into(), Ordering::Relaxed);
        }
        Ok(())
    })?;
    let seconds = started.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_secs(2));

    let metrics = server.get("/metrics")?;
    let counts = metrics.lines().filter(|line| line.starts_with("tare_replies_recomputed_total"));
    let recomputed = counts.filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok()).sum::<usize>();
    let [compared, different] = [compared, different].map(AtomicUsize::into_inner);
    let (plan, peak) = (server.figure("/plan/total_bytes")?, server.figure("/ledger/peak_rss_bytes")?);
    println!(
        "{REQUESTS} requests from {CLIENTS} clients in {seconds:.0} s; replies gave their pages up {recomputed} times"
    );
    println!("{different} of {compared} answers differ from a fresh server's, in text or in any log probability");
    println!("plan {:.1} MB, peak {:.1} MB", plan / 1e6, peak / 1e6);
    let of_models = (0..3)
        .flat_map(|model| ["running", "waiting", "pages/held"].map(|key| format!("/models/{model}/ledger/{key}")));
    for held in of_models.chain(["/ledger/request_buffers_bytes".into()]) {
        ensure!(server.figure(&held)? == 0.0, "{held} is not back at 0");
    }
    ensure!(recomputed > 0, "the pool was never full");
    ensure!(different <= recomputed, "an answer that was never read again has changed");
    ensure!(peak <= plan, "the peak is above the plan");
    Ok(())
}

/// A request that is refused, abandoned, streamed, or held to a schema.
fn troublesome(server: &Server, turn: usize) -> Result<()> {
    let named = |mut request: Value| {
        request["model"] = "chat".into();
        request
    };
    let refused = |path, body: String, status: u16| {
        let found = server.post(path, body)?.status();
        ensure!(found == status, "status {found}, not {status}");
        Ok(())
    };
    let user = json!({"role": "user", "content": format!("Left {turn}")});
    match turn % 50 {
        // The bodies that cost the most to read: a megabyte of words, one of marks, and as many messages as may be.
        0 => refused(TEXT, named(greedy("a b ".repeat(250_000), 1)).to_string(), 400),
        1 => refused(TEXT, named(greedy("1,".repeat(500_000), 1)).to_string(), 400),
        2 => refused(
            CHAT,
            named(json!({"messages": vec![json!({"role": "user", "content": "a"}); 5400]})).to_string(),
            400,
        ),
        3 => refused(TEXT, " ".repeat(8 << 20), 413),
        4..14 => refused("/v1/messages", named(json!({"messages": [user], "temperature": "warm"})).to_string(), 400),
        14..24 => refused("/v1/responses", "{\"input\": [{".into(), 400),
        24..28 => {
            let schema = json!({"type": "object", "properties": {"n": {"const": turn}}, "required": ["n"], "additionalProperties": false});
            let request = json!({
                "messages": [user],
                "response_format": {"type": "json_schema", "json_schema": {"name": "turn", "schema": schema}},
                "chat_template_kwargs": {"enable_thinking": false},
                "logprobs": true,
                "top_logprobs": 20,
            });
            let content = server.choice(CHAT, &named(request))?["message"]["content"].take();
            ensure!(content == format!("{{\"n\": {turn}}}"), "the answer is {content}");
            Ok(())
        }
        // These outgrow their pages, and two of the longer ones outgrow the pool.
        28..30 => {
            let tokens = if turn % 250 < 50 { 270 } else { 70 };
            let request = json!({"prompt": format!("Long {turn}"), "max_tokens": tokens, "ignore_eos": true});
            server.streamed_text(named(request)).map(drop)
        }
        _ => {
            let (path, mut request) = match turn % 3 {
                0 => (TEXT, json!({"prompt": format!("Left {turn}"), "max_tokens": 400})),
                1 => ("/v1/messages", json!({"messages": [user], "max_tokens": 400})),
                _ => ("/v1/responses", json!({"input": [user]})),
            };
            request["stream"] = true.into();
            let mut answer = server.post(path, named(request).to_string())?;
            Ok(answer.body_mut().as_reader().read_exact(&mut vec![0; turn % 4 * 100])?)
        }
    }
}
