//! A reply as a response object, whole or as the events that build one.

use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::Catalog;
use crate::app::unix_seconds;
use crate::job::{Ending, Progress};
use crate::refusal::{Refusal, Result};
use crate::request::history::object;
use crate::response::blocks::{self, Block, Kind, Splitter, Step};
use crate::response::non_streaming;
use crate::response::run::Run;
use crate::response::stream::{Dialect, Frames};
use crate::response::wire::random_id;

pub struct Output {
    /// What the ids of the response and its items share.
    stem: String,
    created: u64,
    model: String,
    catalog: Catalog,
    /// The request's fields that the finished response repeats.
    settings: Value,
    splitter: Splitter,
    /// Kept in a stream too, since its last event holds them all.
    items: Vec<Block>,
    events_sent: usize,
}

/// The events that carry an item's text.
struct TextEvents {
    /// Goes before `.delta` and `.done`.
    name: &'static str,
    /// The key of the whole text.
    key: &'static str,
    /// The text is in the item's one content part.
    in_part: bool,
}

impl Output {
    pub fn new(model: &str, catalog: Catalog, settings: Value) -> Self {
        Self {
            stem: random_id(""),
            created: unix_seconds(),
            model: model.into(),
            catalog,
            settings,
            splitter: Splitter::default(),
            items: Vec::new(),
            events_sent: 0,
        }
    }

    pub async fn whole(mut self, mut run: Run) -> Result<Response> {
        let ending;
        (self.items, ending) = blocks::gather(&mut run).await?;
        let response = self.finished(&run, &ending);
        non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), &response).map(non_streaming::response)
    }

    /// A stream that fails as soon as it has begun.
    pub fn refuse(mut self, refusal: &Refusal) -> Response {
        let mut frames = Frames::default();
        self.report("created", &mut frames);
        self.fail(refusal, &mut frames);
        frames.into_response()
    }

    /// The response without its output or the request's settings, so that it is small enough to send at any time.
    fn outline(&self, status: &str) -> Value {
        json!({
            "id": format!("resp_{}", self.stem), "object": "response", "created_at": self.created, "status": status,
            "model": self.model, "output": [], "error": null, "incomplete_details": null, "usage": null, "store": false,
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        })
    }

    fn finished(&mut self, run: &Run, ending: &Ending) -> Value {
        let mut response = self.outline(status(Some(ending)));
        if let (Some(response), Value::Object(settings)) = (response.as_object_mut(), self.settings.take()) {
            response.extend(settings);
        }
        let item = |index| self.item(index, status((index + 1 == self.items.len()).then_some(ending)));
        response["output"] = (0..self.items.len()).map(item).collect();
        if ending.is_cut_short() {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let usage = &run.usage;
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        response
    }

    fn is_custom(&self, index: usize) -> bool {
        let Kind::Call(name) = &self.items[index].kind else { return false };
        self.catalog.find(name).is_some_and(|tool| tool.is_custom)
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match self.items[index].kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call(_) if self.is_custom(index) => "ctc",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}{index}", self.stem)
    }

    fn text_events(&self, index: usize) -> TextEvents {
        match self.items[index].kind {
            Kind::Reasoning => TextEvents { name: "reasoning_text", key: "text", in_part: true },
            Kind::Text => TextEvents { name: "output_text", key: "text", in_part: true },
            Kind::Call(_) if self.is_custom(index) => {
                TextEvents { name: "custom_tool_call_input", key: "input", in_part: false }
            }
            Kind::Call(_) => TextEvents { name: "function_call_arguments", key: "arguments", in_part: false },
        }
    }

    fn text(&self, index: usize) -> Value {
        #[derive(Deserialize)]
        struct Custom {
            input: String,
        }
        let text = &self.items[index].text;
        // Arguments in any other form go to the tool as they are, whose complaint then reaches the model.
        let custom = self.is_custom(index).then(|| serde_json::from_str::<Custom>(text).ok()).flatten();
        custom.map_or_else(|| text.as_str().into(), |custom| custom.input.into())
    }

    fn part(&self, index: usize) -> Value {
        let mut part = object([("type", self.text_events(index).name.into()), ("text", self.text(index))]);
        if self.items[index].kind == Kind::Text {
            part["annotations"] = json!([]);
        }
        part
    }

    fn item(&self, index: usize, status: &str) -> Value {
        let mut item = match &self.items[index].kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": []}),
            Kind::Text => json!({"type": "message", "role": "assistant"}),
            Kind::Call(name) => {
                let tool = self.catalog.find(name);
                let mut call = json!({
                    "type": if self.is_custom(index) { "custom_tool_call" } else { "function_call" },
                    "call_id": format!("call_{}{index}", self.stem),
                    "name": tool.map_or(name, |tool| &tool.name),
                });
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = self.item_id(index).into();
        item["status"] = status.into();
        match self.text_events(index) {
            TextEvents { in_part: true, .. } if status == IN_PROGRESS => item["content"] = json!([]),
            TextEvents { in_part: true, .. } => item["content"] = vec![self.part(index)].into(),
            TextEvents { key, .. } => item[key] = self.text(index),
        }
        item
    }

    fn event(&mut self, name: &str, key: &str, value: Value) -> Value {
        let number = self.events_sent;
        self.events_sent += 1;
        object([("type", format!("response.{name}").into()), ("sequence_number", number.into()), (key, value)])
    }

    fn report(&mut self, name: &str, frames: &mut Frames) {
        frames.event(&self.event(name, "response", self.outline(IN_PROGRESS)));
    }

    fn item_event(&mut self, index: usize, stage: &str, status: &str) -> Value {
        let mut event = self.event(&format!("output_item.{stage}"), "item", self.item(index, status));
        event["output_index"] = index.into();
        event
    }

    /// An event about what is inside an item.
    fn inner_event(&mut self, index: usize, name: &str, key: &str, value: Value) -> Value {
        let mut event = self.event(name, key, value);
        event["item_id"] = self.item_id(index).into();
        event["output_index"] = index.into();
        if self.text_events(index).in_part {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        event
    }

    /// The events for a step that the last item has just taken. `ending` is given if the reply ends with that step.
    fn announce(&mut self, run: &Run, step: Step, ending: Option<&Ending>, frames: &mut Frames) -> Result<()> {
        let Some(index) = self.items.len().checked_sub(1) else { return Ok(()) };
        let TextEvents { name, key, in_part } = self.text_events(index);
        let delta = format!("{name}.delta");
        match step {
            Step::Open(_) => {
                frames.event(&self.item_event(index, "added", IN_PROGRESS));
                if in_part {
                    frames.event(&self.inner_event(index, "content_part.added", "part", self.part(index)));
                }
            }
            // A custom tool's text is inside JSON, and is known once that is whole.
            Step::Append(_) if self.is_custom(index) => {}
            Step::Append(text) => frames.event(&self.inner_event(index, &delta, "delta", text.into())),
            Step::Close => {
                if self.is_custom(index) {
                    frames.large_event(run, &self.inner_event(index, &delta, "delta", self.text(index)))?;
                }
                frames.large_event(run, &self.inner_event(index, &format!("{name}.done"), key, self.text(index)))?;
                if in_part {
                    frames.large_event(run, &self.inner_event(index, "content_part.done", "part", self.part(index)))?;
                }
                frames.large_event(run, &self.item_event(index, "done", status(ending)))?;
            }
        }
        Ok(())
    }
}

const IN_PROGRESS: &str = "in_progress";

/// Of a response or an item that is over, given the ending that ended it, if one did.
fn status(ending: Option<&Ending>) -> &'static str {
    if ending.is_some_and(Ending::is_cut_short) { "incomplete" } else { "completed" }
}

impl Dialect for Output {
    fn begin(&mut self, _: &Run, frames: &mut Frames) {
        self.report("created", frames);
        self.report(IN_PROGRESS, frames);
    }

    fn advance(&mut self, run: &mut Run, progress: Progress, frames: &mut Frames) -> Result<()> {
        let ending = progress.ending;
        let mut steps = self.splitter.steps(progress).into_iter().peekable();
        while let Some(step) = steps.next() {
            blocks::keep(&mut self.items, &step, &mut run.work.lease)?;
            self.announce(run, step, if steps.peek().is_none() { ending.as_ref() } else { None }, frames)?;
        }
        if let Some(ending) = &ending {
            let response = self.finished(run, ending);
            frames.large_event(run, &self.event(status(Some(ending)), "response", response))?;
        }
        Ok(())
    }

    /// Codex's clock is reset by events, and not by comments.
    fn heartbeat(&mut self, _: &Run, frames: &mut Frames) {
        self.report(IN_PROGRESS, frames);
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        let mut response = self.outline("failed");
        response["error"] = json!({"code": refusal.code(), "message": refusal.message()});
        frames.event(&self.event("failed", "response", response));
    }
}
