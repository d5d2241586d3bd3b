//! What the operating system and the hardware say about this process.

use crate::error::Result;

/// Far more than any cache holds, and little enough to find room beside a model.
const PROBE_BYTES: usize = 1 << 30;

/// The physical cores that this process may use.
pub(crate) fn physical_cores() -> usize {
    let quota = tare_plan::cpu_quota(std::path::Path::new("/")).unwrap_or(usize::MAX);
    num_cpus::get().min(num_cpus::get_physical()).min(quota)
}

/// As its maker names it, or where the system does not say, its architecture.
#[doc(hidden)]
pub fn processor_name() -> String {
    #[cfg(target_os = "linux")]
    if let Ok(info) = <procfs::CpuInfo as procfs::Current>::current()
        && let Some(name) = info.model_name(0)
    {
        return name.into();
    }
    std::env::consts::ARCH.into()
}

/// The most memory that this process has had resident, mapped files included. Zero on systems other than Linux
/// and macOS.
pub fn peak_rss_bytes() -> u64 {
    reported_peak().unwrap_or(0)
}

/// The memory that this process has resident now, and how much of that is mapped files. Only Linux says.
pub fn resident_bytes() -> Option<(u64, u64)> {
    #[cfg(target_os = "linux")]
    return procfs::process::Process::myself()
        .and_then(|it| it.status())
        .ok()
        .and_then(|status| Some((status.vmrss? * 1024, (status.rssfile? + status.rssshmem?) * 1024)));
    #[cfg(not(target_os = "linux"))]
    None
}

fn reported_peak() -> Option<u64> {
    // `getrusage` carries the parent's peak across `exec` on Linux; this figure starts afresh.
    #[cfg(target_os = "linux")]
    return procfs::process::Process::myself().ok()?.status().ok()?.vmhwm.map(|kib| kib * 1024);
    #[cfg(target_os = "macos")]
    return nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_SELF)
        .ok()
        .map(|usage| usage.max_rss() as u64);
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    None
}

/// Bytes a second that `threads` threads read from main memory: the limit on decode. It holds `most_bytes`, or
/// 1 GiB if that is less, meanwhile, which shows in [`peak_rss_bytes`].
pub fn measure_bandwidth(threads: usize, most_bytes: u64) -> Result<f64> {
    let mut memory = memmap2::MmapMut::map_anon(most_bytes.min(PROBE_BYTES as u64) as usize / 4096 * 4096)?;
    // Without huge pages the figure is only a little lower.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(tare_backends::measure_bandwidth(threads.max(1), bytemuck::cast_slice_mut(&mut memory))?)
}
