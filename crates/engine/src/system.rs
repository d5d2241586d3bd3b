//! What the operating system and the hardware say about this process.

use std::time::{Duration, Instant};

use crate::error::Result;

/// Far more than any cache holds, and little enough to find room beside a model.
pub(crate) const PROBE_BYTES: usize = 1 << 30;

/// The physical cores that this process may use, and that are worth using.
pub(crate) fn physical_cores() -> usize {
    let quota = tare_system::cpu_quota(std::path::Path::new("/")).unwrap_or(usize::MAX);
    let cores = tare_system::cores_to_use(num_cpus::get_physical(), tare_system::slow_cores());
    num_cpus::get().min(cores).min(quota)
}

/// As its maker names it, or where the system does not say, its architecture.
#[doc(hidden)]
pub fn processor_name() -> String {
    tare_system::processor_name().unwrap_or(std::env::consts::ARCH.into())
}

/// The most memory that this process has had resident, mapped files included. Zero on systems other than Linux, macOS
/// and Windows.
pub fn peak_rss_bytes() -> u64 {
    tare_system::peak_bytes().unwrap_or(0)
}

/// The memory that this process has resident now, and how much of that is mapped files. Only Linux says both.
pub fn resident_bytes() -> Option<(u64, u64)> {
    tare_system::resident_and_mapped_bytes()
}

/// The first of those alone, which macOS and Windows say too.
pub fn rss_bytes() -> Option<u64> {
    tare_system::resident_bytes()
}

/// What this process already holds of a part of its plan, which free memory therefore need not have room for.
pub(crate) fn held_bytes(planned_bytes: u64) -> u64 {
    rss_bytes().unwrap_or(0).min(planned_bytes)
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

/// How much of this machine's time went to other work, over the looks taken so far. Look while this process is idle.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct Busyness {
    lost: Duration,
    watched: Duration,
}

impl Busyness {
    /// A quiet virtual machine loses a few parts in a hundred.
    pub const BUSY_SHARE: f64 = 0.15;

    /// Has a thread on each core read the clock without a pause. Where the clock jumps, something else had the core.
    /// New threads may share a core at first, so only the quietest of three spells counts.
    pub fn look(&mut self) {
        const SPELL: Duration = Duration::from_millis(30);
        const JUMP: Duration = Duration::from_micros(200);
        let spell = || {
            let started = Instant::now();
            let (mut last, mut lost) = (Duration::ZERO, Duration::ZERO);
            while last < SPELL {
                let now = started.elapsed();
                if now - last > JUMP {
                    lost += now - last;
                }
                last = now;
            }
            (lost, last)
        };
        let watch = || [spell(), spell(), spell()].into_iter().min().unwrap_or_default();
        std::thread::scope(|scope| {
            let others =
                (1..physical_cores()).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, watch).ok());
            let others = Vec::from_iter(others);
            for (lost, watched) in [watch()].into_iter().chain(others.into_iter().filter_map(|other| other.join().ok()))
            {
                self.lost += lost;
                self.watched += watched;
            }
        });
    }

    /// `None` before any look.
    pub fn share(self) -> Option<f64> {
        (!self.watched.is_zero()).then(|| self.lost.div_duration_f64(self.watched))
    }
}
