//! Reads a request's body within the limits.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use futures_util::StreamExt;

use super::{App, Refusal, Result};
use crate::buffers::Buffer;
use crate::limits;

/// How much of a refused body is still read and dropped. A client that is cut off while it writes sees no answer.
const DISCARD_BYTES: usize = 256 << 20;

pub async fn read(request: Request, app: &App) -> Result<Buffer> {
    let most = app.plan.body_bytes();
    let too_large = || {
        let message = format!("the request's body is over the limit of {most} bytes");
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    let declared = request.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    let mut kept = match declared.unwrap_or(0) {
        length if length <= most => app.pool.buffer().map_err(Refusal::from),
        length if length > DISCARD_BYTES || request.headers().contains_key(EXPECT) => return Err(too_large()),
        _ => Err(too_large()),
    };
    let (mut chunks, mut length) = (request.into_body().into_data_stream(), 0);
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
        kept =
            kept.and_then(
                |mut buffer| {
                    if length > most { Err(too_large()) } else { Ok(buffer.extend(&chunk).map(|()| buffer)?) }
                },
            );
    }
    kept
}
