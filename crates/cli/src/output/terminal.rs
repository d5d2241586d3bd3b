//! Everything that reaches stdout or stderr. A model's files and its replies are not trusted with the terminal.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;

static READER_LEFT: AtomicBool = AtomicBool::new(false);
static MARKDOWN: AtomicBool = AtomicBool::new(false);

pub fn set_markdown(is_on: bool) {
    MARKDOWN.store(is_on, Ordering::Relaxed);
}

/// Whether tables are to be in Markdown.
pub fn is_markdown() -> bool {
    MARKDOWN.load(Ordering::Relaxed)
}

/// `text` with control characters spelled out, except for newline and tab.
pub fn printable(text: &str) -> String {
    escape_controls(text, |control| control.escape_default().to_string())
}

fn escape_controls(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => safe.push(character),
            _ if character.is_control() => safe += &escape(character),
            _ => safe.push(character),
        }
    }
    safe
}

/// Writes to stdout at once, with no newline. A reader that has left, as `head` does, is no failure: the command still
/// has files to write and a status to give.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(printable(text).as_bytes()).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => READER_LEFT.store(true, Ordering::Relaxed),
        written => written.context("cannot write to stdout")?,
    }
    Ok(())
}

/// Whether no one reads stdout any more.
pub fn reader_left() -> bool {
    READER_LEFT.load(Ordering::Relaxed)
}

pub fn line(text: impl Display) -> Result<()> {
    let mut text = text.to_string();
    if is_markdown() {
        // Each table brings blank lines of its own.
        text = text.trim_matches('\n').lines().dedup_by(|one, next| one.is_empty() && next.is_empty()).join("\n");
    }
    print(&format!("{text}\n"))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    // JSON lets DEL and the C1 controls stand raw, and terminals obey some of them.
    line(escape_controls(&serde_json::to_string(value)?, |control| format!("\\u{:04x}", u32::from(control))))
}

/// A line on stderr. There is nowhere to report that this failed.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// Whether someone is there to answer a question.
pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Anything but a yes is a no.
pub fn ask(question: &str) -> Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"))
}

/// Writes to stderr with no newline, dimmed on a terminal.
pub fn aside(text: &str) {
    if !text.is_empty() {
        let _ = write!(io::stderr(), "{}", console::style(printable(text)).for_stderr().dim());
    }
}

/// Shows what tare's crates log. A model's headers are read several times, so each warning is shown once.
pub fn show_library_warnings() {
    struct Warnings(Mutex<BTreeSet<String>>);

    impl log::Log for Warnings {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("tare")
        }

        fn log(&self, record: &log::Record) {
            let line = format!("warning: {}", record.args());
            if self.enabled(record.metadata())
                && self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(line.clone())
            {
                note(line);
            }
        }

        fn flush(&self) {}
    }

    static WARNINGS: Warnings = Warnings(Mutex::new(BTreeSet::new()));
    if log::set_logger(&WARNINGS).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
