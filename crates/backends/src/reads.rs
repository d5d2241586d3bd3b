//! What streaming experts has cost.

use std::ops::AddAssign;
use std::time::Duration;

/// An expert counts once in a pass, however many of its tokens take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertReads {
    pub hits: u64,
    pub misses: u64,
    pub disk_bytes: u64,
    /// The time in which some read was under way.
    pub reading: Duration,
}

impl ExpertReads {
    /// The share of experts that the cache had. `None` before any was needed.
    pub fn hit_rate(self) -> Option<f64> {
        (self.hits + self.misses > 0).then(|| self.hits as f64 / (self.hits + self.misses) as f64)
    }

    /// What has been added since an earlier count.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            hits: self.hits - earlier.hits,
            misses: self.misses - earlier.misses,
            disk_bytes: self.disk_bytes - earlier.disk_bytes,
            reading: self.reading - earlier.reading,
        }
    }
}

impl AddAssign for ExpertReads {
    fn add_assign(&mut self, more: Self) {
        self.hits += more.hits;
        self.misses += more.misses;
        self.disk_bytes += more.disk_bytes;
        self.reading += more.reading;
    }
}
