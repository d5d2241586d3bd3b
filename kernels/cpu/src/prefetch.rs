//! Asking for memory before it is needed. An address need not be valid.
//!
//! A request for the first-level cache holds one of that cache's few miss buffers until memory answers. One for the second
//! level, which has many more, does not, but its bytes then have to be read from there.

use std::ops::Range;
use std::sync::LazyLock;

/// How far [`near`] runs ahead of a steady read.
pub(crate) const NEAR_BYTES: usize = 2048;
const LINE_BYTES: usize = 64;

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
        lines(self.first.wrapping_add(stream * self.stride + offset), bytes)
    }
}

#[inline(always)]
pub(crate) fn lines(start: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    (0..bytes.div_ceil(LINE_BYTES)).map(move |line| start.wrapping_add(LINE_BYTES * line))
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

/// The streams, a power of two, in which weights are best fetched into the second-level cache. With 1 they go into the first.
///
/// Zen 4's miss buffers cap a core at under half of what it can read, and a Xeon's own prefetcher, which follows each page apart,
/// reads half as fast again from eight streams as from one. Zen 3 gains from a second stream, but loses if streams are much
/// shorter than 16 KB, as more of them would be. Zen 5 is fastest with one.
#[inline(always)]
pub(crate) fn far_streams() -> usize {
    static STREAMS: LazyLock<usize> = LazyLock::new(streams_for_processor);
    *STREAMS
}

#[cfg(target_arch = "x86_64")]
fn streams_for_processor() -> usize {
    use std::arch::x86_64::__cpuid;
    const ZEN_3_AND_4: u32 = 0x19;
    let is_intel = __cpuid(0).ebx.to_le_bytes() == *b"Genu";
    let signature = __cpuid(1).eax;
    match (signature >> 8 & 15) + (signature >> 20 & 255) {
        _ if is_intel => 8,
        ZEN_3_AND_4 if is_x86_feature_detected!("avx512f") => 8,
        ZEN_3_AND_4 => 2,
        _ => 1,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn streams_for_processor() -> usize {
    1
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

/// Into the first-level cache, and out of any other core's, to be written.
#[inline(always)]
pub(crate) fn for_writing(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and an x86-64 processor that lacks this one takes it as no instruction.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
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
