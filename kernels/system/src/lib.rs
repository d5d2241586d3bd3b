//! What the operating system says about memory and cores, and reads that pass its cache by. Each system has a file.

mod cgroup;
mod free_memory;
mod nodes;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "macos", windows)), path = "other.rs")]
mod system;

pub use cgroup::cpu_quota;
pub use free_memory::FreeMemory;
pub use nodes::Node;
pub use system::*;

/// The most of this program that can be in memory. Where the system does not say what is mapped, that is its whole file.
pub fn program_bytes() -> std::io::Result<u64> {
    #[cfg(target_os = "linux")]
    return Ok(program_maps()?.iter().map(|addresses| addresses.end - addresses.start).sum());
    #[cfg(not(target_os = "linux"))]
    return Ok(std::env::current_exe()?.metadata()?.len());
}

/// The threads for so many physical cores, of which some are slow.
///
/// A slow core adds little, and can be the last to finish each step. But where nearly all are slow, they have most of the
/// processor's arithmetic, and the fast ones take work from them.
pub fn cores_to_use(physical: usize, slow: usize) -> usize {
    let fast = physical.saturating_sub(slow);
    if 3 * fast >= physical { fast } else { physical }
}
