//! How far logits may be from transformers'. `library/tolerances.rs` shows that each catches a planted fault.

use crate::{BLOCKS_MODEL, RARE_BLOCKS_MODEL, relative_error, worst_error};

#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    /// For the largest difference.
    Worst(f32),
    /// For [`relative_error`].
    Relative(f32),
}

/// Arithmetic in f32 throughout.
pub const F32: Tolerance = Tolerance::Worst(1e-4);
/// The same, over hundreds of positions or more.
pub const F32_FAR: Tolerance = Tolerance::Worst(5e-4);
/// The same on the portable path, where weights that are stored in f32 are not rounded.
pub const F32_PORTABLE: Tolerance = Tolerance::Relative(1e-5);
/// Activations rounded to 16 bits.
pub const HALF: Tolerance = Tolerance::Relative(0.015);
/// The same for a few positions, whose errors do not average out.
pub const HALF_ONE_ROW: Tolerance = Tolerance::Relative(0.02);
/// Activations rounded to 8 bits, in the one layer of [`BLOCKS_MODEL`].
pub const BLOCKS: Tolerance = Tolerance::Relative(0.025);
/// The same for one position.
pub const BLOCKS_ONE_ROW: Tolerance = Tolerance::Relative(0.045);
/// Activations rounded to 8 bits, in two layers: those of [`RARE_BLOCKS_MODEL`], or of gpt-oss in MXFP4.
pub const RARE_BLOCKS: Tolerance = Tolerance::Relative(0.04);
pub const F16_CACHE: Tolerance = Tolerance::Relative(1e-3);
pub const BF16_CACHE: Tolerance = Tolerance::Relative(5e-3);
pub const Q8_0_CACHE: Tolerance = Tolerance::Relative(0.015);

impl Tolerance {
    /// For a model whose activations are rounded to suit its weights.
    pub fn rounded(model: &str) -> Self {
        match model {
            BLOCKS_MODEL => BLOCKS,
            RARE_BLOCKS_MODEL | "gpt-oss" | "gpt-oss/model.gguf" => RARE_BLOCKS,
            _ => HALF,
        }
    }

    /// The error, if it is too large or not a number.
    pub fn exceeded(self, found: &[f32], expected: &[f32]) -> Option<f32> {
        let (error, most) = match self {
            Self::Worst(most) => (worst_error(found, expected), most),
            Self::Relative(most) => (relative_error(found, expected), most),
        };
        (error.is_nan() || error >= most).then_some(error)
    }

    #[track_caller]
    pub fn assert(self, found: &[f32], expected: &[f32], case: &str) {
        if let Some(error) = self.exceeded(found, expected) {
            panic!("{case}: an error of {error} is past {self:?}");
        }
    }
}
