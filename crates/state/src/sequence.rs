//! The tokens that a model has read, with each layer's state.

use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use tare_models::Memory;
use tare_models::image_ids::{ImageSpan, proven_prefix};
use tare_plan::{Settings, are_rings_saved};
use tare_quant::pages::Spans;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS};

use crate::layer::Layer;
use crate::layer::index_keys::IndexKeys;
use crate::layer::kind::LayerKind;
use crate::layer::recurrent::RecurrentLayer;
use crate::layer::store::Store;
use crate::snapshots::Snapshots;
use crate::snapshots::demand::{CutCost, Demand, Outline, Step};

pub struct Sequence {
    /// Those with keys and values.
    layers: Vec<Layer>,
    pub(crate) recurrent: Vec<RecurrentLayer>,
    pub(crate) indexes: Vec<IndexKeys>,
    /// The order in which those come in the model.
    pub(crate) kinds: Vec<LayerKind>,
    /// What a snapshot holds: the recurrent layers' tensors, and with `saves_rings` the rings'.
    pub(crate) fixed: Vec<Tensor>,
    saves_rings: bool,
    pub(crate) snapshots: Snapshots,
    /// The recurrent state is not that of the tokens, after a cut or a pass that failed.
    is_stale: bool,
    tokens: Vec<u32>,
    /// The images of the prompt that it holds or is being fed.
    images: Vec<ImageSpan>,
    capacity: usize,
    /// The loaded model whose state this is.
    owner: Option<u64>,
    /// In a pool: its pages, and when it last let go of them.
    pub(crate) table: Arc<[u32]>,
    pub(crate) released_at: u64,
}

impl Sequence {
    /// Allocates each layer's state whole, on its device. One with none is in main memory, where its pages become resident
    /// as tokens reach them.
    #[doc(hidden)]
    pub fn new<'a>(states: impl Iterator<Item = (Memory, Option<&'a Device>)>, settings: &Settings) -> Result<Self> {
        let sequence = Self::within(states, settings, None)?;
        Ok(Self { snapshots: Snapshots::new(settings.snapshots, &sequence.fixed)?, ..sequence })
    }

    fn within<'a>(
        states: impl Iterator<Item = (Memory, Option<&'a Device>)>,
        settings: &Settings,
        pool: Option<(usize, Spans)>,
    ) -> Result<Self> {
        let mut sequence = Self::empty(settings.context_tokens)?;
        for (memory, device) in states {
            match memory {
                Memory::KeysAndValues(heads) => sequence.layers.push(Layer::new(heads, device, settings, pool)?),
                Memory::IndexKeys(heads) => sequence.indexes.push(IndexKeys::new(heads, device, settings, pool)?),
                Memory::Recurrent(sizes) => sequence.recurrent.push(RecurrentLayer::new(sizes, device)?),
                Memory::Latent { .. } => bail!("no operation keeps a latent cache"),
            }
            sequence.kinds.push(LayerKind::of(memory));
        }
        let are_small = are_rings_saved(sequence.layers.iter().filter_map(Layer::ring_tokens));
        Ok(sequence.with_fixed_state(are_small && settings.snapshots > 0))
    }

    fn empty(capacity: usize) -> Result<Self> {
        let mut tokens = Vec::new();
        tokens.try_reserve_exact(capacity).map_err(Error::msg)?;
        Ok(Self {
            layers: Vec::new(),
            recurrent: Vec::new(),
            indexes: Vec::new(),
            kinds: Vec::new(),
            fixed: Vec::new(),
            saves_rings: false,
            snapshots: Snapshots::default(),
            is_stale: false,
            tokens,
            images: Vec::new(),
            capacity,
            owner: None,
            table: Arc::default(),
            released_at: 0,
        })
    }

    fn with_fixed_state(self, saves_rings: bool) -> Self {
        let rings = self.layers.iter().filter(|layer| saves_rings && layer.is_ring());
        let rings = rings.flat_map(|layer| [&layer.keys.rows, &layer.values.rows]);
        let fixed = self.recurrent.iter().flat_map(RecurrentLayer::tensors).chain(rings).cloned().collect();
        Self { fixed, saves_rings, ..self }
    }

    /// An empty one in the same pool.
    fn sibling(&self) -> Result<Self> {
        let sibling = Self {
            layers: self.layers.iter().map(Layer::sibling).collect::<Result<_>>()?,
            recurrent: self.blank_state()?,
            indexes: self.indexes.iter().map(IndexKeys::sibling).collect::<Result<_>>()?,
            kinds: self.kinds.clone(),
            ..Self::empty(self.capacity)?
        };
        Ok(sibling.with_fixed_state(self.saves_rings))
    }

    /// One for each slot, over the same storage of so many pages.
    pub(crate) fn in_pool<'a>(
        states: impl Iterator<Item = (Memory, Option<&'a Device>)>,
        settings: &Settings,
        pages: usize,
    ) -> Result<Vec<Self>> {
        let states: Vec<_> = states.collect();
        let is_tiered = states.iter().any(|(memory, _)| match memory {
            Memory::KeysAndValues(heads) => settings.types_within(heads.window).iter().any(|kind| kind.is_tiered()),
            _ => false,
        });
        let spans = Spans { is_tiered };
        let mut all = vec![Self::within(states.into_iter(), settings, Some((pages, spans)))?];
        while all.len() < settings.slots {
            all.push(all[0].sibling()?);
        }
        for sequence in &mut all {
            let Some(device) = sequence.layers.iter().find_map(|layer| layer.device.clone()) else { break };
            let copy = Tensor::zeros(spans.pages(settings.context_tokens), DType::U32, &device)?;
            let on_device = sequence.layers.iter_mut().filter(|layer| layer.device.is_some());
            for pages in on_device.flat_map(|layer| [&mut layer.keys.pages, &mut layer.values.pages]).flatten() {
                pages.on_device = Some(copy.clone());
            }
        }
        Ok(all)
    }

    /// Whether the sequence is `owner`'s. One that was no one's becomes so.
    #[doc(hidden)]
    pub fn claim(&mut self, owner: u64) -> bool {
        *self.owner.get_or_insert(owner) == owner
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    #[doc(hidden)]
    pub fn images(&self) -> &[ImageSpan] {
        &self.images
    }

    /// Gives it a prompt's images, before that prompt's tokens are fed.
    pub fn set_images(&mut self, images: &[ImageSpan]) {
        self.images = images.into();
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Those with keys and values.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn layer_mut(&mut self, layer: usize) -> &mut Layer {
        &mut self.layers[layer]
    }

    #[doc(hidden)]
    pub fn index_keys_mut(&mut self, store: usize) -> &mut IndexKeys {
        &mut self.indexes[store]
    }

    #[doc(hidden)]
    pub fn recurrent_layers(&self) -> &[RecurrentLayer] {
        &self.recurrent
    }

    /// For a pass that will change it, and then [`Self::commit`] its tokens.
    #[doc(hidden)]
    pub fn recurrent_mut(&mut self, state: usize) -> &mut RecurrentLayer {
        self.is_stale = true;
        &mut self.recurrent[state]
    }

    /// The most tokens that a pass can store and then take back, leaving no trace. A tiered type must not round a block or
    /// learn from their queries, and a ring must not overwrite a row.
    #[doc(hidden)]
    pub fn room_to_verify(&self) -> usize {
        let position = self.tokens.len();
        self.layers.iter().map(|layer| layer.room_to_verify(position)).fold(self.capacity - position, usize::min)
    }

    /// Room for a copy of the recurrent state.
    #[doc(hidden)]
    pub fn blank_state(&self) -> Result<Vec<RecurrentLayer>> {
        self.recurrent.iter().map(RecurrentLayer::blank).collect()
    }

    #[doc(hidden)]
    pub fn save_state(&self, copy: &mut [RecurrentLayer]) -> Result<()> {
        copy.iter_mut().zip(&self.recurrent).try_for_each(|(copy, live)| copy.copy_from(live))
    }

    #[doc(hidden)]
    pub fn restore_state(&mut self, copy: &[RecurrentLayer]) -> Result<()> {
        self.recurrent.iter_mut().zip(copy).try_for_each(|(live, copy)| live.copy_from(copy))
    }

    /// Records tokens that every layer has just taken in.
    pub fn commit(&mut self, tokens: &[u32]) {
        assert!(self.tokens.len() + tokens.len() <= self.capacity);
        self.tokens.extend_from_slice(tokens);
        self.is_stale = false;
    }

    pub(crate) fn replace_tokens(&mut self, tokens: &[u32]) {
        self.snapshots.forget_after(self.shared_with(tokens));
        self.tokens.clear();
        self.commit(tokens);
    }

    pub(crate) fn stores_mut(&mut self) -> impl Iterator<Item = &mut Store> {
        let indexes = self.indexes.iter_mut().map(|index| &mut index.store);
        self.layers.iter_mut().flat_map(|layer| [&mut layer.keys, &mut layer.values]).chain(indexes)
    }

    /// Forgets all but the first `length` tokens. A tiered type does not get back what it had already rounded, so up
    /// to 128 tokens before the cut stay quantised where a fresh run would hold them in f16.
    ///
    /// A sliding window that has moved on has lost what came before it, and a recurrent state cannot go back. The next feed
    /// then first reads the kept tokens again, from the nearest snapshot on.
    pub fn truncate(&mut self, length: usize) {
        self.is_stale |= length < self.tokens.len() && !self.recurrent.is_empty();
        self.tokens.truncate(length);
        self.snapshots.forget_after(length);
    }

    /// Whether the state is that of the tokens, as it is unless a cut went further back than some layer can.
    #[doc(hidden)]
    pub fn can_resume(&self) -> bool {
        !self.is_stale && self.rings_reach(self.tokens.len())
    }

    fn rings_reach(&self, length: usize) -> bool {
        self.layers.iter().all(|layer| layer.can_resume_at(length))
    }

    /// For one that cannot resume: goes back to the last position at which every layer can, and returns the tokens that have
    /// to be read again.
    #[doc(hidden)]
    pub fn rewind(&mut self) -> Result<Vec<u32>> {
        if self.snapshots.positions().max().is_some_and(|latest| !self.saves_rings && !self.rings_reach(latest)) {
            self.snapshots.forget_after(0);
        }
        let position = self.snapshots.restore_latest(&self.fixed)?;
        self.restored_to(position);
        self.is_stale = false;
        let unread = self.tokens[position..].to_vec();
        self.tokens.truncate(position);
        Ok(unread)
    }

    /// Whether it has rings that no snapshot holds. Only it can then go on from its tokens.
    pub(crate) fn has_unsaved_rings(&self) -> bool {
        !self.saves_rings && self.layers.iter().any(Layer::is_ring)
    }

    /// For one whose fixed state has just been made that of so many tokens.
    pub(crate) fn restored_to(&mut self, position: usize) {
        let saves_rings = self.saves_rings;
        if saves_rings {
            self.layers.iter_mut().for_each(|layer| layer.restored_to(position));
        }
    }

    /// After a rewind whose reading failed: takes back the tokens that were not reached, for the next feed to read.
    #[doc(hidden)]
    pub fn owe(&mut self, unread: &[u32]) {
        self.tokens.extend_from_slice(unread);
        self.is_stale = true;
    }

    /// Saves the recurrent state and small rings, so that a cut back to here costs no reading. It takes the place of the
    /// snapshot least worth keeping. It does nothing in a model with neither, or between a cut and the next feed.
    pub fn snapshot(&mut self) -> Result<()> {
        if self.can_resume() { self.snapshots.save(self.tokens.len(), &self.fixed) } else { Ok(()) }
    }

    /// Where a feed should stop, for a snapshot to be taken.
    #[doc(hidden)]
    pub fn next_fork(&self) -> Option<usize> {
        self.snapshots.next_fork(self.tokens.len())
    }

    #[doc(hidden)]
    pub fn snapshot_if_at_fork(&mut self) -> Result<()> {
        if self.snapshots.is_fork(self.tokens.len()) { self.snapshot() } else { Ok(()) }
    }

    /// How many of its first tokens are `prompt`'s too.
    #[doc(hidden)]
    pub fn shared_with(&self, prompt: &[u32]) -> usize {
        proven_prefix(prompt, self.tokens.iter().zip(prompt).take_while(|(held, wanted)| held == wanted).count())
    }

    /// Cuts back to what this sequence shares with `prompt`, and returns that length. The prompt's last token is
    /// never kept, since feeding it is what yields logits.
    pub fn keep_prefix_of(&mut self, prompt: &[u32]) -> usize {
        self.keep_prefix_with_forks(prompt, &[])
    }

    /// As [`Self::keep_prefix_of`]. Feeding the rest of the prompt then takes snapshots at `forks`, the most useful first.
    pub fn keep_prefix_with_forks(&mut self, prompt: &[u32], forks: &[usize]) -> usize {
        let kept = self.reusable(self.shared_with(prompt).min(prompt.len().saturating_sub(1)));
        self.start_prompt(prompt, kept, forks);
        kept
    }

    /// Keeps that many tokens, and decides where `prompt` has snapshots.
    fn start_prompt(&mut self, prompt: &[u32], kept: usize, forks: &[usize]) {
        let outline = Outline { prompt, forks, shared_tokens: self.shared_with(prompt), cut_cost: CutCost::USUAL };
        self.truncate(kept);
        let is_tiered = self.spans().is_tiered;
        let placed = |fork, _| if is_tiered && whole_blocks(fork) > 0 { whole_blocks(fork) } else { fork };
        self.snapshots.expect(&Demand::new(outline, Step::Parts, 0.0, placed), kept);
    }

    /// How many of the first `length` tokens to keep for another request. A tiered type keeps only whole blocks of
    /// what it has rounded, since part of one would be rounded again at every reuse. A sliding window that has
    /// moved past them keeps those before a snapshot, if one holds it. A recurrent state keeps all that it has read, or else
    /// those before a snapshot.
    pub fn reusable(&self, length: usize) -> usize {
        let known = self.snapshots.positions().chain(self.can_resume().then_some(self.tokens.len()));
        let by_snapshots = known.filter(|&at| at <= length && self.reusable_by_caches(at) == at).max().unwrap_or(0);
        let by_cutting = self.recurrent.is_empty() && self.rings_reach(length);
        by_snapshots.max(if by_cutting { self.reusable_by_caches(length) } else { 0 })
    }

    /// As far as what no snapshot holds allows.
    pub(crate) fn reusable_by_caches(&self, length: usize) -> usize {
        let mut retired = self.layers.iter().map(Layer::retired_tokens);
        if !self.saves_rings && !self.rings_reach(length) {
            0
        } else if retired.any(|retired| retired > 0 && length < FIRST_TOKENS + retired) {
            whole_blocks(length)
        } else {
            length
        }
    }
}

/// The most of `length` tokens that end with one of a tiered type's blocks. With no block, the balance starts anew too.
pub(crate) fn whole_blocks(length: usize) -> usize {
    match length.saturating_sub(FIRST_TOKENS) / BLOCK_TOKENS {
        0 => 0,
        blocks => FIRST_TOKENS + blocks * BLOCK_TOKENS,
    }
}
