//! A reply as a message, whole or as the events that build one.

use axum::response::Response;
use serde_json::{Map, Value, json};

use crate::job::{Ending, Progress};
use crate::refusal::{Refusal, Result};
use crate::request::history::object;
use crate::request::json_text;
use crate::response::blocks::{self, Block, Kind, Splitter, Step};
use crate::response::non_streaming;
use crate::response::run::Run;
use crate::response::stream::{Dialect, Frames};
use crate::response::wire::random_id;

/// Clients drop a block of thinking that has none. It proves nothing, and is not checked when it comes back.
const SIGNATURE: &str = "unsigned";

/// A stream, which keeps none of the reply.
#[derive(Default)]
pub struct Output {
    splitter: Splitter,
    /// Of the open block, or else the next.
    index: usize,
    open: Option<Kind>,
}

pub async fn whole(mut run: Run) -> Result<Response> {
    let (blocks, ending) = blocks::gather(&mut run).await?;
    let mut content = Vec::new();
    for Block { kind, text } in blocks {
        let mut block = empty_block(&kind);
        match kind {
            Kind::Reasoning => {
                block["thinking"] = text.into();
                block["signature"] = SIGNATURE.into();
            }
            Kind::Text => block["text"] = text.into(),
            Kind::Call(_) => {
                run.work.lease.grow(json_text::parsed_bytes(&text))?;
                // The input must be an object. What is not one is kept, for the tool to refuse and the model to see.
                let input = serde_json::from_str::<Map<_, _>>(&text);
                block["input"] = input.map_or_else(|_| object([("arguments", text.into())]), Value::from);
            }
        }
        content.push(block);
    }
    let mut message = empty_message(&run);
    message["content"] = content.into();
    set_stop(&mut message, &run, &ending);
    non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), &message).map(non_streaming::response)
}

pub fn error(refusal: &Refusal) -> Value {
    let kind = match refusal.status().as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 => "timeout_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": refusal.message()}})
}

fn empty_message(run: &Run) -> Value {
    json!({
        "id": random_id("msg_"), "type": "message", "role": "assistant", "model": run.model().id, "content": [],
        "stop_reason": null, "stop_sequence": null, "usage": usage(run),
    })
}

fn empty_block(kind: &Kind) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
        Kind::Text => json!({"type": "text", "text": ""}),
        Kind::Call(name) => json!({"type": "tool_use", "id": random_id("toolu_"), "name": name, "input": {}}),
    }
}

/// Until the reply has ended, the whole prompt counts as input.
fn usage(run: &Run) -> Value {
    json!({
        "input_tokens": run.prompt(0).len() - run.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": run.usage.cached_tokens,
        "output_tokens": run.usage.completion_tokens,
    })
}

fn set_stop(target: &mut Value, run: &Run, ending: &Ending) {
    let sequence = ending.stop_string.map(|index| run.work.request.stop[index].as_str());
    target["stop_sequence"] = sequence.into();
    target["stop_reason"] = Value::from(match ending.reason {
        "tool_calls" => "tool_use",
        _ if ending.is_cut_short() => "max_tokens",
        _ if sequence.is_some() => "stop_sequence",
        _ => "end_turn",
    });
}

impl Output {
    fn delta(&self, delta: Value, frames: &mut Frames) {
        frames.event(&object([("type", "content_block_delta".into()), ("index", self.index.into()), ("delta", delta)]));
    }

    fn announce(&mut self, step: Step, frames: &mut Frames) {
        match step {
            Step::Open(kind) => {
                let block = empty_block(&kind);
                frames.event(&json!({"type": "content_block_start", "index": self.index, "content_block": block}));
                self.open = Some(kind);
            }
            Step::Append(text) => {
                let delta = match self.open {
                    Some(Kind::Reasoning) => json!({"type": "thinking_delta", "thinking": text}),
                    Some(Kind::Call(_)) => json!({"type": "input_json_delta", "partial_json": text}),
                    _ => json!({"type": "text_delta", "text": text}),
                };
                self.delta(delta, frames);
            }
            Step::Close => {
                if self.open.take() == Some(Kind::Reasoning) {
                    self.delta(json!({"type": "signature_delta", "signature": SIGNATURE}), frames);
                }
                frames.event(&json!({"type": "content_block_stop", "index": self.index}));
                self.index += 1;
            }
        }
    }
}

impl Dialect for Output {
    fn begin(&mut self, run: &Run, frames: &mut Frames) {
        frames.event(&json!({"type": "message_start", "message": empty_message(run)}));
    }

    fn advance(&mut self, run: &mut Run, progress: Progress, frames: &mut Frames) -> Result<()> {
        let ending = progress.ending;
        for step in self.splitter.steps(progress) {
            self.announce(step, frames);
        }
        if let Some(ending) = &ending {
            let mut event = json!({"type": "message_delta", "delta": {}, "usage": usage(run)});
            set_stop(&mut event["delta"], run, ending);
            frames.event(&event);
            frames.event(&json!({"type": "message_stop"}));
        }
        Ok(())
    }

    fn heartbeat(&mut self, _: &Run, frames: &mut Frames) {
        frames.event(&json!({"type": "ping"}));
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        frames.event(&error(refusal));
    }
}
