//! Where the time of a row's samples went.

use std::time::Duration;

use tare_engine::Profile;

use super::row::{Phase, Spent, Threading};

/// One phase's profiles, a sample each.
pub(super) struct Profiles {
    phase: Phase,
    samples: Vec<Profile>,
    tokens: usize,
}

impl Profiles {
    pub fn new(phase: Phase) -> Self {
        Self { phase, samples: Vec::new(), tokens: 0 }
    }

    pub fn add(&mut self, profile: Profile, tokens: usize) {
        self.samples.push(profile);
        self.tokens += tokens;
    }

    fn operations(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        self.samples.iter().flat_map(Profile::operations)
    }

    pub fn spent(&self) -> Vec<Spent> {
        let mut all: Vec<Spent> = Vec::new();
        for (operation, time) in self.operations() {
            let seconds_per_token = time.as_secs_f64() / self.tokens as f64;
            match all.iter_mut().find(|known| known.operation == operation) {
                Some(known) => known.seconds_per_token += seconds_per_token,
                None => {
                    all.push(Spent { phase: self.phase.name().into(), operation: operation.into(), seconds_per_token })
                }
            }
        }
        all
    }

    /// `None` if no work was shared among threads.
    pub fn threading(&self) -> Option<Threading> {
        let sharings = || self.samples.iter().map(|profile| profile.sharing);
        let barriers: u64 = sharings().map(|sharing| sharing.barriers).sum();
        if barriers == 0 {
            return None;
        }
        let short_barriers: u64 = sharings().map(|sharing| sharing.short_barriers).sum();
        let whole: Duration = self.operations().map(|(_, time)| time).sum();
        let shared: Duration = sharings().map(|sharing| sharing.shared).sum();
        let lost: Duration = sharings().map(|sharing| sharing.lost).sum();
        Some(Threading {
            phase: self.phase.name().into(),
            serial_share: whole.saturating_sub(shared).div_duration_f64(whole),
            barrier_share: lost.div_duration_f64(whole),
            barriers_per_token: barriers as f64 / self.tokens as f64,
            short_barriers_per_token: short_barriers as f64 / self.tokens as f64,
        })
    }
}
