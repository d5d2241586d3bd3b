//! An image resized to its layout, and the patches of each view.

use std::array;

use crate::cutting::{Cutting, Sizing};
use crate::error::Result;
use crate::file::Image;
use crate::layout::Layout;
use crate::limits::{MAX_DECODING_BYTES, MAX_SAMPLE_BYTES, ROW_BYTES};
use crate::pixels::Bitmap;
use crate::resize::{Filter, resize};
use crate::size::Size;

/// The pixels of an image's views, at three bytes each until their patches are asked for.
pub struct Views {
    cutting: Cutting,
    layout: Layout,
    /// All tiles as one picture, if the image is split.
    tiled: Option<Bitmap>,
    /// The last view, or the only one.
    whole: Bitmap,
}

impl Cutting {
    /// Decodes `image` and resizes it to `layout`, which [`Self::layout`] gave for its size.
    pub fn cut(&self, image: &Image, layout: Layout) -> Result<Views> {
        let filter = match self.sizing {
            Sizing::Area { .. } => Filter::Bicubic,
            Sizing::Tiles { .. } => Filter::Lanczos,
        };
        let view = Size { width: layout.columns * self.token_side(), height: layout.rows * self.token_side() };
        let resized = |bitmap: Bitmap, size| if bitmap.size == size { bitmap } else { resize(&bitmap, size, filter) };
        let scaled = resize(&image.decode()?, layout.scaled, filter);
        let (whole, tiled) = match layout.tiles {
            Some((rows, columns)) => {
                let tiled = resized(scaled, Size { width: columns * view.width, height: rows * view.height });
                (resize(&tiled, view, filter), Some(tiled))
            }
            None => (resized(scaled, view), None),
        };
        Ok(Views { cutting: self.clone(), layout, tiled, whole })
    }

    /// The most heap that [`Self::cut`] and its [`Views`] take under the cap. The file's own bytes are not counted.
    pub fn working_bytes(&self, max_tokens: usize) -> u64 {
        let tokens = self.most_tokens().min(max_tokens).max(self.least_tokens());
        let view_bytes = 3 * tokens as u64 * self.token_side().pow(2) as u64;
        // A resize holds its input and its output: first the decoded samples, and after that only bitmaps.
        let resizing_bytes = match self.sizing {
            Sizing::Area { .. } => MAX_SAMPLE_BYTES + view_bytes,
            Sizing::Tiles { .. } => MAX_SAMPLE_BYTES.max(view_bytes) + view_bytes,
        };
        // Shrinking to a few tokens holds up to an eighth of the rows, which fits where the decoder's buffers were.
        MAX_DECODING_BYTES.max(resizing_bytes) + ROW_BYTES
    }
}

impl Views {
    /// Writes a view's normalised patches, each in the order channel, y, x. The patches of a token are together, row
    /// by row, and so are the tokens.
    ///
    /// # Panics
    ///
    /// If there is no such view, or `out` is not exactly as long as its patches.
    pub fn patches(&self, view: usize, out: &mut [f32]) {
        let Cutting { patch, merge, mean, std, .. } = self.cutting;
        let Layout { rows, columns, .. } = self.layout;
        let token_patches = merge * merge;
        assert_eq!(out.len(), rows * columns * token_patches * self.cutting.patch_values());
        let normalised: [[f32; 256]; 3] =
            array::from_fn(|channel| array::from_fn(|byte| (byte as f32 / 255.0 - mean[channel]) / std[channel]));

        let (bitmap, view_top, view_left) = self.locate(view);
        for (index, values) in out.chunks_exact_mut(self.cutting.patch_values()).enumerate() {
            let token = index / token_patches;
            let within = index % token_patches;
            let top = view_top + (token / columns * merge + within / merge) * patch;
            let left = view_left + (token % columns * merge + within % merge) * patch;
            for (channel, plane) in values.chunks_exact_mut(patch * patch).enumerate() {
                for (y, line) in plane.chunks_exact_mut(patch).enumerate() {
                    for (value, pixel) in line.iter_mut().zip(&bitmap.row(top + y)[left..]) {
                        *value = normalised[channel][usize::from(pixel[channel])];
                    }
                }
            }
        }
    }

    /// The bitmap that holds a view, and the view's top and left in it.
    fn locate(&self, view: usize) -> (&Bitmap, usize, usize) {
        assert!(view < self.layout.views());
        let Size { width, height } = self.whole.size;
        match &self.tiled {
            Some(tiled) if view + 1 < self.layout.views() => {
                let columns = tiled.size.width / width;
                (tiled, view / columns * height, view % columns * width)
            }
            _ => (&self.whole, 0, 0),
        }
    }
}
