//! An image file whose header has passed the limits.

use std::fmt;
use std::io::Cursor;
use std::sync::Arc;

use image::{ImageFormat, RgbaImage};
use ring::digest::{SHA256, digest};

use crate::decode::{self, Decoded};
use crate::error::{Cause, Result};
use crate::limits::{MAX_FILE_BYTES, MAX_PIXELS};
use crate::size::Size;

/// An image file, not yet decoded. Clones share its bytes, and images are equal when their bytes are.
#[derive(Clone)]
pub struct Image {
    name: Arc<str>,
    bytes: Arc<Vec<u8>>,
    size: Size,
    hash: u128,
}

impl Image {
    /// Reads the header of a PNG, JPEG, WebP or GIF, and refuses what is too large. `name` is for errors.
    pub fn new(name: impl Into<String>, bytes: Vec<u8>) -> Result<Self> {
        let name = name.into();
        let size = decode::upright_size(&bytes).map_err(|cause| cause.of(&name))?;
        let mut hash = [0; 16];
        hash.copy_from_slice(&digest(&SHA256, &bytes).as_ref()[..16]);
        Ok(Self { name: name.into(), bytes: Arc::new(bytes), size, hash: u128::from_be_bytes(hash) })
    }

    /// For measuring: a blank PNG with the most pixels, in a file of the most bytes.
    pub fn largest() -> Result<Self> {
        const NAME: &str = "a blank image";
        let side = MAX_PIXELS.isqrt() as u32;
        let mut file = Cursor::new(Vec::new());
        let written = RgbaImage::new(side, side).write_to(&mut file, ImageFormat::Png);
        written.map_err(|cause| Cause::from(cause).of(NAME))?;
        let mut bytes = file.into_inner();
        bytes.resize(MAX_FILE_BYTES, 0);
        Self::new(NAME, bytes)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size after the EXIF orientation is applied.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The first half of the file's SHA-256.
    pub fn hash(&self) -> u128 {
        self.hash
    }

    /// The file as it came.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Such as `image/png`.
    pub fn media_type(&self) -> &'static str {
        image::guess_format(&self.bytes).expect("its header was read").to_mime_type()
    }

    pub fn file_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn decode(&self) -> Result<Decoded> {
        decode::first_frame(&self.bytes).map_err(|cause| cause.of(&self.name).in_pixels_of(self.hash))
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Image").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}
