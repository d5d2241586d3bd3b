//! Names that come from a stranger: what may be shown of a URL, and which paths may be opened.

use std::path::{Component, Path};

/// A URL's query may hold a signature, so it is never shown.
pub fn without_query(url: &str) -> &str {
    url.split(['?', '#']).next().unwrap_or(url)
}

/// Whether a relative name stays inside the folder that it is joined to.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && !name.contains(['\\', '\0'])
        && Path::new(name).components().all(|component| matches!(component, Component::Normal(_)))
}
