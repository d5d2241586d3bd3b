//! Why an image is refused.

use crate::limits::{MAX_ASPECT_RATIO, MAX_FILE_BYTES, MAX_PIXELS};
use crate::size::Size;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[error("{name}: {cause}")]
pub struct Error {
    name: String,
    cause: Cause,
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
        Error { name: name.into(), cause: self }
    }
}

impl From<image::ImageError> for Cause {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::Limits(_) => Self::Memory,
            other => Self::Damaged(other.to_string()),
        }
    }
}

impl From<zune_jpeg::errors::DecodeErrors> for Cause {
    fn from(error: zune_jpeg::errors::DecodeErrors) -> Self {
        Self::Damaged(error.to_string().trim().into())
    }
}
