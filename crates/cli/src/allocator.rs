//! The system's allocator, which also stops a chat template that would take all the memory.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use tare_text::{TEMPLATE_BYTES, template_overdraws};

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

#[inline]
fn count(freed_bytes: usize, new_bytes: usize) {
    if template_overdraws(freed_bytes, new_bytes) {
        refuse();
    }
}

/// An allocator may not unwind, so this cannot be an error that is returned.
#[cold]
fn refuse() -> ! {
    let limit = TEMPLATE_BYTES >> 30;
    crate::output::note(format!("error: the model's chat template is past its limit of memory ({limit} GiB at once)"));
    std::process::exit(2)
}

// SAFETY: each call goes to `System` with the caller's own arguments and promises, and nothing here unwinds.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_bytes: usize) -> *mut u8 {
        count(layout.size(), new_bytes);
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, new_bytes) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(layout.size(), 0);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
