//! A loaded model with its back end, and the steps that it takes.

use crate::{Device, Error, Feed, Kernel, Options, Profile, Result, Sequence};

use tare_cpu::Isa;
use tare_cpu::elementwise::all_finite;
use tare_formats::{DecoderShape, Spec, Weights};
use tare_models::Model;
use tare_ops::{Backend, Cpu, Keep, Profiled, Reference};
use tare_plan::Plan;

pub struct Engine {
    plan: Plan,
    shape: DecoderShape,
    kernel: Kernel,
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
        if let Device::Cuda(_) = options.device {
            return Err(Error::NoCuda(options.device));
        }
        let (shape, plan) = (spec.decoder()?, Plan::new(spec, &options.settings)?);
        let (kernel, backend): (_, Box<dyn Backend>) = match options.kernel.isa()? {
            Some(isa) => (Kernel::Cpu(isa.name()), Box::new(Cpu::new(isa, &shape, &plan.scratch)?)),
            None => (Kernel::Reference, Box::new(Reference::new(&shape)?)),
        };
        weights.populate();
        let model = Model::new(&shape, &weights)?;
        Ok(Self { logits: vec![0.0; plan.scratch.logits], plan, shape, kernel, model, backend: Profiled::new(backend) })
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
        Device::Cpu
    }

    /// The time spent in each operation since this was last called.
    pub fn take_profile(&mut self) -> Profile {
        self.backend.take()
    }

    /// An empty sequence with the planned cache.
    pub fn sequence(&self) -> Result<Sequence> {
        Ok(Sequence::new(self.shape.layers.len(), self.shape.kv_heads, self.shape.head_dim, &self.plan.settings)?)
    }

    /// Appends `tokens` a chunk at a time, and returns the last one's logits.
    pub fn feed(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<&mut [f32]> {
        self.check(sequence, tokens)?;
        for tokens in tokens.chunks(self.plan.settings.chunk_tokens) {
            self.model.forward(&mut self.backend, &mut [Feed { sequence, tokens }], Keep::Last)?;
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
            self.model.forward(&mut self.backend, &mut [Feed { sequence, tokens }], Keep::All)?;
            for first in (0..tokens.len()).step_by(most) {
                self.logits(first, most.min(tokens.len() - first))?.chunks_exact(vocab).try_for_each(&mut *sink)?;
            }
        }
        Ok(())
    }

    /// Advances several sequences in one pass over the weights, and returns a row of logits for each.
    /// The plan's scratch limits a step to `rows` tokens in `logit_rows` feeds.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&mut [f32]> {
        let tokens = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let (most_tokens, most_feeds) = (self.plan.scratch.rows, self.plan.scratch.logit_rows);
        feeds.iter().try_for_each(|feed| self.check(feed.sequence, feed.tokens))?;
        if feeds.is_empty() {
            return Ok(&mut []);
        } else if tokens > most_tokens || feeds.len() > most_feeds {
            return Err(Error::StepTooLarge { tokens, feeds: feeds.len(), most_tokens, most_feeds });
        }
        self.model.forward(&mut self.backend, feeds, Keep::Last)?;
        self.logits(0, feeds.len())
    }

    /// Refuses a feed before any of it reaches the cache.
    fn check(&self, sequence: &Sequence, tokens: &[u32]) -> Result<()> {
        let (vocab, total) = (self.shape.vocab, sequence.tokens().len() + tokens.len());
        let keys = sequence.layers().first().map(|layer| (layer.keys.heads, layer.keys.head_dim));
        let capacity_tokens = sequence.capacity().min(self.plan.settings.context_tokens);
        if sequence.layers().len() != self.shape.layers.len() || keys != Some((self.shape.kv_heads, self.shape.head_dim)) {
            Err(Error::ForeignSequence)
        } else if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if total > capacity_tokens {
            Err(Error::PromptTooLong { tokens: total, capacity_tokens })
        } else {
            tokens.iter().find(|&&id| id as usize >= vocab).map_or(Ok(()), |&id| Err(Error::Token { id, vocab }))
        }
    }

    fn logits(&mut self, first: usize, rows: usize) -> Result<&mut [f32]> {
        let logits = &mut self.logits[..rows * self.shape.vocab];
        self.model.logits(&mut self.backend, first, logits)?;
        if all_finite(Isa::best(), logits) { Ok(logits) } else { Err(Error::NotFinite { model: self.plan.spec().name.clone() }) }
    }
}
