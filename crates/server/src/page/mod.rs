//! The page at `/`, built into the binary.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;

pub const MARKDOWN_PATH: &str = "/markdown";

/// The page can load nothing from elsewhere, run no inline script, and turn no string into markup. `data:` is for
/// the images that the user attaches.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),*) => { [$((concat!("/", $name), include_str!($name))),*] };
}

const FILES: [(&str, &str); 20] = files![
    "page.css",
    "page.js",
    "api.js",
    "attachments.js",
    "chats.js",
    "context.js",
    "conversation.js",
    "dom.js",
    "image-file.js",
    "images.js",
    "log.js",
    "markdown.js",
    "messages.js",
    "notices.js",
    "picture.js",
    "reply.js",
    "scroll.js",
    "status.js",
    "storage.js",
    "store.js"
];

fn file(kind: &str, text: &'static str) -> impl IntoResponse + use<> {
    let policies = [(CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")];
    ([(CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))], policies, text)
}

pub fn index() -> impl IntoResponse {
    file("html", include_str!("index.html"))
}

/// Whether a path is that of the page's style or of one of its scripts. They are the same on every server.
pub fn is_part(path: &str) -> bool {
    FILES.iter().any(|&(known, _)| known == path)
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new().route("/", get(async || index())), |router, (path, text)| {
        router.route(path, get(async move || file(if path.ends_with(".css") { "css" } else { "javascript" }, text)))
    })
}
