//! The state that the routes share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use axum::http::StatusCode;
use tare_confine::Helper;
use tare_engine::Budget;
use tokio::sync::{Notify, watch};

use crate::buffers::Buffers;
use crate::job::Job;
use crate::journal::{Journal, quoted};
use crate::metrics::Metrics;
use crate::model::ServedModel;
use crate::needs::Needs;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;

pub struct App {
    pub models: Vec<Arc<ServedModel>>,
    pub budget: Budget,
    pub needs: Needs,
    pub queue: usize,
    pub buffers: Buffers,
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
    pub fn chosen_for(&self, fields: &mut Fields, job: &str, can: fn(&ServedModel) -> bool) -> Result<usize> {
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
    pub fn chosen(&self, fields: &mut Fields) -> Result<usize> {
        self.chosen_for(fields, "generate text", |model| model.generates)
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        let named = |name_of: fn(&ServedModel) -> &str| self.models.iter().position(|model| name_of(model) == name);
        named(|model| &model.id).or(named(|model| &model.source)).ok_or_else(|| {
            let message = format!("the model \"{}\" is not served here; choose from {}", quoted(name), self.ids());
            Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
        })
    }

    fn ids(&self) -> String {
        self.models.iter().map(|model| model.id.as_str()).collect::<Vec<_>>().join(", ")
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
