//! What every thread knows of a served model.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::Serialize;
use tare_engine::Sequence;
use tare_text::Tokenizer;
use tokio::sync::Semaphore;

use crate::grammar::Grammars;
use crate::job::Failure;
use crate::metrics::ModelMetrics;

pub struct Model {
    pub id: String,
    /// The name that it was loaded by, which requests may use too.
    pub source: String,
    pub tokenizer: Tokenizer,
    pub vocab: usize,
    pub context_tokens: usize,
    /// A permit for each request that may run or wait.
    pub places: Arc<Semaphore>,
    pub metrics: ModelMetrics,
    /// Built for the first request that needs them.
    pub grammars: OnceLock<Result<Grammars, Failure>>,
    pub ledger: Mutex<Ledger>,
}

/// The scheduler's latest reading.
#[derive(Clone, Default)]
pub struct Ledger {
    pub slots: Vec<SlotLedger>,
    pub waiting: usize,
}

/// Read from a slot's live tensors.
#[derive(Clone, Serialize)]
pub struct SlotLedger {
    pub busy: bool,
    pub tokens: usize,
    pub used_bytes: u64,
    pub allocated_bytes: u64,
    /// Of the snapshots that have been taken.
    pub snapshot_bytes: u64,
}

impl SlotLedger {
    pub fn of(sequence: &Sequence, busy: bool) -> Self {
        let layers = sequence.ledger();
        Self {
            busy,
            tokens: sequence.tokens().len(),
            used_bytes: layers.iter().map(|layer| layer.used_bytes).sum(),
            allocated_bytes: layers.iter().map(|layer| layer.allocated_bytes).sum(),
            snapshot_bytes: sequence.snapshot_bytes(),
        }
    }
}

impl Ledger {
    pub fn sum(&self, figure: impl Fn(&SlotLedger) -> u64) -> u64 {
        self.slots.iter().map(figure).sum()
    }
}

impl Model {
    pub fn grammars(&self) -> Result<&Grammars, Failure> {
        self.grammars.get_or_init(|| Grammars::new(&self.tokenizer, self.vocab)).as_ref().map_err(Failure::clone)
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn publish(&self, ledger: Ledger) {
        *self.ledger.lock().unwrap_or_else(PoisonError::into_inner) = ledger;
    }
}
