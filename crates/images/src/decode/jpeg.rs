//! JPEG, decoded strictly: a lenient decoder paints what is missing grey.

use image::ColorType;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::header::Header;
use crate::error::Cause;
use crate::size::Size;

pub(super) type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

/// 64 coefficients of 16 bits, and a bit for each that is not zero.
const BLOCK_BYTES: u64 = 64 * 2 + 8;

pub(super) fn open(file: &[u8]) -> Result<(Header, Decoder<'_>), Cause> {
    // Stray bytes between the headers harm no pixel, so strictness starts after them.
    let options = DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers()?;
    let (color, space) = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => (ColorType::L8, ColorSpace::Luma),
        _ => (ColorType::Rgb8, ColorSpace::RGB),
    };
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(space));

    let (width, height) = decoder.dimensions().unwrap_or_default();
    let header = Header::new(Size { width, height }, color, decoder.exif().map(Vec::as_slice))?;
    // The decoder copies the metadata, and then joins its pieces.
    header.spare_bytes(coefficient_bytes(&mut decoder)? + 2 * file.len() as u64)?;
    Ok((header, decoder))
}

/// A file of several scans, such as a progressive one, is held as coefficients until its last scan.
fn coefficient_bytes(decoder: &mut Decoder) -> Result<u64, Cause> {
    if decoder.buffers_all_coefficients() == Some(false) {
        return Ok(0);
    }
    let planes = decoder.raw_output().layout().ok_or_else(|| Cause::Damaged("its sampling is not valid".into()))?;
    Ok(planes.iter().map(|plane| plane.byte_size as u64 / 64 * BLOCK_BYTES).sum())
}
