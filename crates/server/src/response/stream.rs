//! Sends a run as a stream, in whichever dialect was asked for.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::job::Progress;
use crate::limits;
use crate::refusal::{Refusal, Result};
use crate::response::non_streaming;
use crate::response::run::Run;

const EVENTS: &str = "text/event-stream";

/// How one API spells a stream.
pub trait Dialect: Send + 'static {
    const CONTENT_TYPE: &str = EVENTS;

    /// Sent at once, before the request has a slot.
    fn begin(&mut self, _run: &Run, _frames: &mut Frames) {}

    /// Sent for each token, and for the last must end the stream.
    fn advance(&mut self, run: &mut Run, progress: Progress, frames: &mut Frames) -> Result<()>;

    /// Sent when nothing else has been for a while, so that neither the client nor a proxy gives up.
    fn heartbeat(&mut self, _run: &Run, frames: &mut Frames) {
        frames.0.push(Bytes::from_static(b":\n\n"));
    }

    /// Ends a stream that cannot go on.
    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames);
}

/// Events that are ready to be sent.
#[derive(Default)]
pub struct Frames(Vec<Bytes>);

impl Frames {
    /// An event with no name.
    pub fn data(&mut self, value: &impl Serialize) {
        self.text(&serde_json::to_string(value).expect("every key is a string"));
    }

    pub fn text(&mut self, line: &str) {
        self.0.push(format!("data: {line}\n\n").into());
    }

    /// A line of JSON, in a stream that is not of events.
    pub fn line(&mut self, value: &Value) {
        self.0.push(format!("{value}\n").into());
    }

    /// An event that is named after its `type`.
    pub fn event(&mut self, value: &Value) {
        self.0.push(format!("event: {}\ndata: {value}\n\n", name(value)).into());
    }

    /// The same, for one that may be as large as the reply. It is counted against the pool until it has gone.
    pub fn large_event(&mut self, run: &Run, value: &Value) -> Result<()> {
        let json = non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), value)?;
        self.0.extend([format!("event: {}\ndata: ", name(value)).into(), Bytes::from_owner(json), "\n\n".into()]);
        Ok(())
    }

    /// A stream of these events alone.
    pub fn into_response(self) -> Response {
        response(EVENTS, stream::iter([self]))
    }
}

fn name(event: &Value) -> &str {
    event["type"].as_str().unwrap_or_default()
}

pub fn respond<D: Dialect>(run: Run, mut dialect: D) -> Response {
    let mut first = Frames::default();
    dialect.begin(&run, &mut first);
    let rest = stream::unfold(Some((run, dialect)), |state| async {
        let (mut run, mut dialect) = state?;
        let mut frames = Frames::default();
        if let Err(refusal) = fill(&mut run, &mut dialect, &mut frames).await {
            dialect.fail(&refusal, &mut frames);
            run.record.facts().refusal = Some(refusal);
            return Some((frames, None));
        }
        Some((frames, (!run.is_done()).then_some((run, dialect))))
    });
    response(D::CONTENT_TYPE, stream::iter([first]).chain(rest))
}

/// Waits until there is something to send. Tokens that are hidden or held back do not put off the heartbeat.
async fn fill(run: &mut Run, dialect: &mut impl Dialect, frames: &mut Frames) -> Result<()> {
    let deadline = Instant::now() + limits::HEARTBEAT_TIME;
    while frames.0.is_empty() && !run.is_done() {
        match timeout_at(deadline, run.next()).await {
            Ok(progress) => dialect.advance(run, progress?, frames)?,
            Err(_) => dialect.heartbeat(run, frames),
        }
    }
    Ok(())
}

fn response(content_type: &'static str, frames: impl Stream<Item = Frames> + Send + 'static) -> Response {
    let bytes = frames.flat_map(|frames| stream::iter(frames.0)).map(Ok::<_, Infallible>);
    // The last tells nginx to pass each chunk on at once.
    let headers = [("content-type", content_type), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(bytes)).into_response()
}
