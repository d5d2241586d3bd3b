//! Ollama's API, under `/api/`.

pub mod embed;
mod input;
pub mod models;
mod output;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;

use self::input::Reading;
pub use self::output::error;
use self::output::{Lines, Route};
use crate::app::App;
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::chosen::{self, Chosen};
use crate::request::json_text::Body;
use crate::response::record::Record;
use crate::response::run::Run;
use crate::response::{non_streaming, stream};

pub async fn chat(app: State<Arc<App>>, record: Extension<Arc<Record>>, request: Request) -> Result<Response> {
    respond(app.0, record.0, request, Route::Chat, input::chat).await
}

pub async fn generate(app: State<Arc<App>>, record: Extension<Arc<Record>>, request: Request) -> Result<Response> {
    respond(app.0, record.0, request, Route::Generate, input::generate).await
}

async fn respond(
    app: Arc<App>,
    record: Arc<Record>,
    request: Request,
    route: Route,
    reader: fn(&App, &Chosen, Body) -> Result<Reading>,
) -> Result<Response> {
    match chosen::read_unless(&app, request, Need::Text, input::unload, reader).await? {
        (Reading::Done { name, reason }, _) => Ok(non_streaming::json(&output::without_reply(route, &name, reason))),
        (Reading::Work(work), in_flight) => {
            let run = Run::start(app, *work, record, in_flight)?;
            let lines = Lines::new(route, &run);
            if run.work.stream { Ok(stream::respond(run, lines)) } else { lines.whole(run).await }
        }
    }
}

/// For the routes that would fetch, write or delete a model.
pub async fn forbidden() -> Refusal {
    let message = "no request can download, create or delete a model; on the server's machine, use `tare pull`, `tare rm` \
                   or `tare serve --config`";
    Refusal::new(StatusCode::FORBIDDEN, "not_allowed", message)
}
