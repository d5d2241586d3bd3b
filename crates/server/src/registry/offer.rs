//! A model that the server offers, loaded or not.

use std::sync::Arc;

use tare_engine::{Budget, Engine, Plan, Sampling};
use tare_text::Tokenizer;

use crate::registry::card::Card;
use crate::registry::keep_alive::KeepAlive;

pub struct Offer {
    /// Its name in the API.
    pub id: String,
    /// The name that the operator gave, which requests may use too.
    pub source: String,
    pub card: Card,
    pub defaults: Defaults,
    /// A request may have it loaded with a longer context than its card's.
    pub may_grow: bool,
    /// It was loaded at the start, to stay. Only a request to Ollama's API can change that.
    pub is_pinned: bool,
    pub loader: Box<dyn Loader>,
}

/// The operator's settings for a request that gives none of its own.
#[derive(Clone)]
pub struct Defaults {
    pub keep_alive: KeepAlive,
    pub system: Option<String>,
    pub thinks: Option<bool>,
    pub thinking_tokens: Option<usize>,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// Is given the model's own settings.
    pub sampling: Arc<dyn Fn(Sampling) -> Sampling + Send + Sync>,
}

impl Defaults {
    /// With nothing else set.
    pub fn kept(keep_alive: KeepAlive) -> Self {
        Self {
            keep_alive,
            system: None,
            thinks: None,
            thinking_tokens: None,
            max_tokens: None,
            stop: Vec::new(),
            sampling: Arc::new(|own| own),
        }
    }
}

/// Reads a model's files, and downloads nothing.
pub trait Loader: Send + Sync {
    /// One plan with a context of at least `least_tokens`, which fits its limits when no other model is loaded.
    fn plan(&self, least_tokens: usize) -> Result<Budget, Unloadable>;

    /// The plan is one that [`Self::plan`] gave.
    fn load(&self, plan: &Plan) -> Result<(Engine, Tokenizer), Unloadable>;
}

/// Each has a message for the client.
pub enum Unloadable {
    TooLarge(String),
    Failed(String),
}

/// A model that is loaded when the server starts.
pub struct Loaded {
    pub offer: Arc<Offer>,
    pub engine: Engine,
    pub tokenizer: Tokenizer,
}
