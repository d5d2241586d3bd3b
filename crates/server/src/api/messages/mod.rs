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
use super::fields::Fields;
use super::record::Record;
use super::request::{Endpoint, Work};
use super::run::Run;
use super::{App, Refusal, Result, chat, json_text, read_with, stream, tokens, whole};
use crate::buffers::Buffer;

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let read = |app: &App, body: &mut [u8]| {
        let work = Work::read_one(app, Endpoint::Chat, None, as_chat(app, body)?);
        work.map_err(|refusal| refusal.renamed(input::own_name))
    };
    let (work, in_flight) = read_with(&app, request, read).await?;
    let run = Run::start(app, work, record, in_flight)?;
    if run.work.stream { Ok(stream::respond(run, Output::default())) } else { output::whole(run).await }
}

/// The conversation may be longer than the context, since clients count it to learn whether it is.
pub fn count_tokens(app: &App, body: &mut [u8]) -> Result<Buffer> {
    let mut fields = as_chat(app, body)?;
    let model = &app.models[app.chosen(&mut fields)?];
    let rendered = chat::prompt_text(&mut fields, app, model).map_err(|refusal| refusal.renamed(input::own_name))?;
    let count = tokens::encode(app, model, &rendered.text, rendered.controls(), "messages")?.len();
    whole::leased(&app.pool, 0, &json!({"input_tokens": count}))
}

fn as_chat(app: &App, body: &mut [u8]) -> Result<Fields> {
    let body = json_text::parse(app, body)?;
    if body.prompts.is_some() {
        return Err(Refusal::unsupported("prompt", "; send `messages`"));
    }
    let mut fields = Fields::new(String::new(), body.fields);
    input::translate(&mut fields, &app.journal)?;
    Ok(fields)
}

/// Gives this API's form to every refusal on its routes, those of the guards and of the router included.
pub async fn restate_refusal(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get::<Refusal>().filter(|_| is_ours).map(output::error) {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = error.to_string().into();
    }
    response
}
