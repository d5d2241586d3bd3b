//! The lines of a batch's input, and the name of each in its output.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ring::digest::{self, SHA256};
use serde::Deserialize;
use serde_json::Value;

/// Far over the server's usual limit on a body.
const LINE_BYTES: u64 = 64 << 20;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const LINE_RECORD_BYTES: u64 = 512;

/// Half of a SHA-256.
pub type Fingerprint = u128;

pub fn fingerprint(parts: &[&[u8]]) -> Fingerprint {
    let mut hash = digest::Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    Fingerprint::from_be_bytes(*hash.finish().as_ref().first_chunk().expect("it has 32 bytes"))
}

pub struct Line {
    /// Counted from 1.
    pub number: usize,
    start: u64,
    bytes: usize,
    /// Of the model and the line's text, so that a line keeps it when others are added or removed.
    pub id: Fingerprint,
    /// Null where it has none.
    pub custom_id: Value,
    /// Why it is not worth sending.
    pub fault: Option<String>,
}

pub struct Input {
    file: File,
    pub lines: Vec<Line>,
}

impl Input {
    /// Reads the whole file once, and keeps only where each line is.
    pub fn index(path: &Path, model: &str) -> Result<Self> {
        let shown = path.display();
        let metadata = path.metadata().with_context(|| format!("cannot read {shown}"))?;
        ensure!(metadata.is_file(), "{shown} is not a file; a batch's input is read twice, so it cannot be a pipe");
        let file = File::open(path).with_context(|| format!("cannot read {shown}"))?;
        let mut reader = BufReader::new(&file);
        let mut lines = Vec::new();
        let mut repeats: HashMap<Fingerprint, u64> = HashMap::new();
        let mut custom_ids = HashSet::new();
        let mut text = Vec::new();
        let mut start = 0;
        for number in 1.. {
            text.clear();
            let mut read = (&mut reader).take(LINE_BYTES).read_until(b'\n', &mut text)? as u64;
            if read == 0 {
                break;
            }
            let is_cut = read == LINE_BYTES && !text.ends_with(b"\n");
            if is_cut {
                read += reader.skip_until(b'\n')? as u64;
            }
            ensure!(
                number > 1 || !text.iter().take(4).any(|&byte| byte == 0),
                "{shown} is probably UTF-16; save it as UTF-8"
            );
            let bare = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text).trim_ascii();
            if !bare.is_empty() {
                let content = fingerprint(&[model.as_bytes(), bare]);
                let repeat = repeats.entry(content).and_modify(|count| *count += 1).or_insert(0);
                let id = fingerprint(&[&content.to_le_bytes(), &repeat.to_le_bytes()]);
                let (custom_id, mut fault) = if is_cut { (Value::Null, Some(too_long())) } else { custom_id_of(bare) };
                if fault.is_none() && !custom_ids.insert(custom_id.to_string()) {
                    fault = Some("an earlier line has the same `custom_id`".into());
                }
                lines.push(Line { number, start, bytes: text.len(), id, custom_id, fault });
            }
            start += read;
        }
        Ok(Self { file, lines })
    }

    /// An estimate of what the index takes, with the lines that are on their way to `places` requests and the
    /// copies of the one that is being parsed.
    pub fn held_bytes(&self, places: u64) -> u64 {
        let sent = self.lines.iter().filter(|line| line.fault.is_none());
        let longest = sent.map(|line| line.bytes as u64).max().unwrap_or(0);
        LINE_RECORD_BYTES * self.lines.len() as u64 + longest * (2 + places.min(self.lines.len() as u64))
    }

    pub fn text_of(&self, line: &Line) -> io::Result<Vec<u8>> {
        let mut file = &self.file;
        let mut text = vec![0; line.bytes];
        file.seek(SeekFrom::Start(line.start))?;
        file.read_exact(&mut text)?;
        Ok(text)
    }
}

fn too_long() -> String {
    format!("the line is over the limit of {LINE_BYTES} bytes")
}

/// With what is wrong, if there is none.
fn custom_id_of(line: &[u8]) -> (Value, Option<String>) {
    #[derive(Deserialize)]
    struct Envelope {
        #[serde(default)]
        custom_id: Value,
    }
    match serde_json::from_slice::<Envelope>(line) {
        // A struct can be read from a list too.
        Ok(_) if !line.starts_with(b"{") => (Value::Null, Some("the line is not a JSON object".into())),
        Ok(Envelope { custom_id }) if custom_id.is_string() || custom_id.is_number() => (custom_id, None),
        Ok(_) => (Value::Null, Some("`custom_id` is required, as a string".into())),
        Err(cause) => (Value::Null, Some(format!("the line is not a JSON object, at column {}", cause.column()))),
    }
}
