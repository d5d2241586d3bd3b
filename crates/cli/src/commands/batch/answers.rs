//! A batch's output. It is only ever added to, a whole line at a time, and is itself the record of what is done.

use std::collections::{HashMap, HashSet};
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tare_server::Outcome;

use super::lines::{BYTE_ORDER_MARK, Fingerprint, Line};

/// The digit is the version of the way in which the rest is made.
const ID_PREFIX: &str = "batch_req_1_";

pub struct Answers {
    path: PathBuf,
    file: File,
    /// Each line that has been answered, and whether with an error.
    done: HashMap<Fingerprint, bool>,
    /// The `custom_id` of each line that has been answered well.
    answered: HashSet<String>,
}

#[derive(Deserialize)]
struct Written {
    id: String,
    custom_id: Value,
    error: Option<Value>,
}

impl Answers {
    /// Reads what earlier runs wrote, and drops a last line that a kill left unfinished.
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        ensure!(
            !path.exists() || path.is_file(),
            "{shown} is not a file, and --out is read again to go on after a stop"
        );
        let file = OpenOptions::new().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {shown}"))?;
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!("another `tare batch` is writing {shown}");
        }
        let mut answers =
            Self { path: path.into(), file: file.try_clone()?, done: HashMap::new(), answered: HashSet::new() };
        let mut reader = BufReader::new(&file);
        let mut text = Vec::new();
        let mut whole_bytes = 0;
        for number in 1.. {
            text.clear();
            reader.read_until(b'\n', &mut text).with_context(|| format!("cannot read {shown}"))?;
            let is_ours = answers.take_in(&text);
            if is_ours && !text.ends_with(b"\n") {
                (&file).write_all(b"\n")?;
                break;
            } else if !text.ends_with(b"\n") && is_start_of_answer(&text) {
                // Windows does not let a handle that only appends cut its file.
                OpenOptions::new().write(true).open(path)?.set_len(whole_bytes)?;
                break;
            }
            ensure!(
                is_ours || text.trim_ascii().is_empty(),
                "line {number} of {shown} is not one that `tare batch` wrote; give another --out"
            );
            whole_bytes += text.len() as u64;
        }
        Ok(answers)
    }

    /// Returns whether the line is an answer.
    fn take_in(&mut self, text: &[u8]) -> bool {
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let Ok(Written { id, custom_id, error }) = serde_json::from_slice(text) else { return false };
        let Some(Ok(id)) = id.strip_prefix(ID_PREFIX).map(|hex| Fingerprint::from_str_radix(hex, 16)) else {
            return false;
        };
        self.done.insert(id, error.is_some());
        if error.is_none() {
            self.answered.insert(custom_id.to_string());
        }
        true
    }

    /// The `lines` that have no answer. It refuses a file in which one of them has the answer to something else.
    pub fn pending<'a>(&self, lines: &'a [Line]) -> Result<Vec<&'a Line>> {
        let pending = Vec::from_iter(lines.iter().filter(|line| !self.done.contains_key(&line.id)));
        let is_taken = |line: &&&Line| line.fault.is_none() && self.answered.contains(&line.custom_id.to_string());
        if let Some(line) = pending.iter().find(is_taken) {
            bail!(
                "{} has an answer for {}, but from another model or to another request; give another --out",
                self.path.display(),
                line.custom_id
            );
        }
        Ok(pending)
    }

    /// How many of `lines` have an error for an answer.
    pub fn failures(&self, lines: &[Line]) -> usize {
        lines.iter().filter(|line| self.done.get(&line.id) == Some(&true)).count()
    }

    /// For a line that was not sent.
    pub fn write_fault(&mut self, line: &Line, fault: &str) -> io::Result<()> {
        self.write(line, b"null", Some(("invalid_line", fault)))
    }

    pub fn write_outcome(&mut self, line: &Line, outcome: &Outcome) -> io::Result<()> {
        let head = format!(r#"{{"status_code":{},"request_id":"req_{:032x}","body":"#, outcome.status, line.id);
        let response = [head.as_bytes(), &outcome.body, b"}"].concat();
        self.write(line, &response, outcome.error.as_ref().map(|(code, message)| (*code, message.as_str())))
    }

    fn write(&mut self, line: &Line, response: &[u8], error: Option<(&str, &str)>) -> io::Result<()> {
        let error = error.map(|(code, message)| json!({"code": code, "message": message, "line": line.number}));
        let head = format!(r#"{{"id":"{ID_PREFIX}{:032x}","custom_id":{},"response":"#, line.id, line.custom_id);
        let tail = format!(",\"error\":{}}}\n", json!(error));
        let written = self.file.write_all(&[head.as_bytes(), response, tail.as_bytes()].concat());
        written
            .map_err(|cause| io::Error::new(cause.kind(), format!("cannot write {}: {cause}", self.path.display())))?;
        self.done.insert(line.id, error.is_some());
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// A loss of power may leave zeros where the end of a file was to be.
fn is_start_of_answer(text: &[u8]) -> bool {
    let start = format!(r#"{{"id":"{ID_PREFIX}"#);
    let written = &text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    written.iter().zip(start.as_bytes()).all(|(found, expected)| found == expected)
}
