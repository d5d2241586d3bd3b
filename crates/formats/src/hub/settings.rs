//! The `HF_*` variables.

use std::path::PathBuf;
use std::{env, fmt};

use hf_hub::Cache;

/// Which hub to use, and where its files are kept.
#[derive(Clone, PartialEq, Eq)]
pub struct HubSettings {
    /// Without a trailing slash.
    pub endpoint: String,
    pub cache: PathBuf,
    /// Sent to `endpoint`'s host and to no other.
    pub token: Option<String>,
    pub offline: bool,
}

impl HubSettings {
    /// Reads the variables that `huggingface_hub` reads, with its defaults.
    pub fn from_env() -> Self {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let standard = Cache::new(path("HF_HOME").unwrap_or_else(|| caches().join("huggingface")).join("hub"));
        Self {
            endpoint: text("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into()),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| standard.path().clone()),
            token: text("HF_TOKEN").or_else(|| standard.token()),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true")),
        }
    }
}

impl fmt::Debug for HubSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The token stays out of logs.
        f.debug_struct("HubSettings")
            .field("endpoint", &self.endpoint)
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}
