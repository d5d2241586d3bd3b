//! Asking for memory before it is needed. An address need not be valid.
//!
//! A request for the first-level cache holds one of that cache's few miss buffers until memory answers, which on Zen 4
//! caps a core at under half of what it can read. So bytes are fetched twice: from far ahead into the second level,
//! which has many more, and from there into the first.
//!
//! The far requests take turns among several pages. A Xeon's own prefetcher follows each page apart, and reads half as
//! fast again from eight streams as from one.

use std::ops::Range;

/// How far [`near`] runs ahead of a steady read.
pub(crate) const NEAR_BYTES: usize = 2048;
const LINE_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;

/// Runs of bytes at equal distances.
#[derive(Clone, Copy)]
pub(crate) struct Streams {
    pub first: *const u8,
    pub stride: usize,
}

impl Streams {
    /// The lines of `bytes` bytes, from `offset` in one stream.
    #[inline(always)]
    pub fn lines(self, stream: usize, offset: usize, bytes: usize) -> impl Iterator<Item = *const u8> {
        let start = self.first.wrapping_add(stream * self.stride + offset);
        (0..bytes.div_ceil(LINE_BYTES)).map(move |line| start.wrapping_add(LINE_BYTES * line))
    }
}

/// Fetches some bytes from afar, as eight streams, in a given number of equal steps.
pub(crate) struct Fetcher {
    streams: Streams,
    turns: Range<usize>,
    turns_a_step: usize,
}

impl Fetcher {
    const STREAMS: usize = 8;
    const TURN_BYTES: usize = 2 * LINE_BYTES;

    #[inline(always)]
    pub fn new(bytes: &[u8], steps: usize) -> Self {
        let streams = Streams { first: bytes.as_ptr(), stride: bytes.len() / Self::STREAMS };
        let turns = Self::STREAMS * streams.stride.div_ceil(Self::TURN_BYTES);
        Self { streams, turns: 0..turns, turns_a_step: turns.div_ceil(steps.max(1)) }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        for turn in self.turns.by_ref().take(self.turns_a_step) {
            let offset = turn / Self::STREAMS * Self::TURN_BYTES;
            self.streams.lines(turn % Self::STREAMS, offset, Self::TURN_BYTES).for_each(far);
        }
    }
}

/// What to fetch on reaching `position` in a steady read: the next eight pages, `turn_bytes` of each in turn.
#[inline(always)]
pub(crate) fn in_turns(position: usize, turn_bytes: usize) -> usize {
    const PAGES: usize = 8;
    let (window, turn) = (position / (PAGES * PAGE_BYTES), position % (PAGES * PAGE_BYTES) / turn_bytes);
    ((window + 1) * PAGES + turn % PAGES) * PAGE_BYTES + turn / PAGES * turn_bytes
}

/// Into the first-level cache.
#[inline(always)]
pub(crate) fn near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Into the second-level cache.
#[inline(always)]
pub(crate) fn far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
