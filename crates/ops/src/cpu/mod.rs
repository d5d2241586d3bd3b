//! The back end on tare's own kernels. A step allocates nothing: every buffer is made here, from the plan.

mod attend;
mod experts;
mod handover;
mod products;

use crate::threads::start_team;
use crate::{Attention, Backend, Feed, Gated, Keep, Linear, Norm, Rotary, Routed, Weight};
use candle_core::{DType, Result, Tensor};
use products::{Product, Put, multiply, prepare};
use tare_cpu::Isa;
use tare_cpu::attention::query_scale;
use tare_cpu::elementwise::{Rotation, rotate};
use tare_cpu::parts::Grid;
use tare_cpu::team::{TOKENS_A_PART, Team, Workers};
use tare_formats::DecoderShape;
use tare_kv::host;
use tare_plan::Scratch;

pub struct Cpu {
    isa: Isa,
    team: Team,
    sizes: Sizes,
    /// Rows in the current step.
    rows: usize,
    stream: Tensor,
    inner: Tensor,
    inputs: Tensor,
    angles: Tensor,
    partials: Tensor,
    routing: Tensor,
    tiles: Tensor,
}

#[derive(Clone, Copy)]
struct Sizes {
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    interleaved: bool,
}

impl Sizes {
    /// Query heads a KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Values a token in the queries, the keys and the values.
    fn widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }

    fn split<'a>(&self, inner: &'a mut [f32], rows: usize) -> [&'a mut [f32]; 3] {
        let mut rest = inner;
        self.widths().map(|width| take(&mut rest, rows * width))
    }
}

/// Cuts `count` items off the front of a buffer.
fn take<'a, T>(buffer: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    buffer.split_off_mut(..count).expect("the plan sized this buffer")
}

/// The buffers that most operations use.
struct Buffers<'a> {
    /// Only the step's rows.
    stream: &'a mut [f32],
    inner: &'a mut [f32],
    inputs: &'a mut [f32],
}

impl Cpu {
    pub fn new(isa: Isa, shape: &DecoderShape, scratch: &Scratch) -> Result<Self> {
        let buffer = |words: usize| host::untouched(words, DType::F32);
        let &DecoderShape { hidden, heads, kv_heads, head_dim, .. } = shape;
        Ok(Self {
            isa,
            team: start_team(scratch.threads)?,
            sizes: Sizes { hidden, heads, kv_heads, head_dim, interleaved: shape.rope.interleaved },
            rows: 0,
            stream: buffer(scratch.hidden)?,
            inner: buffer(scratch.inner)?,
            inputs: buffer(scratch.inputs)?,
            angles: buffer(scratch.angles)?,
            partials: buffer(scratch.partials)?,
            routing: buffer(scratch.routing)?,
            tiles: buffer(scratch.per_thread * scratch.threads)?,
        })
    }

    fn with(&mut self, work: impl FnOnce(&mut Workers, Buffers) -> Result<()>) -> Result<()> {
        let used = self.rows * self.sizes.hidden;
        host::write(&self.tiles, |tiles| {
            let mut workers = Workers { isa: self.isa, team: &mut self.team, scratch: tiles };
            host::write(&self.stream, |stream: &mut [f32]| {
                host::write(&self.inner, |inner| {
                    host::write(&self.inputs, |inputs| {
                        work(&mut workers, Buffers { stream: &mut stream[..used], inner, inputs })
                    })
                })
            })
        })
    }
}

impl Backend for Cpu {
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()> {
        self.rows = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let (Sizes { hidden, head_dim, .. }, angles) = (self.sizes, self.angles.clone());
        self.with(|workers, Buffers { mut stream, .. }| {
            host::write(&angles, |mut angles: &mut [f32]| {
                for feed in feeds {
                    let (tokens, position) = (feed.tokens, feed.sequence.tokens().len());
                    let parts = (
                        Grid::rows(take(&mut stream, tokens.len() * hidden), hidden, TOKENS_A_PART),
                        Grid::rows(take(&mut angles, tokens.len() * head_dim), head_dim, TOKENS_A_PART),
                    );
                    workers.for_each(parts, |(mut stream, mut angles), _| {
                        for (row, token) in stream.rows().enumerate() {
                            table.decode_row(tokens[token] as usize, stream.row(row));
                            rotary.angles(position + token, angles.row(row));
                        }
                    });
                }
                Ok(())
            })
        })
    }

    fn project(&mut self, attention: &Attention) -> Result<()> {
        let (sizes, rows, angles) = (self.sizes, self.rows, self.angles.clone());
        self.with(|workers, Buffers { stream, inner, inputs }| {
            let kinds = attention.projections.iter().map(|projection| projection.weight.kind());
            let inputs = prepare(workers, stream, sizes.hidden, Some(&attention.norm), kinds, inputs);
            let [queries, keys, values] = sizes.split(inner, rows);
            let products = attention.projections.each_ref().map(Product::from);
            multiply(workers, &inputs, products, [&mut *queries, &mut *keys, values], Put::Set);

            let norms = attention.head_norms.as_ref();
            let norms = norms.map(|norms| norms.each_ref().map(|norm| (host::read(&norm.weight), norm.eps)));
            let norms = [0, 1].map(|side| norms.as_ref().map(|norms| (norms[side].0.slice(), norms[side].1)));
            let (angles, widths, isa) = (host::read(&angles), sizes.widths(), workers.isa);
            let (angles, scales) = (angles.slice::<f32>(), [query_scale(sizes.head_dim), 1.0]);
            let parts = [Grid::rows(queries, widths[0], TOKENS_A_PART), Grid::rows(keys, widths[1], TOKENS_A_PART)];
            workers.lightly(rows, parts, |(side, mut tile), _| {
                for (row, token) in tile.rows().enumerate() {
                    let angles = &angles[token * sizes.head_dim..][..sizes.head_dim];
                    let rotation =
                        Rotation { norm: norms[side], angles, interleaved: sizes.interleaved, scale: scales[side] };
                    rotate(isa, tile.row(row), rotation);
                }
            });
            Ok(())
        })
    }

    fn attend(&mut self, layer: usize, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let (sizes, rows, partials) = (self.sizes, self.rows, self.partials.clone());
        self.with(|workers, Buffers { stream, inner, .. }| {
            let (projected, widths) = (sizes.split(inner, rows), sizes.widths());
            let [queries, keys, values] = projected;
            let mut first = 0;
            for (index, feed) in feeds.iter_mut().enumerate() {
                let end = first + feed.tokens.len();
                let own = |width: usize| first * width..end * width;
                let fresh = attend::Fresh {
                    position: feed.sequence.tokens().len(),
                    queries: &mut queries[own(widths[0])],
                    keys: &keys[own(widths[1])],
                    values: &values[own(widths[2])],
                    keep,
                };
                let cache = feed.sequence.layer_mut(layer);
                host::write(&partials, |partials| attend::feed(workers, sizes, cache, fresh, partials))?;
                if keep == Keep::Last {
                    queries.copy_within((end - 1) * widths[0]..end * widths[0], index * widths[0]);
                    stream.copy_within((end - 1) * sizes.hidden..end * sizes.hidden, index * sizes.hidden);
                }
                first = end;
            }
            Ok(())
        })?;
        if keep == Keep::Last {
            self.rows = feeds.len();
        }
        Ok(())
    }

    fn add_output(&mut self, output: &Linear) -> Result<()> {
        let (rows, width) = (self.rows, output.weight.columns());
        self.with(|workers, Buffers { stream, inner, inputs }| {
            let inputs = prepare(workers, &inner[..rows * width], width, None, [output.weight.kind()], inputs);
            multiply(workers, &inputs, [output.into()], [stream], Put::Add);
            Ok(())
        })
    }

    fn add_gated(&mut self, norm: &Norm, gated: &Gated) -> Result<()> {
        let (rows, hidden, width) = (self.rows, self.sizes.hidden, gated.gate.rows());
        self.with(|workers, Buffers { stream, inner, inputs }| {
            let inner = &mut inner[..rows * width];
            let normed = prepare(workers, stream, hidden, Some(norm), [gated.gate.kind(), gated.up.kind()], inputs);
            products::gate(workers, &normed, gated, inner);
            let inputs = prepare(workers, inner, width, None, [gated.down.kind()], inputs);
            multiply(workers, &inputs, [(&gated.down).into()], [stream], Put::Add);
            Ok(())
        })
    }

    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()> {
        let routing = self.routing.clone();
        self.with(|workers, buffers| {
            host::write(&routing, |routing| {
                experts::add(workers, norm, routed, buffers, routing);
                Ok(())
            })
        })
    }

    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()> {
        let hidden = self.sizes.hidden;
        self.with(|workers, Buffers { stream, inputs, .. }| {
            let stream = &stream[first * hidden..][..out.len() / head.rows() * hidden];
            let inputs = prepare(workers, stream, hidden, Some(norm), [head.kind()], inputs);
            multiply(workers, &inputs, [head.into()], [out], Put::Set);
            Ok(())
        })
    }
}
