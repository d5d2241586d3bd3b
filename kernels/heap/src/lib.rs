//! The system's allocator, with a count of what each thread holds and a cap on it. Internal to tare.
//!
//! The counts are all zero unless the program makes [`Metered`] its global allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The exit status of a process in which a thread went past its cap.
pub const OVER_CAP_STATUS: i32 = 71;

thread_local! {
    static HELD_BYTES: Cell<isize> = const { Cell::new(0) };
    static CAP_BYTES: Cell<isize> = const { Cell::new(isize::MAX) };
}

pub struct Metered;

/// What the system takes for a block: glibc adds a word, and rounds up to 16 bytes and at least 32.
fn footprint(bytes: usize) -> isize {
    bytes.saturating_add(8).next_multiple_of(16).clamp(32, isize::MAX as usize) as isize
}

fn count(change_bytes: isize) {
    let held = HELD_BYTES.get().wrapping_add(change_bytes);
    if change_bytes > 0 && held > CAP_BYTES.get() {
        // SAFETY: `_exit` has no precondition, and runs no code that could allocate.
        unsafe { libc::_exit(OVER_CAP_STATUS) }
    }
    HELD_BYTES.set(held);
}

// SAFETY: every call goes to `System` unchanged. The counters have no destructor, and neither allocate nor unwind.
unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(footprint(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(footprint(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-footprint(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(footprint(new_size) - footprint(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.realloc(block, layout, new_size) }
    }
}

/// What this thread has allocated, less what it has freed. Only the difference of two readings means anything.
#[inline]
pub fn held_bytes() -> isize {
    HELD_BYTES.get()
}

/// Runs `work`, and gives the bytes that it left allocated on this thread, less those that it freed.
pub fn growth<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let before = HELD_BYTES.get();
    let result = work();
    (result, HELD_BYTES.get().wrapping_sub(before))
}

/// From now on, the process ends with [`OVER_CAP_STATUS`] before this thread comes to hold `bytes` more than it does.
/// An allocator may not unwind, so there is no gentler way.
pub fn cap_this_thread(bytes: usize) {
    CAP_BYTES.set(HELD_BYTES.get().saturating_add_unsigned(bytes));
}

/// Keeps glibc from raising, after one large request, the amount of freed memory that it holds on to.
pub fn hold_little_in_reserve() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes plain numbers, and locks what it changes.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Returns freed memory to the system. Allocators other than glibc's do so of their own accord.
pub fn give_back() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` touches only free memory, under the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
