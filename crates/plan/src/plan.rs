//! Everything that a run keeps in memory: weights + cache + scratch + runtime.

use std::collections::BTreeMap;
use std::fmt;

use tare_formats::{
    Blueprint, DecoderShape, Family, FeedForward, Format, Mixer, Role, Rope, RopeScaling, Spec, limits,
};

use crate::audit::weights_basis;
use crate::cache::CacheFormula;
use crate::cache_type::{CacheType, CacheTypeError};
use crate::gpu::{GpuPlan, GpuScratch, HOST_DRIVER_BYTES, Offload};
use crate::parameters::routed_share;
use crate::scratch::Scratch;

/// The program's code and heap, before any model.
const PROCESS_BYTES: u64 = 22_000_000;
/// The tokenizer's tables at the peak of building them, for each token and for each merge.
const TOKEN_BYTES: u64 = 170;
const MERGE_BYTES: u64 = 120;
/// Llama 3's tokenizer, with 280,147 merges. Other vocabularies have about one merge a token.
const LLAMA_3_VOCAB: u64 = 128_256;
const LLAMA_3_MERGES: u64 = 280_147;
/// A worker's stack and allocator arena, as far as it touches them.
const THREAD_BYTES: u64 = 100_000;
/// The engine's record of one matrix; a mixture of experts has tens of thousands.
const MATRIX_BYTES: u64 = 512;
const MOST_THREADS: usize = 4096;
pub(crate) const MOST_SLOTS: usize = 1 << 20;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{model}: {cause}")]
    Cache { model: String, cause: CacheTypeError },
    #[error("{model}: its memory cannot be planned: {cause}")]
    Unknown { model: String, cause: String },
    #[error("{setting} is {value}, but must be from 1 to {most}")]
    Setting { setting: &'static str, value: usize, most: usize },
}

/// How a figure is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Read,
    Computed,
    Measured,
    Estimated,
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Read => "read",
            Self::Computed => "computed",
            Self::Measured => "measured",
            Self::Estimated => "estimated",
        })
    }
}

/// The choices of a run that cost memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The capacity of each sequence's cache.
    pub context_tokens: usize,
    pub key_type: CacheType,
    pub value_type: CacheType,
    /// Tokens in a prefill step.
    pub chunk_tokens: usize,
    pub threads: usize,
    /// Sequences held at once, each with its own cache.
    pub slots: usize,
    /// What goes on a GPU, where one is used.
    pub gpu: Option<Offload>,
}

impl Default for Settings {
    fn default() -> Self {
        let (key_type, value_type) = (CacheType::F16, CacheType::F16);
        Self { context_tokens: 4096, key_type, value_type, chunk_tokens: 512, threads: 1, slots: 1, gpu: None }
    }
}

impl Settings {
    fn check(&self) -> Result<()> {
        let ranges = [
            ("the context", self.context_tokens, limits::TOKENS),
            ("the chunk", self.chunk_tokens, limits::TOKENS),
            ("the thread count", self.threads, MOST_THREADS),
            ("the slot count", self.slots, MOST_SLOTS),
        ];
        let wrong = ranges.into_iter().find(|&(_, value, most)| !(1..=most).contains(&value));
        wrong.map_or(Ok(()), |(setting, value, most)| Err(Error::Setting { setting, value, most }))
    }
}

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
    weights_bytes: u64,
    sequence_bytes: u64,
    runtime_bytes: u64,
    read_bytes_per_token: u64,
    spec: Spec,
    shape: DecoderShape,
}

impl Plan {
    pub fn new(spec: &Spec, settings: &Settings) -> Result<Self> {
        let unknown = |cause: String| Error::Unknown { model: spec.name.clone(), cause };
        let model = spec.blueprint.as_ref().ok_or_else(|| unknown(spec.incomplete.clone().unwrap_or_default()))?;
        if spec.format == Format::Config && spec.tensors.is_empty() {
            return Err(unknown(match spec.quantization.as_ref().filter(|_| model.family != Family::Unknown) {
                Some(method) => {
                    format!("the size of weights packed by {method} is unknown; give the weights, not the config")
                }
                None => format!("the weights of architecture `{}` are not known from a config", spec.architecture),
            }));
        }
        let (shape, scratch_basis) = match spec.decoder() {
            Ok(shape) => (shape, Basis::Computed),
            Err(_) => (like_sized_decoder(model), Basis::Estimated),
        };
        let resident = || spec.tensors.iter().filter(|tensor| tensor.role.is_resident());
        settings.check()?;
        Self {
            settings: settings.clone(),
            scratch: Scratch::new(&shape, settings, spec),
            gpu: None,
            cache: CacheFormula::default(),
            weights_basis: weights_basis(spec),
            kv_basis: if model.family == Family::Unknown { Basis::Estimated } else { Basis::Computed },
            scratch_basis,
            weights_bytes: resident().map(|tensor| tensor.bytes).sum(),
            sequence_bytes: 0,
            runtime_bytes: 0,
            read_bytes_per_token: read_bytes_per_token(spec),
            spec: spec.clone(),
            shape,
        }
        .with(settings)
    }

    /// The same model's plan under other settings. Cheaper than [`Plan::new`], which checks every tensor.
    pub fn with(&self, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let formula = |model| CacheFormula::new(model, settings.key_type, settings.value_type);
        let cache = self.spec.blueprint.as_ref().map(formula).unwrap_or_default();
        let tokens = settings.context_tokens as u64;
        let sequence_bytes = cache.bytes(tokens).and_then(|bytes| {
            let in_range = bytes.checked_mul(settings.slots as u64).is_some_and(|all| all <= limits::MODEL_SIZE);
            if in_range { Ok(bytes) } else { Err(CacheTypeError::TooLarge(tokens)) }
        });
        // Scratch depends on the context only where that is below a chunk. Sizing it asks for every expert's type.
        let scratch_key =
            |s: &Settings| (s.chunk_tokens.min(s.context_tokens), s.threads, s.slots, s.key_type, s.value_type);
        let scratch = match scratch_key(settings) == scratch_key(&self.settings) {
            true => self.scratch.clone(),
            false => Scratch::new(&self.shape, settings, &self.spec),
        };
        let unplannable = |cause| Error::Cache { model: self.spec.name.clone(), cause };
        let sequence_bytes = sequence_bytes.map_err(unplannable)?;
        let gpu = settings.gpu.map(|offload| self.on_gpu(offload, settings, &scratch)).transpose();
        Ok(Self {
            settings: settings.clone(),
            scratch,
            gpu: gpu.map_err(unplannable)?,
            sequence_bytes,
            runtime_bytes: runtime_bytes(&self.spec, &self.shape, settings)
                + settings.gpu.map_or(0, |_| HOST_DRIVER_BYTES),
            cache,
            ..self.clone()
        })
    }

    fn on_gpu(&self, offload: Offload, settings: &Settings, scratch: &Scratch) -> Result<GpuPlan, CacheTypeError> {
        let (all, first) = (self.shape.layers.len(), offload.first_layer(self.shape.layers.len()));
        let (moved_bytes, weights_bytes) = match &self.gpu {
            Some(known) if known.offload == offload => (known.moved_bytes, known.weights_bytes),
            _ => offload.weights_bytes(&self.spec, all),
        };
        let cache = self.spec.blueprint.clone().map(|mut model| {
            model.layers.drain(..first);
            CacheFormula::new(&model, settings.key_type, settings.value_type)
        });
        let kv_bytes = cache.unwrap_or_default().bytes(settings.context_tokens as u64)? * settings.slots as u64;
        let scratch = GpuScratch::new(&self.shape, scratch);
        Ok(GpuPlan { offload, layers: all - first, weights_bytes, kv_bytes, scratch, moved_bytes })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The tensors that decoding needs in memory.
    pub fn weights_bytes(&self) -> u64 {
        self.weights_bytes - self.moved_bytes()
    }

    /// The weights that pass through main memory on their way to a GPU.
    pub fn moved_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.moved_bytes)
    }

    /// Every slot's cache, full.
    pub fn kv_bytes(&self) -> u64 {
        self.sequence_bytes * self.settings.slots as u64 - self.gpu.as_ref().map_or(0, |gpu| gpu.kv_bytes)
    }

    /// One slot's cache, full, on all devices together.
    pub fn sequence_bytes(&self) -> u64 {
        self.sequence_bytes
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.scratch.total_bytes()
    }

    /// The process itself, the tokenizer and the threads. Always an estimate, set just above what is measured.
    pub fn runtime_bytes(&self) -> u64 {
        self.runtime_bytes
    }

    pub fn total_bytes(&self) -> u64 {
        (self.weights_bytes() + self.kv_bytes() + self.runtime_bytes).saturating_add(self.scratch_bytes())
    }

    /// The GPU's total; 0 where none is used.
    pub fn gpu_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, GpuPlan::total_bytes)
    }

    /// The bytes of weights that one decode step reads. The cache comes on top.
    pub fn read_bytes_per_token(&self) -> u64 {
        self.read_bytes_per_token
    }
}

fn runtime_bytes(spec: &Spec, shape: &DecoderShape, settings: &Settings) -> u64 {
    let vocab = shape.vocab as u64;
    let (tokens, merges) =
        spec.tokenizer_size.unwrap_or((vocab, if vocab == LLAMA_3_VOCAB { LLAMA_3_MERGES } else { vocab }));
    let matrices = shape.layers.iter().map(|layer| match *layer {
        FeedForward::Dense { .. } => 16,
        FeedForward::Routed { experts, .. } => 16 + 3 * experts as u64,
    });
    PROCESS_BYTES
        + TOKEN_BYTES * tokens
        + MERGE_BYTES * merges
        + THREAD_BYTES * settings.threads as u64
        + MATRIX_BYTES * matrices.sum::<u64>()
}

fn read_bytes_per_token(spec: &Spec) -> u64 {
    let has_head = spec.tensors.iter().any(|tensor| tensor.role == Role::Head);
    let (mut whole, mut experts) = (0, BTreeMap::new());
    for tensor in spec.tensors.iter().filter(|tensor| tensor.role.is_resident()) {
        match tensor.role {
            Role::Embedding if has_head => whole += tensor.bytes / tensor.shape.first().map_or(1, |&rows| rows.max(1)),
            Role::Experts => *experts.entry(tensor.layer).or_insert(0) += tensor.bytes,
            _ => whole += tensor.bytes,
        }
    }
    whole + experts.into_iter().map(|(layer, bytes)| routed_share(spec, layer, bytes).unwrap_or(bytes)).sum::<u64>()
}

/// A shape that the engine could run, as wide as a model that it cannot.
fn like_sized_decoder(model: &Blueprint) -> DecoderShape {
    let heads = model.layers.iter().map(|layer| match layer.mixer {
        Mixer::Attention { heads, key_dim, value_dim, .. } => (heads, key_dim.max(value_dim)),
        Mixer::Latent { heads, rope_dim, plain_dim, .. } => (heads, rope_dim + plain_dim),
        Mixer::Linear { value_heads, value_dim, .. } => (value_heads, value_dim),
    });
    let (heads, head_dim) = heads.max_by_key(|&(heads, head_dim)| heads * head_dim).unwrap_or((1, 2));
    DecoderShape {
        hidden: model.hidden,
        heads: heads.max(1),
        kv_heads: heads.max(1),
        head_dim,
        vocab: model.vocab,
        window_tokens: model.window_tokens.unwrap_or(limits::TOKENS),
        norm_eps: 0.0,
        rope: Rope { theta: 1.0, interleaved: false, scaling: RopeScaling::None },
        head_norms: model.head_norms,
        qkv_bias: model.qkv_bias,
        output_bias: model.output_bias,
        tied: model.tied,
        layers: model.layers.iter().map(|layer| layer.feed_forward).collect(),
    }
}
