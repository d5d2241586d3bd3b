//! The expected values are Pillow's and transformers', from `fixtures/make_pixels.py`.

mod code_tables;
mod fixtures;
mod layouts;
mod patches;
mod refusals;

#[global_allocator]
static ALLOCATOR: tare_heap::Metered = tare_heap::Metered;
