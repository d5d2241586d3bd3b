//! What a folder holds against its limits, without listing it for each file.
//!
//! The folder is listed when it is opened, and each file that this process writes or removes is then counted. Other processes
//! may write there too. So a little of the limit is left free, and the folder is listed again before this process's writes
//! since the last listing could have used up its part of that.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// No file with another ending is ever touched.
pub(super) const ENDING: &str = ".tare-kv";
pub(super) const UNFINISHED: &str = "unfinished-";
/// So that a listing takes little memory.
const MOST_FILES: u64 = 32_768;

/// One part in so many of each limit is left free.
const SPARE_PARTS: u64 = 64;
/// Once another process has changed the folder, this one writes no more than that part before it counts again. So four
/// others can do the same, unseen, within the limit.
const SHARED_PARTS: u64 = 4 * SPARE_PARTS;
/// The same where no change has been seen, since one that comes during this process's own write is missed.
const UNSHARED_PARTS: u64 = 4;

#[derive(Clone, Copy, Default)]
struct Amount {
    bytes: u64,
    files: u64,
}

impl Amount {
    fn with_file(self, bytes: u64) -> Self {
        Self { bytes: self.bytes.saturating_add(bytes), files: self.files + 1 }
    }

    fn without_file(self, bytes: u64) -> Self {
        Self { bytes: self.bytes - bytes, files: self.files - 1 }
    }

    fn part(self, parts: u64) -> Self {
        Self { bytes: self.bytes / parts, files: self.files / parts }
    }

    fn is_within(self, limit: Self) -> bool {
        self.bytes <= limit.bytes && self.files <= limit.files
    }
}

/// They sort by age.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    /// As last seen. The file may have been used since.
    used_at: SystemTime,
    bytes: u64,
    name: Box<str>,
}

pub(super) struct Quota {
    path: PathBuf,
    limit: Amount,
    oldest_first: BinaryHeap<Reverse<Entry>>,
    used: Amount,
    written_since_listing: Amount,
    /// The folder's own time, as this process last left it.
    changed_at: Option<SystemTime>,
    is_shared: bool,
}

/// Those of tare's files in a folder, finished or not.
pub(super) fn names(folder: &Path) -> io::Result<impl Iterator<Item = String> + use<>> {
    let names = fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    Ok(names.filter(|name| name.ends_with(ENDING)))
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|facts| facts.modified()).ok()
}

impl Quota {
    /// Lists the folder, and brings it within the limits.
    pub fn new(path: &Path, limit_bytes: u64) -> io::Result<Self> {
        let mut quota = Self {
            path: path.into(),
            limit: Amount { bytes: limit_bytes, files: MOST_FILES },
            oldest_first: BinaryHeap::new(),
            used: Amount::default(),
            written_since_listing: Amount::default(),
            changed_at: None,
            is_shared: false,
        };
        quota.list()?;
        while !quota.used.is_within(quota.limit) && quota.remove_oldest(None)?.is_some() {}
        quota.note_own_change();
        Ok(quota)
    }

    fn list(&mut self) -> io::Result<()> {
        let names = names(&self.path)?;
        self.oldest_first.clear();
        self.used = Amount::default();
        for name in names.filter(|name| !name.starts_with(UNFINISHED)) {
            // Another process may have just removed it.
            if let Ok(facts) = fs::metadata(self.path.join(&name)) {
                self.count(&name, facts.len(), facts.modified()?);
            }
        }
        self.written_since_listing = Amount::default();
        self.is_shared = false;
        Ok(())
    }

    /// Counts a file that has come into the folder.
    pub fn count(&mut self, name: &str, bytes: u64, used_at: SystemTime) {
        self.oldest_first.push(Reverse(Entry { used_at, bytes, name: name.into() }));
        self.used = self.used.with_file(bytes);
        self.written_since_listing = self.written_since_listing.with_file(bytes);
    }

    /// Call it after [`Self::make_room`] and the write, so that those are not taken for another process's.
    pub fn note_own_change(&mut self) {
        self.changed_at = modified(&self.path);
    }

    /// Removes files from before `time` until there is room for one of `bytes`. Returns whether there is.
    pub fn make_room(&mut self, bytes: u64, time: SystemTime) -> io::Result<bool> {
        if bytes > self.limit.bytes {
            return Ok(false);
        }
        self.is_shared |= modified(&self.path) != self.changed_at;
        let allowance = self.limit.part(if self.is_shared { SHARED_PARTS } else { UNSHARED_PARTS });
        if !self.written_since_listing.with_file(bytes).is_within(allowance) {
            self.list()?;
        }
        let spare = self.limit.part(SPARE_PARTS);
        let usual = Amount { bytes: self.limit.bytes - spare.bytes, files: self.limit.files - spare.files };
        while !self.used.with_file(bytes).is_within(usual) && self.remove_oldest(Some(time))?.is_some() {}
        Ok(self.used.with_file(bytes).is_within(self.limit))
    }

    /// For a disk that is full: removes files from before `time` that take at least `bytes`. Returns whether any went.
    pub fn give_up(&mut self, bytes: u64, time: SystemTime) -> io::Result<bool> {
        if self.is_shared && self.oldest_first.peek().is_none_or(|Reverse(oldest)| oldest.used_at >= time) {
            self.list()?;
        }
        let mut has_removed = false;
        let mut freed_bytes = 0;
        while freed_bytes < bytes
            && let Some(removed_bytes) = self.remove_oldest(Some(time))?
        {
            has_removed = true;
            freed_bytes += removed_bytes;
        }
        Ok(has_removed)
    }

    /// Removes the file that was used longest ago, unless that was at `spared_from` or later. Returns its size.
    fn remove_oldest(&mut self, spared_from: Option<SystemTime>) -> io::Result<Option<u64>> {
        while let Some(Reverse(mut entry)) = self.oldest_first.pop() {
            let path = self.path.join(&*entry.name);
            if let Some(used_at) = modified(&path).filter(|&used_at| used_at > entry.used_at) {
                entry.used_at = used_at;
                self.oldest_first.push(Reverse(entry));
                continue;
            }
            if spared_from.is_some_and(|time| entry.used_at >= time) {
                self.oldest_first.push(Reverse(entry));
                break;
            }
            self.used = self.used.without_file(entry.bytes);
            return match fs::remove_file(path) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
                _ => Ok(Some(entry.bytes)),
            };
        }
        Ok(None)
    }
}
