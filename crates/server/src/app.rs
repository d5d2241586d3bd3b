//! The state that the routes share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use tare_confine::Helper;
use tokio::sync::{Notify, watch};

use crate::buffers::Buffers;
use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::needs::{Intake, Needs};
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::{Catalog, Listing};
use crate::registry::state::Registry;
use crate::scheduler::Order;

pub struct App {
    pub catalog: Catalog,
    pub registry: Arc<Registry>,
    pub intake: Intake,
    /// As of the start. Its limits on a request stay the same.
    pub needs: Needs,
    pub buffers: Buffers,
    pub metrics: Arc<Metrics>,
    pub orders: mpsc::Sender<Order>,
    /// In seconds since 1970.
    pub started: u64,
    pub draining: AtomicBool,
    /// Each request with a body holds a receiver.
    pub in_flight: watch::Sender<()>,
    pub journal: Journal,
    pub helper: Helper,
    /// Told when a request with a body is over.
    pub ended: Notify,
}

impl App {
    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    /// Runs `work` on the one thread that may block. The plan has room for one such piece of work at a time.
    pub async fn on_reader<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&App) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&app)).await;
        done.map_err(|_| Refusal::internal("the request could not be read"))?
    }

    /// The models that are offered at this moment.
    pub async fn listing(self: &Arc<Self>) -> Result<Arc<Listing>> {
        if self.catalog.can_change() {
            self.on_reader(|app| Ok(app.catalog.rescanned())).await
        } else {
            Ok(self.catalog.listing())
        }
    }
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
