//! Stock Candle in f32: slow, plain, and the test of the other back ends.

use crate::{Attention, Backend, Feed, Gated, Keep, Linear, Norm, Rotary, Routed, Weight};
use candle_core::{D, DType, Device, IndexOp, Result, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::{rope, rope_i};
use tare_cpu::Isa;
use tare_cpu::team::{Team, Workers};
use tare_formats::DecoderShape;
use tare_kv::{Projected, Store};
use tare_quant::tiers::{FIRST_TOKENS, MEAN};
use tare_quant::{RowFormat, hadamard};

/// Values of a matrix that are widened at a time.
const WIDENED_VALUES: usize = 1 << 22;

pub struct Reference {
    head_dim: usize,
    interleaved: bool,
    /// `(rows, hidden)`.
    stream: Tensor,
    /// Cosines and sines, each `(rows, head_dim / 2)`.
    angles: [Tensor; 2],
    /// Queries, keys and values, each `(1, heads, rows, head_dim)`.
    projected: [Tensor; 3],
    /// `(rows, heads × head_dim)`.
    attended: Tensor,
    /// For the scalar code that encodes the cache's rows.
    scratch: Vec<f32>,
}

impl Reference {
    pub fn new(shape: &DecoderShape) -> Result<Self> {
        let empty = Tensor::zeros(0, DType::F32, &Device::Cpu)?;
        Ok(Self {
            head_dim: shape.head_dim,
            interleaved: shape.rope.interleaved,
            stream: empty.clone(),
            angles: std::array::from_fn(|_| empty.clone()),
            projected: std::array::from_fn(|_| empty.clone()),
            attended: empty,
            scratch: vec![0.0; tare_cpu::attention::scratch_words(1, shape.head_dim)],
        })
    }
}

fn product(x: &Tensor, weight: &Weight) -> Result<Tensor> {
    let step = WIDENED_VALUES.div_ceil(weight.columns());
    let part = |first: usize| x.matmul(&weight.widen(first..weight.rows().min(first + step))?.t()?);
    Tensor::cat(&(0..weight.rows()).step_by(step).map(part).collect::<Result<Vec<_>>>()?, 1)
}

fn linear(x: &Tensor, linear: &Linear) -> Result<Tensor> {
    let y = product(x, &linear.weight)?;
    linear.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
}

fn normed(x: &Tensor, norm: &Norm) -> Result<Tensor> {
    rms_norm(&x.contiguous()?, &norm.weight, norm.eps)
}

fn gated(x: &Tensor, gated: &Gated) -> Result<Tensor> {
    product(&(product(x, &gated.gate)?.silu()? * product(x, &gated.up)?)?, &gated.down)
}

/// `(1, heads, tokens, bytes)` of stored rows as `(1, heads, tokens, head_dim)`, by the scalar decoder.
fn decoded(rows: &Tensor, format: RowFormat, head_dim: usize) -> Result<Tensor> {
    let (_, heads, tokens, row_bytes) = rows.dims4()?;
    let (bytes, mut values) = (rows.flatten_all()?.to_vec1::<u8>()?, vec![0.0; heads * tokens * head_dim]);
    for (row, values) in bytes.chunks_exact(row_bytes).zip(values.chunks_exact_mut(head_dim)) {
        format.decode(row, values);
    }
    Tensor::from_vec(values, (1, heads, tokens, head_dim), &Device::Cpu)
}

fn rotated(heads: &Tensor) -> Result<Tensor> {
    let mut values = heads.flatten_all()?.to_vec1()?;
    values.chunks_exact_mut(heads.dim(D::Minus1)?).for_each(hadamard);
    Tensor::from_vec(values, heads.shape(), &Device::Cpu)
}

/// The first `length` tokens of a store in f32, `(1, heads, length, head_dim)`, with every transform undone.
fn held(store: &Store, length: usize) -> Result<Tensor> {
    let (format, head_dim, retired) = (store.kind.row_format(), store.head_dim, store.retired_tokens());
    let Some(tiers) = &store.tiers else {
        let rows = store.rows.narrow(2, 0, length)?;
        return if store.kind.is_quantized() {
            rotated(&decoded(&rows, format, head_dim)?)
        } else {
            rows.to_dtype(DType::F32)
        };
    };
    let window = tiers.window.narrow(2, 0, length - retired)?.to_dtype(DType::F32)?;
    if retired == 0 {
        return Ok(window);
    }
    let means = decoded(&tiers.means.narrow(2, 0, tiers.blocks)?, MEAN, head_dim)?;
    let rows = decoded(&store.rows.narrow(2, 0, retired)?, format, head_dim)?;
    let blocks = rows.reshape((1, store.heads, tiers.blocks, (), head_dim))?.broadcast_add(&means.unsqueeze(3)?)?;
    let mut rows = rotated(&blocks.reshape(rows.shape())?)?;
    if tiers.balance.dim(2)? > 0 {
        rows = rows.broadcast_mul(&tiers.balance.narrow(2, 1, 1)?)?;
    }
    Tensor::cat(&[window.i((.., .., ..FIRST_TOKENS))?, rows, window.i((.., .., FIRST_TOKENS..))?], 2)
}

/// Causal attention of the last `rows` positions; the result is `(rows, heads × head_dim)`.
fn attention(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    let ((_, heads, rows, head_dim), (_, kv_heads, length, _)) = (queries.dims4()?, keys.dims4()?);
    let hidden = |row: usize, key: usize| if key + rows > length + row { f32::NEG_INFINITY } else { 0.0 };
    let mask = (0..rows).flat_map(|row| (0..length).map(move |key| hidden(row, key))).collect();
    let mask = Tensor::from_vec(mask, (rows, length), &Device::Cpu)?;
    let head = |head: usize| {
        let shared = |tensor: &Tensor| tensor.get(0)?.get(head / (heads / kv_heads));
        let scores = (queries.get(0)?.get(head)?.matmul(&shared(keys)?.t()?)? / (head_dim as f64).sqrt())?;
        softmax_last_dim(&(scores + &mask)?)?.matmul(&shared(values)?)
    };
    Tensor::cat(&(0..heads).map(head).collect::<Result<Vec<_>>>()?, 1)
}

impl Backend for Reference {
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()> {
        let ids = Tensor::from_iter(feeds.iter().flat_map(|feed| feed.tokens).copied(), &Device::Cpu)?;
        self.stream = table.tensor().embedding(&ids)?;
        let mut angles = vec![0.0; ids.elem_count() * self.head_dim];
        let positions = feeds.iter().flat_map(|feed| (feed.sequence.tokens().len()..).take(feed.tokens.len()));
        for (position, angles) in positions.zip(angles.chunks_exact_mut(self.head_dim)) {
            rotary.angles(position, angles);
        }
        let (angles, pairs) = (Tensor::from_vec(angles, ((), self.head_dim), &Device::Cpu)?, self.head_dim / 2);
        self.angles = [angles.narrow(1, 0, pairs)?.contiguous()?, angles.narrow(1, pairs, pairs)?.contiguous()?];
        Ok(())
    }

    fn project(&mut self, attention: &Attention) -> Result<()> {
        let x = normed(&self.stream, &attention.norm)?;
        for (which, projection) in attention.projections.iter().enumerate() {
            let mut heads = linear(&x, projection)?.reshape((1, x.dim(0)?, (), self.head_dim))?.transpose(1, 2)?;
            if which < 2 {
                if let Some(norms) = &attention.head_norms {
                    heads = normed(&heads, &norms[which])?;
                }
                let rotate = if self.interleaved { rope_i } else { rope };
                heads = rotate(&heads.contiguous()?, &self.angles[0], &self.angles[1])?;
            }
            self.projected[which] = heads;
        }
        Ok(())
    }

    fn attend(&mut self, layer: usize, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let (mut first, mut attended, mut streams) = (0, Vec::new(), Vec::new());
        let workers = &mut Workers { isa: Isa::SCALAR, team: &mut Team::new(1), scratch: &mut self.scratch };
        for feed in feeds {
            let (start, end, mut position) = (first, first + feed.tokens.len(), feed.sequence.tokens().len());
            let (cache, mut parts) = (feed.sequence.layer_mut(layer), Vec::new());
            while first < end {
                let flat = |which: usize| {
                    self.projected[which].i((0, .., first..end))?.transpose(0, 1)?.flatten_all()?.to_vec1()
                };
                let (queries, keys, values) = (&flat(0)?, &flat(1)?, &flat(2)?);
                let stored = cache
                    .append(workers, Projected { position, queries, keys, values, interleaved: self.interleaved })?;
                position += stored;
                let queries = self.projected[0].narrow(2, first, stored)?;
                parts.push(attention(&queries, &held(&cache.keys, position)?, &held(&cache.values, position)?)?);
                first += stored;
            }
            let kept = if keep == Keep::All { start } else { end - 1 };
            attended.push(Tensor::cat(&parts, 0)?.i(kept - start..)?);
            streams.push(self.stream.i(kept..end)?);
        }
        (self.attended, self.stream) = (Tensor::cat(&attended, 0)?, Tensor::cat(&streams, 0)?);
        Ok(())
    }

    fn add_output(&mut self, output: &Linear) -> Result<()> {
        self.stream = (&self.stream + linear(&self.attended.contiguous()?, output)?)?;
        Ok(())
    }

    fn add_gated(&mut self, norm: &Norm, weights: &Gated) -> Result<()> {
        self.stream = (&self.stream + gated(&normed(&self.stream, norm)?, weights)?)?;
        Ok(())
    }

    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()> {
        let x = normed(&self.stream, norm)?;
        let shares = softmax_last_dim(&product(&x, &routed.router)?.contiguous()?)?;
        let mut takers = vec![(Vec::new(), Vec::new()); routed.experts.len()];
        for (row, shares) in shares.to_vec2::<f32>()?.iter().enumerate() {
            let mut chosen: Vec<usize> = (0..shares.len()).collect();
            chosen.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
            chosen.truncate(routed.active);
            let total = if routed.normalize { chosen.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
            for expert in chosen {
                takers[expert].0.push(row as u32);
                takers[expert].1.push(shares[expert] / total);
            }
        }
        for (expert, (rows, weights)) in routed.experts.iter().zip(takers).filter(|(_, taken)| !taken.0.is_empty()) {
            let (rows, weights) = (Tensor::new(rows, &Device::Cpu)?, Tensor::new(weights, &Device::Cpu)?);
            let y = gated(&x.index_select(&rows, 0)?, expert)?.broadcast_mul(&weights.unsqueeze(D::Minus1)?)?;
            self.stream = self.stream.contiguous()?.index_add(&rows, &y.contiguous()?, 0)?;
        }
        Ok(())
    }

    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()> {
        let x = normed(&self.stream.narrow(0, first, out.len() / head.rows())?, norm)?;
        out.copy_from_slice(&product(&x, head)?.flatten_all()?.to_vec1()?);
        Ok(())
    }
}
