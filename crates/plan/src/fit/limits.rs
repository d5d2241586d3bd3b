//! What plans are held against.

use std::fmt;
use std::sync::Arc;

use crate::cost::plan::Plan;

type Beside = dyn Fn(&[Plan]) -> u64 + Send + Sync;

/// A figure that the system does not give is `u64::MAX`.
#[derive(Clone)]
pub struct Limits {
    pub host_bytes: u64,
    pub gpu_bytes: u64,
    /// `host_bytes` has been set aside for this process, and is not merely what is free.
    pub is_bound: bool,
    /// Other models take turns in this memory, so a pool does not grow past the usual size to fill a bound.
    pub is_swapped: bool,
    /// What the system has free. Packed weights cannot be dropped and read again, so they need this whatever the bound.
    pub free_bytes: u64,
    /// Models whose mapped weights exceed what is free are admitted, to run slowly.
    pub may_page: bool,
    /// The kernel can multiply experts that are streamed.
    pub can_stream: bool,
    beside: Vec<Arc<Beside>>,
}

impl Limits {
    /// A bound on main memory, on a machine that has all of it free and no GPU.
    pub fn bound(host_bytes: u64) -> Self {
        Self {
            host_bytes,
            gpu_bytes: 0,
            is_bound: true,
            is_swapped: false,
            free_bytes: host_bytes,
            may_page: false,
            can_stream: true,
            beside: Vec::new(),
        }
    }

    pub fn with_gpu(self, gpu_bytes: u64) -> Self {
        Self { gpu_bytes, ..self }
    }

    pub(crate) fn with_host(&self, host_bytes: u64) -> Self {
        Self { host_bytes, ..self.clone() }
    }

    /// Counts main memory that the caller takes beside the models. It may grow with their plans, as a server's buffers do.
    pub fn add(&mut self, bytes: impl Fn(&[Plan]) -> u64 + Send + Sync + 'static) {
        self.beside.push(Arc::new(bytes));
    }

    /// All that has been added, beside these plans.
    pub fn added_bytes(&self, plans: &[Plan]) -> u64 {
        self.beside.iter().fold(0, |total, bytes| total.saturating_add(bytes(plans)))
    }
}

impl fmt::Debug for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Limits");
        fields.field("host_bytes", &self.host_bytes).field("gpu_bytes", &self.gpu_bytes);
        fields.field("is_bound", &self.is_bound).finish_non_exhaustive()
    }
}
