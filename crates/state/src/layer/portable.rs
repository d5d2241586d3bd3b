//! Writing and reading a cache on any device, with Candle's own operations.
//!
//! Those cannot pack or unpack bits, so quantised rows pass through main memory and the scalar code.

use std::ops::Range;

use candle_core::{D, DType, Device, Result, Tensor};
use tare_cpu::Isa;
use tare_cpu::thread_pool::{ThreadPool, Workers};
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS, MEAN, Pairs, flip};
use tare_quant::{RowFormat, hadamard};

use crate::layer::Layer;
use crate::layer::store::{Store, Tiers};

impl Layer {
    /// Readies a tiered type's window for `position`, and returns how many tokens then fit.
    pub fn ready(&mut self, position: usize, pairs: Pairs) -> Result<usize> {
        let room = self.keys.ready(position, pairs)?.min(self.values.ready(position, pairs)?);
        Ok(room.min(self.room_in_ring(position)))
    }

    /// Stores tokens that fit, from queries, keys and values that are each `(1, heads, tokens, head_dim)`.
    pub fn put(&mut self, position: usize, [queries, keys, values]: &[Tensor; 3]) -> Result<()> {
        let row = self.take_rows(position, keys.dim(2)?);
        self.keys.put(row, keys)?;
        self.values.put(row, values)?;
        self.keys.add_powers(position, queries)
    }

    /// The first `length` positions in order, as runs that [`Store::held`] can read. None is longer than `most`,
    /// which is whole blocks.
    pub fn runs(&self, length: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
        let retired = self.retired_tokens();
        let first = if retired == 0 { 0 } else { FIRST_TOKENS };
        let tiers = [0..first, first..first + retired, first + retired..length];
        tiers.into_iter().flat_map(move |tier| tier.clone().step_by(most).map(move |at| at..tier.end.min(at + most)))
    }
}

/// A copy in main memory of some of a tensor's third axis.
fn fetched(tensor: &Tensor, first: usize, count: usize) -> Result<Tensor> {
    match count {
        0 => Ok(tensor.clone()),
        _ => tensor.narrow(2, first, count)?.force_contiguous()?.to_device(&Device::Cpu),
    }
}

/// Some runs of a tensor's third axis, joined on its own device.
fn gathered(tensor: &Tensor, runs: impl Iterator<Item = Range<usize>>) -> Result<Tensor> {
    let parts = runs.map(|run| tensor.narrow(2, run.start, run.len())?.force_contiguous());
    Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 2)
}

fn send(tensor: &Tensor, first: usize, part: &Tensor) -> Result<()> {
    match part.elem_count() {
        0 => Ok(()),
        _ => tensor.slice_set(&part.contiguous()?.to_device(tensor.device())?, 2, first),
    }
}

/// Stored rows in main memory as `(1, heads, tokens, head_dim)`.
fn decoded(rows: &Tensor, format: RowFormat, head_dim: usize) -> Result<Tensor> {
    let (_, heads, tokens, row_bytes) = rows.dims4()?;
    let bytes = rows.flatten_all()?.to_vec1::<u8>()?;
    let mut values = vec![0.0; heads * tokens * head_dim];
    for (row, values) in bytes.chunks_exact(row_bytes).zip(values.chunks_exact_mut(head_dim)) {
        format.decode(row, values);
    }
    Tensor::from_vec(values, (1, heads, tokens, head_dim), &Device::Cpu)
}

fn rotated(heads: &Tensor) -> Result<Vec<f32>> {
    let mut values = heads.flatten_all()?.to_vec1()?;
    values.chunks_exact_mut(heads.dim(D::Minus1)?).for_each(hadamard);
    Ok(values)
}

impl Store {
    fn ready(&mut self, position: usize, pairs: Pairs) -> Result<usize> {
        if let Some((shift, tiers)) = self.count_shift(position).zip(self.tiers.as_ref()) {
            // The CPU's code moves the block, in a copy that has no other.
            let block = self.moving_block(shift);
            let whole = |tensor: &Tensor| fetched(tensor, 0, tensor.dim(2)?);
            let window = whole(&tiers.window)?;
            let balance = whole(&tiers.balance)?;
            let rows = fetched(&self.rows, block * BLOCK_TOKENS, BLOCK_TOKENS)?;
            let copied = Tiers { window, means: fetched(&tiers.means, block, 1)?, balance, blocks: 1 };
            let copy = Self { rows, tiers: Some(copied), pages: None, ..*self };

            let scratch = &mut vec![0.0; tare_cpu::attention::scratch_words(1, self.head_dim)];
            let workers = &mut Workers { isa: Isa::best_vectors(), thread_pool: &mut ThreadPool::new(1), scratch };
            copy.shift_block(workers, shift, 0, position, pairs);

            let copied = copy.tiers.expect("made above");
            send(&self.rows, block * BLOCK_TOKENS, &copy.rows)?;
            send(&tiers.means, block, &copied.means)?;
            send(&tiers.window, 0, &copied.window)?;
            send(&tiers.balance, 0, &copied.balance)?;
        }
        Ok(self.room_in_window(position))
    }

    fn put(&self, row: usize, fresh: &Tensor) -> Result<()> {
        let tensor = self.tiers.as_ref().map_or(&self.rows, |tiers| &tiers.window);
        let rows = if tensor.dtype() == DType::U8 {
            let values = rotated(fresh)?;
            let row_bytes = tensor.dim(3)?;
            let mut bytes = vec![0; values.len() / self.head_dim * row_bytes];
            for (values, row) in values.chunks_exact(self.head_dim).zip(bytes.chunks_exact_mut(row_bytes)) {
                self.kind.row_format().encode(values, row);
            }
            Tensor::from_vec(bytes, (1, self.heads, (), row_bytes), &Device::Cpu)?
        } else {
            fresh.to_dtype(tensor.dtype())?
        };
        let mut done = 0;
        for run in self.live_rows(row..row + fresh.dim(2)?) {
            send(tensor, run.start, &rows.narrow(2, done, run.len())?)?;
            done += run.len();
        }
        Ok(())
    }

    /// Adds up each channel's power in the queries, but for the very first token's, until a block has retired.
    fn add_powers(&self, position: usize, queries: &Tensor) -> Result<()> {
        let Some(tiers) = self.tiers.as_ref().filter(|tiers| tiers.blocks == 0 && tiers.balance.elem_count() > 0)
        else {
            return Ok(());
        };
        let mut powers = tiers.balance.narrow(2, 0, 1)?;
        let skipped = usize::from(position == 0);
        if position == 0 {
            powers = powers.zeros_like()?;
        }
        if let tokens @ 1.. = queries.dim(2)? - skipped {
            let squares = queries.narrow(2, skipped, tokens)?.sqr()?.reshape((1, self.heads, (), self.head_dim))?;
            powers = (powers + squares.sum_keepdim(2)?)?;
        }
        send(&tiers.balance, 0, &powers)
    }

    /// One of [`Layer::runs`] in f32, `(1, heads, tokens, head_dim)`, with every transform undone.
    pub fn held(&self, positions: Range<usize>) -> Result<Tensor> {
        let format = self.kind.row_format();
        let head_dim = self.head_dim;
        let count = positions.len();
        let floats = |tensor: &Tensor, first| tensor.narrow(2, first, count)?.to_dtype(DType::F32)?.contiguous();
        let runs = |first: usize| self.paging().runs(first..first + count);
        let rows = |first| decoded(&gathered(&self.rows, runs(first))?.to_device(&Device::Cpu)?, format, head_dim);
        let placed = |values| Tensor::from_vec(values, (1, self.heads, count, head_dim), self.rows.device());
        let Some(tiers) = &self.tiers else {
            let first = positions.start;
            return if self.kind.is_quantized() {
                placed(rotated(&rows(first)?)?)
            } else {
                floats(&gathered(&self.rows, runs(first))?, 0)
            };
        };
        let first = match positions.start.checked_sub(FIRST_TOKENS) {
            None => return floats(&tiers.window, positions.start),
            Some(first) if first < self.retired_tokens() => first,
            Some(_) => return floats(&tiers.window, positions.start - self.retired_tokens()),
        };
        let means = gathered(&tiers.means, runs(first).map(|run| run.start / BLOCK_TOKENS..run.end / BLOCK_TOKENS))?;
        let means = decoded(&means.to_device(&Device::Cpu)?, MEAN, head_dim)?;
        let blocks = rows(first)?.reshape((1, self.heads, (), BLOCK_TOKENS, head_dim))?;
        let mut held = rotated(&blocks.broadcast_add(&means.unsqueeze(3)?)?)?;
        let shaped = if self.kind.is_shaped() { &mut held[..] } else { &mut [] };
        for (index, head) in shaped.chunks_exact_mut(head_dim).enumerate() {
            flip(first + index % count, head, 1);
        }
        let held = placed(held)?;
        if tiers.balance.elem_count() == 0 { Ok(held) } else { held.broadcast_mul(&tiers.balance.narrow(2, 1, 1)?) }
    }
}
