//! Why an image is refused.

use std::io::ErrorKind;

use crate::limits::{MAX_ASPECT_RATIO, MAX_FILE_BYTES, MAX_PIXELS};
use crate::size::Size;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[error("{name}: {cause}")]
pub struct Error {
    name: String,
    cause: Cause,
    hash: Option<u128>,
}

impl Error {
    /// The hash of the image, if its header was sound and only decoding showed the fault.
    pub fn image_hash(&self) -> Option<u128> {
        self.hash
    }

    /// The fault, without the image's name.
    pub fn cause(&self) -> String {
        self.cause.to_string()
    }

    pub(crate) fn in_pixels_of(self, hash: u128) -> Self {
        Self { hash: Some(hash), ..self }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("the file is not a PNG, JPEG, WebP or GIF image; convert it to one of those")]
    Format,
    #[error("the file is over {} MiB; shrink the image", MAX_FILE_BYTES >> 20)]
    FileBytes,
    #[error("the image is {0}, which is over {MAX_PIXELS} pixels; shrink it")]
    Pixels(Size),
    #[error("the image is {0}, and one side may be at most {MAX_ASPECT_RATIO} times the other; crop it")]
    AspectRatio(Size),
    #[error("the image takes too much memory to decode; shrink it, or save it as a baseline JPEG")]
    Memory,
    #[error("the image is damaged, cut short or of an unsupported kind ({0})")]
    Damaged(String),
}

impl Cause {
    pub(crate) fn of(self, name: &str) -> Error {
        Error { name: name.into(), cause: self, hash: None }
    }
}

impl From<image::ImageError> for Cause {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::Limits(_) => Self::Memory,
            image::ImageError::IoError(cause) if cause.kind() == ErrorKind::OutOfMemory => Self::Memory,
            other => Self::Damaged(other.to_string()),
        }
    }
}

impl From<zune_jpeg::errors::DecodeErrors> for Cause {
    fn from(error: zune_jpeg::errors::DecodeErrors) -> Self {
        Self::Damaged(error.to_string().trim().into())
    }
}
