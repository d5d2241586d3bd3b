//! The replies of `/v1/chat/completions` and `/v1/completions`, whole and in chunks.

use axum::response::Response;
use serde_json::{Value, json};

use crate::app::unix_seconds;
use crate::job::{Endpoint, Progress};
use crate::refusal::{Refusal, Result};
use crate::request::work::Work;
use crate::response::non_streaming;
use crate::response::run::Run;
use crate::response::stream::{self, Dialect, Frames};
use crate::response::wire::{Choice, Envelope, Listing, Stretch, random_id};

const DONE: &str = "[DONE]";

struct Completion {
    id: String,
    created: u64,
    /// The choice being streamed.
    index: usize,
    /// `None` between choices.
    stretch: Option<Stretch>,
}

pub async fn respond(run: Run) -> Result<Response> {
    let id = random_id(if run.work.endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" });
    let completion = Completion { id, created: unix_seconds(), index: 0, stretch: None };
    if run.work.stream { Ok(stream::respond(run, completion)) } else { completion.whole(run).await }
}

/// A choice before its first token.
fn opening(run: &Run, index: usize) -> Stretch {
    let Work { endpoint, echo, ref rules, .. } = run.work;
    let mut stretch = Stretch::default();
    if echo || endpoint == Endpoint::Text && run.work.request.sampling.top_logprobs.is_some() {
        let prompt = run.model().tokenizer.decode(run.prompt(index));
        stretch.first_echoed = if rules.scores_prompt { run.prompt(index).first().copied() } else { None };
        stretch.offset = if rules.scores_prompt { 0 } else { prompt.chars().count() };
        stretch.content = if echo { prompt } else { String::new() };
    }
    stretch
}

fn choice<'a>(run: &'a Run, index: usize, stretch: &'a Stretch) -> Choice<'a> {
    let Work { endpoint, stream, .. } = run.work;
    let is_scored = run.work.request.sampling.top_logprobs.is_some()
        && !(stream && stretch.scored.is_empty() && stretch.first_echoed.is_none());
    let logprobs = is_scored.then(|| Listing { endpoint, tokenizer: &run.model().tokenizer, stretch });
    Choice { index, said: stretch.said(endpoint, stream), logprobs, finish_reason: stretch.finish_reason }
}

/// The `usage` of a chunk that has a choice.
fn chunk_usage(run: &Run) -> Option<Value> {
    if !run.work.continuous_usage {
        return run.work.stream_usage.then_some(Value::Null);
    }
    let facts = run.record.facts();
    let reply = facts.reply.as_ref()?;
    Some(json!({
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }))
}

impl Completion {
    fn envelope<'a>(&'a self, run: &'a Run, choices: Vec<Choice<'a>>, usage: Option<Value>) -> Envelope<'a> {
        let object = match run.work.endpoint {
            Endpoint::Chat if run.work.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        Envelope { id: &self.id, object, created: self.created, model: &run.model().id, choices, usage }
    }

    async fn whole(self, mut run: Run) -> Result<Response> {
        let mut stretches = Vec::new();
        while !run.is_done() {
            let mut stretch = opening(&run, stretches.len());
            run.work.lease.grow(3 * stretch.content.len())?;
            while stretch.finish_reason.is_none() {
                let bytes = stretch.add(run.next().await?);
                run.work.lease.grow(bytes)?;
            }
            stretches.push(stretch);
        }
        let choices = stretches.iter().enumerate().map(|(index, stretch)| choice(&run, index, stretch)).collect();
        let envelope = self.envelope(&run, choices, Some(run.usage.json()));
        non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), &envelope).map(non_streaming::response)
    }
}

impl Dialect for Completion {
    fn advance(&mut self, run: &mut Run, progress: Progress, frames: &mut Frames) -> Result<()> {
        if let Some(reading) = progress.reading {
            let mut chunk = json!(self.envelope(run, Vec::new(), run.work.stream_usage.then_some(Value::Null)));
            chunk["prompt_progress"] = json!(reading);
            frames.data(&chunk);
            return Ok(());
        }
        let index = self.index;
        let is_first = self.stretch.is_none();
        let mut current = self.stretch.take().unwrap_or_else(|| opening(run, index));
        current.add(progress);
        let finish_reason = current.finish_reason.take();
        let empty = Stretch::default();
        let mut choices = Vec::new();
        if is_first && run.work.endpoint == Endpoint::Chat {
            let said = json!({"delta": {"role": "assistant", "content": ""}});
            choices.push(Choice { said, ..choice(run, index, &empty) });
        }
        choices.extend((!current.says_nothing()).then(|| choice(run, index, &current)));
        if finish_reason.is_some() {
            choices.push(Choice { finish_reason, ..choice(run, index, &empty) });
            self.index += 1;
        } else {
            self.stretch = Some(current.following(&run.model().tokenizer));
        }
        for choice in choices {
            frames.data(&self.envelope(run, vec![choice], chunk_usage(run)));
        }
        if run.is_done() {
            if run.work.stream_usage {
                frames.data(&self.envelope(run, Vec::new(), Some(run.usage.json())));
            }
            frames.text(DONE);
        }
        Ok(())
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        frames.data(&refusal.body());
        frames.text(DONE);
    }
}
