//! What idle workers fetch while the leader works alone, so that memory does not stand still between two products.

use crate::prefetch;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const MOST_MATRICES: usize = 4;
/// Each worker's share is a part of the smallest second-level cache.
const MOST_BYTES: usize = 256 << 10;
/// About what memory delivers while a worker looks for its next job once.
const STEP_BYTES: usize = 1 << 10;

/// How a job's parts go over its matrices. Each member starts on an equal run of those parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    OneAfterAnother,
    SideBySide,
}

/// The next job's matrices. A worker may read it half written, and then only fetches the wrong bytes.
#[derive(Default)]
pub(crate) struct Notice {
    starts: [AtomicUsize; MOST_MATRICES],
    lengths: [AtomicUsize; MOST_MATRICES],
    /// Twice the notices so far, plus one if the order is side by side.
    stamp: AtomicUsize,
}

impl Notice {
    pub fn post<'a>(&self, mut matrices: impl Iterator<Item = &'a [u8]>, order: Order) {
        let all: [&[u8]; MOST_MATRICES] = std::array::from_fn(|_| matrices.next().unwrap_or_default());
        if all[0].as_ptr().addr() == self.starts[0].load(Relaxed) {
            return;
        }
        for ((start, length), bytes) in self.starts.iter().zip(&self.lengths).zip(all) {
            start.store(bytes.as_ptr().addr(), Relaxed);
            length.store(bytes.len(), Relaxed);
        }
        let count = self.stamp.load(Relaxed) / 2 + 1;
        self.stamp.store(2 * count + usize::from(order == Order::SideBySide), Relaxed);
    }
}

/// One worker's progress through a notice.
#[derive(Default)]
pub(crate) struct Warming {
    stamp: usize,
    /// Where it is in each of one or two matrices, and the bytes left in each.
    places: [usize; 2],
    left_bytes: [usize; 2],
}

impl Warming {
    /// Fetches a little more of what `member` will start on.
    pub fn step(&mut self, notice: &Notice, member: usize, members: usize) {
        let stamp = notice.stamp.load(Relaxed);
        if stamp != self.stamp {
            *self = Self::new(notice, stamp, member, members);
        }
        let side = usize::from(self.left_bytes[1] > self.left_bytes[0]);
        if self.left_bytes[side] >= STEP_BYTES {
            let first = std::ptr::without_provenance(self.places[side]);
            prefetch::Streams { first, stride: 0 }.lines(0, 0, STEP_BYTES).for_each(prefetch::far);
            self.places[side] += STEP_BYTES;
            self.left_bytes[side] -= STEP_BYTES;
        }
    }

    fn new(notice: &Notice, stamp: usize, member: usize, members: usize) -> Self {
        let starts = notice.starts.each_ref().map(|start| start.load(Relaxed));
        let lengths = notice.lengths.each_ref().map(|length| length.load(Relaxed));
        let mut warming = Self { stamp, ..Self::default() };
        if stamp % 2 == 1 {
            for side in 0..2 {
                let share = lengths[side] / members;
                warming.places[side] = starts[side] + member * share;
                warming.left_bytes[side] = share.min(MOST_BYTES / 2);
            }
            return warming;
        }
        let share = lengths.iter().sum::<usize>() / members;
        let mut skipped = member * share;
        for (start, length) in starts.into_iter().zip(lengths) {
            if skipped < length {
                warming.places[0] = start + skipped;
                warming.left_bytes[0] = share.min(length - skipped).min(MOST_BYTES);
                break;
            }
            skipped -= length;
        }
        warming
    }
}
