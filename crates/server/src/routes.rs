//! Which handler each path has, and what every request passes through on its way there.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_LENGTH, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response_with_state};
use axum::response::Response;
use axum::routing::{MethodRouter, any, get, post};

use crate::app::App;
use crate::buffers::Buffer;
use crate::dialects::{completions, embeddings, infill, markdown, messages, ollama, rerank, responses, status, tokens};
use crate::guard::{self, Guard};
use crate::page;
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::body;
use crate::request::chosen::{self, Chosen};
use crate::request::json_text::Body;
use crate::response::{non_streaming, record};

/// Ollama's routes that change what is on disk.
const FORBIDDEN: [&str; 6] =
    ["/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs/{digest}"];

fn table() -> Vec<(&'static str, MethodRouter<Arc<App>>)> {
    vec![
        ("/v1/chat/completions", post(completions::chat)),
        ("/v1/completions", post(completions::text)),
        ("/v1/responses", post(responses::respond)),
        ("/v1/messages", post(messages::respond)),
        ("/v1/messages/count_tokens", without_slot(Need::Text, messages::count_tokens)),
        ("/v1/embeddings", post(embeddings::respond)),
        ("/v1/rerank", post(rerank::respond)),
        ("/infill", post(infill::respond)),
        ("/tokenize", without_slot(Need::Nothing, tokens::tokenize)),
        ("/detokenize", without_slot(Need::Nothing, tokens::detokenize)),
        (page::MARKDOWN_PATH, without_model(markdown::parse)),
        ("/v1/models", get(status::models)),
        ("/v1/models/{*id}", get(status::model)),
        ("/v1/memory", get(status::memory)),
        ("/health", get(status::health)),
        ("/version", get(status::version)),
        ("/metrics", get(status::metrics)),
        ("/api/chat", post(ollama::chat)),
        ("/api/generate", post(ollama::generate)),
        ("/api/embed", post(ollama::embed::many)),
        ("/api/embeddings", post(ollama::embed::one)),
        ("/api/tags", get(ollama::models::tags)),
        ("/api/ps", get(ollama::models::ps)),
        ("/api/show", without_model(ollama::models::show)),
        ("/api/version", get(ollama::models::version)),
    ]
}

pub fn router(app: Arc<App>, guard: Arc<Guard>) -> Router {
    let table = table();
    let paths = Vec::from_iter(table.iter().map(|&(path, _)| path));
    let forbidden = FORBIDDEN.map(|path| (path, any(ollama::forbidden)));
    let routes =
        table.into_iter().chain(forbidden).fold(page::routes(), |routes, (path, handler)| routes.route(path, handler));
    routes
        .fallback(async move |uri: Uri| not_found(uri.path(), &paths))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        // The last layer sees a request first. A browser's preflight carries no key.
        .layer(from_fn_with_state(guard.clone(), guard::check_key))
        .layer(guard.clone().cors())
        .layer(from_fn_with_state(guard, guard::check_site))
        .layer(from_fn(restate_refusal))
        .layer(map_response_with_state(app.clone(), finish))
        .layer(from_fn_with_state(app.clone(), record::keep))
        .with_state(app)
}

/// A client with the wrong base address has too many prefixes or too few, so the route that it wants ends as its path does.
fn not_found(path: &str, known: &[&str]) -> Refusal {
    let words = |path: &str| {
        Vec::from_iter(
            path.to_lowercase()
                .split('/')
                .rev()
                .map(|word| word.trim_end_matches('s').to_owned())
                .filter(|word| !word.is_empty()),
        )
    };
    let given = words(path);
    let shared_end = |route: &&&str| words(route).iter().zip(&given).take_while(|(own, other)| own == other).count();
    let nearest = known
        .iter()
        .filter(|route| shared_end(route) > 0)
        .min_by_key(|route| (usize::MAX - shared_end(route), words(route).len()));
    let advice = match nearest {
        Some(route) => format!("did you mean {route}?"),
        None => "chats go to /v1/chat/completions, /v1/responses, /v1/messages or /api/chat".into(),
    };
    Refusal::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no {path}; {advice}"))
}

/// Gives an API's own form to every refusal on its routes, those of the guards and of the router included.
async fn restate_refusal(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let restate = if path.starts_with("/v1/messages") {
        messages::error
    } else if path.starts_with("/api/") {
        ollama::error
    } else {
        return next.run(request).await;
    };
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get::<Refusal>().map(restate) {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = error.to_string().into();
    }
    response
}

async fn finish(State(app): State<Arc<App>>, mut response: Response) -> Response {
    app.metrics.count_response(response.status());
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// For a request that needs its model's tokenizer, and none of its slots.
fn without_slot(need: Need, answer: fn(&App, &Chosen, Body) -> Result<Buffer>) -> MethodRouter<Arc<App>> {
    post(async move |State(app): State<Arc<App>>, request: Request| {
        chosen::read(&app, request, need, answer).await.map(|(json, _in_flight)| non_streaming::response(json))
    })
}

fn without_model(answer: fn(&App, Body) -> Result<Buffer>) -> MethodRouter<Arc<App>> {
    post(async move |State(app): State<Arc<App>>, request: Request| {
        let (sent, _in_flight) = body::receive(&app, request).await?;
        app.on_reader(move |app| answer(app, body::parse(app, sent)?)).await.map(non_streaming::response)
    })
}
