//! The operator's log. No line holds a prompt or a reply.
//!
//! A thread of its own writes the lines, so that a log which no one reads cannot stop the server.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{io, thread};

const UNWRITTEN_LINES: usize = 1024;
/// Clients choose some of the notices, so there is an end to those that are remembered and written.
const NOTICES: usize = 512;
const LAST_LINES_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Journal {
    lines: SyncSender<String>,
    lost_lines: Arc<AtomicUsize>,
    notices: Arc<Mutex<HashSet<String>>>,
    has_only_warnings: bool,
}

/// The writing thread, which ends when every [`Journal`] has been dropped.
pub struct Writer(Receiver<()>);

impl Journal {
    pub fn start(write: fn(&str), has_only_warnings: bool) -> io::Result<(Self, Writer)> {
        let (lines, unwritten) = mpsc::sync_channel::<String>(UNWRITTEN_LINES);
        let (running, ended) = mpsc::channel();
        let journal = Self { lines, lost_lines: Arc::default(), notices: Arc::default(), has_only_warnings };
        let lost_lines = journal.lost_lines.clone();
        thread::Builder::new().name("tare-log".into()).spawn(move || {
            for line in unwritten {
                write(&line);
                if let lost @ 1.. = lost_lines.swap(0, Ordering::Relaxed) {
                    write(&format!("warning: {lost} lines of this log were lost, since it was not being read"));
                }
            }
            drop(running);
        })?;
        Ok((journal, Writer(ended)))
    }

    pub fn line(&self, line: String) {
        if !self.has_only_warnings {
            self.send(line);
        }
    }

    fn send(&self, line: String) {
        if self.lines.try_send(line).is_err() {
            self.lost_lines.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Writes a warning the first time that it arises.
    pub fn once(&self, notice: String) {
        let mut known = self.notices.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() < NOTICES && known.insert(notice.clone()) {
            self.send(format!("warning: {notice}"));
        }
    }
}

impl Writer {
    /// Gives the last lines a moment to be written.
    pub fn finish(self) {
        let _ = self.0.recv_timeout(LAST_LINES_TIME);
    }
}

/// A name that a client chose, cut short and kept to one line.
pub fn quoted(name: &str) -> String {
    name.chars().take(80).flat_map(char::escape_debug).collect()
}
