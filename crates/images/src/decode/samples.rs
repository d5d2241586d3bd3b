//! A decoder's output, read as upright RGB without a second copy.

use image::ColorType;
use image::metadata::Orientation;

use super::header::Header;
use crate::pixels::{Rgb, Rows};
use crate::size::Size;

pub(crate) struct Decoded {
    pub header: Header,
    pub samples: Vec<u8>,
}

/// Where the high byte of a 16-bit sample is.
const HIGH: usize = if cfg!(target_endian = "little") { 1 } else { 0 };

fn on_white(color: Rgb, alpha: u8) -> Rgb {
    let alpha = u32::from(alpha);
    color.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
}

impl Decoded {
    /// The index of the stored pixel that starts upright row `y`, and the step from each pixel to the next.
    fn path(&self, y: usize) -> (usize, isize) {
        let Size { width, height } = self.header.stored;
        let down = width as isize;
        let last_row = (height - 1) * width;
        match self.header.orientation {
            Orientation::NoTransforms => (y * width, 1),
            Orientation::FlipHorizontal => (y * width + width - 1, -1),
            Orientation::FlipVertical => (last_row - y * width, 1),
            Orientation::Rotate180 => (last_row - y * width + width - 1, -1),
            Orientation::Rotate90FlipH => (y, down),
            Orientation::Rotate90 => (last_row + y, -down),
            Orientation::Rotate270 => (width - 1 - y, down),
            Orientation::Rotate270FlipH => (last_row + width - 1 - y, -down),
        }
    }

    fn convert_row<const BYTES: usize>(&self, y: usize, out: &mut [Rgb], convert: impl Fn([u8; BYTES]) -> Rgb) {
        let stored = self.samples.as_chunks().0;
        let (mut index, step) = self.path(y);
        for pixel in out {
            *pixel = convert(stored[index]);
            index = index.wrapping_add_signed(step);
        }
    }
}

impl Rows for Decoded {
    fn size(&self) -> Size {
        self.header.upright_size()
    }

    fn read_row(&self, y: usize, out: &mut [Rgb]) {
        match self.header.color {
            ColorType::L8 => self.convert_row(y, out, |[grey]| [grey; 3]),
            ColorType::La8 => self.convert_row(y, out, |[grey, alpha]| on_white([grey; 3], alpha)),
            ColorType::Rgb8 => self.convert_row(y, out, |pixel| pixel),
            ColorType::Rgba8 => self.convert_row(y, out, |[r, g, b, alpha]| on_white([r, g, b], alpha)),
            ColorType::L16 => self.convert_row::<2>(y, out, |bytes| [bytes[HIGH]; 3]),
            ColorType::La16 => self.convert_row::<4>(y, out, |bytes| on_white([bytes[HIGH]; 3], bytes[2 + HIGH])),
            ColorType::Rgb16 => self.convert_row::<6>(y, out, |bytes| [bytes[HIGH], bytes[2 + HIGH], bytes[4 + HIGH]]),
            ColorType::Rgba16 => self.convert_row::<8>(y, out, |bytes| {
                on_white([bytes[HIGH], bytes[2 + HIGH], bytes[4 + HIGH]], bytes[6 + HIGH])
            }),
            other => unreachable!("none of the four formats decodes to {other:?}"),
        }
    }
}
