//! What a cache really holds, read from its tensors and their storage. Nothing here knows the formula.

use candle_core::{Result, Tensor};
use tare_quant::pages::PAGE_TOKENS;

use crate::host;
use crate::layer::Layer;
use crate::layer::kind::LayerKind;
use crate::layer::recurrent::RecurrentLayer;
use crate::layer::store::Store;
use crate::sequence::Sequence;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerLedger {
    /// The part in use: `(1, heads, tokens, head_dim)`, or a row's bytes on the last axis for a
    /// quantised type. A tiered type's window and statistics are not in these shapes, but are in the bytes.
    /// For a recurrent layer they are the shapes of its matrices and of its convolution's last inputs. An index has no
    /// values.
    pub k_shape: Vec<usize>,
    pub v_shape: Vec<usize>,
    pub used_bytes: u64,
    /// In a pool: what it has of its own, and the pages that it lists.
    pub allocated_bytes: u64,
    /// On a GPU, or on the device that stands in for one.
    pub on_gpu: bool,
}

fn view_bytes(view: &Tensor) -> u64 {
    (view.elem_count() * view.dtype().size_in_bytes()) as u64
}

pub(crate) fn storage_bytes(tensor: &Tensor) -> u64 {
    #[cfg(feature = "cuda")]
    if let candle_core::Storage::Cuda(storage) = &*tensor.storage_and_layout().0 {
        use candle_core::cuda_backend::CudaStorageSlice::{BF16, F16, F32, U8};
        return match &storage.slice {
            F32(slice) => slice.num_bytes(),
            F16(slice) => slice.num_bytes(),
            BF16(slice) => slice.num_bytes(),
            U8(slice) => slice.num_bytes(),
            _ => unreachable!("a cache has no other type"),
        } as u64;
    }
    host::read(tensor).slice::<u8>().len() as u64
}

impl Store {
    fn pool_pages(&self) -> usize {
        self.rows.dims()[2] * self.row_tokens / PAGE_TOKENS
    }

    /// Its part of one of a pool's pages; 0 outside a pool.
    fn page_bytes(&self) -> u64 {
        let shared = self.tiers.iter().map(|tiers| &tiers.means).chain([&self.rows]);
        self.pages.as_ref().map_or(0, |_| shared.map(storage_bytes).sum::<u64>() / self.pool_pages() as u64)
    }

    /// The shape in use, the bytes in use and the bytes allocated.
    fn measure(&self, tokens: usize) -> Result<(Vec<usize>, u64, u64)> {
        // Each tensor with how much of its third axis is in use.
        let parts = match &self.tiers {
            None => vec![(&self.rows, self.rows.dim(2)?.min(tokens / self.row_tokens))],
            Some(tiers) => vec![
                (&self.rows, self.retired_tokens().min(tokens)),
                (&tiers.window, tokens.min(tiers.window.dim(2)?)),
                (&tiers.means, tiers.blocks),
                (&tiers.balance, tiers.balance.dim(2)?),
            ],
        };
        let views = parts.iter().map(|(tensor, used)| tensor.narrow(2, 0, *used)).collect::<Result<Vec<_>>>()?;
        let all: u64 = parts.iter().map(|(tensor, _)| storage_bytes(tensor)).sum();
        let other_pages = self.pages.as_ref().map_or(0, |pages| self.pool_pages() - pages.table.len());
        let allocated = all - other_pages as u64 * self.page_bytes();
        Ok((views[0].dims().to_vec(), views.iter().map(view_bytes).sum(), allocated))
    }
}

impl RecurrentLayer {
    fn measure(&self) -> LayerLedger {
        LayerLedger {
            k_shape: self.matrices.dims().to_vec(),
            v_shape: self.past.dims().to_vec(),
            used_bytes: self.tensors().map(view_bytes).sum(),
            allocated_bytes: self.tensors().map(storage_bytes).sum(),
            on_gpu: self.device.is_some(),
        }
    }
}

impl Sequence {
    /// In the order of [`Self::ledger`].
    pub fn layer_kinds(&self) -> &[LayerKind] {
        &self.kinds
    }

    pub(crate) fn page_bytes(&self) -> u64 {
        self.growing().map(Store::page_bytes).sum()
    }

    /// The pool's pages that it lists, and those of them that [`crate::PoolLedger::full_pages`] counts.
    #[doc(hidden)]
    pub fn page_counts(&self) -> [usize; 2] {
        [self.table.len(), self.full_pages().saturating_sub(self.spans().is_tiered.into())]
    }

    /// The bytes of the snapshots that it holds.
    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshots.each().flat_map(|(_, tensors)| tensors).map(storage_bytes).sum()
    }

    /// Each layer's, in the model's order.
    pub fn ledger(&self) -> Vec<LayerLedger> {
        let measure = |store: &Store| store.measure(self.tokens().len()).expect("tokens never exceed the capacity");
        let layer = |layer: &Layer| {
            let (k_shape, keys_used, keys_allocated) = measure(&layer.keys);
            let (v_shape, values_used, values_allocated) = measure(&layer.values);
            LayerLedger {
                k_shape,
                v_shape,
                used_bytes: keys_used + values_used,
                allocated_bytes: keys_allocated + values_allocated,
                on_gpu: layer.device.is_some(),
            }
        };
        let mut caches = self.layers().iter().map(layer);
        let mut states = self.recurrent.iter().map(RecurrentLayer::measure);
        let mut indexes = self.indexes.iter().map(|index| {
            let (k_shape, used_bytes, allocated_bytes) = measure(&index.store);
            LayerLedger { k_shape, v_shape: Vec::new(), used_bytes, allocated_bytes, on_gpu: index.is_on_device }
        });
        let next = |kind: &LayerKind| match kind {
            LayerKind::Attention => caches.next(),
            LayerKind::Recurrent | LayerKind::Inputs => states.next(),
            LayerKind::Index => indexes.next(),
        };
        self.kinds.iter().filter_map(next).collect()
    }
}
