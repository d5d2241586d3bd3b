//! A folder of checked files, within a limit of bytes. The oldest go first.
//!
//! A file is a header, its payload, and the CRC-32 of both, little-endian. The header is the magic, the version, the file's
//! key, a note of 32 bytes, and the payload's length in 8. A file gets its name only when it is whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use candle_core::Result;

use super::quota::{self, ENDING, Quota, UNFINISHED};
use crate::part::Part;

const MAGIC: &[u8; 8] = b"tare-kv\0";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 8 + 4 + 32 + 32 + 8;
const CHECKSUM_BYTES: usize = 4;
const BUFFER_BYTES: usize = 256 << 10;

pub(super) type Digest = [u8; 32];

/// A file's identity.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub key: Digest,
    /// For a recurrent state: the tokens that it has read.
    pub position: Option<usize>,
}

pub(super) struct Folder {
    path: PathBuf,
    quota: Quota,
}

fn header(key: &Digest, note: &Digest, parts: &[Part]) -> Vec<u8> {
    let length = parts.iter().map(Part::bytes).sum::<usize>() as u64;
    [&MAGIC[..], &VERSION.to_le_bytes(), key, note, &length.to_le_bytes()].concat()
}

fn file_bytes(parts: &[Part]) -> u64 {
    (HEADER_BYTES + parts.iter().map(Part::bytes).sum::<usize>() + CHECKSUM_BYTES) as u64
}

impl Name {
    fn file_name(self) -> String {
        let prefix = self.position.map(|position| format!("{position}-")).unwrap_or_default();
        self.key[..16].iter().fold(prefix, |name, byte| format!("{name}{byte:02x}")) + ENDING
    }
}

/// Only its owner can read it.
fn create_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Only its owner can read it. It is locked for as long as its writer lives, where the file system has locks.
fn unfinished_in(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    let file = tempfile::Builder::new().prefix(UNFINISHED).suffix(ENDING).tempfile_in(folder)?;
    let _ = file.as_file().try_lock();
    Ok(file)
}

fn is_being_written(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn write_file(folder: &Path, name: Name, note: &Digest, parts: &[Part], time: SystemTime) -> io::Result<()> {
    let mut file = unfinished_in(folder)?;
    let mut checksum = crc32fast::Hasher::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes)
    };
    put(&header(&name.key, note, parts))?;
    for part in parts {
        part.with_bytes(&mut put).map_err(io::Error::other)??;
    }
    file.write_all(&checksum.finalize().to_le_bytes())?;
    file.as_file().set_modified(time)?;
    file.persist(folder.join(name.file_name()))?;
    Ok(())
}

impl Folder {
    pub fn open(path: &Path, limit_bytes: u64) -> io::Result<Self> {
        create_folder(path)?;
        for name in quota::names(path)?.filter(|name| name.starts_with(UNFINISHED)) {
            if !is_being_written(&path.join(&name)) {
                // Another process may have just finished with it.
                let _ = fs::remove_file(path.join(name));
            }
        }
        // A folder that cannot be written is known now, and not at the first prompt. A full one makes room then.
        if let Err(cause) = unfinished_in(path)
            && !is_full(&cause)
        {
            return Err(cause);
        }
        Ok(Self { path: path.into(), quota: Quota::new(path, limit_bytes)? })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn file(&self, name: Name) -> PathBuf {
        self.path.join(name.file_name())
    }

    pub fn has(&self, name: Name) -> bool {
        self.file(name).is_file()
    }

    /// Sets the time of a file's last use. Returns whether it is there.
    pub fn touch(&self, name: Name, time: SystemTime) -> bool {
        File::options().write(true).open(self.file(name)).and_then(|file| file.set_modified(time)).is_ok()
    }

    /// Returns whether there was room within the limit. Only files from before `time` give way.
    pub fn write(&mut self, name: Name, note: &Digest, parts: &[Part], time: SystemTime) -> io::Result<bool> {
        self.add(name, file_bytes(parts), time, |folder| write_file(folder, name, note, parts, time))
    }

    fn add(
        &mut self,
        name: Name,
        bytes: u64,
        time: SystemTime,
        write: impl Fn(&Path) -> io::Result<()>,
    ) -> io::Result<bool> {
        // It may have been deleted to free the disk.
        create_folder(&self.path)?;
        if !self.quota.make_room(bytes, time)? {
            return Ok(false);
        }
        let is_new = !self.has(name);
        while let Err(cause) = write(&self.path) {
            if !is_full(&cause) || !self.quota.give_up(bytes, time)? {
                return Err(cause);
            }
        }
        if is_new {
            self.quota.count(&name.file_name(), bytes, time);
        }
        self.quota.note_own_change();
        Ok(true)
    }

    /// A sound file that has just these parts, at the start of its payload, and its note. An unsound one is removed.
    pub fn verified(&self, name: Name, parts: &[Part]) -> Option<(File, Digest)> {
        let mut file = File::open(self.file(name)).ok()?;
        let note = note_if_sound(&mut file, &name.key, parts).ok().flatten();
        if note.is_none() {
            // It is written again when its tokens have been read.
            let _ = fs::remove_file(self.file(name));
        }
        Some((file, note?))
    }
}

fn note_if_sound(file: &mut File, key: &Digest, parts: &[Part]) -> io::Result<Option<Digest>> {
    let mut found = [0; HEADER_BYTES];
    file.read_exact(&mut found)?;
    let note: Digest = found[44..76].try_into().expect("it is 32 bytes");
    if found[..] != header(key, &note, parts) || file.metadata()?.len() != file_bytes(parts) {
        return Ok(None);
    }
    file.rewind()?;
    let computed = checksum_of(file.take(file_bytes(parts) - CHECKSUM_BYTES as u64))?;
    let mut stored = [0; CHECKSUM_BYTES];
    file.read_exact(&mut stored)?;
    file.seek(SeekFrom::Start(HEADER_BYTES as u64))?;
    Ok((computed.to_le_bytes() == stored).then_some(note))
}

pub(super) fn checksum_of(reader: impl Read) -> io::Result<u32> {
    struct Summing(crc32fast::Hasher);
    impl Write for Summing {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut sum = Summing(crc32fast::Hasher::new());
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, reader), &mut sum).map(|_| sum.0.finalize())
}

pub(super) fn load(mut file: File, parts: &[Part]) -> Result<()> {
    parts.iter().try_for_each(|part| part.fill(|bytes| Ok(file.read_exact(bytes)?)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const FILE_BYTES: u64 = 100;

    fn name(number: u8) -> Name {
        Name { key: [number; 32], position: None }
    }

    /// Adds a file, used at the second of its number, on a disk that holds so many.
    fn add(folder: &mut Folder, number: u8, disk_files: usize) -> io::Result<bool> {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(number.into());
        folder.add(name(number), FILE_BYTES, time, |path| {
            if quota::names(path)?.count() >= disk_files {
                return Err(ErrorKind::StorageFull.into());
            }
            let file = File::create(path.join(name(number).file_name()))?;
            file.set_len(FILE_BYTES)?;
            file.set_modified(time)
        })
    }

    #[test]
    fn a_full_disk_loses_the_oldest_files_but_none_that_is_newer_than_the_one_to_write() {
        let path = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(path.path(), u64::MAX).unwrap();
        for number in 2..=4 {
            assert!(add(&mut folder, number, 3).unwrap());
        }
        folder.touch(name(2), SystemTime::now());
        assert!(add(&mut folder, 5, 3).unwrap());
        assert!(is_full(&add(&mut folder, 1, 3).unwrap_err()));
        assert_eq!([1, 2, 3, 4, 5].map(|number| folder.has(name(number))), [false, true, false, true, true]);
    }

    #[test]
    fn opening_a_folder_spares_a_file_that_is_being_written() {
        let path = tempfile::tempdir().unwrap();
        let unfinished = unfinished_in(path.path()).unwrap();
        Folder::open(path.path(), 0).unwrap();
        assert!(unfinished.path().exists());
    }
}
