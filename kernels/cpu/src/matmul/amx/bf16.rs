//! BF16 weights. The unit adds in an order of its own, so it takes one token too, which then has the bits that it has among many.

use super::registers::{Amx, Factors, Registers, Shape};
use super::{Beside, Buffers, ROW_BYTES, SIDE, bytes};
use crate::input::CELL_WORDS;
use crate::matmul::job::{Job, TileRow};
use crate::matmul::packing::packed_stretch;
use crate::prefetch::Fetcher;
use tare_quant::Bf16Pairs;

const CELL_BYTES: usize = 4 * CELL_WORDS;
const REGISTER_BYTES: usize = 4 * SIDE * SIDE;

/// Sets `out` to the tile's products. Registers 0 to 3 hold the four bands' sums for whole rows, 4 and 5 take turns with the inputs,
/// and 6 and 7 with the weights.
pub fn multiply_bf16(s: Beside, amx: Amx, job: &Job, buffers: &mut Buffers, room: &mut [u8], out: &mut [TileRow]) {
    let steps = out.len().div_ceil(SIDE) * job.rows.div_ceil(SIDE) * job.row_bytes.div_ceil(4 * SIDE);
    let mut ahead = Fetcher::new(job.next, steps);
    for (first_token, out) in (0..).step_by(SIDE).zip(out.chunks_mut(SIDE)) {
        let tokens = Shape { rows: out.len(), words: SIDE };
        let mut registers = Registers::new(amx, std::array::from_fn(|it| if it < 6 { tokens } else { Shape::FULL }));
        for (cell, start) in (0..job.row_bytes).step_by(CELL_BYTES).enumerate() {
            for (token, inputs) in (first_token..).zip(&mut buffers.inputs[..out.len()]) {
                inputs.copy_from_slice(&job.cells[job.token_start(token) + cell * CELL_WORDS..][..CELL_WORDS]);
            }
            let inputs = bytes(buffers.inputs.as_flattened());
            for row in (0..job.rows).step_by(SIDE) {
                let within = start..job.row_bytes.min(start + CELL_BYTES);
                let weights = packed_stretch::<_, Bf16Pairs>(s, job, row, within, None, room);
                for (step, weights) in weights.chunks_exact(REGISTER_BYTES).enumerate() {
                    ahead.step();
                    let inputs = &inputs[step * 4 * SIDE..];
                    match step % 2 {
                        0 => add::<4, 6>(&mut registers, row / SIDE, inputs, weights),
                        _ => add::<5, 7>(&mut registers, row / SIDE, inputs, weights),
                    }
                }
            }
        }
        let out: &mut [u8] = bytemuck::cast_slice_mut(out);
        registers.store::<0>(out, ROW_BYTES);
        registers.store::<1>(&mut out[4 * SIDE..], ROW_BYTES);
        registers.store::<2>(&mut out[8 * SIDE..], ROW_BYTES);
        registers.store::<3>(&mut out[12 * SIDE..], ROW_BYTES);
    }
}

#[inline(always)]
fn add<const LEFT: usize, const RIGHT: usize>(registers: &mut Registers, band: usize, inputs: &[u8], weights: &[u8]) {
    registers.load::<LEFT>(inputs, ROW_BYTES);
    registers.load::<RIGHT>(weights, 4 * SIDE);
    match band {
        0 => registers.multiply::<0, LEFT, RIGHT>(Factors::Bf16Pairs),
        1 => registers.multiply::<1, LEFT, RIGHT>(Factors::Bf16Pairs),
        2 => registers.multiply::<2, LEFT, RIGHT>(Factors::Bf16Pairs),
        _ => registers.multiply::<3, LEFT, RIGHT>(Factors::Bf16Pairs),
    }
}
