//! Where a file is, on disk or behind a URL, and reading it from its start.

use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::http::{Client, RemoteFile};
use crate::hub::HubSettings;
use crate::limits;
use crate::sniff::{Content, sniff};
use crate::text::decode_text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Path(PathBuf),
    Url(String),
}

impl Location {
    /// The file to start from, for a model given as a file or as a folder.
    pub(crate) fn of_model(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self::Path(path.into()));
        }
        let names = names_in(path)?;
        Ok(Self::Path(path.join(crate::choice::entry_file(&path.display().to_string(), &names, None)?)))
    }

    pub fn file_name(&self) -> String {
        match self {
            Self::Path(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            Self::Url(url) => without_query(url).rsplit('/').next().unwrap_or_default().into(),
        }
    }

    /// A file of the same folder. `name` may come from a file, so it must stay inside.
    pub(crate) fn sibling(&self, name: &str) -> Result<Self> {
        if !stays_inside(name) {
            return Err(Error::invalid(self, format!("the file name `{name}` leaves the model's folder")));
        }
        Ok(match self {
            Self::Path(path) => Self::Path(path.with_file_name(name)),
            Self::Url(url) => {
                let bare = without_query(url);
                let folder = bare.rsplit_once('/').map_or(bare, |(folder, _)| folder);
                Self::Url(format!("{folder}/{name}{}", &url[bare.len()..]))
            }
        })
    }

    pub fn local(&self) -> Result<&Path> {
        match self {
            Self::Path(path) => Ok(path),
            Self::Url(_) => Err(Error::unsupported(self, "only headers are read from a URL; download the file")),
        }
    }
}

pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().map_err(|cause| Error::io(folder.display(), cause))?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
}

/// A URL's query may hold a signature, so it is never shown.
pub(crate) fn without_query(url: &str) -> &str {
    url.split(['?', '#']).next().unwrap_or(url)
}

pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && !name.contains(['\\', '\0'])
        && Path::new(name).components().all(|component| matches!(component, Component::Normal(_)))
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Url(url) => without_query(url).fmt(f),
        }
    }
}

/// A file being read from its start.
pub(crate) struct Stream {
    pub location: Location,
    pub bytes: Option<u64>,
    pub reader: BufReader<Box<dyn Read>>,
}

impl Stream {
    pub fn json(mut self) -> Result<Map<String, Value>> {
        if sniff(&mut self).is_ok_and(|content| content != Content::Json) {
            return Err(Error::invalid(&self.location, "this should be JSON, but is a file of weights"));
        }
        let bytes = read_limited(&mut self.reader, &self.location, limits::JSON_BYTES)?;
        let text = decode_text(bytes, &self.location)?;
        serde_json::from_str(&text).map_err(|cause| {
            let pointer = text.starts_with("version https://git-lfs");
            let what = if pointer { "a Git LFS pointer, not the file itself" } else { "not a valid JSON object" };
            Error::invalid(&self.location, format!("{what}: {cause}"))
        })
    }
}

pub(crate) fn read_limited(reader: impl Read, file: impl fmt::Display, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(most + 1).read_to_end(&mut bytes).map_err(|cause| Error::io(&file, cause))?;
    if bytes.len() as u64 > most {
        return Err(Error::invalid(file, format!("larger than the limit of {most} bytes")));
    }
    Ok(bytes)
}

/// Opens files of either kind, and counts the bytes that cross the network.
pub(crate) struct Opener {
    pub client: Client,
}

impl Default for Opener {
    fn default() -> Self {
        Self { client: Client::new(HubSettings::from_env()) }
    }
}

impl Opener {
    pub fn open(&self, location: &Location) -> Result<Stream> {
        let (bytes, reader): (_, Box<dyn Read>) = match location {
            Location::Path(path) => {
                let failed = |cause| Error::io(location, cause);
                let file = File::open(path).map_err(failed)?;
                let metadata = file.metadata().map_err(failed)?;
                (metadata.is_file().then_some(metadata.len()), Box::new(file))
            }
            Location::Url(url) => {
                let file = RemoteFile::open(&self.client, url)?;
                (file.bytes, Box::new(file))
            }
        };
        Ok(Stream { location: location.clone(), bytes, reader: BufReader::with_capacity(1 << 16, reader) })
    }
}
