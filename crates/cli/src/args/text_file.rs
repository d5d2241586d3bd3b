//! A text file or a pipe, read only as far as it is needed.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tare_formats::decode_text;
use tare_formats::limits::TEXT_BYTES;

pub struct TextFile {
    pub name: String,
    reader: Box<dyn Read>,
    bytes: Vec<u8>,
    has_ended: bool,
}

impl TextFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self::new(path.display().to_string(), Box::new(file)))
    }

    pub fn stdin() -> Self {
        Self::new("stdin".into(), Box::new(io::stdin()))
    }

    fn new(name: String, reader: Box<dyn Read>) -> Self {
        Self { name, reader, bytes: Vec::new(), has_ended: false }
    }

    /// Whether the last call reached the end.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The text in the first `bytes`, without a byte order mark.
    pub fn start(&mut self, bytes: usize) -> Result<String> {
        let wanted = (bytes as u64).min(TEXT_BYTES + 1).saturating_sub(self.bytes.len() as u64);
        if !self.has_ended {
            let read = (&mut self.reader).take(wanted).read_to_end(&mut self.bytes);
            self.has_ended = (read.with_context(|| format!("cannot read {}", self.name))? as u64) < wanted;
        }
        ensure!(self.bytes.len() as u64 <= TEXT_BYTES, "{}: larger than the limit of {TEXT_BYTES} bytes", self.name);
        // The cut may fall inside a character.
        let cut = str::from_utf8(&self.bytes).err().filter(|cause| !self.has_ended && cause.error_len().is_none());
        Ok(decode_text(self.bytes[..cut.map_or(self.bytes.len(), |cut| cut.valid_up_to())].into(), &self.name)?)
    }

    /// The same as its author meant it: without the CR or CRLF line ends and the last newline that saving adds.
    pub fn prose(&mut self, bytes: usize) -> Result<String> {
        let mut text = self.start(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
        // Russian or Greek in UTF-16 has a NUL only at each space.
        ensure!(
            !text.contains('\0'),
            "{}: the text has NUL bytes, so it is probably UTF-16; save it as UTF-8",
            self.name
        );
        text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
        Ok(text)
    }
}
