//! The `HF_*` variables.

use std::path::PathBuf;
use std::{env, fmt, fs};

/// The first that is set wins, and either wins over the stored token.
const TOKEN_VARIABLES: [&str; 2] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];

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
        let token = TOKEN_VARIABLES.into_iter().find_map(variable).or_else(stored_token);
        Self {
            endpoint: variable("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub")),
            token: token.filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: is_set(if variable("HF_HUB_OFFLINE").is_some() {
                "HF_HUB_OFFLINE"
            } else {
                "TRANSFORMERS_OFFLINE"
            }),
        }
    }

    /// Whether `HF_HUB_DISABLE_PROGRESS_BARS` is on.
    pub fn hides_progress() -> bool {
        is_set("HF_HUB_DISABLE_PROGRESS_BARS")
    }

    /// What messages call the token: where it came from, so that its owner knows what to renew.
    pub(crate) fn token_origin(&self) -> String {
        match TOKEN_VARIABLES.into_iter().find(|name| variable(name) == self.token) {
            Some(name) => format!("the token in {name}"),
            None if stored_token() == self.token => format!("the token stored in {}", token_file().display()),
            None => "the token".into(),
        }
    }
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn is_set(switch: &str) -> bool {
    variable(switch).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

/// With `~` and `$NAME` expanded, since a `.env` file or a service's unit leaves them as they are.
fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).into_owned().into())
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub(super) fn token_file() -> PathBuf {
    path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))
}

fn stored_token() -> Option<String> {
    Some(fs::read_to_string(token_file()).ok()?.trim_start_matches('\u{feff}').trim().into())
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
