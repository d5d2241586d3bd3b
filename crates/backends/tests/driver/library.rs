//! The stand-in as a shared library, to be preloaded into a packaged `tare-cuda`. `STAND_IN_CUDA_VERSION` is its driver's.

#![allow(unsafe_code, dead_code)]

mod calls;
mod machine;
