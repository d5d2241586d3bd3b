//! A loaded model with its back end, and the steps that it takes.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::load::{self, Loaded, explained};
use crate::{Device, Error, Feed, Kernel, Options, Profile, Result, Sequence, check_gpu_types};

use tare_cpu::Isa;
use tare_cpu::elementwise::all_finite;
use tare_cuda::Driver;
use tare_formats::{DecoderShape, Spec, Weights};
use tare_models::Model;
use tare_ops::{Keep, Profiled};
use tare_plan::{CacheType, Plan, Settings};

static ENGINES_LOADED: AtomicU64 = AtomicU64::new(0);

pub struct Engine {
    /// Marks its sequences. No other engine of the process has it.
    id: u64,
    plan: Plan,
    shape: DecoderShape,
    kernel: Kernel,
    device: Device,
    /// Where the plan's GPU part is.
    gpu: Option<candle_core::Device>,
    fallback: Option<String>,
    model: Model,
    backend: Profiled,
    logits: Vec<f32>,
}

impl Engine {
    /// Maps a local model's weights and allocates what the plan lists, except caches.
    pub fn load(spec: &Spec, options: &Options) -> Result<Self> {
        spec.decoder()?;
        Self::with_weights(spec, Weights::map(spec)?, options)
    }

    pub fn with_weights(spec: &Spec, weights: Weights, options: &Options) -> Result<Self> {
        let options = options.resolved()?;
        let driver = match options.device {
            device @ Device::Cuda(ordinal) => {
                Some(tare_cuda::gpu::open(ordinal).map_err(|cause| Error::NoCuda { device, cause })?)
            }
            _ => None,
        };
        Self::build(spec, &weights, &options, driver)
    }

    /// Runs the GPU's part on a driver of the caller's own, such as the tests' shim, whatever the options' device.
    pub fn with_driver(spec: &Spec, weights: Weights, options: &Options, driver: Box<dyn Driver>) -> Result<Self> {
        let device = match driver.device().location() {
            candle_core::DeviceLocation::Cuda { gpu_id } => Device::Cuda(gpu_id),
            _ => Device::Cpu,
        };
        let settings = Settings { gpu: Some(options.settings.gpu.unwrap_or_default()), ..options.settings.clone() };
        Self::build(spec, &weights, &Options { settings, kernel: options.kernel, device }, Some(driver))
    }

    fn build(spec: &Spec, weights: &Weights, options: &Options, driver: Option<Box<dyn Driver>>) -> Result<Self> {
        let (shape, plan) = (spec.decoder()?, Plan::new(spec, &options.settings)?);
        check_gpu_types(&plan)?;
        let loaded = match &plan.gpu {
            Some(gpu) => load::on_gpu(&shape, (&plan, gpu), weights, options.kernel, driver),
            None => load::on_host(&shape, &plan, weights, options.kernel),
        };
        let Loaded { model, backend, kernel, gpu, fallback } = loaded.map_err(|error| explained(&plan, error))?;
        let (logits, backend) = (vec![0.0; plan.scratch.logits], Profiled::new(backend));
        let id = ENGINES_LOADED.fetch_add(1, Ordering::Relaxed);
        Ok(Self { id, plan, shape, kernel, device: options.device, gpu, fallback, model, backend, logits })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn shape(&self) -> &DecoderShape {
        &self.shape
    }

    /// The kernel in use; never [`Kernel::Auto`].
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Why a GPU is on the portable path when that was not asked for.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The bytes of the matrices on the GPU, read from their tensors.
    pub fn gpu_weights_bytes(&self) -> u64 {
        self.model.parts().resident_bytes()
    }

    /// The device of each layer's cache.
    fn cache_devices(&self) -> impl Iterator<Item = Option<&candle_core::Device>> {
        let layers = self.shape.layers.len();
        let first = layers - self.plan.gpu.as_ref().map_or(0, |gpu| gpu.layers);
        (0..layers).map(move |layer| self.gpu.as_ref().filter(|_| layer >= first))
    }

    /// The time spent in each operation since this was last called. A GPU works while later operations are
    /// queued, so its time falls to whichever waits for it.
    pub fn take_profile(&mut self) -> Profile {
        self.backend.take()
    }

    /// An empty sequence with the planned cache.
    pub fn sequence(&self) -> Result<Sequence> {
        self.sequence_in(self.plan.settings.key_type, self.plan.settings.value_type)
    }

    /// An empty sequence of the planned capacity in other cache types, whose bytes the plan does not count.
    pub fn sequence_in(&self, key_type: CacheType, value_type: CacheType) -> Result<Sequence> {
        let settings = Settings { key_type, value_type, ..self.plan.settings.clone() };
        let devices: Vec<_> = self.cache_devices().collect();
        let sequence = Sequence::placed(&devices, self.shape.kv_heads, self.shape.head_dim, &settings);
        let mut sequence = sequence.map_err(|error| explained(&self.plan, error))?;
        self.claim(&mut sequence).and(Ok(sequence))
    }

    /// Appends `tokens` a chunk at a time, and returns the last one's logits.
    pub fn feed(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<&mut [f32]> {
        self.check(sequence, tokens)?;
        for tokens in tokens.chunks(self.plan.settings.chunk_tokens) {
            self.forward(&mut [Feed { sequence, tokens }], Keep::Last)?;
        }
        self.logits(0, 1)
    }

    /// Appends `tokens`, and hands `sink` the logits of each in turn.
    pub fn feed_all(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        sink: &mut dyn FnMut(&[f32]) -> std::io::Result<()>,
    ) -> Result<()> {
        self.check(sequence, tokens)?;
        let (vocab, most) = (self.shape.vocab, self.plan.scratch.logit_rows);
        for tokens in tokens.chunks(self.plan.settings.chunk_tokens) {
            self.forward(&mut [Feed { sequence, tokens }], Keep::All)?;
            for first in (0..tokens.len()).step_by(most) {
                self.logits(first, most.min(tokens.len() - first))?.chunks_exact(vocab).try_for_each(&mut *sink)?;
            }
        }
        Ok(())
    }

    /// Advances several sequences in one pass over the weights, and returns a row of logits for each.
    /// The plan's scratch limits a step to `rows` tokens in `logit_rows` feeds.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&mut [f32]> {
        self.advance(feeds)?;
        self.logits(0, feeds.len())
    }

    /// As [`Self::step`], but a row that is not finite fails its own feed and no other.
    pub fn step_apart(&mut self, feeds: &mut [Feed]) -> Result<impl Iterator<Item = Result<&mut [f32]>> + use<'_>> {
        self.advance(feeds)?;
        let values = self.project(0, feeds.len())?;
        Ok(self.logits[..values].chunks_exact_mut(self.shape.vocab).map(|row| finite(&self.plan, row)))
    }

    fn advance(&mut self, feeds: &mut [Feed]) -> Result<()> {
        let tokens = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let (most_tokens, most_feeds) = (self.plan.scratch.rows, self.plan.scratch.logit_rows);
        feeds.iter_mut().try_for_each(|feed| self.check(feed.sequence, feed.tokens))?;
        if feeds.is_empty() {
            return Ok(());
        } else if tokens > most_tokens || feeds.len() > most_feeds {
            return Err(Error::StepTooLarge { tokens, feeds: feeds.len(), most_tokens, most_feeds });
        }
        self.forward(feeds, Keep::Last)
    }

    fn forward(&mut self, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.model.forward(&mut self.backend, feeds, keep).map_err(|error| explained(&self.plan, error))
    }

    /// Refuses another engine's sequence, even of the same shape. One that no engine made becomes this one's.
    pub(crate) fn claim(&self, sequence: &mut Sequence) -> Result<()> {
        let keys = sequence.layers().first().map(|layer| (layer.keys.heads, layer.keys.head_dim));
        let misplaced =
            sequence.layers().iter().zip(self.cache_devices()).any(|(layer, own)| match (&layer.device, own) {
                (Some(device), Some(own)) => !device.same_device(own),
                (device, own) => device.is_some() != own.is_some(),
            });
        let fits = !misplaced
            && sequence.layers().len() == self.shape.layers.len()
            && keys == Some((self.shape.kv_heads, self.shape.head_dim));
        if fits && sequence.claim(self.id) { Ok(()) } else { Err(Error::ForeignSequence) }
    }

    /// Refuses a feed before any of it reaches the cache.
    fn check(&self, sequence: &mut Sequence, tokens: &[u32]) -> Result<()> {
        self.claim(sequence)?;
        let (vocab, total) = (self.shape.vocab, sequence.tokens().len() + tokens.len());
        let capacity_tokens = sequence.capacity().min(self.plan.settings.context_tokens);
        if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if total > capacity_tokens {
            Err(Error::PromptTooLong { tokens: total, capacity_tokens })
        } else {
            tokens.iter().find(|&&id| id as usize >= vocab).map_or(Ok(()), |&id| Err(Error::Token { id, vocab }))
        }
    }

    fn logits(&mut self, first: usize, rows: usize) -> Result<&mut [f32]> {
        let values = self.project(first, rows)?;
        finite(&self.plan, &mut self.logits[..values])
    }

    /// Puts the logits of some rows of the last step at the start of the buffer, and returns their length.
    fn project(&mut self, first: usize, rows: usize) -> Result<usize> {
        let logits = &mut self.logits[..rows * self.shape.vocab];
        if rows > 0 {
            self.model.logits(&mut self.backend, first, logits).map_err(|error| explained(&self.plan, error))?;
        }
        Ok(logits.len())
    }
}

fn finite<'a>(plan: &Plan, logits: &'a mut [f32]) -> Result<&'a mut [f32]> {
    if all_finite(Isa::best(), logits) { Ok(logits) } else { Err(Error::NotFinite { model: plan.spec().name.clone() }) }
}
