//! What every part of a request's handling needs of its answer.

use serde_json::Value;
use ureq::{Body, http};

use crate::error::Error;
use crate::names::without_query;

/// The most of a refusal's body that is read for its message.
const REFUSAL_BYTES: u64 = 4096;

pub(crate) type Response = http::Response<Body>;

pub(crate) fn network(url: &str, cause: impl std::fmt::Display) -> Error {
    Error::Network { url: without_query(url).into(), cause: cause.to_string() }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Why the hub refused. It says so in a header, or else in the `error` of a JSON body.
pub(super) fn explanation(response: &mut Response) -> Option<String> {
    if let Some(message) = response.headers().get("X-Error-Message") {
        return Some(String::from_utf8_lossy(message.as_bytes()).into());
    }
    let body = response.body_mut().with_config().limit(REFUSAL_BYTES).read_to_vec().ok()?;
    Some(serde_json::from_slice::<Value>(&body).ok()?["error"].as_str()?.into())
}
