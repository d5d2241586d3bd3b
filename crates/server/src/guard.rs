//! Who may talk to the server: the `Host` and `Origin` checks, and the API key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{ACCEPT, AUTHORIZATION, HOST, ORIGIN, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{Error, Result};
use crate::page;
use crate::refusal::Refusal;
use crate::response::record::Record;

const ANY: &str = "*";

#[derive(Clone, Default)]
pub struct Access {
    /// With any, each request must give one. Clients share cached prefixes only under the same key.
    pub api_keys: Vec<String>,
    /// Names that `Host` may give, beside `localhost` and addresses. `*` is any.
    pub hosts: Vec<String>,
    /// Origins whose pages may call the server, beside its own. `*` is any.
    pub origins: Vec<String>,
}

impl Access {
    /// Refuses a key or a name that no request could match.
    pub fn check(&self) -> Result<()> {
        let is_name = |host: &str| host.parse::<Authority>().is_ok_and(|parsed| parsed.host() == host);
        let is_origin = |origin: &str| origin.split_once("://").is_some_and(|(_, at)| at.parse::<Authority>().is_ok());
        if self.api_keys.iter().any(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic())) {
            Err(Error::ApiKey)
        } else if let Some(host) = self.hosts.iter().find(|host| *host != ANY && !is_name(host)) {
            Err(Error::Host(host.clone()))
        } else if let Some(origin) = self.origins.iter().find(|origin| *origin != ANY && !is_origin(origin)) {
            Err(Error::Origin(origin.clone()))
        } else {
            Ok(())
        }
    }
}

pub(crate) struct Guard {
    pub access: Access,
    pub on_loopback: bool,
}

fn lists(allowed: &[String], wanted: &str) -> bool {
    allowed.iter().any(|it| it == ANY || it.eq_ignore_ascii_case(wanted))
}

impl Guard {
    /// A foreign page reaches a local server by pointing its own name at it. It cannot do that with an address.
    fn allows_host(&self, authority: &str) -> bool {
        let Some(parsed) = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@')) else {
            return false;
        };
        let address = parsed.host().trim_matches(['[', ']']).parse::<IpAddr>();
        address.is_ok_and(|address| address.is_loopback() || !self.on_loopback)
            || parsed.host().eq_ignore_ascii_case("localhost")
            || lists(&self.access.hosts, parsed.host())
    }

    fn allows_origin(&self, origin: &str, host: &str) -> bool {
        let own = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        own.is_some_and(|own| own.eq_ignore_ascii_case(host)) || lists(&self.access.origins, origin)
    }

    pub fn cors(self: Arc<Self>) -> CorsLayer {
        let listed = move |origin: &HeaderValue| origin.to_str().is_ok_and(|it| lists(&self.access.origins, it));
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| listed(origin)))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([RETRY_AFTER])
    }
}

pub(crate) async fn check_site(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let [host, origin] =
        [HOST, ORIGIN].map(|name| request.headers().get(name).map(|it| it.to_str().unwrap_or_default()));
    // Browsers always send `Host`. Health checks in HTTP/1.0 may not.
    let (code, message) = match (host, origin) {
        (Some(host), _) if !guard.allows_host(host) => {
            ("host_not_allowed", format!("the host {host:?} is not allowed; see --allow-host"))
        }
        (host, Some(origin)) if !guard.allows_origin(origin, host.unwrap_or_default()) => {
            ("origin_not_allowed", format!("the origin {origin:?} is not allowed; see --allow-origin"))
        }
        _ => return next.run(request).await,
    };
    Refusal::new(StatusCode::FORBIDDEN, code, message).into_response()
}

pub(crate) async fn check_key(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let keys = &guard.access.api_keys;
    let key =
        given_keys(request.headers()).find_map(|given| keys.iter().find(|key| given.ct_eq(key.as_bytes()).into()));
    if let Some(record) = request.extensions().get::<Arc<Record>>() {
        record.facts().api_key = key.cloned();
    }
    let path = request.uri().path();
    if path == "/health" || page::is_part(path) || keys.is_empty() || key.is_some() {
        return next.run(request).await;
    }
    let challenge = [(WWW_AUTHENTICATE, "Bearer")];
    let accepted = request.headers().get(ACCEPT).and_then(|types| types.to_str().ok()).unwrap_or_default();
    if path == "/" && accepted.contains("text/html") {
        // The page has a field for the key.
        return (StatusCode::UNAUTHORIZED, challenge, page::index()).into_response();
    }
    let refusal = Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong");
    (challenge, refusal).into_response()
}

/// Anthropic's clients send `x-api-key`, and may send another key in `Authorization` beside it.
fn given_keys(headers: &HeaderMap) -> impl Iterator<Item = Vec<u8>> {
    authorization(headers).into_iter().chain(headers.get("x-api-key").map(|key| key.as_bytes().into()))
}

fn authorization(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => BASE64_STANDARD.decode(value.trim()).ok()?.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from),
        _ => None,
    }
}
