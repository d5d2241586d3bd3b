//! Images in 8-bit RGB.

use crate::size::Size;

pub(crate) type Rgb = [u8; 3];

/// An image that can be read a row at a time.
pub(crate) trait Rows {
    fn size(&self) -> Size;

    fn read_row(&self, y: usize, out: &mut [Rgb]);
}

/// Pixels in memory, row by row.
pub(crate) struct Bitmap {
    pub size: Size,
    pub pixels: Vec<Rgb>,
}

impl Bitmap {
    pub fn row(&self, y: usize) -> &[Rgb] {
        &self.pixels[y * self.size.width..][..self.size.width]
    }
}

impl Rows for Bitmap {
    fn size(&self) -> Size {
        self.size
    }

    fn read_row(&self, y: usize, out: &mut [Rgb]) {
        out.copy_from_slice(self.row(y));
    }
}
