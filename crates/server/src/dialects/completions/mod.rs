//! `POST /v1/chat/completions` and `/v1/completions`: OpenAI's two older APIs.

pub mod input;
mod output;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;

use crate::app::App;
use crate::refusal::Result;
use crate::registry::catalog::Need;
use crate::request::chosen::{self};
use crate::request::work::Work;
use crate::response::record::Record;
use crate::response::run::Run;

pub async fn chat(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let (work, in_flight) =
        chosen::read(&app, request, Need::Text, |app, model, body| Work::new(app, input::chat(app, model, body)?))
            .await?;
    output::respond(Run::start(app, work, record, in_flight)?).await
}

pub async fn text(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let (work, in_flight) =
        chosen::read(&app, request, Need::Text, |app, model, body| Work::new(app, input::text(app, model, body)?))
            .await?;
    output::respond(Run::start(app, work, record, in_flight)?).await
}
