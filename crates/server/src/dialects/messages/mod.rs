//! `POST /v1/messages` and `/v1/messages/count_tokens`: Anthropic's Messages API.

mod input;
mod output;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::json;

use self::output::Output;
pub use self::output::error;
use crate::app::App;
use crate::buffers::Buffer;
use crate::dialects::tokens;
use crate::refusal::Result;
use crate::registry::catalog::Need;
use crate::request::chosen::{self, Chosen};
use crate::request::json_text::Body;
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
    let (work, in_flight) =
        chosen::read(&app, request, Need::Text, |app, model, body| Work::new(app, input::read(app, model, body)?))
            .await?;
    let run = Run::start(app, work, record, in_flight)?;
    if run.work.stream { Ok(stream::respond(run, Output::default())) } else { output::whole(run).await }
}

/// The conversation may be longer than the context, since clients count it to learn whether it is.
pub fn count_tokens(app: &App, model: &Chosen, body: Body) -> Result<Buffer> {
    let rendered = input::rendered(app, model, body)?;
    let count = tokens::encode(app, model, &rendered.text, rendered.controls(), "messages")?.len();
    non_streaming::leased(&app.buffers, 0, &json!({"input_tokens": count + rendered.added_tokens()}))
}
