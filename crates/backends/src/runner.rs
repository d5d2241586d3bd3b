//! A pass: every step of a model, in order, on a back end.

use std::sync::Arc;
use std::time::Instant;

use candle_core::{Device, Result, Tensor};
use candle_nn::ops::rms_norm;
use tare_plan::steps::Steps;

use crate::backend::{Backend, Feed, Keep};
use crate::model::Model;
use crate::profile::Profile;

pub struct Runner {
    steps: Arc<Steps>,
    backend: Box<dyn Backend>,
    profile: Profile,
}

impl Runner {
    pub fn new(steps: Arc<Steps>, backend: Box<dyn Backend>) -> Self {
        Self { steps, backend, profile: Profile::default() }
    }

    /// Appends each feed's tokens to its sequence, and leaves the kept rows in the back end for [`Self::logits`].
    pub fn pass(&mut self, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        // Once the last state is stored, only rows that need logits have work left.
        let cut = (keep == Keep::Last).then(|| self.steps.last_with_state().unwrap_or(0));
        let mut started = Instant::now();
        self.backend.begin(feeds)?;
        for (index, step) in self.steps.list.iter().enumerate() {
            if Some(index) == cut {
                self.backend.run(step, feeds, Keep::Last)?;
                self.backend.keep_last(feeds, &step.live)?;
            } else {
                self.backend.run(step, feeds, Keep::All)?;
            }
            let ended = Instant::now();
            self.profile.add(step.work.kind(), ended - started);
            started = ended;
        }
        for feed in feeds {
            feed.sequence.commit(feed.tokens);
        }
        Ok(())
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
        let head = self.steps.program().head;
        self.backend.read(head.input, rows)?;
        let weights = model.vector(head.norm.weight).to_device(&Device::Cpu)?;
        let states = Tensor::from_slice(rows, (rows.len() / weights.elem_count(), ()), &Device::Cpu)?;
        *rows = rms_norm(&states, &weights, head.norm.eps)?.flatten_all()?.to_vec1()?;
        Ok(())
    }

    /// The times since this was last called.
    pub fn take_profile(&mut self) -> Profile {
        std::mem::take(&mut self.profile)
    }
}
