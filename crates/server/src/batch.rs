//! Answers lines in OpenAI's batch format. Each goes through the server's own routes, with no connection.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{Request, StatusCode};
use futures_util::{StreamExt, stream};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;

use crate::app::App;
use crate::error::{Error, Result};
use crate::guard::{Access, Guard};
use crate::refusal::Refusal;
use crate::request::fields::Fields;
use crate::request::json_text;
use crate::routes;

/// The first is for a line that names none.
const URLS: [&str; 6] =
    ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages", "/v1/rerank"];
/// Before a request that found the buffers full is tried again.
const RETRY_TIME: Duration = Duration::from_millis(50);

pub struct Outcome {
    pub status: u16,
    /// JSON, on one line.
    pub body: Bytes,
    /// A code and a message.
    pub error: Option<(&'static str, String)>,
}

impl From<Refusal> for Outcome {
    fn from(refusal: Refusal) -> Self {
        let error = Some((refusal.code(), refusal.message()));
        Self { status: refusal.status().as_u16(), body: refusal.body().to_string().into(), error }
    }
}

pub async fn answer_all<Key>(
    app: Arc<App>,
    lines: impl Iterator<Item = io::Result<(Key, Vec<u8>)>>,
    mut answered: impl FnMut(Key, Outcome) -> io::Result<()>,
) -> Result<()> {
    let router = routes::router(app.clone(), Arc::new(Guard { access: Access::default(), on_loopback: true }));
    // Some wait, read and ready, for a slot to be free.
    let slots = app.catalog.listing().offers.iter().map(|offer| offer.card.slots).sum::<usize>();
    let at_once = slots + slots.min(app.intake.queue);
    let answers = stream::iter(lines).map(async |line| {
        let (key, text) = line?;
        io::Result::Ok((key, answer(&app, &router, text).await))
    });
    let mut answers = answers.buffer_unordered(at_once);
    while let Some(answer) = answers.next().await {
        match answer? {
            // That is no fault of the line's, so a later run should answer it.
            (_, Outcome { status: 500.., error, .. }) => return Err(Error::Batch(error.unwrap_or_default().1)),
            (key, outcome) => answered(key, outcome)?,
        }
    }
    Ok(())
}

async fn answer(app: &Arc<App>, router: &Router, mut line: Vec<u8>) -> Outcome {
    let (url, body) = match app.on_reader(move |app| read(app, &mut line)).await {
        Ok(request) => request,
        Err(refusal) => return refusal.into(),
    };
    let mut response = loop {
        let request = Request::post(url).body(Body::from(body.clone())).expect("each of the URLs is sound");
        let Ok(response) = TowerToHyperService::new(router.clone()).call(request).await;
        if response.status() != StatusCode::TOO_MANY_REQUESTS {
            break response;
        }
        tokio::time::sleep(RETRY_TIME).await;
    };
    let status = response.status().as_u16();
    let error = response.extensions_mut().remove().map(|refusal: Refusal| (refusal.code(), refusal.message()));
    match axum::body::to_bytes(response.into_body(), usize::MAX).await {
        Ok(body) => Outcome { status, body, error },
        Err(cause) => Refusal::internal(cause).into(),
    }
}

/// A line's route, and the body to send there.
fn read(app: &App, line: &mut [u8]) -> Result<(&'static str, Bytes), Refusal> {
    let mut fields = Fields::new(String::new(), json_text::parse(app, line)?.fields);
    if fields.take::<String>("method")?.is_some_and(|method| !method.eq_ignore_ascii_case("POST")) {
        return Err(Refusal::invalid("method", "must be POST"));
    }
    let url = match fields.take::<String>("url")? {
        None => URLS[0],
        // Azure's files leave out the version.
        Some(given) => URLS
            .into_iter()
            .find(|url| *url == given || url.strip_prefix("/v1") == Some(&given))
            .ok_or_else(|| Refusal::invalid("url", format!("must be one of {}", URLS.join(", "))))?,
    };
    let body =
        fields.value("body").filter(Value::is_object).ok_or_else(|| Refusal::invalid("body", "must be an object"))?;
    if body["stream"] == true || body["options"]["stream"] == true {
        return Err(Refusal::unsupported("stream", " in a batch"));
    }
    Ok((url, body.to_string().into()))
}
