//! What the operating system says about memory and cores, and reads that pass its cache by. Each system has a file.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "macos", windows)), path = "other.rs")]
mod system;

pub use system::*;

/// The threads for so many physical cores, of which some are slow.
///
/// A slow core adds little, and can be the last to finish each step. But where nearly all are slow, they have most of the
/// processor's arithmetic, and the fast ones take work from them.
pub fn cores_to_use(physical: usize, slow: usize) -> usize {
    let fast = physical.saturating_sub(slow);
    if 3 * fast >= physical { fast } else { physical }
}
