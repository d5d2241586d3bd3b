//! Block types. The unit's sums are whole numbers, so they give the bits that the vectors give.
//!
//! In a block of 256, a weight times its group's scale fits in 16 bits. Its low and its high byte are multiplied apart, and so
//! the sums stay in the registers for the whole block. Blocks of 32 have a float for a scale, so their sums come out for each.

use super::registers::{Amx, Factors, Registers, Shape};
use super::{Beside, ROW_BYTES, SIDE, bytes};
use crate::input::CELL_WORDS;
use crate::matmul::arithmetic::{add_cell, close_group, has_group_scales, run_start};
use crate::matmul::by_panel::{Panel, Step, Unit};
use crate::matmul::job::TileRow;
use crate::simd::Simd;
use bytemuck::{Pod, Zeroable};
use std::arch::x86_64::{_mm512_mullo_epi16, _mm512_sub_epi16};
use tare_quant::{Format, Vector};

/// Fewer would not repay the arranging of a panel. This is from counting operations, and has not been timed.
pub const FEWEST_TOKENS: usize = 17;

/// One band's sums, for two registers of tokens.
type Sums = [[f32; SIDE]; 2 * SIDE];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Buffers {
    /// A cell of each token, gathered.
    pub(super) inputs: [[f32; CELL_WORDS]; 2 * SIDE],
    /// The high bytes of the weights whose low bytes are the panel's words.
    high: [TileRow; CELL_WORDS],
    /// The sums of the weights' low bytes and of their high bytes, or the sums of each block of 32.
    sums: [Sums; 8],
}

/// Registers 0 to 3 hold sums, 4 and 5 the front and the back half of the tokens, and 6 and 7 weights.
pub struct OnTiles<'a> {
    registers: Registers,
    buffers: &'a mut Buffers,
}

impl<'a> OnTiles<'a> {
    pub fn new<F: Format>(amx: Amx, buffers: &'a mut Buffers) -> Self {
        let depth = if has_group_scales::<F>() { SIDE } else { F::WORDS };
        let shapes = std::array::from_fn(|register| match register {
            0..4 => Shape::FULL,
            4..6 => Shape { rows: SIDE, words: depth },
            _ => Shape { rows: depth, words: SIDE },
        });
        Self { registers: Registers::new(amx, shapes), buffers }
    }

    #[inline(never)]
    fn sum_block_of_256(&mut self, panel: &Panel, row: usize) {
        let Self { registers, buffers } = self;
        registers.zero::<0>();
        registers.zero::<1>();
        registers.zero::<2>();
        registers.zero::<3>();
        for word in (0..CELL_WORDS).step_by(SIDE) {
            load_inputs(registers, buffers, word);
            registers.load::<6>(&bytes(panel.words[word..].as_flattened())[4 * row..], ROW_BYTES);
            registers.multiply::<0, 4, 6>(Factors::SignedByUnsignedBytes);
            registers.multiply::<1, 5, 6>(Factors::SignedByUnsignedBytes);
            registers.load::<7>(&bytes(buffers.high[word..].as_flattened())[4 * row..], ROW_BYTES);
            registers.multiply::<2, 4, 7>(Factors::SignedBytes);
            registers.multiply::<3, 5, 7>(Factors::SignedBytes);
        }
        store::<0, 1>(registers, &mut buffers.sums[0]);
        store::<2, 3>(registers, &mut buffers.sums[1]);
    }

    #[inline(never)]
    fn sum_blocks_of_32(&mut self, panel: &Panel, row: usize, blocks: usize) {
        for block in 0..blocks {
            match block % 2 {
                0 => self.sum_block_of_32::<0, 1, 6>(panel, row, block),
                _ => self.sum_block_of_32::<2, 3, 7>(panel, row, block),
            }
        }
    }

    #[inline(always)]
    fn sum_block_of_32<const FRONT: usize, const BACK: usize, const WEIGHTS: usize>(
        &mut self,
        panel: &Panel,
        row: usize,
        block: usize,
    ) {
        let Self { registers, buffers } = self;
        registers.zero::<FRONT>();
        registers.zero::<BACK>();
        load_inputs(registers, buffers, 8 * block);
        registers.load::<WEIGHTS>(&bytes(panel.words[8 * block..].as_flattened())[4 * row..], ROW_BYTES);
        registers.multiply::<FRONT, 4, WEIGHTS>(Factors::SignedByUnsignedBytes);
        registers.multiply::<BACK, 5, WEIGHTS>(Factors::SignedByUnsignedBytes);
        store::<FRONT, BACK>(registers, &mut buffers.sums[block]);
    }
}

#[inline(always)]
fn load_inputs(registers: &mut Registers, buffers: &Buffers, word: usize) {
    registers.load::<4>(&bytes(buffers.inputs.as_flattened())[4 * word..], ROW_BYTES);
    registers.load::<5>(&bytes(buffers.inputs[SIDE..].as_flattened())[4 * word..], ROW_BYTES);
}

#[inline(always)]
fn store<const FRONT: usize, const BACK: usize>(registers: &mut Registers, sums: &mut Sums) {
    registers.store::<FRONT>(bytemuck::cast_slice_mut(sums), 4 * SIDE);
    registers.store::<BACK>(bytemuck::cast_slice_mut(&mut sums[SIDE..]), 4 * SIDE);
}

impl Unit<Beside> for OnTiles<'_> {
    const TOKENS: usize = 2 * SIDE;

    #[inline(always)]
    fn arrange<F: Format>(&mut self, s: Beside, panel: &mut Panel, rows: usize) {
        if const { !has_group_scales::<F>() } {
            return;
        }
        const LOW_BYTES: u32 = 0x00ff_00ff;
        let zero = s.splat_i(if F::SIGNED { Beside::SIGNED_BIAS } else { F::ZERO } as u32 * 0x0001_0001);
        for (word, (low, high)) in panel.words.iter_mut().zip(&mut self.buffers.high).enumerate() {
            for row in (0..rows).step_by(SIDE) {
                let scale = s.bits(s.load(&panel.scales[word / F::WORDS][row..]));
                let scale = s.or(s.masked(scale, 0xffff), s.shl(scale, 16));
                let weights = s.bits(s.load(&low[row..]));
                // SAFETY: `s` proves the instructions present.
                let (even, odd) = unsafe {
                    (
                        _mm512_mullo_epi16(_mm512_sub_epi16(s.masked(weights, LOW_BYTES), zero), scale),
                        _mm512_mullo_epi16(_mm512_sub_epi16(s.masked(s.shr(weights, 8), LOW_BYTES), zero), scale),
                    )
                };
                let lows = s.or(s.masked(even, LOW_BYTES), s.masked(s.shl(odd, 8), !LOW_BYTES));
                let highs = s.or(s.masked(s.shr(even, 8), LOW_BYTES), s.masked(odd, !LOW_BYTES));
                s.store(s.float_from_bits(lows), &mut low[row..]);
                s.store(s.float_from_bits(highs), &mut high[row..]);
            }
        }
    }

    /// Rows of the registers past the last token hold leftovers.
    #[inline(always)]
    fn multiply<F: Format>(&mut self, s: Beside, step: &Step, out: &mut [TileRow]) {
        for (token, inputs) in self.buffers.inputs[..out.len()].iter_mut().enumerate() {
            inputs.copy_from_slice(&step.cell::<F>(token)[..CELL_WORDS]);
        }
        for row in (0..step.rows).step_by(SIDE) {
            if const { has_group_scales::<F>() } {
                self.sum_block_of_256(step.panel, row);
            } else {
                self.sum_blocks_of_32(step.panel, row, step.groups);
            }
            let scales = step.panel.cell_scales::<_, F>(s, row);
            let sums = &self.buffers.sums;
            for (token, out) in out.iter_mut().enumerate() {
                let cell = step.cell::<F>(token);
                let mut total = s.splat_i(0);
                if const { has_group_scales::<F>() } {
                    total = s.add_i(s.bits(s.load(&sums[0][token])), s.shl(s.bits(s.load(&sums[1][token])), 8));
                } else {
                    for block in 0..step.groups.min(8) {
                        let sum = s.add_i(s.bits(s.load(&sums[block][token])), run_start::<_, F>(s, cell, block));
                        let (scale, shift) = step.panel.scale_and_shift(s, block, row);
                        total = close_group::<_, F>(s, total, sum, scale, shift, cell, block);
                    }
                }
                s.store(add_cell::<_, F>(s, s.load(&out[row..]), total, &scales, cell, step.factor), &mut out[row..]);
            }
        }
    }
}
