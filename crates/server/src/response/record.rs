//! The log's line for one request.

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::app::App;
use crate::journal::quoted;
use crate::page;
use crate::refusal::Refusal;

/// Written when the last of those who work on the request lets go of it, which for a stream is long after the headers.
pub struct Record {
    app: Arc<App>,
    method: Method,
    path: String,
    started: Instant,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub struct Facts {
    /// `None` if the client left before any answer.
    status: Option<StatusCode>,
    /// The key that let the request in. It is never logged.
    pub api_key: Option<String>,
    pub refusal: Option<Refusal>,
    pub reply: Option<ReplyFacts>,
}

#[derive(Default)]
pub struct ReplyFacts {
    pub model: String,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub first_token: Option<Duration>,
    /// That of the last choice. `None` if it was not reached.
    pub finish_reason: Option<&'static str>,
}

pub async fn keep(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let path = quoted(request.uri().path());
    let record = Arc::new(Record { app, method, path, started: Instant::now(), facts: Mutex::default() });
    request.extensions_mut().insert(record.clone());
    let response = next.run(request).await;
    let mut facts = record.facts();
    facts.status = Some(response.status());
    facts.refusal = response.extensions().get().cloned();
    drop(facts);
    response
}

impl Record {
    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    fn line(&self) -> Result<String, std::fmt::Error> {
        let facts = self.facts();
        let whole = self.elapsed();
        let status = facts.status.map_or("unanswered".into(), |status| status.as_u16().to_string());
        let mut line =
            format!("{} {} {status} in {:.3} s", quoted(self.method.as_str()), self.path, whole.as_secs_f64());
        if let Some(reply) = &facts.reply {
            let ReplyFacts { prompt_tokens, cached_tokens, completion_tokens, .. } = reply;
            write!(line, " | {} | prompt {prompt_tokens} tokens, {cached_tokens} cached", reply.model)?;
            write!(line, " | reply {completion_tokens} tokens")?;
            if let Some(first) = reply.first_token {
                write!(line, ", the first after {:.3} s", first.as_secs_f64())?;
                if *completion_tokens > 1 {
                    write!(line, ", then {:.1}/s", (completion_tokens - 1) as f64 / (whole - first).as_secs_f64())?;
                }
            }
            if facts.refusal.is_none() {
                write!(line, " | {}", reply.finish_reason.unwrap_or("the client left"))?;
            }
        }
        if let Some(refusal) = &facts.refusal {
            write!(line, " | {}", refusal.reason())?;
        }
        Ok(line)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        // The page asks for this several times a second while a reply is written.
        if self.path != page::MARKDOWN_PATH || self.facts().refusal.is_some() {
            self.app.journal.line(self.line().unwrap_or_default());
        }
        if self.method == Method::POST {
            self.app.ended.notify_one();
        }
    }
}
