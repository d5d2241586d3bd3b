//! Where a pass's time goes.

use std::time::Duration;

use tare_cpu::thread_pool::Sharing;
use tare_plan::steps::Work;

/// Time spent in each kind of step. An operation that no fusion covered is named `unfused`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Profile {
    pub(crate) times: [Duration; Self::HEAD + 1],
    /// Counted only from the first profile on, and only where every step runs on the CPU's kernels.
    pub sharing: Sharing,
}

impl Profile {
    pub(crate) const HEAD: usize = Work::NAMES.len();

    /// The kinds that ran: the fused ones in a layer's order, then the others, then the head.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        Work::NAMES.into_iter().chain(["head"]).zip(self.times).filter(|(_, time)| !time.is_zero())
    }

    pub(crate) fn add(&mut self, kind: usize, time: Duration) {
        self.times[kind] += time;
    }
}
