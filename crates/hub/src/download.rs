//! Puts one file into the hub's standard cache: `blobs/<etag>`, linked from `snapshots/<commit>/<file>`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::cache::{Snapshot, is_same_file};
use crate::checksum::Expected;
use crate::error::{Error, Result, printable};
use crate::http::{Ask, Client};
use crate::record::{Facts, OWN_FOLDER, Record, write_whole};
use crate::settings::is_set;
use crate::shared_blobs::Payload;
use crate::{lock, transfer};

/// Told a file's name, the bytes that have arrived and the bytes that it has.
pub type Progress<'a> = dyn FnMut(&str, u64, u64) + 'a;

/// A file up to this size that differs from the hub's may be a config or a template that someone edited.
const EDITABLE_BYTES: u64 = 1 << 20;

/// What a file that is already in the cache has to pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Exists,
    /// It is read whole, and fetched again if it differs from the hub's.
    Checksum,
}

/// One file of one commit.
pub(crate) struct Download<'a> {
    pub client: &'a Client,
    pub url: String,
    /// The repository's folder in the cache.
    pub repository: PathBuf,
    pub commit: &'a str,
    pub file: &'a str,
}

impl Download<'_> {
    /// Where the snapshot has the file.
    pub fn pointer(&self) -> PathBuf {
        self.repository.join("snapshots").join(self.commit).join(self.file)
    }

    pub fn run(&self, check: Check, progress: &mut Progress) -> Result<()> {
        let pointer = self.pointer();
        let failed = |cause| Error::io(pointer.display(), cause);
        if check == Check::Exists && pointer.exists() {
            return Ok(());
        }
        let expected = self.expected()?;
        // The hub names a blob by its content, so a file that two commits share is fetched once.
        let name =
            expected.etag.clone().unwrap_or_else(|| format!("{}--{}", self.commit, self.file.replace('/', "--")));
        let shown = printable(self.file);
        let waiting = || log::warn!("waiting for another process, which is fetching {shown}");
        let lock = lock::take(&lock::path_for(&self.repository, &name), waiting);
        if pointer.exists() {
            if check == Check::Exists {
                return Ok(());
            }
            match expected.mismatch(&pointer).map_err(failed)? {
                None => return self.record_as_sound(),
                Some(mismatch) => self.condemn(&mismatch)?,
            }
        }

        let blobs = self.repository.join("blobs");
        let blob = blobs.join(&name);
        fs::create_dir_all(&blobs).map_err(|cause| Error::io(blobs.display(), cause))?;
        self.make_folder().map_err(failed)?;
        let is_new = !blob.exists();
        if is_new || is_same_file(&blob, &pointer) || !matches!(expected.mismatch(&blob), Ok(None)) {
            // Without a lock, a download can share nothing with another, and so cannot be resumed.
            let own = if lock.is_some() { String::new() } else { format!(".{:08x}", rand::random::<u32>()) };
            let partial_name = format!("{name}{own}.incomplete");
            let partial = blobs.join(&partial_name);
            self.record(|facts| facts.partial = Some(partial_name));
            let mut report = |done, total| progress(&shown, done, total);
            let fetched = transfer::fetch(self.client, &self.url, &expected, &partial, &mut report);
            if fetched.is_err() && lock.is_none() {
                let _ = fs::remove_file(&partial);
            }
            fetched?;
            install(&partial, &blob).map_err(|cause| Error::io(blob.display(), cause))?;
        }
        match self.point_to(&name, is_new) {
            // Where there are no locks, another process may have been quicker.
            Err(cause) if lock.is_some() || !pointer.exists() => Err(failed(cause)),
            _ => self.record_as_sound(),
        }
    }

    /// Gives this commit the copy that an earlier one has, if the hub says that they are the same. Where that copy is no
    /// link, as on Windows, it is summed, and gets a second name.
    pub fn take_from(&self, earlier: &Snapshot) -> Option<()> {
        let pointer = self.pointer();
        if pointer.exists() {
            return None;
        }
        let expected = self.expected().ok()?;
        let etag = expected.etag.as_ref()?;
        let copy = earlier.folder.join(self.file);
        match copy.read_link() {
            Ok(target) if target.ends_with(etag) => {
                self.make_folder().ok()?;
                self.point_to(etag, false).ok()?;
                self.record(|facts| *facts = earlier.facts(self.file));
                Some(())
            }
            Err(_) if expected.vouches_for(&copy) => {
                self.make_folder().ok()?;
                fs::hard_link(copy, pointer).ok()?;
                self.record_as_sound().ok()
            }
            _ => None,
        }
    }

    fn expected(&self) -> Result<Expected> {
        Ok(Expected::of(&self.client.request(&self.url, Ask::Head)?))
    }

    fn make_folder(&self) -> io::Result<()> {
        self.pointer().parent().map_or(Ok(()), fs::create_dir_all)
    }

    /// Keeps a damaged file from being loaded. It stays until a sound copy has arrived.
    fn condemn(&self, mismatch: &str) -> Result<()> {
        self.record(|facts| facts.is_damaged = true);
        log::warn!("the cached {} is damaged, so it is fetched again: {mismatch}", printable(self.file));
        let pointer = self.pointer();
        if pointer.metadata().is_ok_and(|it| it.len() <= EDITABLE_BYTES) {
            let copy = self.repository.join(OWN_FOLDER).join("replaced").join(self.file);
            let copied = fs::read(&pointer).and_then(|content| write_whole(&copy, &content));
            copied.map_err(|cause| Error::io(copy.display(), cause))?;
            log::warn!("in case it was edited, what it held is kept at {}", printable(&copy.display().to_string()));
        }
        Ok(())
    }

    fn record_as_sound(&self) -> Result<()> {
        let pointer = self.pointer();
        let bytes = pointer.metadata().map_err(|cause| Error::io(pointer.display(), cause))?.len();
        self.record(|facts| *facts = Facts::sound(bytes));
        Ok(())
    }

    fn record(&self, change: impl FnOnce(&mut Facts)) {
        Record::update(&self.repository, self.commit, |record| {
            change(record.files.entry(self.file.into()).or_default())
        });
    }

    /// Makes the snapshot's file be the blob called `name`. Without symbolic links, a new blob moves there. An older one
    /// stays, since other snapshots may link to it.
    fn point_to(&self, name: &str, is_new: bool) -> io::Result<()> {
        let pointer = self.pointer();
        let blob = self.repository.join("blobs").join(name);
        if is_same_file(&pointer, &blob) {
            return Ok(());
        }
        // A damaged copy is in the way, and so is a link whose blob was deleted.
        if pointer.symlink_metadata().is_ok() {
            fs::remove_file(&pointer)?;
        }
        let up = "../".repeat(2 + self.file.matches('/').count());
        if !is_set("HF_HUB_DISABLE_SYMLINKS") {
            match symlink(&format!("{up}blobs/{name}"), &pointer) {
                Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {}
                _ => return Ok(()),
            }
        }
        if is_new {
            return fs::rename(&blob, &pointer);
        }
        let content = blob.canonicalize()?;
        fs::hard_link(&content, &pointer).or_else(|_| fs::copy(&content, &pointer).map(drop))
    }
}

/// Gives a checked file the blob's place, or that of the shared payload which the blob links to.
fn install(checked: &Path, blob: &Path) -> io::Result<()> {
    match Payload::of(blob) {
        Some(payload) if payload.replace_with(checked).is_ok() => Ok(()),
        _ => fs::rename(checked, blob),
    }
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
