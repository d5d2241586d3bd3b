//! Asking for memory before it is needed. An address need not be valid.
//!
//! A request for the first-level cache holds one of that cache's few miss buffers until memory answers, which on Zen 4
//! caps a core at under half of what it can read. So a stream is fetched twice: from far ahead into the second level,
//! which has many more, and from there into the first.

/// How much further ahead [`far`] should run than [`near`].
pub(crate) const FAR_BYTES: usize = 8192;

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
