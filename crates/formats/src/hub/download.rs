//! Downloads one file into the hub's standard cache: `blobs/<etag>`, linked from `snapshots/<commit>/<file>`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::error::{Error, Result, printable};
use crate::http::{Ask, Client, Extent, TRIES, header, network};
use crate::source::Progress;

pub(super) fn into_cache(
    client: &Client,
    url: &str,
    snapshot: &Path,
    file: &str,
    progress: &mut Progress,
) -> Result<()> {
    let pointer = snapshot.join(file);
    if pointer.exists() {
        return Ok(());
    }
    // `snapshot` ends in `snapshots/<commit>`.
    let blobs = snapshot.ancestors().nth(2).unwrap_or(snapshot).join("blobs");
    for folder in [&blobs, pointer.parent().unwrap_or(snapshot)] {
        fs::create_dir_all(folder).map_err(|cause| Error::io(folder.display(), cause))?;
    }
    let name = blob_name(client, url, snapshot, file)?;
    let (blob, partial) = (blobs.join(&name), blobs.join(format!("{name}.incomplete")));
    if !blob.exists() {
        let failed = |cause| Error::io(partial.display(), cause);
        let mut output = File::options().create(true).append(true).open(&partial).map_err(failed)?;
        // Waits for another process that is fetching the same file. Some network file systems have no locks.
        let _ = output.lock();
        if !blob.exists() {
            let shown = printable(file);
            transfer(client, url, &mut output, &partial, &mut |done, total| progress(&shown, done, total))?;
            output.sync_all().and_then(|()| fs::rename(&partial, &blob)).map_err(failed)?;
        }
    }
    match link(&blob, &name, &pointer, file) {
        Err(cause) if !pointer.exists() => Err(Error::io(pointer.display(), cause)),
        _ => Ok(()),
    }
}

/// The hub names a blob by its content, so a file that two commits share is fetched once.
fn blob_name(client: &Client, url: &str, snapshot: &Path, file: &str) -> Result<String> {
    let response = client.request(url, Ask::Head)?;
    let own = header(&response, "ETag").filter(|_| response.status().is_success());
    let etag = header(&response, "X-Linked-ETag").or(own).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
    let is_hash = |etag: &&str| (32..=128).contains(&etag.len()) && etag.chars().all(|c| c.is_ascii_hexdigit());
    let commit = snapshot.file_name().unwrap_or_default().display();
    Ok(etag.filter(is_hash).map_or_else(|| format!("{commit}--{}", file.replace('/', "--")), String::from))
}

/// Appends what `output` lacks, picking up after each cut for as long as the tries bring new bytes.
fn transfer(
    client: &Client,
    url: &str,
    output: &mut File,
    path: &Path,
    report: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let failed = |cause| Error::io(path.display(), cause);
    let mut done = output.metadata().map_err(failed)?.len();
    let (mut furthest, mut fruitless, mut resumable) = (done, 0, true);
    let mut buffer = vec![0; 1 << 18];
    loop {
        let ask = if resumable { Ask::Range { start: done, last: None } } else { Ask::Whole { patient: true } };
        let response = client.request(url, ask)?;
        let Extent { ranged, file_bytes } = Extent::of(url, &response, done)?;
        let has_body = response.status() != 416;
        if !ranged || file_bytes.is_some_and(|bytes| done > bytes) {
            output.set_len(0).map_err(failed)?;
            (done, resumable) = (0, ranged);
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
        if file_bytes.map_or(cut.is_none(), |bytes| done == bytes) {
            return Ok(());
        }
        fruitless = if done > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(done);
        if fruitless == TRIES {
            let cause = cut.map_or("the wrong number of bytes came".into(), |cause| cause.to_string());
            return Err(network(url, format!("the download was cut at byte {done} ({cause}); run again to resume")));
        }
    }
}

#[cfg(unix)]
fn link(blob: &Path, name: &str, pointer: &Path, file: &str) -> io::Result<()> {
    // A link whose blob was deleted is still in the way.
    if pointer.is_symlink() && !pointer.exists() {
        fs::remove_file(pointer)?;
    }
    let up = "../".repeat(2 + file.matches('/').count());
    std::os::unix::fs::symlink(format!("{up}blobs/{name}"), pointer).or_else(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => Ok(()),
        _ => fs::rename(blob, pointer),
    })
}

#[cfg(not(unix))]
fn link(blob: &Path, _name: &str, pointer: &Path, _file: &str) -> io::Result<()> {
    fs::rename(blob, pointer)
}
