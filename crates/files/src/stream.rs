//! Reading a file from its start, wherever it is.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use serde_json::{Map, Value};
use tare_hub::{Client, Error, HubSettings, RemoteFile, Result};

use crate::limits;
use crate::location::Location;
use crate::sniff::{Content, sniff};
use crate::text::{decode_text, read_limited};

/// A file being read from its start.
pub struct OpenFile {
    pub location: Location,
    pub bytes: Option<u64>,
    pub reader: BufReader<Box<dyn Read>>,
}

impl OpenFile {
    /// What the file is. Consumes nothing.
    pub fn content(&mut self) -> Result<Content> {
        let start = self.reader.fill_buf().map_err(|cause| Error::io(&self.location, cause))?;
        sniff(start).map_err(|cause| Error::invalid(&self.location, cause))
    }

    pub fn json(mut self) -> Result<Map<String, Value>> {
        if self.content().is_ok_and(|content| content != Content::Json) {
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

/// Opens files of either kind, and counts the bytes that cross the network.
pub struct Opener {
    pub client: Client,
}

impl Default for Opener {
    fn default() -> Self {
        Self { client: Client::new(HubSettings::from_env()) }
    }
}

impl Opener {
    pub fn open(&self, location: &Location) -> Result<OpenFile> {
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
        Ok(OpenFile { location: location.clone(), bytes, reader: BufReader::with_capacity(1 << 16, reader) })
    }
}
