//! A folder of checked files, within a limit of bytes. The oldest go first.
//!
//! A file is a header, its payload, and the CRC-32 of both, little-endian. The header is the magic, the version, the file's
//! key, a note of 32 bytes, and the payload's length in 8. A file gets its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use candle_core::Result;

use crate::part::Part;

const MAGIC: &[u8; 8] = b"tare-kv\0";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 8 + 4 + 32 + 32 + 8;
const CHECKSUM_BYTES: usize = 4;
/// No file with another ending is ever touched.
const ENDING: &str = ".tare-kv";
const UNFINISHED: &str = "unfinished-";
/// So that a listing takes little memory.
const MOST_FILES: usize = 32_768;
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
    limit_bytes: u64,
    /// As last listed, with what has been written since.
    used_bytes: u64,
    files: usize,
}

fn header(key: &Digest, note: &Digest, parts: &[Part]) -> Vec<u8> {
    let length = parts.iter().map(Part::bytes).sum::<usize>() as u64;
    [&MAGIC[..], &VERSION.to_le_bytes(), key, note, &length.to_le_bytes()].concat()
}

fn file_bytes(parts: &[Part]) -> u64 {
    (HEADER_BYTES + parts.iter().map(Part::bytes).sum::<usize>() + CHECKSUM_BYTES) as u64
}

impl Folder {
    pub fn open(path: &Path, limit_bytes: u64) -> io::Result<Self> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(path)?;
        let mut folder = Self { path: path.into(), limit_bytes, used_bytes: 0, files: 0 };
        for name in folder.names()?.filter(|name| name.starts_with(UNFINISHED)) {
            // Another process may have just finished with it.
            let _ = fs::remove_file(path.join(name));
        }
        // A folder that cannot be written is known now, and not at the first prompt.
        folder.unfinished()?;
        folder.make_room(0, None).and(Ok(folder))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn names(&self) -> io::Result<impl Iterator<Item = String> + use<>> {
        let names = fs::read_dir(&self.path)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter(|name| name.ends_with(ENDING)))
    }

    /// The positions of all the recurrent states here, the latest first.
    pub fn state_positions(&self) -> Vec<usize> {
        let names = self.names().into_iter().flatten();
        let mut positions: Vec<usize> = names.filter_map(|name| name.split_once('-')?.0.parse().ok()).collect();
        positions.sort_unstable_by(|a, b| b.cmp(a));
        positions.dedup();
        positions
    }

    fn file(&self, Name { key, position }: Name) -> PathBuf {
        let prefix = position.map(|position| format!("{position}-")).unwrap_or_default();
        self.path.join(key[..16].iter().fold(prefix, |name, byte| format!("{name}{byte:02x}")) + ENDING)
    }

    pub fn has(&self, name: Name) -> bool {
        self.file(name).is_file()
    }

    /// Only its owner can read it.
    fn unfinished(&self) -> io::Result<tempfile::NamedTempFile> {
        tempfile::Builder::new().prefix(UNFINISHED).suffix(ENDING).tempfile_in(&self.path)
    }

    /// Sets the time of a file's last use. Returns whether it is there.
    pub fn touch(&self, name: Name, time: SystemTime) -> bool {
        File::options().write(true).open(self.file(name)).and_then(|file| file.set_modified(time)).is_ok()
    }

    /// Counts what is there, and removes files from before `time` until `bytes` more fit. Returns whether they do.
    pub fn make_room(&mut self, bytes: u64, time: Option<SystemTime>) -> io::Result<bool> {
        let described = |name: String| {
            let facts = fs::metadata(self.path.join(&name)).ok()?;
            Some((facts.modified().ok()?, facts.len(), name))
        };
        let mut files: Vec<_> = self.names()?.filter_map(described).collect();
        files.sort_unstable();
        self.used_bytes = files.iter().map(|(_, bytes, _)| bytes).sum();
        self.files = files.len();
        // A little more than is needed, so that the next few files need no listing.
        let (slack_bytes, slack_files) =
            if self.fits(bytes, 1) { (0, 0) } else { (self.limit_bytes / 64, MOST_FILES / 64) };
        for (modified, length, name) in files {
            if self.fits(bytes + slack_bytes, 1 + slack_files) || time.is_some_and(|time| modified >= time) {
                break;
            }
            fs::remove_file(self.path.join(name)).or_else(|error| match error.kind() {
                io::ErrorKind::NotFound => Ok(()),
                _ => Err(error),
            })?;
            self.used_bytes -= length;
            self.files -= 1;
        }
        Ok(self.fits(bytes, 1))
    }

    fn fits(&self, bytes: u64, files: usize) -> bool {
        self.used_bytes.saturating_add(bytes) <= self.limit_bytes && self.files + files <= MOST_FILES
    }

    /// Returns whether there was room.
    pub fn write(&mut self, name: Name, note: &Digest, parts: &[Part], time: SystemTime) -> Result<bool> {
        let bytes = file_bytes(parts);
        if bytes > self.limit_bytes || !(self.fits(bytes, 1) || self.make_room(bytes, Some(time))?) {
            return Ok(false);
        }
        let mut file = self.unfinished()?;
        let mut checksum = crc32fast::Hasher::new();
        let mut put = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write_all(bytes)
        };
        put(&header(&name.key, note, parts))?;
        for part in parts {
            part.with_bytes(&mut put)??;
        }
        file.write_all(&checksum.finalize().to_le_bytes())?;
        file.as_file().set_modified(time)?;
        file.persist(self.file(name)).map_err(|failure| failure.error)?;
        self.used_bytes += bytes;
        self.files += 1;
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
