//! `POST /v1/responses`: OpenAI's Responses API, without the state that its servers keep.

mod input;
mod output;
mod tools;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::Value;

use self::input::Translation;
use self::output::Output;
use super::fields::Fields;
use super::record::Record;
use super::request::{Endpoint, Work};
use super::run::Run;
use super::{App, Refusal, Result, json_text, read_with, stream};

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
    let body = json_text::parse(app, body)?;
    if body.prompts.is_some() {
        return Err(Refusal::unsupported("prompt", ", since the server stores none; send `input`"));
    }
    let mut fields = Fields::new(String::new(), body.fields);
    let model = app.peek_chosen(&mut fields)?;
    let is_streamed = fields.left().get("stream").is_some_and(|stream| stream == true);
    let Translation { catalog, settings } = input::translate(&mut fields, &app.journal)?;
    match Work::read_one(app, Endpoint::Chat, None, fields) {
        Ok(mut work) => {
            work.lease.grow(catalog.bytes() + json_text::held_bytes(&settings))?;
            Ok(Reading::Ready(Box::new((work, Output::new(&app.models[model].id, catalog, settings)))))
        }
        Err(refusal) if is_streamed && refusal.is_too_long() => Ok(Reading::TooLongForStream { model, refusal }),
        Err(refusal) => Err(refusal.renamed(|param| input::own_name(param, &catalog))),
    }
}
