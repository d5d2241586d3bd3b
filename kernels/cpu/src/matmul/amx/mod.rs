//! Products on AMX. The left factor's rows are tokens, and the right factor is a band of weights as it is packed or parked.

mod bf16;
mod blocks;
mod registers;

pub(super) use bf16::multiply_bf16;
pub(super) use blocks::{Buffers, FEWEST_TOKENS, OnTiles};
pub(crate) use registers::Amx;
pub use registers::{Factors, Instruction, Shape};

/// The vectors that work beside the unit.
pub(crate) type Beside = crate::simd::Avx512<true, true>;

/// Rows in a register, and lanes in a band.
const SIDE: usize = 16;
/// From one row of a panel, of gathered inputs or of results to the next.
const ROW_BYTES: usize = size_of::<super::TileRow>();

fn bytes(words: &[f32]) -> &[u8] {
    bytemuck::cast_slice(words)
}
