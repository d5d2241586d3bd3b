//! Everything that reaches stdout or stderr. A model's files and its replies are not trusted with the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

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

/// Writes to stdout at once, with no newline.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(printable(text).as_bytes()).and_then(|()| stdout.flush()).context("cannot write to stdout")
}

pub fn line(text: impl Display) -> Result<()> {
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

/// Writes to stderr with no newline, dimmed on a terminal.
pub fn aside(text: &str) {
    if !text.is_empty() {
        let _ = write!(io::stderr(), "{}", console::style(printable(text)).for_stderr().dim());
    }
}
