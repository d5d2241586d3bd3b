//! Ctrl-C, for commands that have something to finish or to clear away.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

/// What a shell reports for a command that Ctrl-C ended.
pub const STATUS: u8 = 130;

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on the first Ctrl-C only raises a flag. A second, before [`lower`], ends the process at once.
#[cfg(unix)]
pub fn catch() -> io::Result<()> {
    use signal_hook::consts::SIGINT;
    signal_hook::flag::register_conditional_shutdown(SIGINT, STATUS.into(), RAISED.clone())?;
    signal_hook::flag::register(SIGINT, RAISED.clone()).map(drop)
}

/// By the console's own handler. The C library's has to be set again after each Ctrl-C, and crashes under Wine.
#[cfg(windows)]
pub fn catch() -> io::Result<()> {
    let handler = || {
        if RAISED.swap(true, Ordering::Relaxed) {
            std::process::exit(STATUS.into());
        }
    };
    ctrlc::set_handler(handler).map_err(io::Error::other)
}

pub fn raised() -> bool {
    RAISED.load(Ordering::Relaxed)
}

pub fn lower() {
    RAISED.store(false, Ordering::Relaxed);
}
