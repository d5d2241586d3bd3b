//! A pass: every step of a model, in order, on a back end.

use std::sync::Arc;
use std::time::Instant;

use candle_core::{Device, Result};
use tare_cpu::Isa;
use tare_cpu::elementwise::rms_norm;
use tare_models::{Op, Patches};
use tare_plan::steps::{Steps, Work};
use tare_state::{RecurrentLayer, host};

use crate::backend::{Backend, Feed, Keep};
use crate::image_rows::ImageRows;
use crate::model::Model;
use crate::profile::Profile;
use crate::reads::ExpertReads;

pub struct Runner {
    steps: Arc<Steps>,
    backend: Box<dyn Backend>,
    profile: Profile,
    /// The recurrent state from before a verification, for a back end that cannot replay one.
    saved: Vec<RecurrentLayer>,
    /// One row of [`Self::states`].
    normed: Vec<f32>,
    /// For the next pass alone.
    pub images: ImageRows,
    /// Of all passes that read a prompt, and of all the others.
    pub prompt_reads: ExpertReads,
    pub reply_reads: ExpertReads,
}

impl Runner {
    pub fn new(steps: Arc<Steps>, backend: Box<dyn Backend>) -> Self {
        Self {
            steps,
            backend,
            profile: Profile::default(),
            saved: Vec::new(),
            normed: Vec::new(),
            images: ImageRows::default(),
            prompt_reads: ExpertReads::default(),
            reply_reads: ExpertReads::default(),
        }
    }

    /// Appends each feed's tokens to its sequence, and leaves the kept rows in the back end for [`Self::logits`].
    pub fn pass(&mut self, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.pass_given(feeds, keep, &[])
    }

    /// The same for a program that is given a row for each token.
    pub fn pass_given(&mut self, feeds: &mut [Feed], keep: Keep, given: &[f32]) -> Result<()> {
        self.run(feeds, keep, given)?;
        for feed in feeds {
            feed.sequence.commit(feed.tokens);
        }
        Ok(())
    }

    /// A tower's pass over one view of an image. `out` gets a row for each token, with each outlet's values in turn.
    pub fn pass_patches(&mut self, patches: Patches, given: &[f32], out: &mut [f32]) -> Result<()> {
        let started = Instant::now();
        self.backend.begin_patches(patches)?;
        self.run_steps(&mut [], Keep::All, given, started)?;
        let outlets = &self.steps.program().outlets;
        let token_values = out.len() / (patches.count() / patches.merge.pow(2));
        let width = token_values / outlets.len();
        let mut rows = Vec::new();
        for (number, &outlet) in outlets.iter().enumerate() {
            self.backend.read(outlet, &mut rows)?;
            for (out, row) in out.chunks_exact_mut(token_values).zip(rows.chunks_exact(width)) {
                out[number * width..][..width].copy_from_slice(row);
            }
        }
        Ok(())
    }

    /// A pass that appends nothing until [`Self::commit`] says how much. The feed must be within the sequence's room for a
    /// verification.
    pub fn verify(&mut self, feed: &mut Feed) -> Result<()> {
        if !self.backend.replays() {
            if self.saved.is_empty() {
                self.saved = feed.sequence.blank_state()?;
            }
            feed.sequence.save_state(&mut self.saved)?;
        }
        self.run(std::slice::from_mut(feed), Keep::Verify, &[])
    }

    /// Appends the first `kept` tokens of the last verification's feed. Its rows are gone after this.
    pub fn commit(&mut self, feed: Feed, kept: usize) -> Result<()> {
        let is_whole = kept == feed.tokens.len();
        let mut feed = Feed { tokens: &feed.tokens[..kept], ..feed };
        if self.backend.replays() {
            self.backend.replay(&mut feed);
        } else if !is_whole && !self.saved.is_empty() {
            feed.sequence.restore_state(&self.saved)?;
            self.run(std::slice::from_mut(&mut feed), Keep::Last, &[])?;
        }
        feed.sequence.commit(feed.tokens);
        Ok(())
    }

    /// Every pass goes through here, so the back end holds no work back once the caller has its sequences again.
    fn run(&mut self, feeds: &mut [Feed], keep: Keep, given: &[f32]) -> Result<()> {
        let started = Instant::now();
        let begun = self.backend.begin(feeds);
        let result =
            begun.and_then(|()| self.run_steps(feeds, keep, given, started)).and_then(|()| self.backend.end(feeds));
        self.images.clear();
        if result.is_err() {
            self.backend.abandon();
        }
        result
    }

    /// The time since `started` counts as the first step's.
    fn run_steps(&mut self, feeds: &mut [Feed], keep: Keep, given: &[f32], mut started: Instant) -> Result<()> {
        // Once the last state is stored, only rows that need logits have work left.
        let cut = self.steps.last_with_state().unwrap_or(0);
        for (index, step) in self.steps.list.iter().enumerate() {
            if let Work::Single(Op::Given) = step.work {
                self.backend.write(step.outputs[0], given)?;
            } else {
                self.backend.run(step, feeds, if index == cut || keep == Keep::Verify { keep } else { Keep::All })?;
            }
            self.images.add_to(step.outputs[0], self.steps.program(), &mut *self.backend)?;
            if index == cut && keep == Keep::Last {
                // No one draws a token from a row of an image.
                self.images.clear();
                self.backend.keep_last(feeds, &step.live)?;
            }
            let ended = Instant::now();
            self.profile.add(step.work.kind(), ended - started);
            started = ended;
        }
        let is_reply = keep == Keep::Verify || feeds.iter().all(|feed| feed.tokens.len() == 1);
        *(if is_reply { &mut self.reply_reads } else { &mut self.prompt_reads }) += self.backend.take_expert_reads();
        Ok(())
    }

    pub fn expert_cache_bytes(&self) -> u64 {
        self.backend.expert_cache_bytes()
    }

    /// Fills `out` with the logits of the last pass's kept rows, from `first` on.
    pub fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()> {
        let started = Instant::now();
        self.backend.logits(first, out)?;
        self.profile.add(Profile::HEAD, started.elapsed());
        Ok(())
    }

    /// Sets `rows` to the last pass's kept rows after the final norm.
    pub fn states(&mut self, model: &Model, rows: &mut Vec<f32>) -> Result<()> {
        let head = self.steps.program().head();
        self.backend.read(head.input, rows)?;
        let Some(norm) = head.norm else { return Ok(()) };
        let weights = model.vector(norm.weight).to_device(&Device::Cpu)?;
        let weights = host::read(&weights);
        let weights = weights.slice::<f32>();
        self.normed.resize(weights.len(), 0.0);
        for row in rows.chunks_exact_mut(weights.len()) {
            rms_norm(Isa::best_vectors(), row, weights, norm.eps, &mut self.normed);
            row.copy_from_slice(&self.normed);
        }
        Ok(())
    }

    /// The times since this was last called.
    pub fn take_profile(&mut self) -> Profile {
        Profile { sharing: self.backend.take_sharing(), ..std::mem::take(&mut self.profile) }
    }
}
