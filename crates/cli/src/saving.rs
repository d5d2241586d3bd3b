//! Writing a file so that it is whole or not there, and an old one stays until then.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;

use crate::interrupt;

/// A file that takes its name at [`Self::finish`]. After Ctrl-C, writes fail.
pub struct Saving {
    target: Target,
    /// "cannot write …"
    pub failure: String,
}

enum Target {
    Replacing(AtomicWriteFile),
    /// A device or a pipe cannot be replaced.
    Direct(File),
}

impl Saving {
    pub fn new(path: &Path) -> Result<Self> {
        let failure = format!("cannot write {}", path.display());
        let target = if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            File::create(path).map(Target::Direct)
        } else {
            // The file that a link names is replaced, and the link stays.
            AtomicWriteFile::open(path.canonicalize().unwrap_or(path.into())).map(Target::Replacing)
        };
        Ok(Self { target: target.context(failure.clone())?, failure })
    }

    pub fn svg(path: &Path) -> Result<Self> {
        let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "{}: --plot writes SVG, so the name must end in .svg", path.display());
        Self::new(path)
    }

    /// Writes the last bytes, and gives the file its name.
    pub fn finish(mut self, bytes: &[u8]) -> Result<()> {
        let written = self.write_all(bytes).and_then(|()| match self.target {
            Target::Replacing(file) => file.commit(),
            Target::Direct(_) => Ok(()),
        });
        written.context(self.failure)
    }
}

impl Write for Saving {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.target {
            _ if interrupt::raised() => Err(io::Error::other("interrupted")),
            Target::Replacing(file) => file.write(bytes),
            Target::Direct(file) => file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
