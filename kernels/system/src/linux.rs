use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use procfs::Current;
use procfs::process::{MMPermissions, MemoryMap, Process, Status};

fn status() -> Option<Status> {
    Process::myself().ok()?.status().ok()
}

/// What could be taken without swapping, whatever limit this process has.
pub fn available_bytes() -> Option<u64> {
    procfs::Meminfo::current().ok()?.mem_available
}

/// The most that this process has had resident. `getrusage` would carry the parent's peak across `exec`.
pub fn peak_bytes() -> Option<u64> {
    Some(status()?.vmhwm? * 1024)
}

/// What it has resident now.
pub fn resident_bytes() -> Option<u64> {
    Some(status()?.vmrss? * 1024)
}

/// That, and the part of it which is mapped files, at one moment.
pub fn resident_and_mapped_bytes() -> Option<(u64, u64)> {
    status().and_then(|status| Some((status.vmrss? * 1024, (status.rssfile? + status.rssshmem?) * 1024)))
}

/// Makes all of this program's file that is mapped resident. How much of it a run would touch is otherwise down to chance:
/// Linux maps the neighbours of a page too, more or fewer by how it has cached the file and where it has put the program.
pub fn touch_program() -> io::Result<()> {
    let mut memory = Process::myself().and_then(|process| process.mem()).map_err(io::Error::other)?;
    for addresses in program_maps()? {
        memory.seek(SeekFrom::Start(addresses.start))?;
        io::copy(&mut (&mut memory).take(addresses.end - addresses.start), &mut io::sink())?;
    }
    Ok(())
}

/// Where this program's file is mapped for reading.
pub(crate) fn program_maps() -> io::Result<Vec<Range<u64>>> {
    let maps = Process::myself().and_then(|process| process.maps()).map_err(io::Error::other)?;
    let addresses = |map: &MemoryMap| map.address.0..map.address.1;
    let here = program_maps as *const () as u64;
    let own = maps.iter().find(|map| addresses(map).contains(&here)).ok_or(io::ErrorKind::NotFound)?;
    let readable = maps.iter().filter(|map| map.pathname == own.pathname && map.perms.contains(MMPermissions::READ));
    Ok(readable.map(addresses).collect())
}

pub fn processor_name() -> Option<String> {
    procfs::CpuInfo::current().ok()?.model_name(0).map(String::from)
}

pub fn slow_cores() -> usize {
    slow_cores_under(Path::new("/sys/devices"))
}

/// Intel's are listed by kind, and ARM's each have a capacity. Neither kind of slow core has more than one thread.
pub fn slow_cores_under(devices: &Path) -> usize {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let lists = ["cpu_atom/cpus", "cpu_lowpower/cpus"].map(|list| read(&devices.join(list)));
    let listed: usize = lists.iter().map(|list| crate::nodes::listed(list).count()).sum();
    let processors = devices.join("system/cpu").read_dir().into_iter().flatten().flatten();
    let capacities: Vec<u64> =
        processors.filter_map(|cpu| read(&cpu.path().join("cpu_capacity")).trim().parse().ok()).collect();
    let fastest = capacities.iter().copied().max().unwrap_or(0);
    listed.max(capacities.iter().filter(|&&capacity| 3 * capacity < 2 * fastest).count())
}

/// Whether one is on the bus, with or without a driver.
pub fn has_nvidia_gpu() -> bool {
    const NVIDIA: &str = "0x10de";
    const DISPLAY_CONTROLLER: &str = "0x03";
    let mut devices = Path::new("/sys/bus/pci/devices").read_dir().into_iter().flatten().flatten();
    devices.any(|device| {
        let starts = |file, start| fs::read_to_string(device.path().join(file)).is_ok_and(|it| it.starts_with(start));
        starts("vendor", NVIDIA) && starts("class", DISPLAY_CONTROLLER)
    })
}

/// For reads whose offset, length and address are whole sectors.
pub fn open_uncached(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
}
