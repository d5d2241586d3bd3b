//! Holds `tare serve` to its targets, and fails if it misses one.
//!
//!     cargo build --release -p tare -p tare-benches
//!     target/release/serve streams MODEL   one stream against `tare run`, and four against one
//!     target/release/serve prefix MODEL    the first token with and without a cached prefix
//!     target/release/serve soak MODEL      1,000 mixed requests, and the peak against the plan

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use ureq::Body;
use ureq::http::Response;

const ROUNDS: usize = 5;
const REPLY_TOKENS: usize = 64;
const PREFIX_TOKENS: usize = 2000;
const SUFFIX_TOKENS: usize = 16;

const REQUESTS: usize = 1000;
const CLIENTS: usize = 8;
const SOAK_CONTEXT: usize = 512;
const SOAK_TOKENS: usize = 6;
const TOPICS: [&str; 12] =
    ["Paris", "Water", "Chess", "Music", "Rust", "Dogs", "Winter", "Bread", "Mars", "Gold", "Trains", "Coffee"];
const TEXT: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [part, model] if part == "streams" => streams(model),
        [part, model] if part == "prefix" => prefix(model),
        [part, model] if part == "soak" => soak(model),
        _ => bail!("usage: serve streams|prefix|soak MODEL"),
    }
}

fn streams(model: &str) -> Result<()> {
    let server = Server::start(&[model, "--slots", "4", "--ctx", "4096"])?;
    let prompts = [0, 1, 2, 3].map(|index| format!("{} is known for many things, among them", TOPICS[index]));
    // With its prompt already read, a request's time is all decode steps: one for each token after the first.
    let rate = |prompts: &[String]| -> Result<f64> {
        prompts.iter().try_for_each(|prompt| server.text(&greedy(prompt.as_str(), 1)).map(drop))?;
        let started = Instant::now();
        in_parallel(prompts.len(), |index| {
            let mut request = greedy(prompts[index].as_str(), REPLY_TOKENS);
            request["ignore_eos"] = true.into();
            server.streamed_text(request).map(drop)
        })?;
        Ok((prompts.len() * (REPLY_TOKENS - 1)) as f64 / started.elapsed().as_secs_f64())
    };
    let round = |_| {
        let alone = run(model, &prompts[0], REPLY_TOKENS)?["decode_tokens_per_s"].as_f64().context("no rate")?;
        Ok([alone, rate(&prompts[..1])?, rate(&prompts)?])
    };
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let [alone, one, four] = [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    println!("tare run: {alone:.1} tokens a second");
    println!("one stream: {one:.1}, {:.2} times tare run", one / alone);
    println!("four streams: {four:.1}, {:.2} times one", four / one);
    ensure!(one >= 0.95 * alone, "one stream is over 5% slower than tare run");
    ensure!(four >= 2.0 * one, "four streams give less than twice one");
    Ok(())
}

fn prefix(model: &str) -> Result<()> {
    let server = Server::start(&[model, "--slots", "1", "--ctx", "4096"])?;
    server.text(&greedy("Warm", 1))?;
    let first_token = |round: usize| {
        let suffix = (0..SUFFIX_TOKENS).map(|at| 1 + round + at);
        let prompt: Vec<_> = (0..PREFIX_TOKENS).map(|at| at * 7 % 251).chain(suffix).collect();
        let started = Instant::now();
        server.text(&greedy(prompt, 1)).map(|_| started.elapsed().as_secs_f64())
    };
    let (fresh, reused) = (first_token(0)?, median((1..=ROUNDS).map(first_token).collect::<Result<_>>()?));
    println!(
        "first token: {fresh:.3} s afresh, {reused:.3} s with the prefix cached, {:.1} times sooner",
        fresh / reused
    );
    ensure!(fresh >= 10.0 * reused, "the cached prefix is less than ten times sooner");
    Ok(())
}

fn soak(model: &str) -> Result<()> {
    let prompts: Vec<String> = (TOPICS.iter().enumerate())
        .map(|(index, topic)| format!("{topic} is{}", " one of the things that".repeat(if index < 4 { 98 } else { 0 })))
        .collect();
    let fresh = prompts.iter().map(|prompt| Ok(run(model, prompt, SOAK_TOKENS)?["text"].take()));
    let expected = fresh.collect::<Result<Vec<_>>>()?;
    let server = Server::start(&[model, "--slots", "4", "--ctx", &SOAK_CONTEXT.to_string()])?;
    let (next, started) = (AtomicUsize::new(0), Instant::now());
    in_parallel(CLIENTS, |_| {
        while let turn @ ..REQUESTS = next.fetch_add(1, Ordering::Relaxed) {
            // One request in twenty has a long prompt.
            let index = if turn % 20 == 0 { turn / 20 % 4 } else { 4 + turn / 10 % 8 };
            mixed_request(&server, turn, &prompts[index], &expected[index])
                .with_context(|| format!("request {turn}"))?;
        }
        Ok(())
    })?;
    std::thread::sleep(Duration::from_secs(2));
    let memory = server.agent.get(format!("{}/v1/memory", server.url)).call()?.body_mut().read_to_string()?;
    let memory: Value = serde_json::from_str(&memory)?;
    let figure = |pointer| memory.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("no {pointer}"));
    let (plan, peak) = (figure("/plan/total_bytes")?, figure("/ledger/peak_rss_bytes")?);
    println!(
        "{REQUESTS} requests from {CLIENTS} clients in {:.0} s, each answered as expected",
        started.elapsed().as_secs_f64()
    );
    println!("plan {:.1} MB, peak {:.1} MB", plan / 1e6, peak / 1e6);
    for held in ["/models/0/ledger/running", "/models/0/ledger/waiting", "/ledger/request_buffers_bytes"] {
        ensure!(figure(held)? == 0.0, "{held} is not back at 0");
    }
    ensure!(peak <= plan, "the peak is above the plan");
    Ok(())
}

fn mixed_request(server: &Server, turn: usize, prompt: &str, expected: &Value) -> Result<()> {
    let refused = |path, body: String, status: u16| {
        let found = server.post(path, body)?.status();
        ensure!(found == status, "status {found}, not {status}");
        Ok(())
    };
    let text = match (turn % 10, turn / 10 % 10) {
        // The bodies that cost the most to read: a megabyte of words, one of marks, and as many messages as may be.
        (1, 0) => return refused(TEXT, greedy("a b ".repeat(250_000), 1).to_string(), 400),
        (1, 1) => return refused(TEXT, greedy("1,".repeat(500_000), 1).to_string(), 400),
        (1, 2) => {
            return refused(
                CHAT,
                json!({"messages": vec![json!({"role": "user", "content": "a"}); 5400]}).to_string(),
                400,
            );
        }
        (1, 3) => return refused(TEXT, " ".repeat(8 << 20), 413),
        (1, _) => return refused(TEXT, json!({"prompt": prompt, "temperature": "warm"}).to_string(), 400),
        (2, _) => return refused(CHAT, "{\"messages\": [{".into(), 400),
        (3, _) => {
            let request =
                json!({"prompt": format!("Left {turn}"), "max_tokens": 400, "stream": true, "ignore_eos": true});
            let mut answer = server.post(TEXT, request.to_string())?;
            return Ok(answer.body_mut().as_reader().read_exact(&mut vec![0; turn % 3 * 100])?);
        }
        (4, 0 | 5) => {
            let schema = json!({"type": "object", "properties": {"n": {"const": turn}}, "required": ["n"], "additionalProperties": false});
            let request = json!({
                "messages": [{"role": "user", "content": "JSON"}],
                "response_format": {"type": "json_schema", "json_schema": {"name": "turn", "schema": schema}},
                "chat_template_kwargs": {"enable_thinking": false},
                "logprobs": true,
                "top_logprobs": 20,
            });
            let content = server.choice(CHAT, &request)?["message"]["content"].take();
            ensure!(content == format!("{{\"n\": {turn}}}"), "the answer is {content}");
            return Ok(());
        }
        (5 | 6, _) => server.streamed_text(greedy(prompt, SOAK_TOKENS))?,
        _ => server.text(&greedy(prompt, SOAK_TOKENS))?,
    };
    ensure!(*expected == text, "the answer is {text:?}, but a fresh process says {expected}");
    Ok(())
}

fn greedy(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({"prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0})
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn in_parallel(threads: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..threads).map(|index| scope.spawn(move || work(index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The `tare` that lies beside this program.
fn tare(command: &str) -> Result<Command> {
    let mut tare =
        Command::new(std::env::current_exe()?.with_file_name(format!("tare{}", std::env::consts::EXE_SUFFIX)));
    // The server's own chunk, so that `run` cuts a prompt in the same places.
    tare.args([command, "--json", "--chunk", "128"])
        .env_remove("TARE_API_KEY")
        .stdout(Stdio::piped())
        .stderr(Stdio::inherit());
    Ok(tare)
}

fn run(model: &str, prompt: &str, tokens: usize) -> Result<Value> {
    let output = tare("run")?.args([model, prompt, "--raw", "--temp", "0", "-n", &tokens.to_string()]).output();
    serde_json::from_slice(&output.context("cannot run tare; build it first")?.stdout).context("`tare run` failed")
}

struct Server {
    child: Child,
    url: String,
    agent: ureq::Agent,
}

impl Server {
    fn start(arguments: &[&str]) -> Result<Self> {
        let child =
            tare("serve")?.args(["--port", "0"]).args(arguments).spawn().context("cannot run tare; build it first")?;
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_idle_connections(0);
        let agent = config.timeout_global(Some(Duration::from_secs(600))).build().new_agent();
        let (mut server, mut line) = (Self { child, url: String::new(), agent }, String::new());
        BufReader::new(server.child.stdout.as_mut().context("no stdout")?).read_line(&mut line)?;
        let report: Value = serde_json::from_str(&line).context("`tare serve` failed")?;
        server.url = report["url"].as_str().context("no url")?.into();
        Ok(server)
    }

    fn post(&self, path: &str, body: String) -> Result<Response<Body>> {
        Ok(self.agent.post(format!("{}{path}", self.url)).send(body)?)
    }

    fn answer(&self, path: &str, request: &Value) -> Result<String> {
        let mut answer = self.post(path, request.to_string())?;
        let text = answer.body_mut().read_to_string()?;
        ensure!(answer.status() == 200, "{text}");
        Ok(text)
    }

    fn choice(&self, path: &str, request: &Value) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&self.answer(path, request)?)?["choices"][0].take())
    }

    fn text(&self, request: &Value) -> Result<String> {
        Ok(self.choice(TEXT, request)?["text"].as_str().context("no text")?.into())
    }

    fn streamed_text(&self, mut request: Value) -> Result<String> {
        request["stream"] = true.into();
        let piece = |frame: &str| {
            let chunk: Value = serde_json::from_str(frame)?;
            Ok(chunk["choices"][0]["text"].as_str().with_context(|| frame.to_owned())?.to_owned())
        };
        let answer = self.answer(TEXT, &request)?;
        answer
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .take_while(|frame| *frame != "[DONE]")
            .map(piece)
            .collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
