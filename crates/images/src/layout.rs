//! How many tokens an image becomes. The arithmetic is in `f64` and in transformers' order, so that it rounds alike.

use crate::cutting::{Cutting, Sizing};
use crate::limits::MAX_ASPECT_RATIO;
use crate::size::Size;

/// transformers scales no tiled image beyond this.
const MAX_TILED_EDGE: usize = 4096;

/// The views of one image, which are all of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The tokens down one view.
    pub rows: usize,
    /// The tokens across one view.
    pub columns: usize,
    /// The rows and columns of tiles, if the image is split.
    pub tiles: Option<(usize, usize)>,
    /// The size to which the image is resized first.
    pub(crate) scaled: Size,
}

impl Layout {
    pub fn views(&self) -> usize {
        self.tiles.map_or(1, |(rows, columns)| rows * columns + 1)
    }

    /// The tokens of all views together.
    pub fn tokens(&self) -> usize {
        self.views() * self.rows * self.columns
    }
}

impl Cutting {
    /// transformers' layout if that is within `max_tokens`, or else a smaller one that is.
    /// No layout is under [`Self::least_tokens`].
    pub fn layout(&self, size: Size, max_tokens: usize) -> Layout {
        match self.sizing {
            Sizing::Area { min_pixels, max_pixels } => self.by_area(size, min_pixels, max_pixels, max_tokens.max(1)),
            Sizing::Tiles { longest_edge, tile } => {
                let mut edge = longest_edge;
                loop {
                    let layout = self.in_tiles(size, edge, tile);
                    if layout.tokens() <= max_tokens || layout.tiles.is_none() {
                        return layout;
                    }
                    edge = (edge - 1) / tile * tile;
                }
            }
        }
    }

    /// The lowest cap that every image can meet.
    pub fn least_tokens(&self) -> usize {
        match self.sizing {
            Sizing::Area { .. } => 1,
            Sizing::Tiles { tile, .. } => (tile / self.token_side()).pow(2),
        }
    }

    /// No image has more tokens than this, even without a cap.
    pub fn most_tokens(&self) -> usize {
        match self.sizing {
            Sizing::Area { min_pixels, max_pixels } => {
                let token_pixels = self.token_side().pow(2);
                let longest_side = |pixels: usize| (pixels.saturating_mul(MAX_ASPECT_RATIO) / token_pixels).isqrt();
                // A thin image keeps one token of width, which can take it over the maximum.
                let shrunk = (max_pixels / token_pixels).max(longest_side(max_pixels));
                // Rounding up adds at most a row and a column.
                let shortest_side = longest_side(min_pixels) / MAX_ASPECT_RATIO;
                let stretched = min_pixels / token_pixels + longest_side(min_pixels) + shortest_side + 3;
                shrunk.max(stretched)
            }
            Sizing::Tiles { longest_edge, tile } => {
                self.in_tiles(Size { width: 1, height: 1 }, longest_edge, tile).tokens()
            }
        }
    }

    /// No single view has more tokens than this under the cap.
    pub fn most_view_tokens(&self, max_tokens: usize) -> usize {
        match self.sizing {
            Sizing::Area { .. } => self.most_tokens().min(max_tokens.max(1)),
            Sizing::Tiles { .. } => self.least_tokens(),
        }
    }

    fn by_area(&self, size: Size, min_pixels: usize, max_pixels: usize, max_tokens: usize) -> Layout {
        let side = self.token_side();
        let sides = [size.height as f64, size.width as f64];
        let area = size.pixels() as f64;
        let within = |pixels: usize| {
            let shrink = (area / pixels as f64).sqrt();
            sides.map(|length| ((length / shrink / side as f64) as usize).max(1))
        };

        let [mut rows, mut columns] = sides.map(|length| (length / side as f64).round_ties_even() as usize);
        let rounded_pixels = rows * columns * side * side;
        if rounded_pixels > max_pixels {
            [rows, columns] = within(max_pixels);
        } else if rounded_pixels < min_pixels.max(1) {
            let stretch = (min_pixels.max(1) as f64 / area).sqrt();
            [rows, columns] = sides.map(|length| (length * stretch / side as f64).ceil() as usize);
        }
        if rows * columns > max_tokens {
            [rows, columns] = within(max_pixels.min(max_tokens * side * side));
            // The short side of a thin image stops at one token, so the long side gives way.
            rows = rows.min(max_tokens);
            columns = columns.min(max_tokens / rows);
        }
        Layout { rows, columns, tiles: None, scaled: Size { width: columns * side, height: rows * side } }
    }

    fn in_tiles(&self, size: Size, edge: usize, tile: usize) -> Layout {
        let even = |length: usize| length.next_multiple_of(2).max(1);
        let mut scaled = with_long_side(size, edge, even);
        if edge > MAX_TILED_EDGE {
            scaled = with_long_side(scaled, MAX_TILED_EDGE, |length| length.max(1));
        }
        let whole_tiles = |length: usize| length.max(1).next_multiple_of(tile);
        let tiled = with_long_side(scaled, whole_tiles(edge.min(MAX_TILED_EDGE)), whole_tiles);
        let tiles = if edge > tile { Some((tiled.height / tile, tiled.width / tile)) } else { None };
        let side_tokens = tile / self.token_side();
        Layout { rows: side_tokens, columns: side_tokens, tiles, scaled }
    }
}

/// Scales `size` so that its longer side is `long`. The other side is rounded down, and then by `round`.
fn with_long_side(size: Size, long: usize, round: impl Fn(usize) -> usize) -> Size {
    let ratio = size.width as f64 / size.height as f64;
    if size.width >= size.height {
        Size { width: long, height: round((long as f64 / ratio) as usize) }
    } else {
        Size { width: round((long as f64 * ratio) as usize), height: long }
    }
}
