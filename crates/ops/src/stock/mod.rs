//! Candle's stock operations on any device: the reference with exact products, and a GPU's portable path with
//! stored ones.

mod attention;
mod products;

pub use products::Products;
pub(crate) use products::normed;

use crate::{Attention, Backend, Feed, Gated, Handover, Keep, Linear, Norm, Rotary, Routed, Weight};
use candle_core::{DType, Device, IndexOp, Result, Tensor};
use candle_nn::rotary_emb::{rope, rope_i};
use tare_formats::DecoderShape;

pub struct Stock {
    device: Device,
    products: Products,
    hidden: usize,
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
}

impl Stock {
    pub fn new(shape: &DecoderShape, device: &Device, products: Products) -> Result<Self> {
        let empty = Tensor::zeros(0, DType::F32, &Device::Cpu)?;
        Ok(Self {
            device: device.clone(),
            products,
            hidden: shape.hidden,
            head_dim: shape.head_dim,
            interleaved: shape.rope.interleaved,
            stream: empty.clone(),
            angles: std::array::from_fn(|_| empty.clone()),
            projected: std::array::from_fn(|_| empty.clone()),
            attended: empty,
        })
    }
}

/// Each token of a step with its position.
pub(crate) fn placed_tokens<'a>(feeds: &'a [Feed]) -> impl Iterator<Item = (usize, u32)> + 'a {
    feeds.iter().flat_map(|feed| (feed.sequence.tokens().len()..).zip(feed.tokens.iter().copied()))
}

/// A step's embeddings and RoPE angles, a row a token. The table stays in main memory on every path.
pub(crate) fn first_rows(table: &Weight, rotary: &Rotary, feeds: &[Feed], head_dim: usize) -> [Vec<f32>; 2] {
    let (rows, hidden) = (placed_tokens(feeds).count(), table.columns());
    let (mut stream, mut angles) = (vec![0.0; rows * hidden], vec![0.0; rows * head_dim]);
    for (row, (position, token)) in placed_tokens(feeds).enumerate() {
        table.decode_row(token as usize, &mut stream[row * hidden..][..hidden]);
        rotary.angles(position, &mut angles[row * head_dim..][..head_dim]);
    }
    [stream, angles]
}

impl Backend for Stock {
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()> {
        let [stream, angles] = first_rows(table, rotary, feeds, self.head_dim);
        let (angles, pairs) = (Tensor::from_vec(angles, ((), self.head_dim), &self.device)?, self.head_dim / 2);
        self.angles = [angles.narrow(1, 0, pairs)?.contiguous()?, angles.narrow(1, pairs, pairs)?.contiguous()?];
        self.write_stream(&stream)
    }

    fn project(&mut self, attention: &Attention) -> Result<()> {
        let x = normed(&self.stream, &attention.norm)?;
        for (which, projection) in attention.projections.iter().enumerate() {
            let rows = self.products.linear(&x, projection)?;
            let mut heads = rows.reshape((1, x.dim(0)?, (), self.head_dim))?.transpose(1, 2)?;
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
        for feed in feeds {
            let (start, end, mut position) = (first, first + feed.tokens.len(), feed.sequence.tokens().len());
            let (cache, mut parts) = (feed.sequence.layer_mut(layer), Vec::new());
            while first < end {
                let count = cache.ready(position, self.interleaved)?.min(end - first);
                let own = |which: usize| self.projected[which].narrow(2, first, count)?.contiguous();
                let fresh = [own(0)?, own(1)?, own(2)?];
                cache.put(position, &fresh)?;
                parts.push(attention::attend(&fresh[0], position, cache)?);
                (first, position) = (first + count, position + count);
            }
            let kept = if keep == Keep::All { start } else { end - 1 };
            attended.push(Tensor::cat(&parts, 0)?.i(kept - start..)?);
            streams.push(self.stream.i(kept..end)?);
        }
        (self.attended, self.stream) = (Tensor::cat(&attended, 0)?, Tensor::cat(&streams, 0)?);
        Ok(())
    }

    fn add_output(&mut self, output: &Linear) -> Result<()> {
        self.stream = (&self.stream + self.products.linear(&self.attended.contiguous()?, output)?)?;
        Ok(())
    }

    fn add_gated(&mut self, norm: &Norm, gated: &Gated) -> Result<()> {
        self.stream = (&self.stream + self.products.gated(&normed(&self.stream, norm)?, gated)?)?;
        Ok(())
    }

    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()> {
        self.stream = (&self.stream + self.products.routed(&normed(&self.stream, norm)?, routed)?)?;
        Ok(())
    }

    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()> {
        let x = normed(&self.stream.narrow(0, first, out.len() / head.rows())?, norm)?;
        out.copy_from_slice(&self.products.multiply(&x, head)?.flatten_all()?.to_vec1()?);
        Ok(())
    }
}

impl Handover for Stock {
    fn read_stream(&mut self, stream: &mut Vec<f32>) -> Result<()> {
        *stream = self.stream.flatten_all()?.to_vec1()?;
        Ok(())
    }

    fn write_stream(&mut self, stream: &[f32]) -> Result<()> {
        self.stream = Tensor::from_slice(stream, (stream.len() / self.hidden, self.hidden), &self.device)?;
        Ok(())
    }
}
