//! The back end on tare's CUDA kernels.
//!
//! A step of a few tokens only queues launches on buffers that never move, so the queue can replay it as one graph.
//! A longer step multiplies dense weights with Candle's products, and uses the kernels for the rest.

mod check;

pub use check::{Mismatch, Parts};

use crate::stock::{first_rows, normed, placed_tokens};
use crate::{Attention, Backend, Feed, Gated, Handover, Keep, Linear, Norm, Products, Rotary, Routed, Weight};
use candle_core::{DType, Error, Result, Tensor};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use tare_cuda::{Driver, Experts, FEW_TOKENS, Fresh, Input, Matrix, Product, Queue, Routing, Run, Side, Tiers};
use tare_formats::{DecoderShape, FeedForward};
use tare_kv::Store;
use tare_plan::GpuScratch;

const _: () = assert!(FEW_TOKENS == GpuScratch::FEW_TOKENS && tare_cuda::SPLITS == GpuScratch::SPLITS);
const _: () = assert!(tare_cuda::MOST_GROUPED_TOKENS == GpuScratch::GROUPED_TOKENS);

pub struct Tuned {
    queue: Queue,
    shape: DecoderShape,
    /// Rows in the current step.
    rows: usize,
    /// These have a row for each token of the longest step.
    stream: Tensor,
    projected: [Tensor; 3],
    attended: Tensor,
    angles: Tensor,
    positions: Tensor,
    /// These are as long as the plan says.
    inner: Tensor,
    partials: Tensor,
    scores: Tensor,
    chosen: Tensor,
    results: Tensor,
    logits: Tensor,
    /// Left by `project` for the kernel that rotates and stores, with their epsilon.
    head_norms: Option<([Tensor; 2], f32)>,
    /// By where a layer's first expert lies in the model's files.
    experts: HashMap<usize, Arc<Experts>>,
}

fn resident(weight: &Weight) -> Result<&Matrix> {
    weight.resident().ok_or_else(|| Error::Msg("a weight in main memory reached the GPU's kernels".into()))
}

fn product<'a>(linear: &'a Linear, out: &'a Tensor) -> Result<Product<'a>> {
    Ok(Product { matrix: resident(&linear.weight)?, bias: linear.bias.as_ref(), out })
}

fn input<'a>(values: &'a Tensor, tokens: usize, norm: &'a Norm) -> Input<'a> {
    Input { values, tokens, norm: &norm.weight, eps: norm.eps }
}

fn side(store: &Store) -> Side<'_> {
    let tiers = store.tiers.as_ref().map(|own| Tiers { window: &own.window, means: &own.means, balance: &own.balance });
    Side { format: store.kind.row_format(), rows: &store.rows, tiers }
}

impl Tuned {
    /// What the kernels need that a model of this shape lacks, if anything.
    pub fn lacks(shape: &DecoderShape) -> Option<String> {
        let (sizes, unit, most) = (tare_cuda::HEAD_SIZES, tare_cuda::UNIT, tare_cuda::MOST_EXPERTS);
        let suits = |layer: &FeedForward| match *layer {
            FeedForward::Dense { width } => width.is_multiple_of(unit),
            FeedForward::Routed { width, experts, .. } => width.is_multiple_of(unit) && experts <= most,
        };
        if !sizes.contains(&shape.head_dim) {
            Some(format!("a head size among {sizes:?}, not {}", shape.head_dim))
        } else if !shape.hidden.is_multiple_of(unit) || !shape.layers.iter().all(suits) {
            Some(format!("widths that are multiples of {unit}, and at most {most} experts"))
        } else {
            None
        }
    }

    pub fn new(driver: Box<dyn Driver>, shape: &DecoderShape, scratch: &GpuScratch) -> Result<Self> {
        let device = driver.device().clone();
        let rows = |width: usize| Tensor::zeros((scratch.rows, width), DType::F32, &device);
        // CUDA refuses an allocation of no bytes.
        let words = |count: usize| Tensor::zeros(count.max(1), DType::F32, &device);
        let (queries, keys) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        Ok(Self {
            queue: Queue::new(driver)?,
            shape: shape.clone(),
            rows: 0,
            stream: rows(shape.hidden)?,
            projected: [rows(queries)?, rows(keys)?, rows(keys)?],
            attended: rows(queries)?,
            angles: rows(shape.head_dim)?,
            positions: Tensor::zeros(scratch.rows, DType::U32, &device)?,
            inner: words(scratch.inner)?,
            partials: words(scratch.partials)?,
            scores: words(scratch.scores)?,
            chosen: words(scratch.choices)?,
            results: words(scratch.results)?,
            logits: words(scratch.logits)?,
            head_norms: None,
            experts: HashMap::new(),
        })
    }

    /// The step's rows of the stream, with all queued work started, for Candle to read.
    fn settled(&mut self) -> Result<Tensor> {
        self.queue.flush()?;
        self.stream.narrow(0, 0, self.rows)
    }

    fn add_by_candle(&mut self, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        let stream = self.settled()?;
        self.stream.slice_set(&(&stream + change(&stream)?)?, 0, 0)
    }
}

impl Backend for Tuned {
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()> {
        let [stream, angles] = first_rows(table, rotary, feeds, self.shape.head_dim);
        let positions: Vec<u32> = placed_tokens(feeds).map(|(position, _)| position as u32).collect();
        self.queue.write(&self.positions, &positions)?;
        self.queue.write(&self.angles, &angles)?;
        self.write_stream(&stream)
    }

    fn project(&mut self, attention: &Attention) -> Result<()> {
        let norms = attention.head_norms.as_ref();
        self.head_norms = norms.map(|norms| (norms.each_ref().map(|norm| norm.weight.clone()), norms[0].eps));
        if self.rows > FEW_TOKENS {
            let x = normed(&self.settled()?, &attention.norm)?;
            let mut pairs = attention.projections.iter().zip(&self.projected);
            return pairs.try_for_each(|(linear, out)| out.slice_set(&Products::Stored.linear(&x, linear)?, 0, 0));
        }
        let own = |which: usize| product(&attention.projections[which], &self.projected[which]);
        self.queue.project(input(&self.stream, self.rows, &attention.norm), &[own(0)?, own(1)?, own(2)?])
    }

    fn attend(&mut self, layer: usize, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let (DecoderShape { heads, head_dim, .. }, interleaved) = (&self.shape, self.shape.rope.interleaved);
        let [queries, keys, values] = &self.projected;
        let (norms, eps) = self.head_norms.as_ref().map_or((None, 0.0), |(norms, eps)| (Some(norms.each_ref()), *eps));
        let fresh = Fresh { keys, values, norms, eps, angles: &self.angles, interleaved };
        let mut first = 0;
        for feed in feeds.iter_mut() {
            let (end, mut position) = (first + feed.tokens.len(), feed.sequence.tokens().len());
            let cache = feed.sequence.layer_mut(layer);
            while first < end {
                if cache.must_move(position) {
                    self.queue.flush()?;
                }
                let count = cache.ready(position, interleaved)?.min(end - first);
                let run = Run {
                    sides: [side(&cache.keys), side(&cache.values)],
                    retired: cache.retired_tokens(),
                    rows: first..first + count,
                    queries,
                    positions: &self.positions,
                    heads: *heads,
                    head_dim: *head_dim,
                };
                self.queue.attend(&run, fresh, &self.partials, &self.attended)?;
                (first, position) = (first + count, position + count);
            }
        }
        if keep == Keep::Last && self.rows > feeds.len() {
            self.queue.flush()?;
            let lasts = feeds.iter().scan(0, |end, feed| {
                *end += feed.tokens.len() as u32;
                Some(*end - 1)
            });
            let lasts = Tensor::from_iter(lasts, self.queue.device())?;
            for buffer in [&self.stream, &self.attended] {
                buffer.slice_set(&buffer.index_select(&lasts, 0)?, 0, 0)?;
            }
            self.rows = feeds.len();
        }
        Ok(())
    }

    fn add_output(&mut self, output: &Linear) -> Result<()> {
        if self.rows > FEW_TOKENS {
            let attended = self.attended.narrow(0, 0, self.rows)?;
            return self.add_by_candle(|_| Products::Stored.linear(&attended, output));
        }
        self.queue.accumulate(&self.attended, self.rows, product(output, &self.stream)?)
    }

    fn add_gated(&mut self, norm: &Norm, gated: &Gated) -> Result<()> {
        if self.rows > FEW_TOKENS {
            return self.add_by_candle(|stream| Products::Stored.gated(&normed(stream, norm)?, gated));
        }
        self.queue.gate(
            input(&self.stream, self.rows, norm),
            resident(&gated.gate)?,
            resident(&gated.up)?,
            &self.inner,
        )?;
        let down = Product { matrix: resident(&gated.down)?, bias: None, out: &self.stream };
        self.queue.accumulate(&self.inner, self.rows, down)
    }

    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()> {
        let experts = match self.experts.entry(routed.experts[0].gate.matrix().bytes.as_ptr().addr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let own = |weight| resident(weight).cloned();
                let all = routed.experts.iter().map(|one| Ok([own(&one.gate)?, own(&one.up)?, own(&one.down)?]));
                place.insert(self.queue.experts(all.collect::<Result<_>>()?)?)
            }
        };
        let routing = Routing {
            router: resident(&routed.router)?,
            experts,
            scores: &self.scores,
            chosen: &self.chosen,
            inner: &self.inner,
            active: routed.active,
            normalize: routed.normalize,
        };
        if self.rows <= FEW_TOKENS {
            return self.queue.add_routed(input(&self.stream, self.rows, norm), routing);
        }
        self.queue.flush()?;
        for first in (0..self.rows).step_by(GpuScratch::GROUPED_TOKENS) {
            let tokens = GpuScratch::GROUPED_TOKENS.min(self.rows - first);
            let rows = self.stream.narrow(0, first, tokens)?;
            self.queue.add_grouped(input(&rows, tokens, norm), routing, &normed(&rows, norm)?, &self.results)?;
            self.queue.flush_once()?;
        }
        Ok(())
    }

    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()> {
        let tokens = out.len() / head.rows();
        let rows = self.stream.narrow(0, first, tokens)?;
        if tokens > FEW_TOKENS {
            self.queue.flush()?;
            return self.queue.read(&Products::Stored.multiply(&normed(&rows, norm)?, head)?, out);
        }
        let product = Product { matrix: resident(head)?, bias: None, out: &self.logits };
        self.queue.project(input(&rows, tokens, norm), &[product])?;
        self.queue.read(&self.logits, out)
    }
}

impl Handover for Tuned {
    fn read_stream(&mut self, stream: &mut Vec<f32>) -> Result<()> {
        stream.resize(self.rows * self.shape.hidden, 0.0);
        self.queue.read(&self.stream, stream)
    }

    fn write_stream(&mut self, stream: &[f32]) -> Result<()> {
        self.rows = stream.len() / self.shape.hidden;
        self.queue.write(&self.stream, stream)
    }
}
