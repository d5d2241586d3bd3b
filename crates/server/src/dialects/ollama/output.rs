//! The replies of `/api/chat` and `/api/generate`: one object, or a line of JSON for each token.

use std::time::{Duration, Instant};

use axum::response::Response;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::job::{Ending, Progress};
use crate::refusal::{Refusal, Result};
use crate::response::blocks::{self, Block, Kind, Splitter, Step};
use crate::response::non_streaming;
use crate::response::run::Run;
use crate::response::stream::{Dialect, Frames};
use crate::response::wire::random_id;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Generate,
}

pub struct Lines {
    route: Route,
    model: String,
    started: Instant,
    first_token: Option<Instant>,
    splitter: Splitter,
    /// What has not been sent.
    blocks: Vec<Block>,
    calls_sent: usize,
}

pub fn error(refusal: &Refusal) -> Value {
    json!({"error": refusal.message()})
}

pub fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

/// An object whose `done` is false.
fn line(route: Route, model: &str, content: String, thinking: String, calls: Vec<Value>) -> Value {
    let mut said = Map::new();
    said.insert(if route == Route::Chat { "content" } else { "response" }.into(), content.into());
    if !thinking.is_empty() {
        said.insert("thinking".into(), thinking.into());
    }
    if !calls.is_empty() {
        said.insert("tool_calls".into(), calls.into());
    }
    let mut line =
        Map::from_iter([("model".into(), model.into()), ("created_at".into(), Timestamp::now().to_string().into())]);
    if route == Route::Chat {
        said.shift_insert(0, "role".into(), "assistant".into());
        line.insert("message".into(), said.into());
    } else {
        line.extend(said);
    }
    line.insert("done".into(), false.into());
    line.into()
}

pub fn without_reply(route: Route, model: &str, reason: &str) -> Value {
    let mut line = line(route, model, String::new(), String::new(), Vec::new());
    line["done"] = true.into();
    line["done_reason"] = reason.into();
    line
}

impl Lines {
    pub fn new(route: Route, run: &Run) -> Self {
        Self {
            route,
            model: run.work.model.name.clone(),
            started: Instant::now(),
            first_token: None,
            splitter: Splitter::default(),
            blocks: Vec::new(),
            calls_sent: 0,
        }
    }

    pub async fn whole(mut self, mut run: Run) -> Result<Response> {
        loop {
            let progress = run.next().await?;
            self.first_token.get_or_insert_with(Instant::now);
            let ending = progress.ending;
            for step in self.splitter.steps(progress) {
                blocks::keep(&mut self.blocks, &step, &mut run.work.lease)?;
            }
            if let Some(ending) = ending {
                let line = self.take_line();
                let line = self.finished(line, &run, ending);
                return non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), &line)
                    .map(non_streaming::response);
            }
        }
    }

    fn take_line(&mut self) -> Value {
        let mut content = String::new();
        let mut thinking = String::new();
        let mut calls = Vec::new();
        for Block { kind, text } in self.blocks.drain(..) {
            match kind {
                Kind::Text => content += &text,
                Kind::Reasoning => thinking += &text,
                Kind::Call(name) => {
                    let Ok(arguments) = serde_json::from_str::<Map<String, Value>>(&text) else {
                        // A limit has cut it short, and this API has no form for part of a call.
                        content += &format!(r#"{{"name": {}, "arguments": {text}"#, json!(name));
                        continue;
                    };
                    let function = json!({"index": self.calls_sent, "name": name, "arguments": arguments});
                    calls.push(json!({"id": random_id("call_"), "function": function}));
                    self.calls_sent += 1;
                }
            }
        }
        line(self.route, &self.model, content, thinking, calls)
    }

    /// The prompt's count has its cached tokens too, since clients take it for the conversation's length.
    fn finished(&self, mut line: Value, run: &Run, ending: Ending) -> Value {
        let first_token = self.first_token.unwrap_or(self.started);
        line["done"] = true.into();
        line["done_reason"] = if ending.is_cut_short() { "length" } else { "stop" }.into();
        line["total_duration"] = nanoseconds(run.record.elapsed()).into();
        line["load_duration"] = nanoseconds(run.work.model.waited).into();
        line["prompt_eval_count"] = run.prompt(0).len().into();
        line["prompt_eval_duration"] = nanoseconds(first_token - self.started).into();
        line["eval_count"] = ending.completion_tokens.into();
        line["eval_duration"] = nanoseconds(first_token.elapsed()).into();
        line
    }
}

impl Dialect for Lines {
    const CONTENT_TYPE: &str = "application/x-ndjson";

    fn advance(&mut self, run: &mut Run, progress: Progress, frames: &mut Frames) -> Result<()> {
        self.first_token.get_or_insert_with(Instant::now);
        let ending = progress.ending;
        // A call is held until it is whole, so each token's blocks stand alone.
        for step in Splitter::default().steps(progress) {
            match (step, self.blocks.last_mut()) {
                (Step::Open(kind), _) => self.blocks.push(Block { kind, text: String::new() }),
                (Step::Append(text), Some(block)) => block.text += &text,
                _ => {}
            }
        }
        if !self.blocks.is_empty() {
            frames.line(&self.take_line());
        }
        if let Some(ending) = ending {
            let last = self.take_line();
            frames.line(&self.finished(last, run, ending));
        }
        Ok(())
    }

    fn heartbeat(&mut self, _: &Run, frames: &mut Frames) {
        frames.line(&line(self.route, &self.model, String::new(), String::new(), Vec::new()));
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        frames.line(&error(refusal));
    }
}
