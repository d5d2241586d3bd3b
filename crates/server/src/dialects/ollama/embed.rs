//! `/api/embed`, and the older `/api/embeddings`, which takes one text.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::json;
use tare_text::Controls;

use crate::app::App;
use crate::dialects::ollama::output::nanoseconds;
use crate::dialects::{embeddings, tokens};
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::asked;
use crate::request::chosen::{self, Chosen};
use crate::request::json_text::Body;
use crate::request::prompts::Prompts;
use crate::request::work::Work;
use crate::response::non_streaming;
use crate::response::record::Record;
use crate::response::run::Run;

struct Read {
    name: String,
    dimensions: usize,
    /// A request with no text only loads its model.
    work: Option<Work>,
}

pub async fn many(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let (Read { name, dimensions, work }, in_flight) = chosen::read(&app, request, Need::Embeddings, read).await?;
    let Some(work) = work else { return Ok(non_streaming::json(&json!({"model": name, "embeddings": []}))) };
    let mut run = Run::start(app, work, record, in_flight)?;
    let vectors = embeddings::vectors(&mut run, dimensions).await?;
    let closing = format!(
        r#"],"model":{},"total_duration":{},"load_duration":{},"prompt_eval_count":{}}}"#,
        json!(name),
        nanoseconds(run.record.elapsed()),
        nanoseconds(run.work.model.waited),
        run.usage.prompt_tokens
    );
    Ok(embeddings::list_response(run, r#"{"embeddings":["#, vectors.into_iter(), closing))
}

pub async fn one(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let (Read { dimensions, work, .. }, in_flight) = chosen::read(&app, request, Need::Embeddings, read).await?;
    let Some(work) = work else { return Ok(non_streaming::json(&json!({"embedding": []}))) };
    let mut run = Run::start(app, work, record, in_flight)?;
    let vector = embeddings::vectors(&mut run, dimensions).await?.swap_remove(0);
    Ok(embeddings::list_response(run, r#"{"embedding":["#, vector.into_iter(), "]}".into()))
}

fn read(app: &App, model: &Chosen, body: Body) -> Result<Read> {
    let mut fields = asked::fields_of(body.fields);
    let dimensions = fields.count("dimensions", 0..=model.hidden)?.filter(|&count| count > 0).unwrap_or(model.hidden);
    let may_truncate = fields.take("truncate")?.unwrap_or(true);
    let texts = match fields.take::<Prompts>("input")?.or(body.prompts) {
        None => Vec::new(),
        Some(Prompts::Text(text)) if text.is_empty() => Vec::new(),
        Some(Prompts::List(texts)) => texts,
        Some(text) => vec![text],
    };
    fields.finish(&app.journal);
    let tokens = |text: Prompts| {
        let Prompts::Text(text) = text else {
            return Err(Refusal::invalid("input", "must be a text or a list of texts"));
        };
        let mut ids = tokens::encode(app, model, &text, Controls::Nowhere, "input")?;
        if may_truncate {
            ids.truncate(model.most_tokens - 1);
        }
        ids.push(embeddings::end_token(model)?);
        Ok(ids)
    };
    let work = if texts.is_empty() {
        None
    } else {
        Some(embeddings::work(app, model, texts.into_iter().map(tokens), dimensions)?)
    };
    Ok(Read { name: model.name.clone(), dimensions, work })
}
