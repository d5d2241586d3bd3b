//! Paths that no shell has expanded.

use std::path::PathBuf;

/// With the home folder in the place of a leading `~`.
pub fn expanded(path: &str) -> PathBuf {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::tilde_with_context(path, home).into_owned().into()
}
