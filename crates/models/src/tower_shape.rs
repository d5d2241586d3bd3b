//! What an image tower has beside the sizes of its layers.

use tare_images::Cutting;

#[derive(Clone, Debug, PartialEq)]
pub struct Tower {
    pub design: Design,
    pub cutting: Cutting,
    /// Rows of the position table, which is square.
    pub table_rows: usize,
    /// The decoder's hidden size.
    pub out_width: usize,
    /// The layers that have a merger of their own.
    pub deepstack: Vec<usize>,
    /// The file has a matrix for each of the two frames that an image is fed as, and not one for both.
    pub has_frames_apart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Design {
    Qwen,
    SmolVlm,
}

impl Tower {
    /// The patches that become one token.
    pub fn group(&self) -> usize {
        self.cutting.merge * self.cutting.merge
    }

    /// The values that it yields for a token.
    pub fn token_values(&self) -> usize {
        self.out_width * (1 + self.deepstack.len())
    }
}
