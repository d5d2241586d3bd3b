//! Everything that a run keeps in memory: weights + cache + snapshots + scratch + runtime + speculation + streamed experts +
//! an image tower.

use std::collections::BTreeMap;
use std::sync::Arc;

use tare_formats::{Format, Role, Spec, TensorType, limits};
use tare_models::{Description, Shape, State};

use crate::config::cache_type::CacheTypeError;
use crate::config::choices::{Backing, Draft, Streaming};
use crate::config::settings::Settings;
use crate::config::split::Split;
use crate::cost::audit::weights_basis;
use crate::cost::basis::Basis;
use crate::cost::cache::{CacheFormula, Held, are_rings_saved};
use crate::cost::draft::DraftPlan;
use crate::cost::gpu::{GpuNeeds, GpuPlan, GpuScratch, HOST_DRIVER_BYTES, LINKED_BYTES};
use crate::cost::parameters::routed_share;
use crate::cost::placement::Placement;
use crate::cost::pool::PoolPlan;
use crate::cost::runtime;
use crate::cost::scratch::{Needs, Scratch};
use crate::cost::stream::{self, ExpertLayer, READERS, StreamPlan};
use crate::cost::vision::{TowerSteps, VisionPlan};
use crate::error::{Error, Result};
use crate::steps::{Fusion, Steps};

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
    /// Some matrices are stored among each other's rows, so that they have to be copied before they are multiplied.
    pub(crate) is_interleaved: bool,
    draft: DraftPlan,
    stream: Option<StreamPlan>,
    tower: Option<Arc<TowerSteps>>,
    vision: Option<VisionPlan>,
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
            return Err(unknown(match &spec.quantization {
                Some(method) if model.family.is_known() => {
                    format!("the size of weights packed by {method} is unknown; give the weights, not the config")
                }
                _ => format!("the weights of architecture `{}` are not known from a config", spec.architecture),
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
            is_interleaved: spec.has_interleaved_weights(),
            draft: DraftPlan::default(),
            stream: None,
            tower: TowerSteps::of(spec).map(Arc::new),
            vision: None,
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
        settings.check()?;
        let cache = CacheFormula::planned(&self.model.states, settings);
        let unplannable = |cause| Error::Cache { model: self.spec.name.clone(), cause };
        let tokens = settings.context_tokens as u64;
        let sequence_bytes = cache.bytes(tokens).map_err(unplannable)?;
        if sequence_bytes.checked_mul(settings.slots as u64).is_none_or(|all| all > limits::MODEL_SIZE) {
            return Err(unplannable(CacheTypeError::TooLarge(tokens)));
        }
        let (kv_bytes, pool) = all_caches(&self.model.states, &cache, settings).map_err(unplannable)?;
        let stream = self.stream_under(settings)?;
        let scratch = match stream {
            Some(_) => Scratch::streamed(&self.needs, settings, streamed_pass_tokens(settings)),
            None => Scratch::new(&self.needs, settings),
        };
        let draft = self.draft.sized(&self.spec, &self.steps, settings, &scratch)?;
        let borrows = stream.is_none();
        let gpu =
            settings.gpu.map(|it| self.on_gpu(it, &cache, settings, &scratch, draft.copies_state, borrows)).transpose();
        // A layer's recurrent state is copied whole when it is saved.
        let states = cache.terms.iter().filter(|term| term.held == Held::State);
        let copied_bytes = states.map(|term| 4 * (term.heads * term.head_dim) as u64).max().unwrap_or(0);
        let runtime = [
            runtime::bytes(&self.spec, &self.model.shape, settings),
            self.spec.quantizing_bytes().saturating_mul(settings.threads as u64),
            libraries_bytes(settings),
            pool.map_or(0, |pool| pool.index_bytes() + copied_bytes),
            if settings.cache_dir.is_some() { DISK_BYTES + copied_bytes } else { 0 },
            if stream.is_some() { READERS as u64 * runtime::THREAD_BYTES } else { 0 },
        ];
        let mut plan = Self {
            settings: settings.clone(),
            vision: self.tower.as_ref().and_then(|tower| VisionPlan::new(tower, settings, scratch.rows)),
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
        let starting_bytes = runtime::starting_bytes(&self.spec, settings) + LINKED_BYTES;
        plan.runtime_bytes = plan.runtime_bytes.max(starting_bytes.saturating_sub(plan.weights_bytes()));
        Ok(plan)
    }

    /// The same model's plan after a change to its settings.
    pub fn changed(&self, change: impl FnOnce(&mut Settings)) -> Result<Self> {
        let mut settings = self.settings.clone();
        change(&mut settings);
        self.with(&settings)
    }

    fn stream_under(&self, settings: &Settings) -> Result<Option<StreamPlan>> {
        if settings.streaming != Streaming::On {
            return Ok(None);
        }
        let placement = settings.gpu.map(|split| Placement::new(split, self.model.shape.layers.len()));
        // A prediction layer looks its tokens up in memory.
        let table_bytes = if settings.draft == Draft::PredictionLayer { None } else { self.table_bytes };
        let stream =
            StreamPlan::new(settings.expert_cache_bytes, &self.expert_layers, &self.steps, placement, table_bytes);
        if stream.is_some() && !self.is_in_files(settings) {
            let cause = match settings.backing {
                Backing::Random => "random weights have no file to stream experts from",
                _ => "weights that are quantised as they load have no file to stream experts from; write a GGUF first",
            };
            return Err(Error::Unknown { model: self.spec.name.clone(), cause: cause.into() });
        }
        Ok(stream)
    }

    /// Whether the engine runs this model. Any other is only counted.
    pub fn runs(&self) -> bool {
        self.scratch_basis == Basis::Computed
    }

    #[doc(hidden)]
    pub fn draft(&self) -> &DraftPlan {
        &self.draft
    }

    /// What speculation takes of main memory: a drafter, and what undoes a wrong guess.
    pub fn draft_bytes(&self) -> u64 {
        self.draft.total_bytes()
    }

    /// Present where the model can be shown images.
    #[doc(hidden)]
    pub fn vision(&self) -> Option<&VisionPlan> {
        self.vision.as_ref()
    }

    /// The most that one image becomes; 0 where the model has no tower, or it is left out.
    pub fn image_tokens(&self) -> usize {
        self.vision().map_or(0, |vision| vision.tokens)
    }

    /// What images take at most: the tower, and the room to decode and encode one.
    pub fn vision_bytes(&self) -> u64 {
        self.vision().map_or(0, VisionPlan::total_bytes)
    }

    /// Present where some experts stay on disk.
    #[doc(hidden)]
    pub fn stream(&self) -> Option<&StreamPlan> {
        self.stream.as_ref()
    }

    pub(crate) fn can_stream(&self) -> bool {
        !self.expert_layers.is_empty() && self.is_in_files(&self.settings)
    }

    /// Whether some file has the weights as they are multiplied.
    pub(crate) fn is_in_files(&self, settings: &Settings) -> bool {
        settings.backing == Backing::File && !self.spec.is_quantized_on_load()
    }

    /// The memory that streamed experts are read into; 0 where none are.
    pub fn expert_cache_bytes(&self) -> u64 {
        self.stream().map_or(0, StreamPlan::cache_bytes)
    }

    /// The most tokens of one prompt in a pass: a chunk, or with streamed experts perhaps several.
    pub fn pass_tokens(&self) -> usize {
        if self.stream.is_some() { streamed_pass_tokens(&self.settings) } else { self.settings.chunk_tokens }
    }

    /// On all devices together, where the slots share one.
    pub fn pool(&self) -> Option<&PoolPlan> {
        self.pool.as_ref()
    }

    fn on_gpu(
        &self,
        split: Split,
        all: &CacheFormula,
        settings: &Settings,
        scratch: &Scratch,
        copies_state: bool,
        borrows: bool,
    ) -> Result<GpuPlan, CacheTypeError> {
        let layers = self.model.shape.layers.len();
        let first = split.first_layer(layers);
        let own_steps = (self.scratch_basis == Basis::Computed).then_some(&*self.steps);
        let placement = Placement::new(split, layers);
        let shares = match &self.gpu {
            Some(known) if known.placement == placement => known.shares,
            _ => placement.shares(&self.spec, &self.model.shape, own_steps),
        };
        let states: Vec<_> = self.model.states.iter().copied().filter(|state| state.layer >= first).collect();
        let cache = CacheFormula::planned(&states, settings);
        let snapshots = (settings.snapshots * settings.slots) as u64;
        let for_verifying = if copies_state { cache.state_bytes()? } else { 0 };
        Ok(GpuPlan {
            layers: layers - first,
            weights_bytes: shares.offloaded_bytes,
            kv_bytes: all_caches(&states, all, settings)?.0,
            snapshot_bytes: cache
                .snapshot_bytes(all, settings)?
                .saturating_mul(snapshots)
                .saturating_add(for_verifying),
            scratch: GpuScratch::new(
                &self.needs,
                &self.gpu_needs,
                scratch,
                settings,
                if borrows { shares.borrowed_bytes } else { 0 },
            ),
            placement,
            shares,
            measured_driver_bytes: settings.driver_bytes,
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

    /// The tensors that decoding needs in main memory.
    pub fn weights_bytes(&self) -> u64 {
        let moved_bytes = match &self.gpu {
            Some(gpu) if self.settings.backing == Backing::File => gpu.shares.moved_bytes,
            _ => 0,
        };
        self.weights_bytes - moved_bytes - self.stream().map_or(0, StreamPlan::stored_bytes)
    }

    /// The tensors that decoding needs, wherever they are.
    pub fn all_weights_bytes(&self) -> u64 {
        self.weights_bytes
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
        let are_saved = self.settings.snapshots > 0 && are_rings_saved(rings());
        rings().next().is_some() && !are_saved
    }

    /// Every slot's snapshots, all taken, of the layers in main memory.
    pub fn snapshot_bytes(&self) -> u64 {
        let all = self.sequence_snapshot_bytes().saturating_mul(self.settings.slots as u64);
        let for_verifying = if self.draft.copies_state { self.state_bytes } else { 0 };
        all.saturating_add(for_verifying) - self.gpu.as_ref().map_or(0, |gpu| gpu.snapshot_bytes)
    }

    /// One slot's snapshots, all taken, on all devices together.
    pub fn sequence_snapshot_bytes(&self) -> u64 {
        self.one_snapshot_bytes.saturating_mul(self.settings.snapshots as u64)
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.scratch.total_bytes()
    }

    /// The process itself, the tokenizer and the threads. Always an estimate, set just above what is measured.
    pub fn runtime_bytes(&self) -> u64 {
        self.runtime_bytes
    }

    /// The part of that which a second model in the same process would not add to: the program, and a GPU's libraries.
    pub(crate) fn process_bytes(&self) -> u64 {
        runtime::process_bytes(&self.settings) + libraries_bytes(&self.settings)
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

fn libraries_bytes(settings: &Settings) -> u64 {
    settings.gpu.map_or(LINKED_BYTES, |_| HOST_DRIVER_BYTES)
}

fn streamed_pass_tokens(settings: &Settings) -> usize {
    settings.chunk_tokens.saturating_mul(settings.chunks_per_pass)
}

/// Every slot's cache in some of the layers, and the pool that it is if they share one.
fn all_caches(
    states: &[State],
    all: &CacheFormula,
    settings: &Settings,
) -> Result<(u64, Option<PoolPlan>), CacheTypeError> {
    if settings.is_pooled {
        let pool = PoolPlan::new(states, all, settings)?;
        if pool.total_bytes() > limits::MODEL_SIZE {
            return Err(CacheTypeError::TooLarge(pool.tokens() as u64));
        }
        return Ok((pool.total_bytes(), Some(pool)));
    }
    let one = |settings: &Settings| CacheFormula::planned(states, settings).bytes(settings.context_tokens as u64);
    let mut bytes = one(settings)? * (settings.slots - settings.other_caches.len()) as u64;
    for &types in &settings.other_caches {
        bytes = bytes.saturating_add(one(&settings.clone().with_cache(types))?);
    }
    Ok((bytes, None))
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
