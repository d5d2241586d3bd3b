//! What a file says of itself before its pixels.

use image::ColorType;
use image::metadata::Orientation;

use crate::error::Cause;
use crate::limits::{MAX_ASPECT_RATIO, MAX_DECODING_BYTES, MAX_PIXELS, MAX_SAMPLE_BYTES};
use crate::size::Size;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// The size before the orientation is applied.
    pub stored: Size,
    pub color: ColorType,
    pub orientation: Orientation,
}

impl Header {
    pub fn new(stored: Size, color: ColorType, exif: Option<&[u8]>) -> Result<Self, Cause> {
        if stored.pixels() == 0 {
            return Err(Cause::Damaged("it has no pixels".into()));
        }
        if stored.pixels() > MAX_PIXELS as u64 {
            return Err(Cause::Pixels(stored));
        }
        if stored.width.max(stored.height) > MAX_ASPECT_RATIO * stored.width.min(stored.height) {
            return Err(Cause::AspectRatio(stored));
        }
        // Some writers put JPEG's prefix in other formats too.
        let exif = exif.map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
        let orientation = exif.and_then(Orientation::from_exif_chunk).unwrap_or(Orientation::NoTransforms);
        Ok(Self { stored, color, orientation })
    }

    pub fn sample_bytes(&self) -> u64 {
        self.stored.pixels() * u64::from(self.color.bytes_per_pixel())
    }

    /// What the limit leaves beside the samples and `decoder_bytes` of the decoder's own.
    pub fn spare_bytes(&self, decoder_bytes: u64) -> Result<u64, Cause> {
        if self.sample_bytes() > MAX_SAMPLE_BYTES {
            return Err(Cause::Memory);
        }
        MAX_DECODING_BYTES.checked_sub(self.sample_bytes() + decoder_bytes).ok_or(Cause::Memory)
    }

    pub fn upright_size(&self) -> Size {
        use Orientation::*;
        match self.orientation {
            NoTransforms | FlipHorizontal | FlipVertical | Rotate180 => self.stored,
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => self.stored.transposed(),
        }
    }
}
