//! A job as the engine's scheduler sees it, and the events that it sends to its client.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tare_engine::{Drawing, Error, Guesses, ImageSpan, Logprobs, Output, Reuse, Task};

use super::reply::Reply;
use crate::job::{Ending, Event, Failure, Job, Progress, Purpose, Reading};
use crate::journal::Journal;
use crate::model::Judge;

/// Reading a prompt is logged this often, and also after each quarter of one that has [`LONG_PROMPT_TOKENS`].
const PROGRESS_TIME: Duration = Duration::from_secs(5);
const LONG_PROMPT_TOKENS: usize = 2048;

pub struct Running {
    job: Job,
    journal: Journal,
    /// Made once the job has a slot, since its grammar is in that slot's share of the plan.
    reply: Option<Reply>,
    cached_tokens: usize,
    /// The prompt's tokens that have been scored. The request has counted them against its buffers.
    echoed: Vec<Logprobs>,
    last_sent: Instant,
    /// When the prompt's progress was last logged, and the tokens then held.
    logged_at: Instant,
    logged_tokens: usize,
}

impl Running {
    pub fn new(job: Job, journal: Journal) -> Self {
        let now = Instant::now();
        Self {
            job,
            journal,
            reply: None,
            cached_tokens: 0,
            echoed: Vec::new(),
            last_sent: now,
            logged_at: now,
            logged_tokens: 0,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.job.events.is_closed()
    }

    /// How long the reply has waited for its client to read.
    pub fn paused_for(&self) -> Duration {
        if self.job.events.capacity() == 0 { self.last_sent.elapsed() } else { Duration::ZERO }
    }

    /// It leaves room for the first token, so a client that does not read holds nothing up.
    fn report_reading(&mut self, processed: usize) {
        if self.job.rules.reports_reading && self.job.events.capacity() > 1 {
            let reading = Reading { total: self.prompt().len(), cache: self.cached_tokens, processed };
            self.send(Ok(Progress { reading: Some(reading), ..Progress::default() }));
        }
    }

    /// Returns whether the reply goes on.
    fn send(&mut self, event: Event) -> bool {
        let goes_on = event.as_ref().is_ok_and(|progress| progress.ending.is_none());
        self.job.model.metrics.failed.inc_by(event.is_err().into());
        if !goes_on {
            // The slot's next reply may begin before this task is dropped.
            self.reply = None;
        }
        // A task is ready only when there is room, so this fails only for a client that has left.
        let _ = self.job.events.try_send(event);
        self.last_sent = Instant::now();
        goes_on
    }
}

impl Task for Running {
    fn prompt(&self) -> &[u32] {
        &self.job.input.prompt.tokens
    }

    fn images(&self) -> &[ImageSpan] {
        &self.job.input.prompt.images
    }

    fn reuse(&self) -> Reuse<'_> {
        let mut reuse = Reuse::default();
        reuse.afresh = self.job.rules.afresh;
        reuse.salt = self.job.salt.as_deref();
        reuse.passing_tokens = self.prompt().len() - self.job.input.lasting_tokens;
        reuse.forks = &self.job.input.forks;
        reuse
    }

    fn output(&self) -> Output {
        match (self.job.rules.purpose, &self.job.model.judge) {
            (Purpose::Embedding, _) | (Purpose::Relevance, Some(Judge::Direction(_))) => Output::State,
            _ if self.job.rules.scores_prompt => Output::EveryToken,
            _ => Output::LastToken,
        }
    }

    fn score(&mut self, position: usize, logits: &[f32]) {
        let scored = Logprobs::of(logits, self.prompt()[position], self.job.request.sampling.top_logprobs.unwrap_or(0));
        self.echoed.truncate(position - 1);
        self.echoed.reserve_exact(self.prompt().len() - position);
        self.echoed.push(scored);
    }

    fn is_ready(&self) -> bool {
        self.job.events.capacity() > 0 && !self.is_abandoned()
    }

    fn begin(&mut self, cached_tokens: usize) -> ControlFlow<()> {
        if self.job.rules.purpose == Purpose::Reply {
            match Reply::new(&self.job.model, &self.job, cached_tokens) {
                Ok(reply) => self.reply = Some(reply),
                Err(failure) => {
                    self.send(Err(failure));
                    return ControlFlow::Break(());
                }
            }
        }
        self.cached_tokens = cached_tokens;
        self.job.model.metrics.prompt_tokens.inc_by(self.prompt().len() as u64);
        self.job.model.metrics.cached_tokens.inc_by(cached_tokens as u64);
        self.logged_at = Instant::now();
        self.logged_tokens = cached_tokens;
        self.report_reading(cached_tokens);
        ControlFlow::Continue(())
    }

    fn advance(&mut self, held: usize) {
        self.report_reading(held);
        let whole = self.prompt().len();
        let since = self.logged_at.elapsed();
        let read = held - self.logged_tokens;
        if since >= PROGRESS_TIME || whole >= LONG_PROMPT_TOKENS && 4 * read >= whole {
            let percent = 100 * held / whole;
            let rate = read as f64 / since.as_secs_f64();
            let id = &self.job.model.id;
            self.journal.line(format!("{id}: prompt progress {percent}%, {held} of {whole} tokens at {rate:.0}/s"));
            self.logged_at = Instant::now();
            self.logged_tokens = held;
        }
    }

    fn count_guesses(&mut self, guesses: Guesses) {
        self.job.model.metrics.drafted_tokens.inc_by(guesses.drafted_tokens as u64);
        self.job.model.metrics.accepted_tokens.inc_by(guesses.accepted_tokens as u64);
    }

    fn lose_pages(&mut self) {
        self.job.model.metrics.recomputed.inc();
        self.journal
            .once(format!("{}'s cache is full, so some replies are read again; see --cache-tokens", self.job.model.id));
    }

    fn draw(&mut self, logits: &mut [f32]) -> Option<u32> {
        let Some(reply) = &mut self.reply else {
            let values = match (self.job.rules.purpose, &self.job.model.judge) {
                (Purpose::Relevance, Some(judge)) => vec![judge.relevance(logits)],
                _ => logits.to_vec(),
            };
            let cached_tokens = self.cached_tokens;
            let ending =
                Ending { reason: "stop", stop_string: None, cached_tokens, completion_tokens: 0, reasoning_tokens: 0 };
            self.send(Ok(Progress { values, ending: Some(ending), ..Progress::default() }));
            return None;
        };
        if reply.last_token().is_none() {
            self.job.model.metrics.first_token.observe(self.job.submitted.elapsed().as_secs_f64());
        }
        let echoed = std::mem::take(&mut self.echoed);
        let had_looped = reply.has_looped();
        let event = reply.draw(&self.job.model, &self.job, logits).map(|progress| Progress { echoed, ..progress });
        if reply.has_looped() && !had_looped {
            self.journal.line(format!("{}: a reply's thinking repeated itself, so it is closed", self.job.model.id));
        }
        let token = reply.last_token().copied();
        if self.send(event) { token } else { None }
    }

    fn drawing(&mut self) -> Option<Drawing<'_>> {
        self.reply.as_mut()?.drawing(&self.job.model.tokenizer)
    }

    fn fail(&mut self, error: Arc<Error>) {
        let failure = match &*error {
            Error::Image(fault) => {
                if let Some(hash) = fault.image_hash() {
                    self.job.model.damaged_images.add(hash, fault.cause());
                }
                Failure::Image(fault.to_string())
            }
            other => Failure::Engine(other.to_string()),
        };
        self.send(Err(failure));
    }
}
