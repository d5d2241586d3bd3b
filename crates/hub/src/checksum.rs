//! The hash by which the hub names a file, and the check of a file against it.

use std::fs::File;
use std::io::{self, Read, Seek};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::http::{Response, header};

/// An ETag of hexadecimal digits. The hub's is the SHA-256 of a large file, and Git's SHA-1 of a small one.
pub(super) struct Etag {
    pub text: String,
    /// Another server's forty digits may mean anything.
    from_git: bool,
}

impl Etag {
    pub fn of(response: &Response) -> Option<Self> {
        let own = header(response, "ETag").filter(|_| response.status().is_success());
        let text = header(response, "X-Linked-ETag").or(own)?.trim_start_matches("W/").trim_matches('"');
        let is_hash = (32..=128).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit());
        is_hash.then(|| Self { text: text.into(), from_git: header(response, "X-Repo-Commit").is_some() })
    }

    /// Whether the ETag is a hash, and the file's.
    pub fn vouches_for(&self, file: &File) -> bool {
        matches!(self.hash_of(file), Ok(Some((_, found))) if found.eq_ignore_ascii_case(&self.text))
    }

    /// How the file differs, if the ETag is a hash and it does.
    pub fn mismatch(&self, file: &File) -> io::Result<Option<String>> {
        let differing = self.hash_of(file)?.filter(|(_, found)| !found.eq_ignore_ascii_case(&self.text));
        Ok(differing.map(|(name, found)| format!("its {name} checksum is {found}, and the hub's is {}", self.text)))
    }

    /// The name of the hash that the ETag is, if any, and that hash of the file as it lies on disk.
    fn hash_of(&self, mut file: &File) -> io::Result<Option<(&'static str, String)>> {
        let (name, mut hash) = match self.text.len() {
            64 => ("SHA-256", Context::new(&SHA256)),
            40 if self.from_git => {
                let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hash.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
                ("Git SHA-1", hash)
            }
            _ => return Ok(None),
        };
        file.rewind()?;
        let mut buffer = vec![0; 1 << 18];
        while let bytes @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..bytes]);
        }
        Ok(Some((name, hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())))
    }
}
