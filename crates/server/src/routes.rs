//! Which handler each path has, and what every request passes through on its way there.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::X_CONTENT_TYPE_OPTIONS;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state, map_response_with_state};
use axum::response::Response;
use axum::routing::{get, post};

use crate::app::App;
use crate::buffers::Buffer;
use crate::dialects::{completions, embeddings, infill, markdown, messages, rerank, responses, status, tokens};
use crate::guard::{self, Guard};
use crate::page;
use crate::refusal::{Refusal, Result};
use crate::request::body::read_with;
use crate::response::{non_streaming, record};

pub fn router(app: Arc<App>, guard: Arc<Guard>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(completions::chat))
        .route("/v1/completions", post(completions::text))
        .route("/v1/responses", post(responses::respond))
        .route("/v1/messages", post(messages::respond))
        .route("/v1/messages/count_tokens", post(|app, request| convert(app, messages::count_tokens, request)))
        .route("/v1/embeddings", post(embeddings::respond))
        .route("/v1/rerank", post(rerank::respond))
        .route("/infill", post(infill::respond))
        .route("/tokenize", post(|app, request| convert(app, tokens::tokenize, request)))
        .route("/detokenize", post(|app, request| convert(app, tokens::detokenize, request)))
        .route(page::MARKDOWN_PATH, post(|app, request| convert(app, markdown::parse, request)))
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

/// For a request that needs no slot.
async fn convert(
    State(app): State<Arc<App>>,
    answer: fn(&App, &mut [u8]) -> Result<Buffer>,
    request: Request,
) -> Result<Response> {
    let (json, _in_flight) = read_with(&app, request, answer).await?;
    Ok(non_streaming::response(json))
}
