//! A remote file, read by ranges.

use std::io::{self, Cursor, Read};

use super::client::{Ask, Client};
use super::response::{Response, header, network};
use crate::error::Result;

/// Ranges start small, since most safetensors headers are, and grow for a GGUF's megabytes of vocabulary.
const FIRST_RANGE_BYTES: u64 = 64 << 10;
const LARGEST_RANGE_BYTES: u64 = 1 << 20;
/// Transfers in a row that may break off with nothing new.
pub(crate) const TRIES: u32 = 3;

/// What an answer holds of a file.
pub(crate) struct Extent {
    /// False where the server ignored the range, and is sending the whole file.
    pub ranged: bool,
    pub file_bytes: Option<u64>,
}

impl Extent {
    /// Of the answer to a range that began at `start`.
    pub fn of(url: &str, response: &Response, start: u64) -> Result<Self> {
        let range = header(response, "Content-Range").and_then(|range| range.strip_prefix("bytes ")?.split_once('/'));
        let file_bytes = range.and_then(|(_, total)| total.parse().ok());
        match response.status().as_u16() {
            200 => Ok(Self { ranged: false, file_bytes: response.body().content_length() }),
            206 if range.is_some_and(|(span, _)| span.starts_with(&format!("{start}-"))) => {
                Ok(Self { ranged: true, file_bytes })
            }
            416 => Ok(Self { ranged: true, file_bytes: file_bytes.or(Some(start)) }),
            status => Err(network(url, format!("the server's answer ({status}) is not the range that was asked for"))),
        }
    }
}

/// Reads a remote file from its start, fetching little more than is read.
pub struct RemoteFile {
    client: Client,
    url: String,
    pub bytes: Option<u64>,
    /// Bytes received so far; the last of them wait in `piece`.
    received: u64,
    piece: Cursor<Vec<u8>>,
    /// The whole file, from a server that ignores ranges. Dropping it hangs up.
    whole: Option<Box<dyn Read>>,
}

impl RemoteFile {
    pub fn open(client: &Client, url: &str) -> Result<Self> {
        let client = client.clone();
        let piece = Cursor::default();
        let mut file = Self { client, url: url.into(), bytes: None, received: 0, piece, whole: None };
        file.next_piece()?;
        Ok(file)
    }

    fn next_piece(&mut self) -> Result<()> {
        let mut piece = Vec::new();
        let mut outcome = Ok(());
        for tried in 0..TRIES {
            super::retry::pause_after(tried);
            outcome = self.receive(&mut piece)?;
            if self.whole.is_none() && !piece.is_empty() {
                // The next range starts where this one was cut.
                outcome = Ok(());
            }
            if outcome.is_ok() {
                break;
            }
            self.whole = None;
        }
        self.piece = Cursor::new(piece);
        outcome
            .map_err(|cause| network(&self.url, format!("the connection was cut at byte {}: {cause}", self.received)))
    }

    /// The inner error is a transfer that broke off, and may be tried again.
    fn receive(&mut self, piece: &mut Vec<u8>) -> Result<io::Result<()>> {
        if self.bytes.is_some_and(|bytes| self.received >= bytes) {
            return Ok(Ok(()));
        }
        let start = self.received;
        let before = piece.len();
        let outcome = match &mut self.whole {
            Some(body) => body.take(FIRST_RANGE_BYTES).read_to_end(piece),
            None => {
                let length = (3 * start).clamp(FIRST_RANGE_BYTES, LARGEST_RANGE_BYTES);
                let last = (start + length).min(self.bytes.unwrap_or(u64::MAX)) - 1;
                let response = self.client.request(&self.url, Ask::Range { start, last })?;
                let extent = Extent::of(&self.url, &response, start)?;
                if start > 0 && self.bytes.is_some_and(|known| extent.file_bytes != Some(known)) {
                    return Err(network(&self.url, "the file changed while it was being read"));
                }
                self.bytes = extent.file_bytes;
                if response.status() == 416 {
                    return Ok(Ok(()));
                }
                let mut body = response.into_body().into_reader();
                // A server that ignores ranges sends again what has already been read.
                let repeated = if extent.ranged { 0 } else { start };
                let outcome = io::copy(&mut (&mut body).take(repeated), &mut io::sink())
                    .and_then(|_| (&mut body).take(length).read_to_end(piece));
                if extent.ranged {
                    // Seeing the body's end frees the connection for the next range.
                    let _ = body.read(&mut [0]);
                } else {
                    self.whole = Some(Box::new(body));
                }
                outcome
            }
        };
        self.client.count(piece.len() - before);
        self.received += (piece.len() - before) as u64;
        Ok(outcome.map(drop))
    }
}

impl Read for RemoteFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.next_piece().map_err(io::Error::other)?;
        }
        self.piece.read(buffer)
    }
}
