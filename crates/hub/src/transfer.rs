//! Brings a file's bytes from a URL to disk, through cuts, and checks them.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use crate::checksum::Expected;
use crate::error::{Error, Result};
use crate::http::{Ask, Client, Extent, TRIES, network, pause_after};

/// A first wrong checksum may be the fault of what an earlier run left.
const CHECKSUM_TRIES: u32 = 2;
/// The most that one request asks for. The hub's file store refuses a request for hundreds of gigabytes, and each request
/// counts against the hub's rate limit.
const RANGE_BYTES: u64 = 1 << 30;

/// Told the bytes that have arrived, and the bytes that the file has.
type Report<'a> = dyn FnMut(u64, u64) + 'a;

/// Leaves the whole file at `partial`, checked and on disk. Bytes that fail the check are deleted.
pub(crate) fn fetch(
    client: &Client,
    url: &str,
    expected: &Expected,
    partial: &Path,
    report: &mut Report,
) -> Result<()> {
    let failed = |cause| Error::io(partial.display(), cause);
    let mut fault = String::new();
    for _ in 0..CHECKSUM_TRIES {
        let mut output = File::options().create(true).write(true).truncate(false).open(partial).map_err(failed)?;
        complete(client, url, &mut output, partial, report)?;
        match expected.mismatch(partial).map_err(failed)? {
            None => return output.sync_all().map_err(failed),
            Some(mismatch) => fault = mismatch,
        }
        drop(output);
        fs::remove_file(partial).map_err(failed)?;
    }
    Err(network(url, format!("the download is corrupt, and was not kept: {fault}")))
}

/// Appends what `output` lacks, range by range, picking up after each cut for as long as the tries bring new bytes.
fn complete(client: &Client, url: &str, output: &mut File, path: &Path, report: &mut Report) -> Result<()> {
    let failed = |cause| Error::io(path.display(), cause);
    let mut done = output.seek(SeekFrom::End(0)).map_err(failed)?;
    let mut furthest = 0;
    let mut fruitless = 0;
    let mut resumable = true;
    let mut buffer = vec![0; 1 << 18];
    loop {
        let ask = if resumable { Ask::Range { start: done, last: done + RANGE_BYTES - 1 } } else { Ask::Whole };
        let response = client.request(url, ask)?;
        let Extent { ranged, file_bytes } = Extent::of(url, &response, done)?;
        let has_body = response.status() != 416;
        if !ranged || file_bytes.is_some_and(|bytes| done > bytes) {
            output.set_len(0).and_then(|()| output.rewind()).map_err(failed)?;
            done = 0;
            resumable = ranged;
        }
        let mut body = response.into_body().into_reader().take(if has_body { u64::MAX } else { 0 });
        let cut = loop {
            report(done, file_bytes.unwrap_or(0));
            match body.read(&mut buffer) {
                Ok(0) => break None,
                Ok(bytes) => {
                    output.write_all(&buffer[..bytes]).map_err(failed)?;
                    done += bytes as u64;
                }
                Err(cause) => break Some(cause),
            }
        };
        let is_whole = match file_bytes {
            Some(bytes) => done == bytes,
            // Ranges of a file of unknown size go on until one lies past its end.
            None => !ranged && cut.is_none(),
        };
        if is_whole {
            return Ok(());
        }
        fruitless = if done > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(done);
        if fruitless == TRIES {
            let cause = cut.map_or("the wrong number of bytes came".into(), |cause| cause.to_string());
            return Err(network(url, format!("the download was cut at byte {done} ({cause}); run again to resume")));
        }
        pause_after(fruitless);
    }
}
