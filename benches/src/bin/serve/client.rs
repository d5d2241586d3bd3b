//! Starting `tare`, and asking it things.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::Body;
use ureq::http::Response;

pub const TEXT: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const TOPICS: [&str; 12] =
    ["Paris", "Water", "Chess", "Music", "Rust", "Dogs", "Winter", "Bread", "Mars", "Gold", "Trains", "Coffee"];

pub fn greedy(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({"prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0})
}

pub fn in_parallel(threads: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..threads).map(|index| scope.spawn(move || work(index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The `tare` that lies beside this program.
pub fn tare(command: &str) -> Result<Command> {
    let mut tare =
        Command::new(std::env::current_exe()?.with_file_name(format!("tare{}", std::env::consts::EXE_SUFFIX)));
    // The server's own chunk, so that other commands cut a prompt in the same places.
    tare.args([command, "--json", "--chunk", "128"])
        .env_remove("TARE_API_KEY")
        .stdout(Stdio::piped())
        .stderr(if command == "serve" { Stdio::null() } else { Stdio::inherit() });
    Ok(tare)
}

/// Tokens a second without a server. `bench` packs the weights first, as an idle server does; `run` would pack on the clock.
pub fn decode_rate(model: &str, tokens: usize) -> Result<f64> {
    let output = tare("bench")?.args([model, "-p", "0", "-r", "1", "-n", &tokens.to_string()]).output();
    let rows: Value = serde_json::from_slice(&output.context("cannot run tare; build it first")?.stdout)
        .context("`tare bench` failed")?;
    rows[0]["decode_tokens_per_s"].as_f64().context("no rate")
}

pub struct Server {
    child: Child,
    url: String,
    agent: ureq::Agent,
}

impl Server {
    pub fn start(arguments: &[&str]) -> Result<Self> {
        let child =
            tare("serve")?.args(["--port", "0"]).args(arguments).spawn().context("cannot run tare; build it first")?;
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_idle_connections(0);
        let agent = config.timeout_global(Some(Duration::from_secs(600))).build().new_agent();
        let (mut server, mut line) = (Self { child, url: String::new(), agent }, String::new());
        BufReader::new(server.child.stdout.as_mut().context("no stdout")?).read_line(&mut line)?;
        let report: Value = serde_json::from_str(&line).context("`tare serve` failed; run it by hand to see why")?;
        server.url = report["url"].as_str().context("no url")?.into();
        Ok(server)
    }

    pub fn get(&self, path: &str) -> Result<String> {
        Ok(self.agent.get(format!("{}{path}", self.url)).call()?.body_mut().read_to_string()?)
    }

    /// A number in `/v1/memory`.
    pub fn figure(&self, pointer: &str) -> Result<f64> {
        let memory: Value = serde_json::from_str(&self.get("/v1/memory")?)?;
        memory.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("no {pointer}"))
    }

    pub fn post(&self, path: &str, body: String) -> Result<Response<Body>> {
        Ok(self.agent.post(format!("{}{path}", self.url)).send(body)?)
    }

    pub fn answer(&self, path: &str, request: &Value) -> Result<String> {
        let mut answer = self.post(path, request.to_string())?;
        let text = answer.body_mut().read_to_string()?;
        ensure!(answer.status() == 200, "{text}");
        Ok(text)
    }

    pub fn choice(&self, path: &str, request: &Value) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&self.answer(path, request)?)?["choices"][0].take())
    }

    pub fn text(&self, request: &Value) -> Result<String> {
        Ok(self.choice(TEXT, request)?["text"].as_str().context("no text")?.into())
    }

    pub fn streamed_text(&self, mut request: Value) -> Result<String> {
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
