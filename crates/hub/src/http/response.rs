//! What every part of a request's handling needs of its answer.

use ureq::{Body, http};

use crate::error::Error;
use crate::names::without_query;

pub(crate) type Response = http::Response<Body>;

pub(crate) fn network(url: &str, cause: impl std::fmt::Display) -> Error {
    Error::Network { url: without_query(url).into(), cause: cause.to_string() }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
