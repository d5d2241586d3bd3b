//! `/v1/embeddings`, as Qwen3-Embedding defines them: the state after a text and its end token, at a length of 1.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;
use serde::{Serialize, Serializer};
use serde_json::json;
use tare_text::Controls;

use crate::app::App;
use crate::job::Purpose;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::chosen::{self, Chosen};
use crate::request::fields::Fields;
use crate::request::json_text::Body;
use crate::request::prompts::{self, Prompts};
use crate::request::work::Work;
use crate::response::non_streaming;
use crate::response::record::Record;
use crate::response::run::Run;

const END_TOKEN: &str = "<|endoftext|>";
/// The one vector that is being sent, as JSON, with its copies.
const SPELLED_BYTES_PER_VALUE: usize = 64;

#[derive(Clone, Copy)]
struct Form {
    dimensions: usize,
    in_base64: bool,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

struct Vector {
    values: Vec<f32>,
    in_base64: bool,
}

impl Serialize for Vector {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.in_base64 {
            return self.values.serialize(serializer);
        }
        let bytes: Vec<u8> = self.values.iter().flat_map(|value| value.to_le_bytes()).collect();
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let ((work, Form { dimensions, in_base64 }), in_flight) =
        chosen::read(&app, request, Need::Embeddings, read).await?;
    let mut run = Run::start(app, work, record, in_flight)?;
    let vectors = vectors(&mut run, dimensions).await?.into_iter().enumerate();
    let items = vectors.map(move |(index, values)| Item {
        object: "embedding",
        index,
        embedding: Vector { values, in_base64 },
    });
    let usage = json!({"prompt_tokens": run.usage.prompt_tokens, "total_tokens": run.usage.prompt_tokens});
    let closing = format!(r#"],"model":{},"usage":{usage}}}"#, json!(run.model().id));
    Ok(list_response(run, r#"{"object":"list","data":["#, items, closing))
}

/// One for each of a run's texts, with its first `dimensions` values.
pub async fn vectors(run: &mut Run, dimensions: usize) -> Result<Vec<Vec<f32>>> {
    let mut vectors = Vec::new();
    while !run.is_done() {
        let state = &run.next().await?.values[..dimensions];
        // As PyTorch's `normalize` does, so that zeros stay zeros.
        let length = state.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(1e-12) as f32;
        vectors.push(state.iter().map(|value| value / length).collect());
    }
    Ok(vectors)
}

/// As JSON the vectors take three times their memory, so each is spelled only as it is sent. The run's lease lasts until then.
pub fn list_response(
    run: Run,
    opening: &str,
    items: impl Iterator<Item: Serialize> + Send + 'static,
    closing: String,
) -> Response {
    let lease = run.work.lease;
    let items = items.enumerate().map(move |(index, item)| {
        let _ = &lease;
        let comma = if index == 0 { "" } else { "," };
        serde_json::to_string(&item).map(|json| format!("{comma}{json}"))
    });
    let parts = [Ok(opening.into())].into_iter().chain(items).chain([Ok(closing)]);
    non_streaming::response(axum::body::Body::from_stream(stream::iter(parts)))
}

fn read(app: &App, model: &Chosen, body: Body) -> Result<(Work, Form)> {
    let mut fields = Fields::new(String::new(), body.fields);
    let in_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(Refusal::invalid("encoding_format", "must be float or base64")),
    };
    let dimensions = fields.count("dimensions", 1..=model.hidden)?.unwrap_or(model.hidden);
    fields.only("truncate_prompt_tokens", &[])?;
    fields.only("normalize", &[json!(true)])?;
    fields.value("user");
    let texts = fields.need::<Prompts>("input")?.each();
    fields.finish(&app.journal);
    let work = work(app, model, texts.into_iter().map(|text| tokens(model, text)), dimensions)?;
    Ok((work, Form { dimensions, in_base64 }))
}

/// `texts` gives each one's tokens.
pub fn work(
    app: &App,
    model: &Chosen,
    texts: impl ExactSizeIterator<Item = Result<Vec<u32>>>,
    dimensions: usize,
) -> Result<Work> {
    let held_bytes = texts.len() * (2 * size_of::<Item>() + 4 * dimensions) + SPELLED_BYTES_PER_VALUE * dimensions;
    let inputs = texts.map(|tokens| prompts::input(model, tokens?.into(), 0, "input"));
    let mut work = Work::for_values(app, model, Purpose::Embedding, "input", inputs)?;
    if app.buffers.could_hold(work.lease.bytes() + held_bytes).is_err() {
        let fault = format!(
            "has {} texts of {dimensions} values, which the request buffers cannot hold; send fewer",
            work.inputs.len()
        );
        return Err(Refusal::invalid("input", fault));
    }
    work.lease.grow(held_bytes)?;
    Ok(work)
}

pub fn end_token(model: &ServedModel) -> Result<u32> {
    model.token(END_TOKEN).ok_or_else(|| Refusal::invalid("model", format!("has no {END_TOKEN}")))
}

/// A text gets the end token. Ids are taken as they are, since the model's own tokenizer has already added it.
fn tokens(model: &ServedModel, input: Prompts) -> Result<Vec<u32>> {
    match <[Prompts; 1]>::try_from(input.parts()) {
        Ok([Prompts::Text(text)]) if text.is_empty() => Err(Refusal::invalid("input", "has an empty text")),
        Ok([Prompts::Text(text)]) => {
            let end = end_token(model)?;
            Ok([prompts::encode(model, &text, Controls::Nowhere, 1, "input")?, vec![end]].concat())
        }
        Ok([Prompts::Ids(ids)]) => Ok(ids),
        _ => Err(Refusal::invalid("input", "must be a text, token ids, or a list of either")),
    }
}
