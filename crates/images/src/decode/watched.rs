//! A file that stops its decoder once that has allocated too much.
//!
//! A lossless WebP may hold 65,536 groups of code tables, over 1 GB from a small file. No header says how many, and the
//! decoder has no limit on them. It builds them as it reads, though, so a failed read ends their growth.

use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom};

use crate::limits::MAX_DECODING_BYTES;

pub(super) struct Watched<'a> {
    file: Cursor<&'a [u8]>,
    /// What this thread held when the file was opened.
    first_held_bytes: isize,
}

impl<'a> Watched<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { file: Cursor::new(file), first_held_bytes: tare_heap::held_bytes() }
    }

    fn check_heap(&self) -> io::Result<()> {
        if tare_heap::held_bytes().wrapping_sub(self.first_held_bytes) > MAX_DECODING_BYTES as isize {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(())
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.check_heap()?;
        self.file.read(out)
    }
}

impl BufRead for Watched<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.check_heap()?;
        self.file.fill_buf()
    }

    fn consume(&mut self, bytes: usize) {
        self.file.consume(bytes);
    }
}

impl Seek for Watched<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
