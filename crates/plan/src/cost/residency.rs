//! Where each of a model's tensors is kept while it runs.

use tare_formats::{Role, Tensor};
use tare_models::WeightId;

use crate::config::choices::Pack;
use crate::cost::pack;
use crate::cost::plan::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// In the mapped file. The system can drop these pages and read them again, and no others.
    Mapped,
    /// In the process's own memory, where matrices are in the kernels' layout.
    Packed,
    /// In the process's own memory, in the file's layout.
    Copied,
    /// Read from disk as tokens need it.
    Streamed,
    OnGpu,
    /// Left on disk: a table of which only rows are read, or a tensor that is not used.
    OnDisk,
}

impl Residency {
    pub fn is_in_main_memory(self) -> bool {
        matches!(self, Self::Mapped | Self::Packed | Self::Copied)
    }
}

impl Plan {
    /// Says where a tensor is kept. A prediction layer's tensors are among them.
    pub fn residency(&self) -> impl Fn(&Tensor) -> Residency {
        let moves = self.gpu.as_ref().map(|gpu| gpu.placement.moves(self.spec(), Some(self.steps())));
        let in_main_memory = self.host_residency();
        move |tensor| {
            if tensor.role == Role::Prediction && self.draft().has_predictor() {
                in_main_memory
            } else if !tensor.role.is_resident() {
                Residency::OnDisk
            } else if moves.as_ref().is_some_and(|moves| moves(tensor)) {
                Residency::OnGpu
            } else if self.stream().is_some_and(|stream| stream.leaves_on_disk(tensor)) {
                Residency::Streamed
            } else {
                in_main_memory
            }
        }
    }

    /// That of the weights in main memory.
    pub fn host_residency(&self) -> Residency {
        if self.packs() {
            Residency::Packed
        } else if self.can_map() {
            Residency::Mapped
        } else {
            Residency::Copied
        }
    }

    /// Whether the CPU can multiply the weights where they are in their files. Streaming reads past the system's cache, so
    /// it maps nothing.
    pub fn can_map(&self) -> bool {
        self.is_in_files(&self.settings) && self.stream().is_none() && !self.is_interleaved
    }

    /// Whether some steps run on a GPU and some on the CPU.
    pub fn is_split(&self) -> bool {
        let steps = self.steps();
        self.gpu.as_ref().is_some_and(|gpu| !steps.list.iter().all(|step| steps.is_offloaded(step, gpu.placement)))
    }

    /// Whether the CPU's matrices are packed. A GPU that borrows experts needs them as the file has them.
    fn packs(&self) -> bool {
        let has_use = self
            .gpu
            .as_ref()
            .is_none_or(|gpu| self.is_split() && (self.stream().is_some() || gpu.shares.borrowed_bytes == 0));
        has_use && self.settings.pack != Pack::Off && self.runs()
    }

    /// The matrices that are packed.
    #[doc(hidden)]
    pub fn packed_weights(&self) -> Vec<WeightId> {
        let residency = self.residency();
        pack::matrices(&self.steps().model, self.spec(), |tensor| residency(tensor) == Residency::Packed)
    }

    /// The part of [`Self::weights_bytes`] that is packed. No other process shares it.
    pub fn packed_bytes(&self) -> u64 {
        let each = self.packed_weights().into_iter().map(|id| pack::bytes(id, &self.steps().model, self.spec()));
        each.fold(0, u64::saturating_add)
    }

    /// The part of [`Self::weights_bytes`] that the system can take back, at the price of reading it again.
    pub fn reclaimable_bytes(&self) -> u64 {
        if self.host_residency() == Residency::Mapped { self.weights_bytes() } else { 0 }
    }
}
