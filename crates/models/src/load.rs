//! Puts each weight in its place in the decoder.

use crate::decoder::{Block, FeedForward, Model};
use candle_core::{Device, Tensor};
use tare_formats::{self as formats, DecoderShape, Part, RopeScaling, Slot, Weights};
use tare_ops::{Attention, Gated, Linear, Norm, Parts, Rotary, Routed, Weight};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Formats(#[from] formats::Error),
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}

type Result<T> = std::result::Result<T, LoadError>;

/// The device of each weight that does not stay in its mapped file.
type Placement<'a> = &'a dyn Fn(Slot) -> Option<&'a Device>;

struct Loader<'a> {
    placement: Option<Placement<'a>>,
    shape: &'a DecoderShape,
    weights: &'a Weights,
}

impl Model {
    /// Leaves every weight in its mapped file, and reads none.
    pub fn new(shape: &DecoderShape, weights: &Weights) -> Result<Self> {
        Self::load(Loader { shape, weights, placement: None })
    }

    /// Copies to its device each weight that has one, and makes the rest resident.
    pub fn placed<'a>(shape: &'a DecoderShape, weights: &'a Weights, placement: Placement<'a>) -> Result<Self> {
        Self::load(Loader { shape, weights, placement: Some(placement) })
    }

    pub fn parts(&self) -> Parts<'_> {
        let (mut gated, mut routed) = (Vec::new(), Vec::new());
        for block in &self.blocks {
            match &block.feed_forward {
                FeedForward::Dense(weights) => gated.push((&block.feed_forward_norm, &**weights)),
                FeedForward::Routed(weights) => routed.push((&block.feed_forward_norm, &**weights)),
            }
        }
        let attention = self.blocks.iter().map(|block| &block.attention).collect();
        let head = (&self.final_norm, self.head.as_ref().unwrap_or(&self.embedding));
        Parts { embedding: &self.embedding, rotary: &self.rotary, attention, gated, routed, head }
    }

    fn load(loader: Loader) -> Result<Self> {
        let shape = loader.shape;
        let divisors = match shape.rope.scaling {
            RopeScaling::Stored => loader.vector(Slot::RopeDivisors)?.to_vec1()?,
            _ => Vec::new(),
        };
        Ok(Self {
            embedding: loader.matrix(Slot::Embedding)?,
            rotary: Rotary::new(&shape.rope, shape.head_dim, &divisors),
            blocks: (0..shape.layers.len()).map(|layer| loader.block(layer)).collect::<Result<_>>()?,
            final_norm: loader.norm(Slot::FinalNorm)?,
            head: (!shape.tied || loader.device(Slot::Head).is_some())
                .then(|| loader.matrix(Slot::Head))
                .transpose()?,
        })
    }
}

impl Loader<'_> {
    fn device(&self, slot: Slot) -> Option<&Device> {
        self.placement?(slot)
    }

    fn matrix(&self, slot: Slot) -> Result<Weight> {
        let stored = self.weights.get(if slot == Slot::Head && self.shape.tied { Slot::Embedding } else { slot })?;
        if let Some(device) = self.device(slot) {
            return Ok(Weight::on(stored, device)?);
        } else if self.placement.is_some() && slot != Slot::Embedding {
            stored.populate();
        }
        Ok(Weight::new(stored))
    }

    fn vector(&self, slot: Slot) -> Result<Tensor> {
        let values = Weight::new(self.weights.get(slot)?).widen(0..1)?.flatten_all()?;
        Ok(values.to_device(self.device(slot).unwrap_or(&Device::Cpu))?)
    }

    fn norm(&self, slot: Slot) -> Result<Norm> {
        Ok(Norm { weight: self.vector(slot)?, eps: self.shape.norm_eps })
    }

    fn gated(&self, slot: impl Fn(Part) -> Slot) -> Result<Gated> {
        let matrix = |part| self.matrix(slot(part));
        Ok(Gated { gate: matrix(Part::Gate)?, up: matrix(Part::Up)?, down: matrix(Part::Down)? })
    }

    fn block(&self, layer: usize) -> Result<Block> {
        let (shape, own) = (self.shape, |part| Slot::Layer(layer, part));
        let linear = |weight, bias, biased: bool| -> Result<_> {
            Ok(Linear { weight: self.matrix(own(weight))?, bias: biased.then(|| self.vector(own(bias))).transpose()? })
        };
        let head_norms = || -> Result<_> { Ok([self.norm(own(Part::QueryNorm))?, self.norm(own(Part::KeyNorm))?]) };
        let attention = Attention {
            norm: self.norm(own(Part::AttentionNorm))?,
            projections: [
                linear(Part::Query, Part::QueryBias, shape.qkv_bias)?,
                linear(Part::Key, Part::KeyBias, shape.qkv_bias)?,
                linear(Part::Value, Part::ValueBias, shape.qkv_bias)?,
            ],
            head_norms: shape.head_norms.then(head_norms).transpose()?,
            output: linear(Part::Output, Part::OutputBias, shape.output_bias)?,
        };
        let feed_forward = match shape.layers[layer] {
            formats::FeedForward::Dense { .. } => FeedForward::Dense(Box::new(self.gated(own)?)),
            formats::FeedForward::Routed { experts, active, normalize, .. } => {
                let expert = |expert| self.gated(|part| Slot::Expert { layer, expert, part });
                let experts = (0..experts).map(expert).collect::<Result<_>>()?;
                let router = self.matrix(own(Part::Router))?;
                FeedForward::Routed(Box::new(Routed { router, experts, active, normalize }))
            }
        };
        Ok(Block { attention, feed_forward_norm: self.norm(own(Part::FeedForwardNorm))?, feed_forward })
    }
}
