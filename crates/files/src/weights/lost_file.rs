//! A last message for a process whose mapped model has been shortened, or whose disk has gone. Reading such a page
//! raises SIGBUS, which nothing can recover from.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use memmap2::Mmap;
use tare_hub::printable;

#[cfg_attr(not(unix), allow(dead_code))]
struct Watched {
    map: Weak<Mmap>,
    addresses: Range<usize>,
    /// Made beforehand, since a signal handler may not allocate.
    message: String,
}

/// No one reads a mapped page while holding this, so the handler can wait for it.
static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

pub(crate) fn watch(map: &Arc<Mmap>, file: &str) {
    let cause = "the file was shortened or became unreadable while it was in use";
    let message = format!("\nerror: {}: {cause}\n", printable(file));
    let addresses = map.as_ptr().addr()..map.as_ptr().addr() + map.len();
    let mut watched = WATCHED.lock().unwrap_or_else(PoisonError::into_inner);
    watched.retain(|known| known.map.strong_count() > 0);
    watched.push(Watched { map: Arc::downgrade(map), addresses, message });
}

/// From now on, losing a mapped model's file ends the process with status 2 and a message that names the file, rather
/// than with a bare SIGBUS. Call it once, early. It does nothing on Windows, where a mapped file cannot be shortened.
pub fn exit_on_lost_file() {
    #[cfg(unix)]
    handler::install();
}

#[cfg(unix)]
#[allow(unsafe_code)]
mod handler {
    use std::sync::{OnceLock, PoisonError};

    use super::WATCHED;

    static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

    pub fn install() {
        EARLIER.get_or_init(|| {
            // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that SA_SIGINFO calls for.
            unsafe {
                let [mut action, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
                action.sa_sigaction = on_bus_error as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
                libc::sigaction(libc::SIGBUS, &action, &mut earlier);
                earlier
            }
        });
    }

    extern "C" fn on_bus_error(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the system passes a valid `siginfo_t`, which for SIGBUS holds the address.
        let address = unsafe { (*info).si_addr() }.addr();
        // The lock is kept to the end, so that of several threads only one speaks.
        let watched = WATCHED.lock().unwrap_or_else(PoisonError::into_inner);
        let file = watched.iter().find(|file| file.map.strong_count() > 0 && file.addresses.contains(&address));
        // SAFETY: each of these calls is allowed in a signal handler, and is given memory that is live.
        unsafe {
            if let Some(file) = file {
                libc::write(libc::STDERR_FILENO, file.message.as_ptr().cast(), file.message.len());
                libc::_exit(2);
            }
            // The fault is someone else's. On return it happens again, under the earlier handler.
            if let Some(earlier) = EARLIER.get() {
                libc::sigaction(libc::SIGBUS, earlier, std::ptr::null_mut());
            }
        }
    }
}
