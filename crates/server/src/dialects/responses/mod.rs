//! `POST /v1/responses`: OpenAI's Responses API, without the state that its servers keep.

mod input;
mod output;
mod tools;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::Value;

use self::input::Read;
use self::output::Output;
use crate::app::App;
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::chosen::{self, Chosen};
use crate::request::json_text::{self, Body};
use crate::request::work::Work;
use crate::response::record::Record;
use crate::response::run::Run;
use crate::response::stream;

enum Reading {
    Ready(Box<(Work, Output)>),
    /// Codex shortens its conversation only if it learns of this from an event.
    TooLongForStream {
        model: String,
        refusal: Refusal,
    },
}

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    match chosen::read(&app, request, Need::Text, read).await? {
        (Reading::Ready(ready), in_flight) => {
            let (work, output) = *ready;
            let run = Run::start(app, work, record, in_flight)?;
            if run.work.stream { Ok(stream::respond(run, output)) } else { output.whole(run).await }
        }
        (Reading::TooLongForStream { model, refusal }, _) => {
            let mut response = Output::new(&model, Default::default(), Value::Null).refuse(&refusal);
            response.extensions_mut().insert(refusal);
            Ok(response)
        }
    }
}

fn read(app: &App, model: &Chosen, body: Body) -> Result<Reading> {
    let Read { asked, catalog, settings } = input::read(app, model, body)?;
    let model = asked.manner.model.id.clone();
    let is_streamed = asked.manner.rules.is_streamed;
    match Work::new(app, asked) {
        Ok(mut work) => {
            work.lease.grow(catalog.bytes() + json_text::held_bytes(&settings))?;
            Ok(Reading::Ready(Box::new((work, Output::new(&model, catalog, settings)))))
        }
        Err(refusal) if is_streamed && refusal.is_too_long() => Ok(Reading::TooLongForStream { model, refusal }),
        Err(refusal) => Err(refusal),
    }
}
