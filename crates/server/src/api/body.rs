//! Reads a request's body within the limits, and parses it only if the result will be small too.

use std::fmt;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use futures_util::StreamExt;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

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

/// A JSON value takes some hundred times the bytes of its shortest spelling, so they are counted first.
pub fn parse(body: &[u8], context_tokens: usize) -> Result<Map<String, Value>> {
    let malformed = |cause| Refusal::bad("invalid_json", format!("the body is not a JSON object: {cause}"));
    let mut census = Census::default();
    (&mut census).deserialize(&mut serde_json::Deserializer::from_slice(body)).map_err(malformed)?;
    if census.others > limits::JSON_VALUES {
        let message = format!("the body has {} JSON values, and the limit is {}", census.others, limits::JSON_VALUES);
        Err(Refusal::bad("too_many_values", message))
    } else if census.numbers > limits::JSON_VALUES + context_tokens {
        Err(Refusal::too_long(census.numbers, context_tokens))
    } else {
        serde_json::from_slice(body).map_err(malformed)
    }
}

#[derive(Default)]
struct Census {
    /// Whole numbers from 0 up, in arrays: what token ids look like.
    numbers: usize,
    others: usize,
}

impl Census {
    fn other<E>(&mut self) -> Result<bool, E> {
        self.others += 1;
        Ok(false)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Census {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Yields true for a whole number, which it leaves to its container to count.
impl<'de> Visitor<'de> for &mut Census {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<bool, E> {
        Ok(true)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<bool, E> {
        self.other()
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<bool, E> {
        self.other()
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<bool, E> {
        self.other()
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<bool, E> {
        self.other()
    }

    fn visit_unit<E: Error>(self) -> Result<bool, E> {
        self.other()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<bool, A::Error> {
        while let Some(is_number) = items.next_element_seed(&mut *self)? {
            self.numbers += usize::from(is_number);
        }
        self.other()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<bool, A::Error> {
        while entries.next_key::<IgnoredAny>()?.is_some() {
            let is_number = entries.next_value_seed(&mut *self)?;
            self.others += usize::from(is_number);
        }
        self.other()
    }
}
