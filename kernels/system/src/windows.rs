#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::windows::fs::OpenOptionsExt;
use std::path::Path;

use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_NO_BUFFERING;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{
    GetLogicalProcessorInformationEx, GlobalMemoryStatusEx, MEMORYSTATUSEX, PROCESSOR_RELATIONSHIP,
    RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX as Record,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

fn counters() -> Option<PROCESS_MEMORY_COUNTERS> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let bytes = size_of_val(&counters) as u32;
    // SAFETY: the handle is always valid, and the buffer has the size that is given.
    (unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, bytes) } != 0).then_some(counters)
}

pub fn available_bytes() -> Option<u64> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure is live, and holds its own size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status.ullAvailPhys)
}

/// The working set counts mapped files, as Linux's resident set does.
pub fn peak_bytes() -> Option<u64> {
    Some(counters()?.PeakWorkingSetSize as u64)
}

pub fn resident_bytes() -> Option<u64> {
    Some(counters()?.WorkingSetSize as u64)
}

pub fn resident_and_mapped_bytes() -> Option<(u64, u64)> {
    None
}

pub fn processor_name() -> Option<String> {
    std::env::var("PROCESSOR_IDENTIFIER").ok()
}

/// Those below the highest class of efficiency, which is the fastest.
pub fn slow_cores() -> usize {
    let mut bytes = 0;
    // SAFETY: with no buffer, it only sets the size that one needs.
    unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, std::ptr::null_mut(), &mut bytes) };
    let mut words = vec![0u64; (bytes as usize).div_ceil(8)];
    // SAFETY: the buffer is aligned for the records, and has that size.
    if unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, words.as_mut_ptr().cast(), &mut bytes) } == 0 {
        return 0;
    }
    let records = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()).take(bytes as usize));
    let mut rest = &records[..];
    let classes = Vec::from_iter(std::iter::from_fn(|| {
        let size = u32::from_ne_bytes(*rest.get(offset_of!(Record, Size)..)?.first_chunk()?);
        let record = rest.split_off(..size as usize)?;
        record.get(offset_of!(Record, Anonymous) + offset_of!(PROCESSOR_RELATIONSHIP, EfficiencyClass)).copied()
    }));
    let fastest = classes.iter().max();
    classes.iter().filter(|&class| Some(class) != fastest).count()
}

pub fn open_uncached(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_NO_BUFFERING).open(path)
}
