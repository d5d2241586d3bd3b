//! Takes the data of images and files out of a body that is too large with it.
//!
//! An agent sends each screenshot again with every later request, even to a model that reads only text.

use crate::buffers::{Buffer, Full};

/// The keys under which the APIs give such data, in base64.
const KEYS: [&[u8]; 8] = [b"data", b"url", b"image_url", b"file_data", b"images", b"image", b"blob", b"result"];
const LONGEST_KEY_BYTES: usize = 16;
/// A string that is base64 for this long is taken to be data.
const DATA_BYTES: usize = 1024;
/// Room for a URL's `data:TYPE;base64,`.
const PREFACE_BYTES: usize = 128;
const NOTE: &[u8] = b"[Data that was too large to show]";

/// Follows JSON as it arrives, only as far as to know its strings and their keys.
#[derive(Default)]
pub struct MediaFilter {
    is_in_string: bool,
    is_escaped: bool,
    /// The start of the latest string.
    string: Vec<u8>,
    /// The latest key is one of [`KEYS`].
    is_under_key: bool,
    is_dropping: bool,
}

impl MediaFilter {
    /// Adds `chunk` to `kept`, with a note in the place of any data.
    pub fn push(&mut self, chunk: &[u8], kept: &mut Buffer) -> Result<(), Full> {
        for &byte in chunk {
            let is_quote = byte == b'"' && !self.is_escaped;
            self.is_escaped = self.is_in_string && byte == b'\\' && !self.is_escaped;
            if is_quote {
                self.is_in_string = !self.is_in_string;
                self.is_dropping = false;
                if self.is_in_string {
                    self.string.clear();
                }
            } else if self.is_dropping {
                continue;
            } else if !self.is_in_string && byte == b':' {
                self.is_under_key = KEYS.contains(&self.string.as_slice());
            } else if self.is_in_string && self.string.len() < self.wanted_bytes() {
                self.string.push(byte);
                if self.string.len() == DATA_BYTES && is_data(&self.string) {
                    kept.bytes.truncate(kept.bytes.len() + 1 - DATA_BYTES);
                    kept.extend(NOTE)?;
                    self.is_dropping = true;
                    continue;
                }
            }
            kept.extend(&[byte])?;
        }
        Ok(())
    }

    fn wanted_bytes(&self) -> usize {
        if self.is_under_key { DATA_BYTES } else { LONGEST_KEY_BYTES }
    }
}

/// Some encoders escape the slashes, or break the lines.
fn is_data(start: &[u8]) -> bool {
    let encoded = if start.starts_with(b"data:") { &start[PREFACE_BYTES..] } else { start };
    encoded.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_\\".contains(byte))
}
