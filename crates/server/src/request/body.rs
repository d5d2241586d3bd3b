//! Reads a request's body within the limits.

use std::mem;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use futures_util::StreamExt;
use tokio::sync::watch;

use crate::app::App;
use crate::buffers::Buffer;
use crate::limits;
use crate::refusal::{Refusal, Result};
use crate::request::json_text::{self, Body};
use crate::request::media::MediaFilter;

/// How much of a refused body is still read and dropped. A client that is cut off while it writes sees no answer.
const DISCARD_BYTES: usize = 256 << 20;

/// The routes that take a conversation, which may hold images.
const CHAT_PATHS: [&str; 6] =
    ["/tokenize", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"];

/// What has been kept of a body.
struct Kept {
    buffer: Buffer,
    most_bytes: usize,
    may_hold_media: bool,
    /// Present once the body has passed the limit.
    filter: Option<MediaFilter>,
    /// From then on, the body as it came, for as long as that is within the limit for images.
    whole: Option<Buffer>,
}

pub fn too_large(most_bytes: usize) -> Refusal {
    let message = format!("the request's body is over the limit of {most_bytes} bytes");
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

impl Kept {
    fn add(mut self, chunk: &[u8], app: &App) -> Result<Self> {
        if self.filter.is_none() && self.buffer.bytes.len() + chunk.len() > self.most_bytes {
            if !self.may_hold_media {
                return Err(too_large(self.most_bytes));
            }
            let whole = mem::replace(&mut self.buffer, app.buffers.buffer()?);
            self.filter.insert(MediaFilter::default()).push(&whole.bytes, &mut self.buffer)?;
            self.whole = Some(whole);
        }
        self.whole.take_if(|whole| whole.bytes.len() + chunk.len() > self.most_bytes + app.needs.media_bytes);
        if let Some(whole) = &mut self.whole {
            whole.extend(chunk)?;
        }
        match &mut self.filter {
            Some(filter) => filter.push(chunk, &mut self.buffer)?,
            None => self.buffer.extend(chunk)?,
        }
        if self.buffer.bytes.len() > self.most_bytes { Err(too_large(self.most_bytes)) } else { Ok(self) }
    }
}

async fn read(request: Request, app: &App) -> Result<Buffer> {
    let most_bytes = app.needs.body_bytes;
    let may_hold_media = CHAT_PATHS.iter().any(|path| request.uri().path().starts_with(path));
    let most_sent_bytes = if may_hold_media { most_bytes.max(limits::BODY_WITH_MEDIA_BYTES) } else { most_bytes };
    let declared = request.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    let mut kept = match declared.unwrap_or(0) {
        length if length <= most_sent_bytes => match app.buffers.buffer() {
            Ok(buffer) => Ok(Kept { buffer, most_bytes, may_hold_media, filter: None, whole: None }),
            Err(full) => Err(full.into()),
        },
        length if length > DISCARD_BYTES || request.headers().contains_key(EXPECT) => {
            return Err(too_large(most_bytes));
        }
        _ => Err(too_large(most_bytes)),
    };
    let mut chunks = request.into_body().into_data_stream();
    let mut length = 0;
    let deadline = tokio::time::Instant::now() + limits::BODY_TIME;
    while kept.is_ok() || length <= DISCARD_BYTES {
        let wait = if kept.is_ok() { deadline } else { deadline.min(tokio::time::Instant::now() + limits::PAUSE_TIME) };
        let chunk = match tokio::time::timeout_at(wait, chunks.next()).await {
            Ok(None) => break,
            Ok(Some(Ok(chunk))) => chunk,
            Ok(Some(Err(cause))) => return kept.and(Err(Refusal::bad("invalid_body", cause))),
            Err(_) => {
                let message = format!("the request's body took over {} s", limits::BODY_TIME.as_secs());
                return kept.and(Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)));
            }
        };
        length += chunk.len();
        kept = match kept {
            Ok(_) if length > most_sent_bytes => Err(too_large(most_bytes)),
            Ok(kept) => kept.add(&chunk, app),
            refused => refused,
        };
    }
    kept.map(|kept| kept.whole.unwrap_or(kept.buffer))
}

/// A request's body. A drain waits until the receiver is dropped.
pub async fn receive(app: &App, request: Request) -> Result<(Buffer, watch::Receiver<()>)> {
    let in_flight = if app.is_draining() { None } else { Some(app.in_flight.subscribe()) };
    let body = read(request, app).await?;
    Ok((body, in_flight.ok_or_else(Refusal::draining)?))
}

/// From here on the body counts in the plan's part for reading, so a request never waits for room that it holds itself.
pub fn parse(app: &App, mut sent: Buffer) -> Result<Body> {
    json_text::parse(app, &mut sent.bytes)
}
