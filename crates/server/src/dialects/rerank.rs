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
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::chosen::{self, Chosen};
use crate::request::fields::Fields;
use crate::request::json_text::Body;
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
    let ((work, wanted), in_flight) = chosen::read(&app, request, Need::Ranks, read).await?;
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

fn read(app: &App, model: &Chosen, body: Body) -> Result<(Work, Wanted)> {
    let mut fields = Fields::new(String::new(), body.fields);
    if model.judge.is_none() {
        return Err(Need::Ranks.unmet_by(&model.id));
    }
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
    let mut work = Work::for_values(app, model, Purpose::Relevance, "documents", inputs)?;
    work.lease.grow(documents.len() * 2 * (size_of::<Ranked>() + size_of::<String>()))?;
    documents.retain(|_| returns_documents);
    work.lease.grow(documents.iter().map(String::capacity).sum())?;
    Ok((work, Wanted { top_n, documents }))
}

fn text_of(mut document: Value) -> Result<String> {
    match document.get_mut("text").map(Value::take).unwrap_or(document) {
        Value::String(text) => Ok(text),
        _ => Err(Refusal::invalid("documents", "must be texts, or objects with a `text`")),
    }
}
