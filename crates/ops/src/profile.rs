//! Where a step's time goes.

use crate::{Attention, Backend, Feed, Gated, Keep, Linear, Norm, Rotary, Routed, Weight};
use candle_core::Result;
use std::time::{Duration, Instant};

/// Time spent in each operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Profile([Duration; 7]);

impl Profile {
    const NAMES: [&str; 7] = ["embed", "project", "attend", "output", "feed-forward", "experts", "head"];

    /// The operations that ran, in the decoder's order.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        Self::NAMES.into_iter().zip(self.0).filter(|(_, time)| !time.is_zero())
    }
}

/// A back end with a clock round each operation.
pub struct Profiled {
    backend: Box<dyn Backend>,
    profile: Profile,
}

impl Profiled {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { backend, profile: Profile::default() }
    }

    /// The times since this was last called.
    pub fn take(&mut self) -> Profile {
        std::mem::take(&mut self.profile)
    }

    fn timed(&mut self, operation: usize, run: impl FnOnce(&mut dyn Backend) -> Result<()>) -> Result<()> {
        let started = Instant::now();
        let result = run(&mut *self.backend);
        self.profile.0[operation] += started.elapsed();
        result
    }
}

impl Backend for Profiled {
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()> {
        self.timed(0, |backend| backend.embed(table, rotary, feeds))
    }

    fn project(&mut self, attention: &Attention) -> Result<()> {
        self.timed(1, |backend| backend.project(attention))
    }

    fn attend(&mut self, layer: usize, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.timed(2, |backend| backend.attend(layer, feeds, keep))
    }

    fn add_output(&mut self, output: &Linear) -> Result<()> {
        self.timed(3, |backend| backend.add_output(output))
    }

    fn add_gated(&mut self, norm: &Norm, gated: &Gated) -> Result<()> {
        self.timed(4, |backend| backend.add_gated(norm, gated))
    }

    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()> {
        self.timed(5, |backend| backend.add_routed(norm, routed))
    }

    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()> {
        self.timed(6, |backend| backend.logits(norm, head, first, out))
    }
}
