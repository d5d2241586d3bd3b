//! The expected values are Pillow's and transformers', from `fixtures/make_pixels.py`.

mod fixtures;
mod layouts;
mod patches;
mod refusals;
