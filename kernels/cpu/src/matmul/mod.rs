//! Products of weights and prepared inputs, a tile of rows at a time. The number of tokens chooses the way.
//!
//! Kernels read only packed weights. Any others are packed a little at a time, in the thread's scratch, and so give the
//! same bits.

#[cfg(target_arch = "x86_64")]
pub mod amx;
mod arithmetic;
mod by_panel;
mod direct;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod job;
mod lookahead;
mod packing;
mod unit;

pub use job::{Matrix, TILE_ROWS, TILE_TOKENS, TileRow, Tokens};
pub use packing::{PACKING_BYTES, can_pack, pack};
pub(crate) use unit::MatrixUnit;

use crate::input::Inputs;
use crate::simd::Simd;
use crate::{ALIGNMENT_WORDS, Isa, aligned};
use by_panel::Vectors;
use bytemuck::{Pod, Zeroable};
use job::Job;
use tare_quant::{BlockScales, Form, Format, Visitor};

/// Where a thread readies weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Workspace {
    panel: by_panel::Panel,
    packed: [u8; direct::STRETCH_BYTES],
    #[cfg(target_arch = "x86_64")]
    buffers: amx::Buffers,
}

/// Words of scratch that [`carve`] needs.
pub const SCRATCH_WORDS: usize = size_of::<Workspace>() / 4 + 2 * TILE_TOKENS * TILE_ROWS + ALIGNMENT_WORDS;

/// Cuts a thread's scratch into a workspace and two tiles of results.
pub fn carve(scratch: &mut [f32]) -> (&mut Workspace, [&mut [TileRow]; 2]) {
    let (workspace, tiles) = aligned(scratch).split_at_mut(size_of::<Workspace>() / 4);
    let (first, second) = tiles.as_chunks_mut().0.split_at_mut(TILE_TOKENS);
    (&mut bytemuck::cast_slice_mut(workspace)[0], [first, second])
}

/// Sets `out[t][r]` to the product of row `r` of `tile` and the `t`th token.
/// `next` is the weights that the thread is likely to read next; they are fetched meanwhile.
pub fn multiply(
    isa: Isa,
    tile: Matrix,
    next: &[u8],
    inputs: &Inputs,
    tokens: Tokens,
    workspace: &mut Workspace,
    out: &mut [TileRow],
) {
    let out = &mut out[..tokens.count()];
    out.as_flattened_mut().fill(0.0);
    let product = Product { unit: isa.matrix_unit, tile, next, inputs, tokens, workspace, out };
    #[cfg(target_arch = "x86_64")]
    if let (crate::isa::Proof::Avx512Bf16(s), tare_quant::BlockType::BF16) = (isa.vectors, tile.kind) {
        return product.run::<_, tare_quant::Bf16Pairs>(s);
    }
    let done = with_simd!(isa, |s| tile.kind.visit(OfFormat(s.without_bf16(), product)));
    assert!(done.is_some(), "{} has no kernel", tile.kind);
}

struct Product<'a> {
    unit: Option<MatrixUnit>,
    tile: Matrix<'a>,
    next: &'a [u8],
    inputs: &'a Inputs<'a>,
    tokens: Tokens<'a>,
    workspace: &'a mut Workspace,
    out: &'a mut [TileRow],
}

struct OfFormat<'a, S>(S, Product<'a>);

impl<S: Simd> Visitor for OfFormat<'_, S> {
    type Output = ();

    fn visit<F: Format>(self) {
        let Self(s, product) = self;
        if const { matches!(F::FORM, Form::F32) } {
            product.run::<_, F>(s.for_floats());
        } else {
            product.run::<_, F>(s);
        }
    }
}

impl Product<'_> {
    fn run<S: Simd, F: Format>(self, s: S) {
        let Self { unit, tile, next, inputs, tokens, workspace, out } = self;
        let row_bytes = tile.row_bytes();
        let rows = tile.bytes.len() / row_bytes;
        assert!(out.len() <= TILE_TOKENS && rows <= TILE_ROWS);
        assert!(tile.scales.is_none_or(|scales| scales.first_row % BlockScales::SIDE + rows <= BlockScales::SIDE));
        let cells = inputs.cells(F::FORM, tile.columns);
        let job = &Job { tile, row_bytes, rows, next, cells, token_words: inputs.layout.row_words(), tokens };
        if unit.is_some_and(|unit| unit.multiply::<F>(job, workspace, out)) {
            return;
        }
        let Workspace { panel, packed, .. } = workspace;
        // A panel wastes its other vectors on a single band.
        if direct::suits::<S, F>(out.len()) || rows <= S::LANES {
            direct::multiply::<S, F>(s, job, packed, out);
        } else if const { S::TILE_VECTORS == 2 && !(S::NARROW_DOT && F::FORM.is_integer()) } {
            // A fused product takes four cycles, and two start in each, so the six sums of three tokens would leave them idle.
            compiled!(s, by_panel::multiply::<S, F, _>(s, Vectors::<6>, job, panel, packed, out));
        } else {
            compiled!(s, by_panel::multiply::<S, F, _>(s, Vectors::<3>, job, panel, packed, out));
        }
    }
}
