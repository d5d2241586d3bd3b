//! A running server, and the ways to talk to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

const PATIENCE: Duration = Duration::from_secs(600);
pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

pub fn tare(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tare"));
    command.args(arguments).args(["--json", "--threads", "1"]).current_dir(tare_tests::fixtures());
    command.env("HF_HUB_OFFLINE", "1").env_remove("TARE_API_KEY");
    command.env("HF_HUB_CACHE", "no-cache").env("OLLAMA_MODELS", "no-store");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub struct Server {
    child: Option<Child>,
    pub url: String,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {}", self.text))
    }

    /// The `error` of a body in the API's form, which must have this status.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        let error = self.json()["error"].take();
        assert_eq!(error.as_object().unwrap().keys().collect::<Vec<_>>(), ["message", "type", "param", "code"]);
        error
    }
}

impl Server {
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_with(&[], arguments)
    }

    pub fn start_with(variables: &[(&str, &str)], arguments: &[&str]) -> Self {
        let mut command = tare(&[&["serve", "--port", "0"], arguments].concat());
        let mut child = command.envs(variables.iter().copied()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let Ok(report) = serde_json::from_str::<Value>(&line) else { panic!("{:?}", child.wait_with_output()) };
        Self { child: Some(child), url: report["url"].as_str().unwrap().into() }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let sent = if method == "POST" {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (parts, mut body) = sent.unwrap().into_parts();
        Answer { status: parts.status.as_u16(), headers: parts.headers, text: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        let answer = self.post(path, body);
        assert_eq!(answer.status, 200, "{}", answer.text);
        answer.json()
    }

    /// The chunks of a streamed answer.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let answer = self.post(path, &with(body, json!({"stream": true})));
        assert_eq!(answer.headers["content-type"], "text/event-stream", "{}", answer.text);
        let mut frames: Vec<_> = answer.text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
        assert_eq!(frames.pop(), Some("[DONE]"));
        frames.into_iter().map(|frame| serde_json::from_str(frame).unwrap()).collect()
    }

    /// Sends a request, and leaves reading the answer, or hanging up, to the caller.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let (address, body) = (self.url.trim_start_matches("http://"), body.to_string());
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let head =
            format!("POST {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }

    /// Waits until the first model has this many requests running and waiting.
    #[track_caller]
    pub fn await_load(&self, running: usize, waiting: usize) -> Value {
        self.await_memory(|memory| {
            let ledger = &memory["models"][0]["ledger"];
            ledger["running"] == running && ledger["waiting"] == waiting
        })
    }

    #[track_caller]
    pub fn await_memory(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let started = Instant::now();
        loop {
            let memory = self.get("/v1/memory").json();
            if holds(&memory) {
                return memory;
            }
            assert!(started.elapsed() < PATIENCE / 4, "{memory}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// The ids of the models that are loaded, in the alphabet's order.
    pub fn loaded(&self) -> Vec<String> {
        let memory = self.get("/v1/memory").json();
        let mut ids =
            Vec::from_iter(memory["models"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().to_owned()));
        ids.sort();
        ids
    }

    /// The first sample of a metric.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").text;
        text.lines().find(|line| line.starts_with(name)).unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn id(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    /// Stops the server, and gives what it wrote to stderr.
    pub fn log(self) -> String {
        self.terminate();
        String::from_utf8(self.wait().stderr).unwrap()
    }

    pub fn terminate(&self) {
        let command = format!("kill -TERM {}", self.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub fn wait(mut self) -> Output {
        self.child.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = (child.kill(), child.wait());
        }
    }
}

/// A folder with a copy of each fixture, under the name before it.
pub fn folder_of(models: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, fixture) in models {
        let source = tare_tests::fixtures().join(fixture);
        let place = folder.path().join(name);
        std::fs::create_dir_all(place.parent().unwrap()).unwrap();
        if source.is_dir() {
            let copy = tare_tests::copy_of(fixture).keep();
            let _ = std::fs::remove_file(copy.join("model.gguf"));
            std::fs::rename(copy, place).unwrap();
        } else {
            std::fs::copy(source, place).unwrap();
        }
    }
    folder
}

pub fn path(path: &impl AsRef<std::path::Path>) -> &str {
    path.as_ref().to_str().unwrap()
}

pub fn read_all(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// `base` with the keys of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    base.as_object().unwrap().iter().chain(more.as_object().unwrap()).map(|(key, value)| (key, value.clone())).collect()
}

/// A greedy chat request.
pub fn chat(more: Value) -> Value {
    with(&json!({"messages": [{"role": "user", "content": "hi"}], "temperature": 0}), more)
}

/// The same, for which `scripted` says `ok END!`.
pub fn unthinking(more: Value) -> Value {
    with(&chat(json!({"chat_template_kwargs": {"enable_thinking": false}})), more)
}

/// The fields that hold a reply to `schema`.
pub fn format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}})
}

/// A request that `scripted` answers with `#` until the context is full.
pub fn endless(more: Value) -> Value {
    with(&json!({"prompt": "#", "temperature": 0, "max_tokens": 1 << 30}), more)
}

/// The strings at `pointer` in each chunk's choice, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(pointer)?.as_str()).collect()
}

/// Ids of ordinary tokens, different for each `seed`.
pub fn ids(seed: usize, count: usize) -> Vec<usize> {
    (0..count).map(|at| (seed * 37 + at * (seed + 11) + at * at / 7) % 300).collect()
}
