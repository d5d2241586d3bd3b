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
use crate::request::body::read_with;

use crate::request::json_text;
use crate::request::work::Work;
use crate::response::record::Record;
use crate::response::run::Run;
use crate::response::stream;

enum Reading {
    Ready(Box<(Work, Output)>),
    /// Codex shortens its conversation only if it learns of this from an event.
    TooLongForStream {
        model: usize,
        refusal: Refusal,
    },
}

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    match read_with(&app, request, read).await? {
        (Reading::Ready(ready), in_flight) => {
            let (work, output) = *ready;
            let run = Run::start(app, work, record, in_flight)?;
            if run.work.stream { Ok(stream::respond(run, output)) } else { output.whole(run).await }
        }
        (Reading::TooLongForStream { model, refusal }, _) => {
            let mut response = Output::new(&app.models[model].id, Default::default(), Value::Null).refuse(&refusal);
            response.extensions_mut().insert(refusal);
            Ok(response)
        }
    }
}

fn read(app: &App, body: &mut [u8]) -> Result<Reading> {
    let Read { asked, catalog, settings } = input::read(app, body)?;
    let model = asked.manner.model;
    let is_streamed = asked.manner.rules.is_streamed;
    match Work::new(app, asked) {
        Ok(mut work) => {
            work.lease.grow(catalog.bytes() + json_text::held_bytes(&settings))?;
            Ok(Reading::Ready(Box::new((work, Output::new(&app.models[model].id, catalog, settings)))))
        }
        Err(refusal) if is_streamed && refusal.is_too_long() => Ok(Reading::TooLongForStream { model, refusal }),
        Err(refusal) => Err(refusal),
    }
}
