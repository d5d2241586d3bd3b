//! The helper's side.

use std::io::{self, BufRead, BufWriter, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{env, process, thread};

use crate::task::{ARGUMENT, FAILED_STATUS, Heading, OUT_OF_TIME_STATUS, Task};

/// Runs tasks of one type.
#[derive(Clone, Copy)]
pub struct Handler {
    name: &'static str,
    stack_bytes: usize,
    run: fn(String) -> io::Result<()>,
}

impl Handler {
    pub fn of<T: Task>() -> Self {
        let run = |line: String| {
            let task: T = serde_json::from_str(&line)?;
            drop(line);
            let mut stdout = BufWriter::new(io::stdout().lock());
            serde_json::to_writer(&mut stdout, &task.run())?;
            writeln!(stdout).and_then(|()| stdout.flush())
        };
        Self { name: T::NAME, stack_bytes: T::STACK_BYTES, run }
    }
}

/// Returns at once unless a [`crate::Helper`] started this process. If one did, serves it until it goes away.
pub fn serve_if_helper(handlers: &[Handler]) {
    if env::args_os().nth(1).is_some_and(|argument| argument == ARGUMENT) {
        tare_heap::hold_little_in_reserve();
        process::exit(serve(handlers).map_or(FAILED_STATUS, |()| 0));
    }
}

fn serve(handlers: &[Handler]) -> io::Result<()> {
    let mut lines = io::stdin().lock().lines();
    while let Some(heading) = lines.next() {
        let Heading { task, limits } = serde_json::from_str(&heading?)?;
        let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let handler = *handlers.iter().find(|handler| handler.name == task).ok_or(io::ErrorKind::Unsupported)?;
        let (done, outcome) = mpsc::channel();
        let worker = thread::Builder::new().stack_size(handler.stack_bytes).spawn(move || {
            tare_heap::cap_this_thread(limits.heap_bytes);
            done.send((handler.run)(line))
        })?;
        // The clock is kept here, so that a task with no end does not outlive a parent that was killed.
        match outcome.recv_timeout(limits.time) {
            Ok(result) => result?,
            Err(RecvTimeoutError::Timeout) => process::exit(OUT_OF_TIME_STATUS),
            Err(RecvTimeoutError::Disconnected) => return Err(io::ErrorKind::Other.into()),
        }
        let _ = worker.join();
        tare_heap::give_back();
    }
    Ok(())
}
