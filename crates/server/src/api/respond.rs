//! Hands a request's choices to the scheduler one after another, and sends back what comes of them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use axum::response::sse::{Event as Frame, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use super::record::{Record, ReplyFacts};
use super::request::{Endpoint, Work};
use super::wire::{Choice, Envelope, Logprobs, Stretch, Usage, random_id};
use super::{App, Refusal, Result, whole};
use crate::job::{Event, Job, Progress};
use crate::limits;
use crate::model::Model;
use crate::server::unix_seconds;

/// A request on its way. Dropping it, as happens when the client hangs up, cancels its job.
struct Run {
    app: Arc<App>,
    work: Work,
    id: String,
    created: u64,
    /// The choice being written.
    index: usize,
    events: mpsc::Receiver<Event>,
    usage: Usage,
    record: Arc<Record>,
    _in_flight: watch::Receiver<()>,
}

pub async fn respond(
    app: Arc<App>,
    work: Work,
    record: Arc<Record>,
    _in_flight: watch::Receiver<()>,
) -> Result<Response> {
    let id = random_id(if work.endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" });
    let (events, created) = (submit(&app, &work, 0)?, unix_seconds());
    let prompt_tokens = work.inputs.iter().map(|input| input.prompt.tokens.len()).sum();
    record.facts().reply = Some(ReplyFacts { model: work.model, prompt_tokens, ..ReplyFacts::default() });
    let run = Run { app, work, id, created, index: 0, events, usage: Usage::default(), record, _in_flight };
    if run.work.stream { Ok(run.in_chunks()) } else { run.whole().await }
}

fn submit(app: &App, work: &Work, index: usize) -> Result<mpsc::Receiver<Event>> {
    let (events, receiver) = mpsc::channel(limits::UNSENT_TOKENS);
    let mut request = work.request.clone();
    request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add((index % work.n) as u64));
    let (input, rules) = (work.inputs[index / work.n].clone(), work.rules.clone());
    let job = Job { model: work.model, input, request, rules, events, submitted: Instant::now() };
    app.jobs.send(job).map(|()| receiver).map_err(|_| Refusal::draining())
}

impl Run {
    fn model(&self) -> &Model {
        &self.app.models[self.work.model]
    }

    fn is_done(&self) -> bool {
        self.index == self.work.inputs.len() * self.work.n
    }

    /// The current choice's next token. After its last, the next choice is current.
    async fn next(&mut self) -> Result<Progress> {
        let progress = self.events.recv().await.ok_or_else(|| {
            let message = "the reply was not being read, so its slot went to another request";
            Refusal::new(StatusCode::REQUEST_TIMEOUT, "reply_not_read", message)
        })??;
        if let Some(ending) = &progress.ending {
            let prompt_tokens = self.work.inputs[self.index / self.work.n].prompt.tokens.len();
            self.usage.add(ending, self.index.is_multiple_of(self.work.n).then_some(prompt_tokens));
            self.index += 1;
            if !self.is_done() {
                self.events = submit(&self.app, &self.work, self.index)?;
            }
        }
        if let Some(facts) = &mut self.record.facts().reply {
            facts.first_token.get_or_insert_with(|| self.record.elapsed());
            facts.cached_tokens = self.usage.cached_tokens;
            // A choice's tokens are counted as they come, in case it is never finished.
            facts.completion_tokens =
                if progress.ending.is_some() { self.usage.completion_tokens } else { facts.completion_tokens + 1 };
            facts.finish_reason = progress.ending.filter(|_| self.is_done()).map(|ending| ending.reason);
        }
        Ok(progress)
    }

    /// The current choice before its first token.
    fn opening(&self) -> Stretch {
        let (mut stretch, Work { endpoint, echo, rules, .. }) = (Stretch::default(), &self.work);
        if *echo || *endpoint == Endpoint::Text && rules.top_logprobs.is_some() {
            let prompt = self.model().tokenizer.decode(&self.work.inputs[self.index / self.work.n].prompt.tokens);
            stretch.offset = prompt.chars().count();
            stretch.content = if *echo { prompt } else { String::new() };
        }
        stretch
    }

    fn choice<'a>(&'a self, index: usize, stretch: &'a Stretch) -> Choice<'a> {
        let Work { endpoint, stream, ref rules, .. } = self.work;
        let is_scored = rules.top_logprobs.is_some() && !(stream && stretch.scored.is_empty());
        let logprobs = is_scored.then(|| Logprobs { endpoint, tokenizer: &self.model().tokenizer, stretch });
        Choice { index, said: stretch.said(endpoint, stream), logprobs, finish_reason: stretch.finish_reason }
    }

    fn envelope<'a>(&'a self, choices: Vec<Choice<'a>>, usage: Option<Value>) -> Envelope<'a> {
        let object = match self.work.endpoint {
            Endpoint::Chat if self.work.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        Envelope { id: &self.id, object, created: self.created, model: &self.model().id, choices, usage }
    }

    async fn whole(mut self) -> Result<Response> {
        let mut stretches = Vec::new();
        while !self.is_done() {
            let mut stretch = self.opening();
            self.work.lease.grow(3 * stretch.content.len())?;
            while stretch.finish_reason.is_none() {
                let bytes = stretch.add(self.next().await?);
                self.work.lease.grow(bytes)?;
            }
            stretches.push(stretch);
        }
        let choices = stretches.iter().enumerate().map(|(index, stretch)| self.choice(index, stretch)).collect();
        let envelope = self.envelope(choices, Some(self.usage.json()));
        whole::leased(&self.app.pool, self.work.lease.bytes(), &envelope).map(whole::response)
    }

    fn in_chunks(self) -> Response {
        let frames = stream::unfold(Some((self, None)), |state| async {
            let (mut run, mut stretch) = state?;
            let advanced = run.advance(&mut stretch).await;
            let goes_on = advanced.is_ok() && !run.is_done();
            let mut frames = advanced.unwrap_or_else(|refusal| {
                let last = frame(&refusal.body());
                run.record.facts().refusal = Some(refusal);
                vec![last]
            });
            if run.is_done() && run.work.stream_usage {
                frames.push(frame(&run.envelope(Vec::new(), Some(run.usage.json()))));
            }
            frames.extend((!goes_on).then(|| Frame::default().data("[DONE]")));
            Some((stream::iter(frames), goes_on.then_some((run, stretch))))
        });
        let events = Sse::new(frames.flatten().map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
        // Tells nginx to pass each chunk on at once.
        ([("x-accel-buffering", "no")], events).into_response()
    }

    /// The chunks for one token. `stretch` is `None` between choices.
    async fn advance(&mut self, stretch: &mut Option<Stretch>) -> Result<Vec<Frame>> {
        let (index, is_first) = (self.index, stretch.is_none());
        let mut current = stretch.take().unwrap_or_else(|| self.opening());
        current.add(self.next().await?);
        let (finish_reason, empty) = (current.finish_reason.take(), Stretch::default());
        let mut choices = Vec::new();
        if is_first && self.work.endpoint == Endpoint::Chat {
            let said = json!({"delta": {"role": "assistant", "content": ""}});
            choices.push(Choice { said, ..self.choice(index, &empty) });
        }
        choices.extend((!current.says_nothing()).then(|| self.choice(index, &current)));
        match finish_reason {
            Some(_) => choices.push(Choice { finish_reason, ..self.choice(index, &empty) }),
            None => *stretch = Some(current.following(&self.model().tokenizer)),
        }
        let usage = self.work.stream_usage.then_some(Value::Null);
        Ok(choices.into_iter().map(|choice| frame(&self.envelope(vec![choice], usage.clone()))).collect())
    }
}

fn frame(value: &impl Serialize) -> Frame {
    Frame::default().data(serde_json::to_string(value).expect("every key is a string"))
}
