//! `POST /v1/messages` and `/v1/messages/count_tokens`: Anthropic's Messages API.

mod input;
mod output;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;

use self::output::Output;
use crate::app::App;
use crate::buffers::Buffer;
use crate::dialects::tokens;
use crate::refusal::{Refusal, Result};
use crate::request::body::read_with;

use crate::request::work::Work;
use crate::response::non_streaming;
use crate::response::record::Record;
use crate::response::run::Run;
use crate::response::stream;

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let (work, in_flight) = read_with(&app, request, |app, body| Work::new(app, input::read(app, body)?)).await?;
    let run = Run::start(app, work, record, in_flight)?;
    if run.work.stream { Ok(stream::respond(run, Output::default())) } else { output::whole(run).await }
}

/// The conversation may be longer than the context, since clients count it to learn whether it is.
pub fn count_tokens(app: &App, body: &mut [u8]) -> Result<Buffer> {
    let (model, rendered) = input::rendered(app, body)?;
    let count = tokens::encode(app, model, &rendered.text, rendered.controls(), "messages")?.len();
    non_streaming::leased(&app.buffers, 0, &json!({"input_tokens": count}))
}

/// Gives this API's form to every refusal on its routes, those of the guards and of the router included.
pub async fn restate_refusal(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if is_ours && let Some(error) = response.extensions().get::<Refusal>().map(output::error) {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = error.to_string().into();
    }
    response
}
