//! Which failures are tried again, and after how long.

use std::io::ErrorKind;
use std::time::{Duration, SystemTime};

use backon::{BlockingRetryable, ExponentialBuilder};

use super::response::{Response, header};
use crate::error::{Error, Result};

const RETRIES: usize = 5;
/// Each further pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes. A server that asks for more is reported, not waited for.
const LONGEST_PAUSE: Duration = Duration::from_secs(330);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Retries,
    /// For a caller that has something to fall back on.
    OneTry,
}

pub(super) struct Failure {
    error: Error,
    may_pass: bool,
    asked_wait: Option<Duration>,
}

impl Failure {
    pub fn passing(error: Error, asked_wait: Option<Duration>) -> Self {
        Self { error, may_pass: asked_wait.is_none_or(|wait| wait <= LONGEST_PAUSE), asked_wait }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, may_pass: false, asked_wait: None }
    }
}

pub(super) fn run<T>(patience: Patience, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let retries = if patience == Patience::Retries { RETRIES } else { 0 };
    let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(retries).with_jitter();
    attempt
        .retry(pauses)
        .when(|failure| failure.may_pass)
        .notify(|failure, pause| {
            let wait = pause.max(failure.asked_wait.unwrap_or_default());
            log::warn!("{}; trying again in {:.1} s", failure.error, wait.as_secs_f64());
            // The back-off's own pause follows.
            std::thread::sleep(wait - pause);
        })
        .call()
        .map_err(|failure| match (failure.error, failure.asked_wait) {
            (Error::Network { url, cause }, Some(wait)) => {
                Error::Network { url, cause: format!("{cause}, and asks for a wait of {} s", wait.as_secs()) }
            }
            (error, _) => error,
        })
}

/// Waits before taking up a transfer that has broken off `fruitless` times in a row with nothing new.
pub(crate) fn pause_after(fruitless: u32) {
    std::thread::sleep(FIRST_PAUSE * fruitless);
}

/// A connection that was dropped or stalled. No route, no such host and no listener mean that the user is offline,
/// and should hear so at once.
pub(super) fn may_pass(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    match error {
        ureq::Error::Timeout(stage) => *stage != ureq::Timeout::Resolve,
        ureq::Error::Io(cause) => {
            matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof)
        }
        _ => false,
    }
}

/// From `Retry-After`, in seconds or as a date, or else from the hub's `RateLimit: "api";r=0;t=55`.
pub(super) fn asked_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date: &str| httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).ok();
    let window = || header(response, "RateLimit")?.split(';').find_map(|part| seconds(part.trim().strip_prefix("t=")?));
    match header(response, "Retry-After") {
        Some(wait) => seconds(wait).or_else(|| until(wait)),
        None => window().filter(|_| response.status() == 429),
    }
}
