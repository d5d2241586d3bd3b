//! The file locks under which `huggingface_hub` and tare take turns.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

/// Held until it is dropped.
pub(crate) type Lock = same_file::Handle;

/// Where the lock called `name` lies, for the repository with that folder in the cache.
pub(crate) fn path_for(repository: &Path, name: &str) -> PathBuf {
    let locks = repository.with_file_name(".locks").join(repository.file_name().unwrap_or_default());
    locks.join(format!("{name}.lock"))
}

/// Calls `before_waiting` if another process has the lock. `None` on a file system that is read-only or has no locks.
pub(crate) fn take(path: &Path, before_waiting: impl Fn()) -> Option<Lock> {
    fs::create_dir_all(path.parent()?).ok()?;
    loop {
        let file = File::options().create(true).write(true).truncate(false).open(path).ok()?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                before_waiting();
                file.lock().ok()?;
            }
            other => other.ok()?,
        }
        // Its last holder may have deleted the file, and a lock on that keeps no one out.
        let held = Lock::from_file(file).ok()?;
        if Lock::from_path(path).is_ok_and(|current| current == held) {
            return Some(held);
        }
    }
}
