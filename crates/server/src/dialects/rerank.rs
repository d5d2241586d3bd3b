//! `/v1/rerank`, as Qwen3-Reranker defines it: the model is asked whether each document meets the query, and the score is its
//! chance of "yes" against "no".

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};

use crate::app::App;
use crate::job::Purpose;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::body::read_with;
use crate::request::fields::Fields;
use crate::request::json_text;
use crate::request::prompts::Prompts;
use crate::request::work::Work;
use crate::response::non_streaming;
use crate::response::record::Record;
use crate::response::run::Run;
use crate::response::wire::random_id;

/// The words that the model was trained on.
const SYSTEM: &str = "Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
                      Note that the answer can only be \"yes\" or \"no\".";
const INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

struct Wanted {
    top_n: usize,
    /// Empty unless they are to be sent back.
    documents: Vec<String>,
}

#[derive(Serialize)]
struct Ranking<'a> {
    id: String,
    model: &'a str,
    results: Vec<Ranked<'a>>,
    usage: Value,
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document<'a>>,
}

#[derive(Serialize)]
struct Document<'a> {
    text: &'a str,
}

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let ((work, wanted), in_flight) = read_with(&app, request, read).await?;
    let mut run = Run::start(app, work, record, in_flight)?;
    let mut results = Vec::new();
    while !run.is_done() {
        let index = results.len();
        let document = wanted.documents.get(index).map(|text| Document { text });
        results.push(Ranked { index, relevance_score: run.next().await?.values[0], document });
    }
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(wanted.top_n);
    let usage = json!({"prompt_tokens": run.usage.prompt_tokens, "total_tokens": run.usage.prompt_tokens});
    let ranking = Ranking { id: random_id("rerank-"), model: &run.model().id, results, usage };
    non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), &ranking).map(non_streaming::response)
}

fn read(app: &App, body: &mut [u8]) -> Result<(Work, Wanted)> {
    let mut fields = Fields::new(String::new(), json_text::parse(app, body)?.fields);
    let index = ranker(app, &mut fields)?;
    let model = &app.models[index];
    let query: String = fields.need("query")?;
    let instruction = fields.take::<String>("instruction")?.unwrap_or(INSTRUCTION.into());
    let mut documents = fields.need::<Vec<Value>>("documents")?.into_iter().map(text_of).collect::<Result<Vec<_>>>()?;
    // To vLLM, 0 means all.
    let top_n = fields.count("top_n", 0..=usize::MAX)?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let returns_documents = fields.flag("return_documents")?;
    for truncation in ["truncate_prompt_tokens", "max_tokens_per_doc"] {
        fields.only(truncation, &[])?;
    }
    fields.finish(&app.journal);

    let inputs = documents.iter().map(|document| {
        let question = format!("user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}");
        let parts = vec![
            Prompts::Text(format!("<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>")),
            Prompts::Plain(question),
            Prompts::Text("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n".into()),
        ];
        Prompts::List(parts).read(model, false, "documents")
    });
    let mut work = Work::for_values(app, index, Purpose::Relevance, "documents", inputs)?;
    work.lease.grow(documents.len() * 2 * (size_of::<Ranked>() + size_of::<String>()))?;
    documents.retain(|_| returns_documents);
    work.lease.grow(documents.iter().map(String::capacity).sum())?;
    Ok((work, Wanted { top_n, documents }))
}

/// A chat model can be asked too, but ranks far worse than a reranker, so it does so only when it is named.
fn ranker(app: &App, fields: &mut Fields) -> Result<usize> {
    let named = fields.left().get("model").and_then(Value::as_str).and_then(|name| app.find(name).ok());
    let can: fn(&ServedModel) -> bool =
        if named.is_some() { |model| model.judge.is_some() } else { ServedModel::is_reranker };
    app.chosen_for(fields, if named.is_some() { "rank documents" } else { "rank documents unless it is named" }, can)
}

fn text_of(mut document: Value) -> Result<String> {
    match document.get_mut("text").map(Value::take).unwrap_or(document) {
        Value::String(text) => Ok(text),
        _ => Err(Refusal::invalid("documents", "must be texts, or objects with a `text`")),
    }
}
