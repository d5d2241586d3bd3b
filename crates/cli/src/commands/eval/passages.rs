//! From `--text` to passages of tokens, decoding no more of the file than they need.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ring::digest;
use serde::Serialize;
use tare_formats::limits::TEXT_BYTES;
use tare_text::Tokenizer;

use crate::args::text_file::TextFile;

/// Far more than a token of any real text spans, on average.
pub(super) const TOKEN_BYTES: u64 = 32;
/// Text is encoded this much at a time, since the tokenizer's records of it are a hundred times its size.
const PIECE_BYTES: usize = 16 << 10;

/// What a report says of the text.
#[derive(Clone, Serialize)]
pub(super) struct Named {
    pub text: String,
    /// Of the whole file. A pipe cannot be read again, so it has none.
    pub text_sha256: Option<String>,
}

impl Named {
    pub fn of(path: &Path) -> Result<Self> {
        let text_sha256 =
            path.is_file().then(|| sha256(path)).transpose().with_context(|| path.display().to_string())?;
        Ok(Self { text: path.file_name().unwrap_or_default().display().to_string(), text_sha256 })
    }
}

fn sha256(path: &Path) -> std::io::Result<String> {
    let (mut file, mut hash) = (BufReader::new(File::open(path)?), digest::Context::new(&digest::SHA256));
    while let bytes @ [_, ..] = file.fill_buf()? {
        hash.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The start of a file, enough for `tokens`.
pub(super) fn read(path: &Path, tokens: usize) -> Result<String> {
    let bytes = (tokens as u64).saturating_mul(TOKEN_BYTES).clamp(4096, TEXT_BYTES);
    let text = TextFile::open(path)?.prose(bytes as usize)?;
    ensure!(!text.is_empty(), "{}: the text is empty", path.display());
    Ok(text)
}

/// At most `count` passages, each of `length` tokens to feed and one more to predict. Only a text that is shorter than
/// one passage gives a short one.
pub(super) fn split(tokenizer: &Tokenizer, mut text: &str, length: usize, count: usize) -> Result<Vec<Vec<u32>>> {
    let start = tokenizer.raw_prompt("")?.tokens;
    let stride = length.saturating_sub(start.len()).max(1);
    let mut tokens = Vec::new();
    while !text.is_empty() && tokens.len() <= stride.saturating_mul(count) {
        let (piece, rest) = text.split_at(piece_end(text));
        tokens.extend(tokenizer.encode_plain(piece)?);
        text = rest;
    }
    ensure!(tokens.len() >= 2, "the text has too few tokens to score; it takes at least 2");
    let passages = tokens.windows(tokens.len().min(stride + 1)).step_by(stride).take(count);
    Ok(passages.map(|passage| [&start, passage].concat()).collect())
}

/// Every splitting rule starts a new token at a space that follows a word, so a cut there changes nothing.
fn piece_end(text: &str) -> usize {
    if text.len() <= PIECE_BYTES {
        return text.len();
    }
    let piece = &text[..text.floor_char_boundary(PIECE_BYTES)];
    let mut spaces = piece.rmatch_indices(' ').map(|(at, _)| at);
    spaces.find(|&at| piece[..at].ends_with(|last: char| !last.is_whitespace())).unwrap_or(piece.len())
}
