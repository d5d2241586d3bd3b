//! HTTP requests, and a remote file read by ranges.

use std::io::{self, Cursor, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::http::{self, Method, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, ResponseExt};

use crate::error::{Error, Result};
use crate::hub::HubSettings;
use crate::location::without_query;

const NOT_IN_URLS: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
const ANSWER_TIME: Duration = Duration::from_secs(30);
/// A body that takes longer is dropped and asked for again from where it stopped, so a stall cannot hang a run.
const BODY_TIME: Duration = Duration::from_secs(120);
/// Ranges start small, since most safetensors headers are, and grow for a GGUF's megabytes of vocabulary.
const FIRST_RANGE_BYTES: u64 = 64 << 10;
const LARGEST_RANGE_BYTES: u64 = 1 << 20;
/// Tries in a row that may bring nothing.
pub(crate) const TRIES: u32 = 3;

pub(crate) type Response = http::Response<Body>;

#[derive(Clone)]
pub(crate) struct Client {
    pub hub: HubSettings,
    /// Made at the first request, so that a local model never loads certificates.
    agent: Arc<OnceLock<Agent>>,
    fetched_bytes: Arc<AtomicU64>,
}

/// What to ask of a URL.
#[derive(Clone, Copy)]
pub(crate) enum Ask {
    /// The headers of the first answer, even if it is a redirect.
    Head,
    Whole {
        patient: bool,
    },
    /// Bytes from `start` to `last` inclusive, or to the end.
    Range {
        start: u64,
        last: Option<u64>,
    },
}

impl Client {
    pub fn new(hub: HubSettings) -> Self {
        Self { hub, agent: Arc::default(), fetched_bytes: Arc::default() }
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes.load(Ordering::Relaxed)
    }

    pub fn count(&self, bytes: usize) {
        self.fetched_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Any status from 400 up is an error, except 416: a range past the end.
    pub fn request(&self, url: &str, ask: Ask) -> Result<Response> {
        let uri: Uri =
            utf8_percent_encode(url, NOT_IN_URLS).to_string().parse().map_err(|cause| network(url, cause))?;
        let at_hub = self.is_hub(&uri);
        if at_hub && self.hub.offline {
            return Err(network(url, "not in the cache, and HF_HUB_OFFLINE forbids the network"));
        }
        let mut response = self.send(&uri, ask).map_err(|cause| network(url, cause))?;
        // Redirects are followed without the token. If the hub itself then wants it, that is a new request to the hub.
        let landed = response.get_uri().clone();
        if matches!(response.status().as_u16(), 401 | 403) && at_hub && landed != uri && self.is_hub(&landed) {
            response = self.send(&landed, ask).map_err(|cause| network(url, cause))?;
        }
        let status = response.status();
        let advice = match (status.as_u16(), at_hub, &self.hub.token) {
            (..=399 | 416, ..) => return Ok(response),
            (404, ..) => return Err(Error::missing(without_query(url), format!("the server answered {status}"))),
            (401 | 403, true, None) => "; the model is gated, private or misspelt: check its name, or set HF_TOKEN",
            (401 | 403, true, Some(_)) => "; check the model's name, and that your HF_TOKEN gives access to it",
            _ => "",
        };
        Err(network(url, format!("the server answered {status}{advice}")))
    }

    fn send(&self, uri: &Uri, ask: Ask) -> Result<Response, ureq::Error> {
        let method = if let Ask::Head = ask { Method::HEAD } else { Method::GET };
        let mut request = http::Request::builder().method(method).uri(uri).header("Accept-Encoding", "identity");
        if let Ask::Range { start, last } = ask {
            request =
                request.header("Range", format!("bytes={start}-{}", last.map_or(String::new(), |n| n.to_string())));
        }
        if let Some(token) = self.hub.token.as_ref().filter(|_| self.is_hub(uri)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let agent = self.agent.get_or_init(new_agent);
        let request = agent.configure_request(request.body(())?);
        agent.run(match ask {
            Ask::Head => request.max_redirects(0).build(),
            Ask::Whole { patient: true } => request.timeout_recv_body(None).build(),
            _ => request.build(),
        })
    }

    fn is_hub(&self, uri: &Uri) -> bool {
        self.hub
            .endpoint
            .parse()
            .is_ok_and(|hub: Uri| hub.scheme() == uri.scheme() && hub.authority() == uri.authority())
    }
}

fn new_agent() -> Agent {
    Agent::config_builder()
        .user_agent(concat!("tare/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::Never)
        .http_status_as_error(false)
        .timeout_connect(Some(ANSWER_TIME))
        .timeout_recv_response(Some(ANSWER_TIME))
        .timeout_recv_body(Some(BODY_TIME))
        .build()
        .into()
}

pub(crate) fn network(url: &str, cause: impl std::fmt::Display) -> Error {
    Error::Network { url: without_query(url).into(), cause: cause.to_string() }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// What an answer holds of a file.
pub(crate) struct Extent {
    /// False where the server ignored the range, and is sending the whole file.
    pub ranged: bool,
    pub file_bytes: Option<u64>,
}

impl Extent {
    /// Of the answer to a range that began at `start`.
    pub fn of(url: &str, response: &Response, start: u64) -> Result<Self> {
        let range = header(response, "Content-Range").and_then(|range| range.strip_prefix("bytes ")?.split_once('/'));
        let file_bytes = range.and_then(|(_, total)| total.parse().ok());
        match response.status().as_u16() {
            200 => Ok(Self { ranged: false, file_bytes: response.body().content_length() }),
            206 if range.is_some_and(|(span, _)| span.starts_with(&format!("{start}-"))) => {
                Ok(Self { ranged: true, file_bytes })
            }
            416 => Ok(Self { ranged: true, file_bytes: file_bytes.or(Some(start)) }),
            status => Err(network(url, format!("the server's answer ({status}) is not the range that was asked for"))),
        }
    }
}

/// Reads a remote file from its start, fetching little more than is read.
pub(crate) struct RemoteFile {
    client: Client,
    url: String,
    pub bytes: Option<u64>,
    /// Bytes received so far; the last of them wait in `piece`.
    received: u64,
    piece: Cursor<Vec<u8>>,
    /// The whole file, from a server that ignores ranges. Dropping it hangs up.
    whole: Option<Box<dyn Read>>,
}

impl RemoteFile {
    pub fn open(client: &Client, url: &str) -> Result<Self> {
        let (client, piece) = (client.clone(), Cursor::default());
        let mut file = Self { client, url: url.into(), bytes: None, received: 0, piece, whole: None };
        file.next_piece()?;
        Ok(file)
    }

    fn next_piece(&mut self) -> Result<()> {
        let mut piece = Vec::new();
        let mut outcome = Ok(());
        for _ in 0..TRIES {
            outcome = self.receive(&mut piece)?;
            if self.whole.is_none() && !piece.is_empty() {
                // The next range starts where this one was cut.
                outcome = Ok(());
            }
            if outcome.is_ok() || self.whole.is_some() {
                break;
            }
        }
        self.piece = Cursor::new(piece);
        outcome
            .map_err(|cause| network(&self.url, format!("the connection was cut at byte {}: {cause}", self.received)))
    }

    /// The inner error is a transfer that broke off, and may be tried again.
    fn receive(&mut self, piece: &mut Vec<u8>) -> Result<io::Result<()>> {
        if self.bytes.is_some_and(|bytes| self.received >= bytes) {
            return Ok(Ok(()));
        }
        let (start, before) = (self.received, piece.len());
        let outcome = match &mut self.whole {
            Some(body) => body.take(FIRST_RANGE_BYTES).read_to_end(piece),
            None => {
                let length = (3 * start).clamp(FIRST_RANGE_BYTES, LARGEST_RANGE_BYTES);
                let last = (start + length).min(self.bytes.unwrap_or(u64::MAX)) - 1;
                let response = self.client.request(&self.url, Ask::Range { start, last: Some(last) })?;
                let extent = Extent::of(&self.url, &response, start)?;
                if start > 0 && (!extent.ranged || self.bytes.is_some_and(|known| extent.file_bytes != Some(known))) {
                    return Err(network(&self.url, "the file changed, or ranges stopped, while it was being read"));
                }
                self.bytes = extent.file_bytes;
                if response.status() == 416 {
                    return Ok(Ok(()));
                }
                let mut body = response.into_body().into_reader();
                let outcome = (&mut body).take(length).read_to_end(piece);
                if extent.ranged {
                    // Seeing the body's end frees the connection for the next range.
                    let _ = body.read(&mut [0]);
                } else {
                    self.whole = Some(Box::new(body));
                }
                outcome
            }
        };
        self.client.count(piece.len() - before);
        self.received += (piece.len() - before) as u64;
        Ok(outcome.map(drop))
    }
}

impl Read for RemoteFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.next_piece().map_err(io::Error::other)?;
        }
        self.piece.read(buffer)
    }
}
