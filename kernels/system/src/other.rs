//! A system that tare does not know says nothing, so `--memory` has to be given.

pub fn available_bytes() -> Option<u64> {
    None
}

pub use {available_bytes as peak_bytes, available_bytes as resident_bytes};

pub fn resident_and_mapped_bytes() -> Option<(u64, u64)> {
    None
}

pub fn processor_name() -> Option<String> {
    None
}

pub fn slow_cores() -> usize {
    0
}

pub fn open_uncached(path: &std::path::Path) -> std::io::Result<std::fs::File> {
    std::fs::File::open(path)
}
