//! The routes, and the state that they share.

mod blocks;
mod body;
mod chat;
mod closing;
mod embeddings;
mod fields;
mod fim;
mod foreign;
mod format;
mod harmony_grammar;
mod history;
mod infill;
mod json_text;
mod lark;
mod markdown;
mod media;
mod messages;
mod prompts;
mod record;
mod refusal;
mod request;
mod rerank;
mod respond;
mod responses;
mod run;
mod sampling;
mod schema;
mod status;
mod stream;
mod tokens;
mod tools;
mod whole;
mod wire;
mod xml_grammar;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use axum::extract::{Request, State};
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state, map_response_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde_json::Value;
use tare_confine::Helper;
use tare_engine::Budget;
use tokio::sync::{Notify, watch};

use self::fields::Fields;
pub use self::record::Record;
pub use self::refusal::Refusal;
use self::request::{Endpoint, Work};
use self::run::Run;
use crate::buffers::{Buffer, Pool};
use crate::guard::{self, Guard};
use crate::job::Job;
use crate::journal::{Journal, quoted};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::needs::Needs;
use crate::page;

type Result<T, E = Refusal> = std::result::Result<T, E>;

pub struct App {
    pub models: Vec<Arc<Model>>,
    pub budget: Budget,
    pub needs: Needs,
    pub queue: usize,
    pub pool: Pool,
    pub metrics: Metrics,
    pub jobs: mpsc::Sender<Job>,
    /// In seconds since 1970.
    pub started: u64,
    pub draining: AtomicBool,
    /// Each request with a body holds a receiver.
    pub in_flight: watch::Sender<()>,
    pub journal: Journal,
    pub helper: Helper,
    /// Told when a request with a body is over.
    pub ended: Notify,
    /// The budget of thinking for a request that gives none.
    pub thinking_tokens: Option<usize>,
}

impl App {
    /// The model for a request, among those that `can` do its `job`. Any name or none reaches the only one, since agents
    /// send names of their own.
    fn chosen_for(&self, fields: &mut Fields, job: &str, can: fn(&Model) -> bool) -> Result<usize> {
        let name = fields.take::<String>("model")?.filter(|name| !name.is_empty());
        let able: Vec<usize> = (0..self.models.len()).filter(|&index| can(&self.models[index])).collect();
        let unable = |message: String| Err(Refusal::bad("model_not_supported", message).about("model"));
        match (name.as_deref().map(|name| self.find(name)), &able[..]) {
            (Some(Ok(index)), _) if !able.contains(&index) => unable(format!("{} cannot {job}", self.models[index].id)),
            (_, []) => unable(format!("no model here can {job}")),
            (Some(Err(_)), &[only]) => {
                self.journal.once(format!("requests that name another model go to {}", self.models[only].id));
                Ok(only)
            }
            (Some(found), _) => found,
            (None, &[only]) => Ok(only),
            (None, _) => Err(Refusal::invalid("model", format!("is required; choose from {}", self.ids()))),
        }
    }

    /// The model for a reply.
    fn chosen(&self, fields: &mut Fields) -> Result<usize> {
        self.chosen_for(fields, "generate text", |model| model.generates)
    }

    /// The same, for a dialect that needs the model before the request is read. The field stays.
    fn peek_chosen(&self, fields: &mut Fields) -> Result<usize> {
        let index = self.chosen(fields)?;
        fields.set("model", self.models[index].id.as_str().into());
        Ok(index)
    }

    fn find(&self, name: &str) -> Result<usize> {
        let named = |name_of: fn(&Model) -> &str| self.models.iter().position(|model| name_of(model) == name);
        named(|model| &model.id).or(named(|model| &model.source)).ok_or_else(|| {
            let message = format!("the model \"{}\" is not served here; choose from {}", quoted(name), self.ids());
            Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
        })
    }

    fn ids(&self) -> String {
        self.models.iter().map(|model| model.id.as_str()).collect::<Vec<_>>().join(", ")
    }

    fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }
}

pub fn router(app: Arc<App>, guard: Arc<Guard>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(|app, record, request| complete(app, record, Endpoint::Chat, request)))
        .route("/v1/completions", post(|app, record, request| complete(app, record, Endpoint::Text, request)))
        .route("/v1/responses", post(responses::respond))
        .route("/v1/messages", post(messages::respond))
        .route("/v1/messages/count_tokens", post(|app, request| convert(app, messages::count_tokens, request)))
        .route("/v1/embeddings", post(embeddings::respond))
        .route("/v1/rerank", post(rerank::respond))
        .route("/infill", post(infill::respond))
        .route("/tokenize", post(|app, request| convert(app, tokens::tokenize, request)))
        .route("/detokenize", post(|app, request| convert(app, tokens::detokenize, request)))
        .route(markdown::PATH, post(|app, request| convert(app, markdown::parse, request)))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*id}", get(status::model))
        .route("/v1/memory", get(status::memory))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .merge(page::routes())
        .fallback(async |uri: Uri| {
            Refusal::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        // The last layer sees a request first. A browser's preflight carries no key.
        .layer(from_fn_with_state(guard.clone(), guard::check_key))
        .layer(guard.clone().cors())
        .layer(from_fn_with_state(guard, guard::check_site))
        .layer(from_fn(messages::restate_refusal))
        .layer(map_response_with_state(app.clone(), finish))
        .layer(from_fn_with_state(app.clone(), record::keep))
        .with_state(app)
}

async fn finish(State(app): State<Arc<App>>, mut response: Response) -> Response {
    app.metrics.count_response(response.status());
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn complete(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    endpoint: Endpoint,
    request: Request,
) -> Result<Response> {
    let (work, in_flight) = read_with(&app, request, move |app, body| Work::read(app, endpoint, body)).await?;
    respond::respond(Run::start(app, work, record, in_flight)?).await
}

/// For a request that needs no slot.
async fn convert(
    State(app): State<Arc<App>>,
    answer: fn(&App, &mut [u8]) -> Result<Buffer>,
    request: Request,
) -> Result<Response> {
    let (json, _in_flight) = read_with(&app, request, answer).await?;
    Ok(whole::response(json))
}

/// What `reader` makes of the body, on the one thread that may block. A drain waits until the receiver is dropped.
async fn read_with<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    reader: impl FnOnce(&App, &mut [u8]) -> Result<T> + Send + 'static,
) -> Result<(T, watch::Receiver<()>)> {
    let in_flight = (!app.is_draining()).then(|| app.in_flight.subscribe());
    let body = body::read(request, app).await?;
    let in_flight = in_flight.ok_or_else(Refusal::draining)?;
    let app = app.clone();
    let read = tokio::task::spawn_blocking(move || {
        // The body now counts in the plan's part for reading, so a request never waits for room that it holds itself.
        let Buffer { mut bytes, lease } = body;
        drop(lease);
        reader(&app, &mut bytes)
    });
    Ok((read.await.map_err(|_| Refusal::internal("the request could not be read"))??, in_flight))
}

fn json(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}
