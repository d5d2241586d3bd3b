//! Hands a request's choices to the scheduler one after another. Every dialect reads its reply from here.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::{mpsc, watch};

use crate::app::App;
use crate::job::{Event, Job, Progress};
use crate::limits;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::work::Work;
use crate::response::record::{Record, ReplyFacts};
use crate::response::wire::Usage;
use crate::scheduler::Order;

/// A request on its way. Dropping it, as happens when the client hangs up, cancels its job.
pub struct Run {
    pub app: Arc<App>,
    pub work: Work,
    /// Of the choices that have ended.
    pub usage: Usage,
    pub record: Arc<Record>,
    /// The choice being written.
    index: usize,
    events: mpsc::Receiver<Event>,
    _in_flight: watch::Receiver<()>,
}

fn submit(app: &App, work: &Work, record: &Record, index: usize) -> Result<mpsc::Receiver<Event>> {
    let (events, receiver) = mpsc::channel(limits::UNSENT_TOKENS);
    let mut request = work.request.clone();
    request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add((index % work.n) as u64));
    let input = work.inputs[index / work.n].clone();
    let salt = match (&record.facts().api_key, work.rules.cache_salt.as_deref()) {
        // No key has a space, so no two pairs give the same salt.
        (Some(key), salt) => Some(format!("{key} {}", salt.unwrap_or_default())),
        (None, salt) => salt.map(String::from),
    };
    let job = Job {
        model: Arc::clone(&work.model),
        input,
        request,
        rules: work.rules.clone(),
        salt,
        events,
        submitted: Instant::now(),
    };
    app.orders.send(Order::Run(Box::new(job))).map(|()| receiver).map_err(|_| Refusal::draining())
}

impl Run {
    pub fn start(app: Arc<App>, work: Work, record: Arc<Record>, _in_flight: watch::Receiver<()>) -> Result<Self> {
        let events = submit(&app, &work, &record, 0)?;
        let prompt_tokens = work.inputs.iter().map(|input| input.prompt.tokens.len()).sum();
        record.facts().reply =
            Some(ReplyFacts { model: work.model.id.clone(), prompt_tokens, ..ReplyFacts::default() });
        Ok(Self { app, work, usage: Usage::default(), record, index: 0, events, _in_flight })
    }

    pub fn model(&self) -> &ServedModel {
        &self.work.model
    }

    /// The prompt that a choice answers.
    pub fn prompt(&self, choice: usize) -> &[u32] {
        &self.work.inputs[choice / self.work.n].prompt.tokens
    }

    pub fn is_done(&self) -> bool {
        self.index == self.work.inputs.len() * self.work.n
    }

    /// The current choice's next token. After its last, the next choice is current. A cancelled wait loses nothing.
    pub async fn next(&mut self) -> Result<Progress> {
        let progress = self.events.recv().await.ok_or_else(|| {
            let message = "the reply was not being read, so its slot went to another request";
            Refusal::new(StatusCode::REQUEST_TIMEOUT, "reply_not_read", message)
        })??;
        if let Some(ending) = &progress.ending {
            let prompt_tokens = self.prompt(self.index).len();
            self.usage.add(ending, self.index.is_multiple_of(self.work.n).then_some(prompt_tokens));
            self.index += 1;
            if !self.is_done() {
                self.events = submit(&self.app, &self.work, &self.record, self.index)?;
            }
        }
        if let Some(facts) = self.record.facts().reply.as_mut()
            && progress.reading.is_none()
        {
            facts.first_token.get_or_insert_with(|| self.record.elapsed());
            facts.cached_tokens = self.usage.cached_tokens;
            // A choice's tokens are counted as they come, in case it is never finished.
            facts.completion_tokens =
                if progress.ending.is_some() { self.usage.completion_tokens } else { facts.completion_tokens + 1 };
            facts.finish_reason = if self.is_done() { progress.ending.map(|ending| ending.reason) } else { None };
        }
        Ok(progress)
    }
}
