//! The ids that stand for an image's rows among a prompt's tokens.
//!
//! Each is outside any vocabulary, says where its row is in the picture, and carries 29 bits of a hash of the picture. So
//! whatever compares or hashes tokens tells two images apart, and positions follow from the tokens alone.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use tare_images::{Image, Layout};

const IMAGE_BIT: u32 = 1 << 31;
const HASH_BITS: u32 = 29;
/// So many rows carry all of the hash.
const TELLING_ROWS: usize = u128::BITS.div_ceil(HASH_BITS) as usize;

/// Where a row is, in reading order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spot {
    OpensImage,
    OpensLine,
    InLine,
}

/// Whether a prompt's id stands for a row of an image, and not for a token of the vocabulary.
pub fn is_image(id: u32) -> bool {
    id & IMAGE_BIT != 0
}

pub(crate) fn spot(id: u32) -> Spot {
    match (id & !IMAGE_BIT) >> HASH_BITS {
        0 => Spot::OpensImage,
        1 => Spot::OpensLine,
        _ => Spot::InLine,
    }
}

/// The most of the first `shared` of `tokens` that equal ids prove to be the same. An image's first few ids do not.
pub fn proven_prefix(tokens: &[u32], shared: usize) -> usize {
    let rows = tokens[..shared].iter().rev().take(TELLING_ROWS).take_while(|&&id| is_image(id)).count();
    if rows < TELLING_ROWS { shared - rows } else { shared }
}

/// The run of a prompt's tokens whose rows come from one view of an image: all of it, or a tile.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageSpan {
    pub image: Image,
    pub layout: Layout,
    pub view: usize,
    /// An image's rows are reused only under the same salt, or a quick reply would show what someone else had sent.
    pub salt: Option<Arc<str>>,
    start: usize,
    key: u128,
}

impl ImageSpan {
    /// `tower` tells the model's tower from another that might be used with it.
    pub fn new(start: usize, image: Image, layout: Layout, view: usize, tower: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        (tower, layout.rows, layout.columns, layout.tiles, view).hash(&mut hasher);
        let key = image.hash() ^ u128::from(hasher.finish());
        Self { image, layout, view, salt: None, start, key }
    }

    /// Its place among the prompt's tokens.
    pub fn places(&self) -> Range<usize> {
        self.start..self.start + self.layout.rows * self.layout.columns
    }

    /// One for each of its places.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        (0..self.places().len()).map(|row| {
            let spot = match row {
                0 => Spot::OpensImage,
                _ if row.is_multiple_of(self.layout.columns) => Spot::OpensLine,
                _ => Spot::InLine,
            };
            let bits = self.key.rotate_right((row % TELLING_ROWS) as u32 * HASH_BITS) as u32;
            IMAGE_BIT | (spot as u32) << HASH_BITS | bits & ((1 << HASH_BITS) - 1)
        })
    }
}
