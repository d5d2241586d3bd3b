//! The API's error bodies.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::http::header::{CONNECTION, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::buffers::Full;
use crate::job::Failure;

/// A message may quote the request, but not at length.
const MESSAGE_BYTES: usize = 600;

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MESSAGE_BYTES)].into()
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: shortened(&message.to_string()), param: None }
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(shortened(param)), ..self }
    }

    pub fn bad(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// `fault` goes on from the parameter's name.
    pub fn invalid(param: &str, fault: impl Display) -> Self {
        Self::bad("invalid_value", format!("`{param}` {fault}")).about(param)
    }

    /// `detail` goes on from "is not supported".
    pub fn unsupported(param: &str, detail: impl Display) -> Self {
        Self::bad("unsupported_parameter", format!("`{param}` is not supported{detail}")).about(param)
    }

    pub fn too_long(tokens: usize, context_tokens: usize) -> Self {
        let message = format!("the prompt has {tokens} tokens, but the maximum context length is {context_tokens}");
        Self::bad("context_length_exceeded", message)
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
    }

    pub fn draining() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "draining", "the server is shutting down")
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Full> for Refusal {
    fn from(full: Full) -> Self {
        Self::busy(full)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Engine(_) => Self::internal(failure),
            Failure::Grammar(_) => Self::bad("invalid_schema", failure),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let passing = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status);
        let headers = passing.then_some([(RETRY_AFTER, "1"), (CONNECTION, "close")]);
        (self.status, headers, super::json(&self.body())).into_response()
    }
}
