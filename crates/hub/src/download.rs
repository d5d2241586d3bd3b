//! Downloads one file into the hub's standard cache: `blobs/<etag>`, linked from `snapshots/<commit>/<file>`.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use crate::checksum::Etag;
use crate::error::{Error, Result, printable};
use crate::http::{Ask, Client, Extent, TRIES, network, pause_after};

/// Told a file's name, the bytes that have arrived and the bytes that it has.
pub type Progress<'a> = dyn FnMut(&str, u64, u64) + 'a;

/// A first wrong checksum may be the fault of what an earlier run left.
const CHECKSUM_TRIES: u32 = 2;

/// `repository` is the repository's folder in the cache.
pub(super) fn into_cache(
    client: &Client,
    url: &str,
    repository: &Path,
    commit: &str,
    file: &str,
    progress: &mut Progress,
) -> Result<()> {
    let pointer = repository.join("snapshots").join(commit).join(file);
    if pointer.exists() {
        return Ok(());
    }
    // The hub names a blob by its content, so a file that two commits share is fetched once.
    let etag = Etag::of(&client.request(url, Ask::Head)?);
    let name = etag.as_ref().map_or_else(|| format!("{commit}--{}", file.replace('/', "--")), |etag| etag.text.clone());
    let blob = repository.join("blobs").join(&name);
    let locks = repository.with_file_name(".locks").join(repository.file_name().unwrap_or_default());
    let lock_path = locks.join(format!("{name}.lock"));
    for folder in [&blob, &pointer, &lock_path].into_iter().filter_map(|path| path.parent()) {
        fs::create_dir_all(folder).map_err(|cause| Error::io(folder.display(), cause))?;
    }
    let shown = printable(file);
    let lock = lock(&lock_path, &shown);
    if pointer.exists() {
        return Ok(());
    }
    let is_sound = |blob: File| etag.as_ref().is_none_or(|etag| matches!(etag.mismatch(&blob), Ok(None)));
    if !File::open(&blob).is_ok_and(is_sound) {
        // Without a lock, a download can share nothing with another, and so cannot be resumed.
        let own = if lock.is_some() { String::new() } else { format!(".{:08x}", rand::random::<u32>()) };
        let partial = blob.with_file_name(format!("{name}{own}.incomplete"));
        let fetched = fetch(client, url, etag.as_ref(), &partial, &mut |done, total| progress(&shown, done, total));
        if fetched.is_err() && lock.is_none() {
            let _ = fs::remove_file(&partial);
        }
        fetched?;
        fs::rename(&partial, &blob).map_err(|cause| Error::io(partial.display(), cause))?;
    }
    match link(&blob, &name, &pointer, file) {
        Err(cause) if !pointer.exists() => Err(Error::io(pointer.display(), cause)),
        _ => Ok(()),
    }
}

/// Links a commit's file to the blob that `earlier` links to, if the hub says that they are the same. Where `earlier` is
/// the file itself, as on Windows, it is summed, and gets a second name.
pub(super) fn link_if_same(
    client: &Client,
    url: &str,
    earlier: &Path,
    repository: &Path,
    commit: &str,
    file: &str,
) -> Option<()> {
    let pointer = Some(repository.join("snapshots").join(commit).join(file)).filter(|pointer| !pointer.exists())?;
    let etag = Etag::of(&client.request(url, Ask::Head).ok()?)?;
    let make_folder = || fs::create_dir_all(pointer.parent()?).ok();
    match earlier.read_link() {
        Ok(target) if target.ends_with(&etag.text) && !super::settings::is_set("HF_HUB_DISABLE_SYMLINKS") => {
            make_folder()?;
            link(&repository.join("blobs").join(&etag.text), &etag.text, &pointer, file).ok()
        }
        Err(_) if etag.vouches_for(&File::open(earlier).ok()?) => {
            make_folder()?;
            fs::hard_link(earlier, &pointer).ok()
        }
        _ => None,
    }
}

/// Takes the lock that `huggingface_hub` takes. `None` on a file system that has no locks.
fn lock(path: &Path, shown: &str) -> Option<same_file::Handle> {
    loop {
        let file = File::options().create(true).write(true).truncate(false).open(path).ok()?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                log::warn!("waiting for another process, which is downloading {shown}");
                file.lock().ok()?;
            }
            other => other.ok()?,
        }
        // Its last holder may have deleted the file, and a lock on that keeps no one out.
        let held = same_file::Handle::from_file(file).ok()?;
        if same_file::Handle::from_path(path).is_ok_and(|current| current == held) {
            return Some(held);
        }
    }
}

/// Leaves the whole file at `partial`, checked and on disk. Bytes that fail the check are deleted.
fn fetch(
    client: &Client,
    url: &str,
    etag: Option<&Etag>,
    partial: &Path,
    report: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let failed = |cause| Error::io(partial.display(), cause);
    let mut fault = String::new();
    for _ in 0..CHECKSUM_TRIES {
        let output = File::options().create(true).read(true).write(true).truncate(false).open(partial);
        let mut output = output.map_err(failed)?;
        transfer(client, url, &mut output, partial, report)?;
        match etag.map_or(Ok(None), |etag| etag.mismatch(&output)).map_err(failed)? {
            None => return output.sync_all().map_err(failed),
            Some(mismatch) => fault = mismatch,
        }
        drop(output);
        fs::remove_file(partial).map_err(failed)?;
    }
    Err(network(url, format!("the download is corrupt, and was not kept: {fault}")))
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
    let mut done = output.seek(SeekFrom::End(0)).map_err(failed)?;
    let (mut furthest, mut fruitless, mut resumable) = (done, 0, true);
    let mut buffer = vec![0; 1 << 18];
    loop {
        let ask = if resumable { Ask::Range { start: done, last: None } } else { Ask::Whole };
        let response = client.request(url, ask)?;
        let Extent { ranged, file_bytes } = Extent::of(url, &response, done)?;
        let has_body = response.status() != 416;
        if !ranged || file_bytes.is_some_and(|bytes| done > bytes) {
            output.set_len(0).and_then(|()| output.rewind()).map_err(failed)?;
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
        pause_after(fruitless);
    }
}

#[cfg(unix)]
fn link(blob: &Path, name: &str, pointer: &Path, file: &str) -> io::Result<()> {
    // A link whose blob was deleted is still in the way.
    if pointer.is_symlink() && !pointer.exists() {
        fs::remove_file(pointer)?;
    }
    if super::settings::is_set("HF_HUB_DISABLE_SYMLINKS") {
        return fs::rename(blob, pointer);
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
