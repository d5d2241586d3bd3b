//! Every file that a command writes: whether the path may be written, and writing it so that it is whole or not there.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use same_file::is_same_file;
use tare_formats::Source;

use crate::interrupt;

/// As many as Linux follows.
const LINKS: usize = 40;

/// All that a command reads.
pub struct Inputs<'a> {
    /// As the user named them.
    pub models: &'a [&'a str],
    pub files: &'a [&'a Path],
}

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

impl Target {
    fn open(path: &Path, inputs: &Inputs) -> Result<Self> {
        // `Path` itself drops a last `/` or `/.`.
        let spelled = path.to_string_lossy();
        let is_folder = matches!(spelled.rsplit(is_separator).next(), Some("" | "." | "..")) || path.is_dir();
        ensure!(!is_folder, "that names a folder; give a file's name");
        match path.metadata() {
            Ok(existing) if !existing.is_file() => return Ok(Self::Direct(File::create(path)?)),
            Ok(existing) => {
                inputs.refuse(path)?;
                // A rename asks only the folder's leave, and root needs none.
                ensure!(!existing.permissions().readonly(), "it is read-only");
                File::options().write(true).open(path)?;
            }
            Err(_) => {}
        }
        Ok(Self::Replacing(AtomicWriteFile::open(past_links(path)?)?))
    }
}

impl Inputs<'_> {
    /// Fails if the file `output` is one of these, under any name.
    fn refuse(&self, output: &Path) -> Result<()> {
        let is_output = |input: &Path| input.is_file() && is_same_file(input, output).unwrap_or(false);
        for model in self.models {
            let files = Source::parse(model)?.files_at_hand()?;
            ensure!(
                !files.iter().any(|file| is_output(file)),
                "this command reads it as the model itself; name a new file"
            );
        }
        ensure!(!self.files.iter().any(|file| is_output(file)), "this command reads it as its input; name a new file");
        Ok(())
    }
}

/// The file that a link names is written, whether or not it exists yet, and the link stays.
fn past_links(path: &Path) -> Result<PathBuf> {
    let follow = |link: &PathBuf| Some(link.with_file_name(link.read_link().ok()?));
    let target = std::iter::successors(Some(path.to_owned()), follow).take(LINKS).find(|path| !path.is_symlink());
    target.context("its symbolic links form a loop")
}

impl Saving {
    pub fn new(path: &Path, inputs: &Inputs) -> Result<Self> {
        let failure = format!("cannot write {}", path.display());
        let target = Target::open(path, inputs).context(failure.clone())?;
        Ok(Self { target, failure })
    }

    pub fn svg(path: &Path, inputs: &Inputs) -> Result<Self> {
        let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "{}: --plot writes SVG, so the name must end in .svg", path.display());
        Self::new(path, inputs)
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
