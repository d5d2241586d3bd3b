//! HTTP requests: redirects, the hub's token, and what a refusal means.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::Agent;
use ureq::http::{self, Method, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::proxy;
use super::response::{Response, explanation, header, network};
use super::retry::{self, Failure, Patience};
use crate::error::{Error, Result, printable};
use crate::names::without_query;
use crate::settings::{HubSettings, variable};

/// The most of an answer that is read whole.
const BODY_BYTES: u64 = 64 << 20;
const NOT_IN_URLS: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
/// For an answer to begin, and for each further byte of it, unless a variable says otherwise.
const ANSWER_TIME: Duration = Duration::from_secs(30);
const REDIRECTS: usize = 10;

#[derive(Clone)]
pub struct Client {
    pub(crate) hub: HubSettings,
    /// Made at the first request, so that a local model never loads certificates.
    agent: Arc<OnceLock<Agent>>,
    fetched_bytes: Arc<AtomicU64>,
    /// The hub's answer to the token, once it has refused that and served a request without it.
    token_refusal: Arc<OnceLock<String>>,
}

/// What to ask of a URL.
#[derive(Clone, Copy)]
pub(crate) enum Ask {
    /// The headers of the hub's own answer, even if that points to a file store.
    Head,
    Whole,
    /// Bytes from `start` to `last` inclusive.
    Range {
        start: u64,
        last: u64,
    },
}

impl Client {
    pub fn new(hub: HubSettings) -> Self {
        Self { hub, agent: Arc::default(), fetched_bytes: Arc::default(), token_refusal: Arc::default() }
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn count(&self, bytes: usize) {
        self.fetched_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Any status from 400 up is an error, except 416: a range past the end.
    pub(crate) fn request(&self, url: &str, ask: Ask) -> Result<Response> {
        retry::run(Patience::Retries, || self.attempt(url, ask))
    }

    /// The whole of a small answer.
    pub(crate) fn body(&self, url: &str, patience: Patience) -> Result<Vec<u8>> {
        retry::run(patience, || {
            let mut body = Vec::new();
            let reader = self.attempt(url, Ask::Whole)?.into_body().into_reader();
            let read = reader.take(BODY_BYTES).read_to_end(&mut body);
            self.count(body.len());
            read.map(|_| body).map_err(|cause| Failure::passing(network(url, cause), None))
        })
    }

    fn attempt(&self, url: &str, ask: Ask) -> Result<Response, Failure> {
        let mut uri = parse(url).map_err(|cause| network(url, cause))?;
        if self.is_hub(&uri) && self.hub.offline {
            return Err(network(url, "not in the cache, and HF_HUB_OFFLINE forbids the network").into());
        }
        for _ in 0..=REDIRECTS {
            let response = self.hop(url, &uri, ask)?;
            let location = header(&response, "Location").filter(|_| response.status().is_redirection());
            let names_the_file = matches!(ask, Ask::Head) && header(&response, "X-Linked-ETag").is_some();
            let Some(location) = location.filter(|_| !names_the_file) else {
                return self.judge(url, response, self.is_hub(&uri));
            };
            let next = parse(&resolve(&uri, location)).map_err(|cause| network(url, cause))?;
            if matches!(ask, Ask::Head) && !self.is_hub(&next) && header(&response, "X-Repo-Commit").is_some() {
                return Ok(response);
            }
            uri = next;
        }
        Err(network(url, format!("more than {REDIRECTS} redirects")).into())
    }

    /// One request of a chain of redirects. Only the hub is sent the token. It refuses an expired one even for a public
    /// model, so the request is then tried without.
    fn hop(&self, url: &str, uri: &Uri, ask: Ask) -> Result<Response, Failure> {
        let sends_token = self.is_hub(uri) && self.token_refusal.get().is_none();
        let token = if sends_token { self.hub.token.as_deref() } else { None };
        let mut response = self.send(url, uri, ask, token)?;
        if token.is_none() || response.status() != 401 {
            return Ok(response);
        }
        let anonymous = self.send(url, uri, ask, None)?;
        if anonymous.status() == 401 {
            return Ok(response);
        }
        if anonymous.status().as_u16() < 400 {
            let refusal = format!("the hub refused {} with {}", self.hub.token_origin(), self.answer(&mut response));
            log::warn!("{}; going on without it", printable(&refusal));
            let _ = self.token_refusal.set(refusal);
        }
        Ok(anonymous)
    }

    fn judge(&self, url: &str, mut response: Response, at_hub: bool) -> Result<Response, Failure> {
        let status = response.status().as_u16();
        if status < 400 || status == 416 {
            return Ok(response);
        }
        let refusal = format!("the server answered {}", self.answer(&mut response));
        Err(match status {
            404 => Error::missing(without_query(url), refusal).into(),
            401 | 403 if at_hub => network(url, format!("{refusal}; {}", self.advice_on_access())).into(),
            408 | 429 | 500 | 502..=504 => Failure::passing(network(url, refusal), retry::asked_wait(&response)),
            _ => network(url, refusal).into(),
        })
    }

    /// The status of a refusal, with the server's own words.
    fn answer(&self, response: &mut Response) -> String {
        let Some(mut words) = explanation(response) else { return response.status().to_string() };
        if let Some(token) = &self.hub.token {
            words = words.replace(token, "[token]");
        }
        format!("{} ({words})", response.status())
    }

    fn advice_on_access(&self) -> String {
        match (self.token_refusal.get(), &self.hub.token) {
            (Some(refusal), _) => format!("this needs a token, and {refusal}"),
            (None, Some(_)) => {
                format!("check the model's name, and that {} is valid and gives access to it", self.hub.token_origin())
            }
            (None, None) => "the model is gated, private or misspelt: check its name, or set HF_TOKEN".into(),
        }
    }

    /// The proxy is chosen anew for each hop, since a redirect may lead to another host.
    fn send(&self, url: &str, uri: &Uri, ask: Ask, token: Option<&str>) -> Result<Response, Failure> {
        let (method, timeout) = match ask {
            Ask::Head => (Method::HEAD, timeout("HF_HUB_ETAG_TIMEOUT")),
            _ => (Method::GET, timeout("HF_HUB_DOWNLOAD_TIMEOUT")),
        };
        let mut request = http::Request::builder().method(method).uri(uri).header("Accept-Encoding", "identity");
        if let Ask::Range { start, last } = ask {
            request = request.header("Range", format!("bytes={start}-{last}"));
        }
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let proxy = proxy::for_uri(uri, variable).map_err(|cause| network(url, cause))?;
        let via = proxy.as_ref().map_or(String::new(), |it| format!(", through the proxy {}:{}", it.host(), it.port()));
        let agent = self.agent.get_or_init(new_agent);
        let request = agent
            .configure_request(request.body(()).map_err(|cause| network(url, cause))?)
            .proxy(proxy)
            .timeout_connect(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout));
        agent.run(request.build()).map_err(|cause| {
            let error = network(url, format!("{cause}{via}"));
            if retry::may_pass(&cause) { Failure::passing(error, None) } else { error.into() }
        })
    }

    fn is_hub(&self, uri: &Uri) -> bool {
        self.hub
            .endpoint
            .parse()
            .is_ok_and(|hub: Uri| hub.scheme() == uri.scheme() && hub.authority() == uri.authority())
    }
}

/// An HTTP agent that follows no redirect, and takes no status for an error.
pub fn new_agent() -> Agent {
    // The checksums need ring anyway, and the default provider takes two minutes to compile.
    #[expect(deprecated, reason = "it has no post-quantum key exchange")]
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    Agent::config_builder()
        .user_agent(concat!("tare/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
        .max_redirects(0)
        .http_status_as_error(false)
        .build()
        .into()
}

/// The whole seconds that a variable gives.
fn timeout(name: &str) -> Duration {
    let seconds = variable(name).and_then(|seconds| seconds.parse::<u32>().ok()).filter(|&seconds| seconds > 0);
    seconds.map_or(ANSWER_TIME, |seconds| Duration::from_secs(seconds.into()))
}

fn parse(url: &str) -> Result<Uri, http::uri::InvalidUri> {
    utf8_percent_encode(url, NOT_IN_URLS).to_string().parse()
}

/// Where the `Location` of an answer from `base` points.
fn resolve(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or("https");
    let host = base.authority().map_or("", |authority| authority.as_str());
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    match location {
        _ if without_query(location).contains("://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ if location.starts_with('?') => format!("{scheme}://{host}{}{location}", base.path()),
        _ => format!("{scheme}://{host}{folder}/{location}"),
    }
}
