use std::fs::File;
use std::io;
use std::path::Path;

use nix::sys::resource::{UsageWho, getrusage};
use sysctl::{Ctl, Sysctl};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

fn setting(name: &str) -> Option<String> {
    Ctl::new(name).ok()?.value_string().ok()
}

pub fn available_bytes() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    Some(system.available_memory()).filter(|&bytes| bytes > 0)
}

/// Here `ru_maxrss` is in bytes.
pub fn peak_bytes() -> Option<u64> {
    getrusage(UsageWho::RUSAGE_SELF).ok().map(|usage| usage.max_rss() as u64)
}

pub fn resident_bytes() -> Option<u64> {
    let own = sysinfo::get_current_pid().ok()?;
    let mut system = System::new().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory())
}

pub fn resident_and_mapped_bytes() -> Option<(u64, u64)> {
    None
}

pub fn processor_name() -> Option<String> {
    setting("machdep.cpu.brand_string")
}

/// Those of every level that is called so. An Intel Mac has none.
pub fn slow_cores() -> usize {
    let levels = (0..).map_while(|level| Some((level, setting(&format!("hw.perflevel{level}.name"))?)));
    let cores = |(level, _)| setting(&format!("hw.perflevel{level}.physicalcpu"))?.parse::<usize>().ok();
    levels.filter(|(_, name)| name == "Efficiency").filter_map(cores).sum()
}

pub fn open_uncached(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    rustix::fs::fcntl_nocache(&file, true)?;
    Ok(file)
}
