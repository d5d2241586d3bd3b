//! A vision tower's rules for its input.

/// How images become patches. A view is a picture that the tower sees on its own: a whole image, or a tile of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Cutting {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of a token, in patches.
    pub merge: usize,
    pub mean: [f32; 3],
    pub std: [f32; 3],
    pub sizing: Sizing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// One view of about the image's shape, with an area in this range. This is `smart_resize` in transformers.
    Area { min_pixels: usize, max_pixels: usize },
    /// The image is scaled to `longest_edge` and stretched to whole tiles, `tile` pixels square. The views are the
    /// tiles row by row, and then the whole image at the size of one. This is Idefics3's processor in transformers.
    Tiles { longest_edge: usize, tile: usize },
}

impl Cutting {
    /// The numbers in one patch.
    pub fn patch_values(&self) -> usize {
        3 * self.patch * self.patch
    }

    /// The side of a token, in pixels.
    pub(crate) fn token_side(&self) -> usize {
        self.patch * self.merge
    }
}
