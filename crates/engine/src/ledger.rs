//! The cache formula beside the live cache.

use tare_plan::Plan;
use tare_state::{LayerLedger, Sequence};

#[derive(Clone, Debug)]
pub struct CacheCheck {
    pub tokens: usize,
    /// Computed: the formula for the tokens in use, and for the planned capacity.
    pub formula_bytes: u64,
    pub planned_bytes: u64,
    /// Read from the live tensors.
    pub used_bytes: u64,
    pub allocated_bytes: u64,
    pub layers: Vec<LayerLedger>,
}

impl CacheCheck {
    pub fn new(plan: &Plan, sequence: &Sequence) -> Self {
        let tokens = sequence.tokens().len();
        let layers = sequence.ledger();
        Self {
            tokens,
            // A size that cannot be counted matches no live cache.
            formula_bytes: plan.cache.bytes(tokens as u64).unwrap_or(u64::MAX),
            planned_bytes: plan.sequence_bytes(),
            used_bytes: layers.iter().map(|layer| layer.used_bytes).sum(),
            allocated_bytes: layers.iter().map(|layer| layer.allocated_bytes).sum(),
            layers,
        }
    }

    /// Whether both the bytes in use and the bytes allocated are what the formula says.
    pub fn matches(&self) -> bool {
        self.formula_bytes == self.used_bytes && self.planned_bytes == self.allocated_bytes
    }
}
