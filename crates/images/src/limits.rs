//! What an image may cost.

/// Enough for a 64-megapixel photo.
pub const MAX_PIXELS: usize = 64 << 20;

/// The most tokens of an image unless the user says. At this, Qwen sees a screenshot of 1920 × 1080 nearly pixel for pixel.
pub const USUAL_IMAGE_TOKENS: usize = 2048;

pub const MAX_FILE_BYTES: usize = 64 << 20;

/// The longer side over the shorter.
pub(crate) const MAX_ASPECT_RATIO: usize = 200;

/// For the decoded samples, which stay while the image is resized.
pub(crate) const MAX_SAMPLE_BYTES: u64 = 256 << 20;

/// For the samples together with the decoder's own buffers. Enough for a progressive JPEG of 50 megapixels.
pub(crate) const MAX_DECODING_BYTES: u64 = 320 << 20;

/// For what grows only with an image's side: the rows that a decoder or a resize holds, and the filter's weights.
pub(crate) const ROW_BYTES: u64 = 16 << 20;
