//! What the hub says that a file is, and the check of a copy against that.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::http::{Response, header};

pub(crate) struct Expected {
    /// An ETag of hexadecimal digits.
    pub etag: Option<String>,
    /// Those that the ETag may be, the likeliest first.
    hashes: &'static [Hash],
    bytes: Option<u64>,
}

/// The hub's ETag is the SHA-256 of a large file. For a small one it is Git's name for the content, by the hash that the
/// repository was made with.
#[derive(Clone, Copy)]
enum Hash {
    Sha256,
    GitSha1,
    GitSha256,
}

impl Expected {
    /// From the answer to a `HEAD`. The plain headers of a redirect describe the redirect, and not the file.
    pub fn of(response: &Response) -> Self {
        let of_file = |linked: &str, plain: &str| match header(response, linked) {
            None if response.status().is_success() => header(response, plain),
            value => value,
        };
        let etag = of_file("X-Linked-ETag", "ETag").map(|text| text.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|text| (32..=128).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit()));
        let hashes: &[Hash] = match etag.map(str::len) {
            Some(64) => &[Hash::Sha256, Hash::GitSha256],
            // Another server's forty digits may mean anything.
            Some(40) if header(response, "X-Repo-Commit").is_some() => &[Hash::GitSha1],
            _ => &[],
        };
        // Some servers say 0 for any answer that has no body.
        let bytes = of_file("X-Linked-Size", "Content-Length").and_then(|it| it.parse().ok()).filter(|&it| it > 0);
        Self { etag: etag.map(String::from), hashes, bytes }
    }

    /// Whether there is a checksum, and it is the file's.
    pub fn vouches_for(&self, path: &Path) -> bool {
        !self.hashes.is_empty() && matches!(self.mismatch(path), Ok(None))
    }

    /// How a file differs: in its checksum, or where the hub gives none, in its size.
    pub fn mismatch(&self, path: &Path) -> io::Result<Option<String>> {
        let found_bytes = path.metadata()?.len();
        let Some(etag) = self.etag.as_ref().filter(|_| !self.hashes.is_empty()) else {
            return Ok(self.bytes.and_then(|bytes| size_mismatch(found_bytes, bytes)));
        };
        let mut first_mismatch = None;
        for hash in self.hashes {
            let found = hash.of(path)?;
            if found.eq_ignore_ascii_case(etag) {
                return Ok(None);
            }
            first_mismatch.get_or_insert(format!("its {} checksum is {found}, and the hub's is {etag}", hash.name()));
        }
        Ok(first_mismatch)
    }
}

pub(crate) fn size_mismatch(found_bytes: u64, bytes: u64) -> Option<String> {
    (found_bytes != bytes).then(|| format!("it has {found_bytes} bytes, and the hub's has {bytes}"))
}

impl Hash {
    fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "SHA-256",
            Self::GitSha1 => "Git SHA-1",
            Self::GitSha256 => "Git SHA-256",
        }
    }

    /// In hexadecimal digits.
    fn of(self, path: &Path) -> io::Result<String> {
        let mut file = File::open(path)?;
        let mut hash = Context::new(match self {
            Self::GitSha1 => &SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 | Self::GitSha256 => &SHA256,
        });
        if matches!(self, Self::GitSha1 | Self::GitSha256) {
            hash.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        }
        let mut buffer = vec![0; 1 << 18];
        while let bytes @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..bytes]);
        }
        Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}
