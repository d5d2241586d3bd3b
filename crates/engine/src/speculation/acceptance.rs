//! How often one kind of guess has been right lately.

/// The guesses that an assumed share counts for, and about the most that are remembered.
const ASSUMED: f32 = 4.0;
const REMEMBERED: f32 = 48.0;

#[derive(Clone, Copy)]
pub(super) struct AcceptanceRate {
    share: f32,
    seen: f32,
}

impl AcceptanceRate {
    pub fn new(share: f32) -> Self {
        Self { share, seen: ASSUMED }
    }

    pub fn chance(self) -> f32 {
        self.share
    }

    pub fn note(&mut self, is_right: bool) {
        self.seen = (self.seen + 1.0).min(REMEMBERED);
        self.share += (f32::from(is_right) - self.share) / self.seen;
    }
}
