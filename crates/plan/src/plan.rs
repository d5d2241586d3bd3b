//! Everything that a run keeps in memory: weights + cache + snapshots + scratch + runtime + speculation + streamed experts.

use std::collections::BTreeMap;
use std::sync::Arc;

use tare_formats::{Format, Role, Spec, Tensor, TensorType, limits};
use tare_models::{Description, Shape, State, WeightId};

use crate::audit::weights_basis;
use crate::basis::Basis;
use crate::cache::{CacheFormula, Held, are_rings_saved};
use crate::cache_format::CacheFormat;
use crate::cache_type::CacheTypeError;
use crate::draft::{Draft, DraftPlan};
use crate::error::{Error, Result};
use crate::gpu::{GpuNeeds, GpuPlan, GpuScratch, HOST_DRIVER_BYTES, LINKED_BYTES};
use crate::pack;
use crate::parameters::routed_share;
use crate::placement::Placement;
use crate::pool::PoolPlan;
use crate::runtime;
use crate::scratch::{Needs, Scratch};
use crate::settings::{Extras, Offload, Own, Pack, Settings};
use crate::steps::{Fusion, Steps};
use crate::stream::{self, ExpertLayer, READERS, StreamPlan};

/// A listing of the folder that prefixes are kept in, and one layer's part of a page on its way there or back.
const DISK_BYTES: u64 = 6_000_000;

/// Its own weights, cache, scratch, runtime and total are those in main memory; a GPU's are in `gpu`.
#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub scratch: Scratch,
    pub gpu: Option<GpuPlan>,
    /// One sequence's cache, term by term.
    pub cache: CacheFormula,
    pub weights_basis: Basis,
    pub kv_basis: Basis,
    /// Computed for a model that the engine runs; for another, estimated from a decoder of its size.
    pub scratch_basis: Basis,
    extras: Extras,
    own: Own,
    draft: DraftPlan,
    stream: Option<StreamPlan>,
    /// None for a model that does not run.
    expert_layers: Arc<[ExpertLayer]>,
    table_bytes: Option<u64>,
    weights_bytes: u64,
    sequence_bytes: u64,
    /// On all devices together.
    kv_bytes: u64,
    pool: Option<PoolPlan>,
    state_bytes: u64,
    one_snapshot_bytes: u64,
    runtime_bytes: u64,
    read_bytes_per_token: u64,
    spec: Spec,
    model: Arc<Description>,
    /// The model's, or if it does not run, those of a decoder of its size.
    steps: Arc<Steps>,
    needs: Needs,
    gpu_needs: GpuNeeds,
}

impl Plan {
    pub fn new(spec: &Spec, settings: &Settings) -> Result<Self> {
        Self::fused_by(spec, settings, &Fusion::ALL)
    }

    /// With only some of the fusions, to test the others' operations one at a time.
    #[doc(hidden)]
    pub fn fused_by(spec: &Spec, settings: &Settings, fusions: &[Fusion]) -> Result<Self> {
        let unknown = |cause: String| Error::Unknown { model: spec.name.clone(), cause };
        let model = spec.description().ok_or_else(|| unknown(spec.incomplete.clone().unwrap_or_default()))?;
        if spec.format == Format::Config && spec.tensors.is_empty() {
            return Err(unknown(match spec.quantization.as_ref().filter(|_| model.family.is_known()) {
                Some(method) => {
                    format!("the size of weights packed by {method} is unknown; give the weights, not the config")
                }
                None => format!("the weights of architecture `{}` are not known from a config", spec.architecture),
            }));
        }
        let (fused, scratch_basis) = match spec.runnable() {
            Ok(model) => (model, Basis::Computed),
            Err(_) => (Arc::new(model.stand_in()), Basis::Estimated),
        };
        let steps = Steps::new(fused, fusions).expect("a model that runs has a program, and so has a stand-in");
        let resident = || spec.tensors.iter().filter(|tensor| tensor.role.is_resident());
        let expert_layers = if scratch_basis == Basis::Computed { ExpertLayer::all(&steps, spec) } else { Vec::new() };
        Self {
            settings: settings.clone(),
            scratch: Scratch::default(),
            gpu: None,
            cache: CacheFormula::default(),
            weights_basis: weights_basis(spec),
            kv_basis: if model.family.is_known() { Basis::Computed } else { Basis::Estimated },
            scratch_basis,
            weights_bytes: resident().map(|tensor| tensor.bytes).sum(),
            extras: Extras::default(),
            own: Own::default(),
            draft: DraftPlan::default(),
            stream: None,
            expert_layers: expert_layers.into(),
            table_bytes: stream::table_bytes(spec),
            sequence_bytes: 0,
            kv_bytes: 0,
            pool: None,
            state_bytes: 0,
            one_snapshot_bytes: 0,
            runtime_bytes: 0,
            read_bytes_per_token: read_bytes_by_type(spec, &model.shape).values().sum(),
            spec: spec.clone(),
            model,
            needs: Needs::of(&steps, spec),
            gpu_needs: GpuNeeds::of(&steps, spec),
            steps: Arc::new(steps),
        }
        .with(settings)
    }

    /// The same model's plan under other settings. Cheaper than [`Plan::new`], which checks every tensor.
    pub fn with(&self, settings: &Settings) -> Result<Self> {
        let settings = &self.own.over(settings);
        settings.check()?;
        let cache = CacheFormula::planned(&self.model.states, settings);
        let tokens = settings.context_tokens as u64;
        let sequence_bytes = cache.bytes(tokens).and_then(|bytes| {
            let in_range = bytes.checked_mul(settings.slots as u64).is_some_and(|all| all <= limits::MODEL_SIZE);
            if in_range { Ok(bytes) } else { Err(CacheTypeError::TooLarge(tokens)) }
        });
        let stream = self.stream_under(settings);
        let scratch = match stream {
            Some(_) => Scratch::streamed(&self.needs, settings, self.streamed_pass_tokens(settings)),
            None => Scratch::new(&self.needs, settings),
        };
        let unplannable = |cause| Error::Cache { model: self.spec.name.clone(), cause };
        let sequence_bytes = sequence_bytes.map_err(unplannable)?;
        let (kv_bytes, pool) = self.all_caches(&self.model.states, &cache, settings).map_err(unplannable)?;
        let draft = if stream.is_some() { &self.draft.beside_stream() } else { &self.draft };
        let draft = draft.sized(&self.steps, settings, &scratch)?;
        let borrows = stream.is_none();
        let gpu =
            settings.gpu.map(|it| self.on_gpu(it, &cache, settings, &scratch, draft.copies_state, borrows)).transpose();
        // A layer's recurrent state is copied whole when it is saved.
        let states = cache.terms.iter().filter(|term| term.held == Held::State);
        let copied_bytes = states.map(|term| 4 * (term.heads * term.head_dim) as u64).max().unwrap_or(0);
        let runtime = [
            runtime::bytes(&self.spec, &self.model.shape, settings),
            settings.gpu.map_or(LINKED_BYTES, |_| HOST_DRIVER_BYTES),
            pool.map_or(0, |pool| pool.index_bytes() + copied_bytes),
            if self.extras.uses_disk { DISK_BYTES + copied_bytes } else { 0 },
            if stream.is_some() { READERS as u64 * runtime::THREAD_BYTES } else { 0 },
        ];
        let mut plan = Self {
            settings: settings.clone(),
            scratch,
            draft,
            stream,
            gpu: gpu.map_err(unplannable)?,
            sequence_bytes,
            kv_bytes,
            pool,
            state_bytes: cache.state_bytes().map_err(unplannable)?,
            one_snapshot_bytes: cache.snapshot_bytes(&cache, settings).map_err(unplannable)?,
            runtime_bytes: runtime.into_iter().fold(0, u64::saturating_add),
            cache,
            ..self.clone()
        };
        // Beside very small weights, the peak comes before they are loaded.
        let starting_bytes = runtime::starting_bytes(&self.spec) + LINKED_BYTES;
        plan.runtime_bytes = plan.runtime_bytes.max(starting_bytes.saturating_sub(plan.weights_bytes()));
        Ok(plan)
    }

    fn stream_under(&self, settings: &Settings) -> Option<StreamPlan> {
        let stream = self.extras.stream?;
        let placement = settings.gpu.map(|offload| Placement::new(offload, self.extras, self.model.shape.layers.len()));
        // A prediction layer looks its tokens up in memory.
        let table_bytes = self.table_bytes.filter(|_| !self.draft.beside_stream().has_predictor());
        StreamPlan::new(stream, &self.expert_layers, &self.steps, placement, table_bytes)
    }

    fn streamed_pass_tokens(&self, settings: &Settings) -> usize {
        let extra_chunks = self.extras.stream.map_or(0, |stream| stream.extra_chunks);
        settings.chunk_tokens.saturating_mul(extra_chunks.saturating_add(1))
    }

    /// Every slot's cache in some of the layers, and the pool that it is if they share one.
    fn all_caches(
        &self,
        states: &[State],
        all: &CacheFormula,
        settings: &Settings,
    ) -> Result<(u64, Option<PoolPlan>), CacheTypeError> {
        if !self.extras.is_pooled {
            let one = CacheFormula::planned(states, settings).bytes(settings.context_tokens as u64)?;
            return Ok((one * settings.slots as u64, None));
        }
        let pool = PoolPlan::new(states, all, settings, self.extras)?;
        let is_in_range = pool.total_bytes() <= limits::MODEL_SIZE;
        if is_in_range {
            Ok((pool.total_bytes(), Some(pool)))
        } else {
            Err(CacheTypeError::TooLarge(pool.tokens() as u64))
        }
    }

    pub fn with_extras(self, extras: Extras) -> Result<Self> {
        extras.check()?;
        let plan = Self { extras, ..self };
        plan.with(&plan.settings)
    }

    /// With speculation, and with `tokens` guesses in every pass if that is given. [`Draft::Auto`] takes no guesser until a
    /// [`crate::Budget`] finds room for it.
    pub fn with_draft(self, draft: &Draft, tokens: Option<usize>) -> Result<Self> {
        let plan = Self { draft: DraftPlan::new(&self.spec, draft, tokens)?, ..self };
        plan.with(&plan.settings)
    }

    /// Under [`Draft::Auto`]: with or without the lookup and the prediction layer.
    pub(crate) fn taking(&self, guessers: [bool; 2]) -> Option<Self> {
        let is_open = self.draft.is_auto() && self.scratch_basis == Basis::Computed;
        is_open.then(|| Self { draft: self.draft.taking(guessers), ..self.clone() }.with(&self.settings).ok())?
    }

    #[doc(hidden)]
    pub fn draft(&self) -> &DraftPlan {
        &self.draft
    }

    /// What speculation takes of main memory: a guesser, and what undoes a wrong guess.
    pub fn draft_bytes(&self) -> u64 {
        self.draft.total_bytes()
    }

    /// Present where some experts stay on disk.
    #[doc(hidden)]
    pub fn stream(&self) -> Option<&StreamPlan> {
        self.stream.as_ref()
    }

    pub(crate) fn can_stream(&self) -> bool {
        !self.expert_layers.is_empty()
    }

    /// The memory that streamed experts are read into; 0 where none are.
    pub fn expert_cache_bytes(&self) -> u64 {
        self.stream().map_or(0, StreamPlan::cache_bytes)
    }

    /// The most tokens of one prompt in a pass: a chunk, or with streamed experts perhaps several.
    pub fn pass_tokens(&self) -> usize {
        if self.stream.is_some() { self.streamed_pass_tokens(&self.settings) } else { self.settings.chunk_tokens }
    }

    /// Whether a tensor is among the weights in main memory, a prediction layer's included.
    #[doc(hidden)]
    pub fn holds(&self) -> impl Fn(&Tensor) -> bool {
        let moves = self.gpu.as_ref().map(|gpu| gpu.placement.moves(&self.spec, Some(&self.steps)));
        move |tensor| match tensor.role {
            Role::Prediction => self.draft.has_predictor(),
            role => {
                let is_moved = moves.as_ref().is_some_and(|moves| moves(tensor));
                role.is_resident() && !is_moved && !self.stream().is_some_and(|it| it.leaves_on_disk(tensor))
            }
        }
    }

    /// Whether the CPU's matrices may be packed. A GPU that borrows experts needs them as the file has them.
    pub fn may_pack(&self) -> bool {
        let has_use = self.gpu.as_ref().is_none_or(|gpu| {
            let is_split = !self.steps.list.iter().all(|step| self.steps.is_offloaded(step, gpu.placement));
            is_split && (self.stream.is_some() || gpu.shares.borrowed_bytes == 0)
        });
        has_use && self.extras.pack != Pack::Off && self.scratch_basis == Basis::Computed
    }

    /// The matrices that are packed, unless the model has to page.
    #[doc(hidden)]
    pub fn packed_weights(&self) -> Vec<WeightId> {
        if self.may_pack() { pack::matrices(&self.steps.model, &self.spec, self.holds()) } else { Vec::new() }
    }

    /// The part of [`Self::weights_bytes`] that they are. No other process shares it.
    pub fn packed_bytes(&self) -> u64 {
        let each = self.packed_weights().into_iter().map(|id| pack::bytes(id, &self.steps.model, &self.spec));
        each.fold(0, u64::saturating_add)
    }

    /// On all devices together, where the slots share one.
    pub fn pool(&self) -> Option<&PoolPlan> {
        self.pool.as_ref()
    }

    pub fn extras(&self) -> Extras {
        self.own.cache.into_iter().fold(self.extras, Extras::with_cache)
    }

    #[doc(hidden)]
    pub fn with_own(self, own: Own) -> Result<Self> {
        let plan = Self { own, ..self };
        plan.with(&plan.settings)
    }

    #[doc(hidden)]
    pub fn own(&self) -> Own {
        self.own
    }

    /// How it stores keys, and how values.
    pub fn cache_formats(&self) -> [CacheFormat; 2] {
        let Extras { shapes_keys, shapes_values, .. } = self.extras();
        [
            CacheFormat::new(self.settings.key_type, shapes_keys),
            CacheFormat::new(self.settings.value_type, shapes_values),
        ]
    }

    fn on_gpu(
        &self,
        offload: Offload,
        all: &CacheFormula,
        settings: &Settings,
        scratch: &Scratch,
        copies_state: bool,
        borrows: bool,
    ) -> Result<GpuPlan, CacheTypeError> {
        let layers = self.model.shape.layers.len();
        let first = offload.first_layer(layers);
        let own_steps = (self.scratch_basis == Basis::Computed).then_some(&*self.steps);
        let placement = Placement::new(offload, self.extras, layers);
        let shares = match &self.gpu {
            Some(known) if known.placement == placement => known.shares,
            _ => placement.shares(&self.spec, &self.model.shape, own_steps),
        };
        let states: Vec<_> = self.model.states.iter().copied().filter(|state| state.layer >= first).collect();
        let cache = CacheFormula::planned(&states, settings);
        let snapshots = (self.extras.snapshots * settings.slots) as u64;
        let for_trials = if copies_state { cache.state_bytes()? } else { 0 };
        Ok(GpuPlan {
            offload,
            layers: layers - first,
            weights_bytes: shares.offloaded_bytes,
            kv_bytes: self.all_caches(&states, all, settings)?.0,
            snapshot_bytes: cache.snapshot_bytes(all, settings)?.saturating_mul(snapshots).saturating_add(for_trials),
            scratch: GpuScratch::new(
                &self.needs,
                &self.gpu_needs,
                scratch,
                if borrows { shares.borrowed_bytes } else { 0 },
            ),
            placement,
            shares,
        })
    }

    /// What a back end runs, and what the scratch was sized for.
    #[doc(hidden)]
    pub fn steps(&self) -> &Arc<Steps> {
        &self.steps
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The tensors that decoding needs in memory.
    pub fn weights_bytes(&self) -> u64 {
        self.weights_bytes - self.moved_bytes() - self.stream().map_or(0, StreamPlan::stored_bytes)
    }

    /// The weights that pass through main memory on their way to a GPU.
    pub fn moved_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.shares.moved_bytes)
    }

    /// Every slot's cache, full, or the pool that they share.
    pub fn kv_bytes(&self) -> u64 {
        self.kv_bytes - self.gpu.as_ref().map_or(0, |gpu| gpu.kv_bytes)
    }

    /// One slot's cache, full, on all devices together.
    pub fn sequence_bytes(&self) -> u64 {
        self.sequence_bytes
    }

    /// The part of one slot's cache that is recurrent state.
    pub fn state_bytes(&self) -> u64 {
        self.state_bytes
    }

    /// That state, and the rings of windows of up to 256 tokens.
    pub fn one_snapshot_bytes(&self) -> u64 {
        self.one_snapshot_bytes
    }

    /// Whether a sliding window's ring is in no snapshot. Only the sequence that read a prefix can then go on from it.
    pub fn has_unsaved_rings(&self) -> bool {
        let rings = || self.cache.terms.iter().filter_map(|term| self.settings.ring_tokens(term.window));
        let are_saved = self.extras.snapshots > 0 && are_rings_saved(rings());
        rings().next().is_some() && !are_saved
    }

    /// Every slot's snapshots, all taken, of the layers in main memory.
    pub fn snapshot_bytes(&self) -> u64 {
        let all = self.sequence_snapshot_bytes().saturating_mul(self.settings.slots as u64);
        let for_trials = if self.draft.copies_state { self.state_bytes } else { 0 };
        all.saturating_add(for_trials) - self.gpu.as_ref().map_or(0, |gpu| gpu.snapshot_bytes)
    }

    /// One slot's snapshots, all taken, on all devices together.
    pub fn sequence_snapshot_bytes(&self) -> u64 {
        self.one_snapshot_bytes.saturating_mul(self.extras.snapshots as u64)
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.scratch.total_bytes()
    }

    /// The process itself, the tokenizer and the threads. Always an estimate, set just above what is measured.
    pub fn runtime_bytes(&self) -> u64 {
        self.runtime_bytes
    }

    pub fn total_bytes(&self) -> u64 {
        let working = self.scratch_bytes().saturating_add(self.snapshot_bytes()).saturating_add(self.draft_bytes());
        (self.weights_bytes() + self.expert_cache_bytes() + self.kv_bytes() + self.runtime_bytes)
            .saturating_add(working)
    }

    /// The GPU's total; 0 where none is used.
    pub fn gpu_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, GpuPlan::total_bytes)
    }

    /// The bytes of weights that one decode step reads. The cache comes on top.
    pub fn read_bytes_per_token(&self) -> u64 {
        self.read_bytes_per_token
    }

    /// The same bytes, by the type that they are stored in.
    #[doc(hidden)]
    pub fn read_bytes_by_type(&self) -> BTreeMap<TensorType, u64> {
        read_bytes_by_type(&self.spec, &self.model.shape)
    }

    /// Of those, the bytes on a GPU.
    #[doc(hidden)]
    pub fn gpu_read_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.shares.read_bytes.min(self.read_bytes_per_token))
    }
}

fn read_bytes_by_type(spec: &Spec, shape: &Shape) -> BTreeMap<TensorType, u64> {
    let has_head = spec.tensors.iter().any(|tensor| tensor.role == Role::Head);
    let mut read = BTreeMap::new();
    let mut experts = BTreeMap::new();
    for tensor in spec.tensors.iter().filter(|tensor| tensor.role.is_resident()) {
        let rows = tensor.shape.first().map_or(1, |&rows| rows.max(1));
        match tensor.role {
            Role::Embedding if has_head => *read.entry(tensor.kind).or_insert(0) += tensor.bytes / rows,
            Role::Experts => *experts.entry((tensor.layer, tensor.kind)).or_insert(0) += tensor.bytes,
            _ => *read.entry(tensor.kind).or_insert(0) += tensor.bytes,
        }
    }
    for ((layer, kind), bytes) in experts {
        *read.entry(kind).or_insert(0) += routed_share(shape, layer, bytes).unwrap_or(bytes);
    }
    read
}
