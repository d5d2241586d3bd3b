//! An answer that is sent whole, and counted against the pool until it has gone.

use std::io;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::buffers::{Buffer, Buffers};
use crate::refusal::{Refusal, Result};

/// `value` as JSON, for a request that already has `held_bytes` of the buffers.
pub fn leased(buffers: &Buffers, held_bytes: usize, value: &impl Serialize) -> Result<Buffer> {
    // Measured first, to tell a reply that can never fit from one that came at a busy moment.
    let mut length = Length(0);
    serde_json::to_writer(&mut length, value).map_err(Refusal::internal)?;
    buffers.could_hold(held_bytes + length.0)?;
    let mut body = Buffer { lease: buffers.lease(length.0)?, bytes: Vec::with_capacity(length.0) };
    serde_json::to_writer(&mut body.bytes, value).map_err(Refusal::internal)?;
    Ok(body)
}

pub fn response(json: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], json.into()).into_response()
}

/// For a value that is always small.
pub fn json(value: &serde_json::Value) -> Response {
    response(value.to_string())
}

impl From<Buffer> for Body {
    fn from(buffer: Buffer) -> Self {
        Bytes::from_owner(buffer).into()
    }
}

/// Counts the bytes written to it.
struct Length(usize);

impl io::Write for Length {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
