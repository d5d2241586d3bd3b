//! The one way that text files are read.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use tare_hub::{Error, Result};

use crate::limits;

/// Reads a UTF-8 file, without its byte order mark.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let name = path.as_ref().display();
    let file = File::open(&path).map_err(|cause| Error::io(&name, cause))?;
    decode_text(read_limited(file, &name, limits::TEXT_BYTES)?, name)
}

/// The same for bytes from elsewhere, such as a pipe; `name` is for the error.
pub fn decode_text(bytes: Vec<u8>, name: impl Display) -> Result<String> {
    // Latin letters in UTF-16 are valid UTF-8, with a NUL beside each.
    if bytes.iter().filter(|&&byte| byte == 0).count() > 1 + bytes.len() / 4 {
        return Err(Error::invalid(name, "the text is full of NUL bytes, so it is probably UTF-16; save it as UTF-8"));
    }
    let mut text = String::from_utf8(bytes).map_err(|cause| {
        let valid = &cause.as_bytes()[..cause.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        Error::invalid(name, format!("line {line} is not UTF-8 text; save the file as UTF-8"))
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn read_limited(reader: impl Read, file: impl Display, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(most + 1).read_to_end(&mut bytes).map_err(|cause| Error::io(&file, cause))?;
    if bytes.len() as u64 > most {
        return Err(Error::invalid(file, format!("larger than the limit of {most} bytes")));
    }
    Ok(bytes)
}
