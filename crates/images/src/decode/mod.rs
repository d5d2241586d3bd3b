//! Chooses a decoder by a file's content, and holds it to the limits.

mod header;
mod jpeg;
mod samples;
mod watched;
mod webp;

use std::io::Cursor;
use std::panic::{self, UnwindSafe};

use image::codecs::gif::GifDecoder;
use image::codecs::png::PngDecoder;
use image::codecs::webp::WebPDecoder;
use image::{ImageDecoder, ImageFormat, Limits};

use self::header::Header;
pub(crate) use self::samples::Decoded;
use self::watched::Watched;
use crate::error::Cause;
use crate::limits::MAX_FILE_BYTES;
use crate::size::Size;

/// For a PNG's metadata, which may be compressed.
const PNG_METADATA_BYTES: u64 = 16 << 20;

enum Decoder<'a> {
    Jpeg(Box<jpeg::Decoder<'a>>),
    Other(Box<dyn ImageDecoder + 'a>),
}

pub(crate) fn upright_size(file: &[u8]) -> Result<Size, Cause> {
    without_panic(|| Ok(open(file)?.0.upright_size()))
}

pub(crate) fn first_frame(file: &[u8]) -> Result<Decoded, Cause> {
    without_panic(|| {
        let (header, decoder) = open(file)?;
        let mut samples = vec![0; header.sample_bytes() as usize];
        match decoder {
            Decoder::Jpeg(mut decoder) => decoder.decode_into(&mut samples)?,
            Decoder::Other(decoder) => decoder.read_image_boxed(&mut samples)?,
        }
        Ok(Decoded { header, samples })
    })
}

/// A decoder that panics on a file fails only that file.
fn without_panic<T>(work: impl FnOnce() -> Result<T, Cause> + UnwindSafe) -> Result<T, Cause> {
    panic::catch_unwind(work).unwrap_or_else(|_| Err(Cause::Damaged("the decoder failed".into())))
}

fn open(file: &[u8]) -> Result<(Header, Decoder<'_>), Cause> {
    if file.len() > MAX_FILE_BYTES {
        return Err(Cause::FileBytes);
    }
    match image::guess_format(file) {
        Ok(ImageFormat::Jpeg) => {
            let (header, decoder) = jpeg::open(file)?;
            Ok((header, Decoder::Jpeg(Box::new(decoder))))
        }
        Ok(ImageFormat::Png) => {
            let mut decoder = PngDecoder::with_limits(Cursor::new(file), allowing(PNG_METADATA_BYTES))?;
            let header = read_header(&mut decoder)?;
            // A chunk is held as it is read, and again as it is parsed.
            header.spare_bytes(3 * PNG_METADATA_BYTES)?;
            Ok((header, Decoder::Other(Box::new(decoder))))
        }
        Ok(ImageFormat::WebP) => {
            let mut decoder = WebPDecoder::new(Watched::new(file))?;
            let decoder_bytes = webp::decoder_bytes(file, stored_size(&decoder))?;
            let header = read_header(&mut decoder)?;
            header.spare_bytes(decoder_bytes)?;
            Ok((header, Decoder::Other(Box::new(decoder))))
        }
        Ok(ImageFormat::Gif) => {
            let mut decoder = GifDecoder::new(Cursor::new(file))?;
            let header = read_header(&mut decoder)?;
            // The decoder keeps the metadata. A frame that does not span the canvas takes its buffer from the rest.
            decoder.set_limits(allowing(header.spare_bytes(2 * file.len() as u64)?))?;
            Ok((header, Decoder::Other(Box::new(decoder))))
        }
        _ => Err(Cause::Format),
    }
}

fn allowing(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

fn stored_size(decoder: &impl ImageDecoder) -> Size {
    let (width, height) = decoder.dimensions();
    Size { width: width as usize, height: height as usize }
}

fn read_header(decoder: &mut impl ImageDecoder) -> Result<Header, Cause> {
    let exif = decoder.exif_metadata()?;
    Header::new(stored_size(decoder), decoder.color_type(), exif.as_deref())
}
