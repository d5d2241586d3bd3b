//! The chance that a later prompt resumes from a snapshot, as it changes with time.

/// After so many other prompts a chance is half what it was, and after twice as many a third. It falls slowly, since an agent
/// may wait for hundreds of its sub-agents' prompts.
const HALVING_PROMPTS: f32 = 16.0;
/// What is left of the chances on a branch that its conversation has turned away from.
const KEPT_IF_ABANDONED: f32 = 0.03;

/// Time is counted in the prompts that the pool has started.
#[derive(Clone, Copy, Default)]
pub(super) struct Interest {
    chance: f32,
    since: u64,
    is_abandoned: bool,
}

impl Interest {
    pub fn new(chance: f32, now: u64) -> Self {
        Self { chance, since: now, is_abandoned: false }
    }

    fn share_left(&self, now: u64) -> f32 {
        HALVING_PROMPTS / (HALVING_PROMPTS + (now - self.since) as f32)
    }

    pub fn chance_at(&self, now: u64) -> f32 {
        self.chance * self.share_left(now)
    }

    pub fn add(&mut self, chance: f32, now: u64) {
        self.chance += chance / self.share_left(now);
    }

    pub fn scale(&mut self, factor: f32) {
        self.chance *= factor;
    }

    /// Only the first time counts, since conversations that merely start alike look as if they abandon each other.
    pub fn abandon(&mut self) {
        if !self.is_abandoned {
            self.scale(KEPT_IF_ABANDONED);
            self.is_abandoned = true;
        }
    }
}
