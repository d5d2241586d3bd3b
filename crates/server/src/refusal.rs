//! The API's error bodies.

use std::fmt::Display;

use axum::Extension;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tare_engine::GrammarError;
use tare_text::FieldError;

use crate::buffers::Full;
use crate::job::Failure;

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

/// A message may quote the request, but not at length.
const MESSAGE_BYTES: usize = 600;
const TOO_LONG: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub struct Refusal {
    status: StatusCode,
    code: &'static str,
    /// Holds none of the request's text, so that it can be logged.
    message: String,
    /// Goes on from the message, for the client alone.
    quotation: String,
    param: Option<String>,
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MESSAGE_BYTES)].into()
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: shortened(&message.to_string()), quotation: String::new(), param: None }
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(shortened(param)), ..self }
    }

    /// Adds a cause that may quote the request.
    pub fn quoting(self, cause: impl Display) -> Self {
        Self { quotation: shortened(&format!(": {cause}")), ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn code(&self) -> &'static str {
        self.code
    }

    pub fn is_too_long(&self) -> bool {
        self.code == TOO_LONG
    }

    /// For the client.
    pub fn message(&self) -> String {
        format!("{}{}", self.message, self.quotation)
    }

    /// For the log.
    pub fn reason(&self) -> String {
        format!(
            "{}: {}",
            self.code,
            self.message.chars().map(|it| if it.is_control() { ' ' } else { it }).collect::<String>()
        )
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

    /// In the words that clients look for, to learn that they should shorten the conversation.
    pub fn too_long(tokens: usize, uncounted_bytes: usize, context_tokens: usize) -> Self {
        let mut message = format!("prompt is too long: {tokens} tokens > {context_tokens} maximum");
        if uncounted_bytes > 0 {
            message += &format!(", with {uncounted_bytes} more bytes not counted");
        }
        Self::bad(TOO_LONG, message)
    }

    /// For the grammar that `param` asks for.
    pub fn of_grammar(param: &str, error: GrammarError) -> Self {
        match error {
            GrammarError::OverLimit(fault) => Self::invalid(param, fault),
            other => Self::from(Failure::Grammar(other)).about(param),
        }
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
    }

    pub fn queue_is_full(id: &str) -> Self {
        Self::busy(format!("the queue for {id} is full"))
    }

    pub fn load_failed(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_load_failed", message)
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
        json!({"error": {"message": self.message(), "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Full> for Refusal {
    fn from(full: Full) -> Self {
        match full {
            Full::ForNow => Self::busy(full),
            Full::ForGood(_) => Self::bad("reply_too_large", full),
        }
    }
}

impl From<FieldError> for Refusal {
    fn from(fault: FieldError) -> Self {
        Self::invalid(fault.key, "is not valid").quoting(fault.cause)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Engine(cause) => Self::internal(cause),
            Failure::Image(cause) => Self::bad("invalid_value", "an image cannot be read").quoting(cause),
            Failure::Grammar(GrammarError::Unsound(cause)) => {
                Self::bad("invalid_schema", "the schema cannot be enforced").quoting(cause)
            }
            Failure::Grammar(error) => Self::bad("invalid_schema", error),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let passing = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status);
        let headers = passing.then_some([(RETRY_AFTER, "1"), (CONNECTION, "close")]);
        let body = ([(CONTENT_TYPE, "application/json")], self.body().to_string());
        (self.status, headers, Extension(self), body).into_response()
    }
}
