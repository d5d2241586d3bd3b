//! The side that hands out tasks.

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};

use crate::task::{ARGUMENT, FAILED_STATUS, Heading, Limits, OUT_OF_TIME_STATUS, Task};

/// Why a task has no result. Each message goes on from the name of what was being worked on.
#[derive(Debug, thiserror::Error)]
pub enum Overrun {
    #[error("needs more than the limit of {} MB of memory", .0 / 1_000_000)]
    Memory(usize),
    #[error("takes longer than the limit of {0} s")]
    Time(u64),
    /// It overflowed the stack, most likely.
    #[error("is nested too deeply")]
    Crash,
    #[error("cannot be worked on, since the helper process failed: {0}")]
    Process(#[from] io::Error),
}

impl Overrun {
    /// Why a helper ended in the middle of a task.
    fn of(status: ExitStatus, limits: Limits) -> Self {
        match status.code() {
            Some(tare_heap::OVER_CAP_STATUS) => Self::Memory(limits.heap_bytes),
            Some(OUT_OF_TIME_STATUS) => Self::Time(limits.time.as_secs()),
            Some(FAILED_STATUS) => Self::Crash,
            _ if faulted(status) => Self::Crash,
            // It was killed, or never ran. The task is not to blame.
            _ => io::Error::other(status.to_string()).into(),
        }
    }
}

#[cfg(unix)]
fn faulted(status: ExitStatus) -> bool {
    matches!(std::os::unix::process::ExitStatusExt::signal(&status), Some(libc::SIGABRT | libc::SIGSEGV | libc::SIGBUS))
}

/// The status is then the exception's code, which has its top bit set.
#[cfg(windows)]
fn faulted(status: ExitStatus) -> bool {
    status.code().is_some_and(i32::is_negative)
}

/// The helper process. It starts at the first task, and again after one that ended it.
#[derive(Default)]
pub struct Helper {
    process: Mutex<Option<Process>>,
}

struct Process(Child);

impl Helper {
    /// Tasks take turns.
    pub fn run<T: Task>(&self, task: &T, limits: Limits) -> Result<T::Output, Overrun> {
        let mut kept = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        let living = kept.take().and_then(|mut process| matches!(process.0.try_wait(), Ok(None)).then_some(process));
        let mut process = living.map_or_else(Process::start, Ok)?;
        match process.exchange(task, limits) {
            Ok(line) if line.ends_with(b"\n") => {
                *kept = Some(process);
                Ok(serde_json::from_slice(&line).map_err(io::Error::from)?)
            }
            _ => Err(Overrun::of(process.0.wait()?, limits)),
        }
    }
}

impl Process {
    fn start() -> io::Result<Self> {
        // This names the running program even after an upgrade has replaced its file.
        let running = Some(PathBuf::from("/proc/self/exe")).filter(|path| cfg!(target_os = "linux") && path.exists());
        let mut command = Command::new(running.map_or_else(std::env::current_exe, Ok)?);
        command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // A terminal's Ctrl-C is for the parent, which may still have requests to finish.
        #[cfg(unix)]
        {
            use std::os::unix::process::CommandExt;
            command.arg0("tare").process_group(0);
        }
        #[cfg(windows)]
        {
            const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
            std::os::windows::process::CommandExt::creation_flags(&mut command, CREATE_NEW_PROCESS_GROUP);
        }
        command.spawn().map(Self)
    }

    fn exchange<T: Task>(&mut self, task: &T, limits: Limits) -> io::Result<Vec<u8>> {
        let (Some(stdin), Some(stdout)) = (&mut self.0.stdin, &mut self.0.stdout) else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let mut stdin = BufWriter::new(stdin);
        serde_json::to_writer(&mut stdin, &Heading { task: T::NAME.into(), limits })?;
        writeln!(stdin)?;
        serde_json::to_writer(&mut stdin, task)?;
        writeln!(stdin).and_then(|()| stdin.flush())?;
        let mut line = Vec::new();
        BufReader::new(stdout).read_until(b'\n', &mut line).map(|_| line)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn only_a_helpers_own_fault_is_blamed_on_its_task() {
        let after = |script| {
            let status = Command::new("sh").args(["-c", &format!("ulimit -c 0; {script}")]).status().unwrap();
            Overrun::of(status, Limits { heap_bytes: 0, time: Default::default() }).to_string()
        };
        assert_eq!(after("kill -ABRT $$"), "is nested too deeply");
        assert!(after("kill -KILL $$").ends_with("the helper process failed: signal: 9 (SIGKILL)"));
        assert!(after("exit 126").ends_with("the helper process failed: exit status: 126"));
    }
}
