//! Each tuned operation against Candle's stock ones, on this device and with this model's weights.

use super::Tuned;
use crate::{Attention, Feed, Gated, Handover, Keep, Norm, Products, Rotary, Routed, Stock, Weight};
use std::collections::HashSet;
use tare_cuda::FEW_TOKENS;
use tare_kv::Sequence;
use tare_plan::Settings;
use tare_quant::tiers::WINDOW_TOKENS;

/// The two sides agree far more closely, but for grouped experts, which round to bf16, and for a value that falls on
/// either side of one of a cache's steps.
const TOLERANCE: f32 = 0.02;
/// Enough for attention to split the cache and merge the parts.
const ATTENDED_TOKENS: usize = 40;

/// A model's weights, by the operation that takes them.
pub struct Parts<'a> {
    pub embedding: &'a Weight,
    pub rotary: &'a Rotary,
    pub attention: Vec<&'a Attention>,
    pub gated: Vec<(&'a Norm, &'a Gated)>,
    pub routed: Vec<(&'a Norm, &'a Routed)>,
    pub head: (&'a Norm, &'a Weight),
}

impl Parts<'_> {
    /// The bytes of the matrices on a device, read from their tensors.
    pub fn resident_bytes(&self) -> u64 {
        let linears = self.attention.iter().flat_map(|layer| layer.projections.iter().chain([&layer.output]));
        let gated = self.gated.iter().map(|layer| layer.1).chain(self.routed.iter().flat_map(|layer| &layer.1.experts));
        let weights = (linears.map(|linear| &linear.weight))
            .chain(gated.flat_map(|gated| [&gated.gate, &gated.up, &gated.down]))
            .chain(self.routed.iter().map(|layer| &layer.1.router))
            .chain([self.head.1]);
        weights.filter_map(Weight::resident).map(|matrix| matrix.bytes() as u64).sum()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("tuned {operation} differs from the portable path's by {:.1}%", 100.0 * error)]
    Differs { operation: &'static str, error: f32 },
    #[error("the check of the tuned kernels failed: {0}")]
    Failed(#[from] candle_core::Error),
}

/// The tuned side and the stock one, each with a cache of one layer.
struct Pair<'a> {
    sides: [(&'a mut dyn Handover, Sequence); 2],
    parts: &'a Parts<'a>,
}

/// What an operation adds to the stream.
fn change(
    ops: &mut dyn Handover,
    operation: impl FnOnce(&mut dyn Handover) -> candle_core::Result<()>,
) -> candle_core::Result<Vec<f32>> {
    let (mut before, mut after) = (Vec::new(), Vec::new());
    ops.read_stream(&mut before)?;
    operation(ops)?;
    ops.read_stream(&mut after)?;
    Ok(after.iter().zip(before).map(|(after, before)| after - before).collect())
}

impl Pair<'_> {
    /// Starts a step of `count` tokens on both sides, and compares what `run` returns.
    fn compare(
        &mut self,
        operation: &'static str,
        count: usize,
        run: impl Fn(&mut dyn Handover, &mut [Feed]) -> candle_core::Result<Vec<f32>>,
    ) -> Result<(), Mismatch> {
        let Parts { embedding, rotary, .. } = *self.parts;
        let [found, expected] = self.sides.each_mut().map(|(ops, sequence)| {
            let positions = (sequence.tokens().len()..).take(count);
            let tokens: Vec<u32> = positions.map(|at| ((17 + 131 * at) % embedding.rows()) as u32).collect();
            let feeds = &mut [Feed { sequence, tokens: &tokens }];
            ops.embed(embedding, rotary, feeds)?;
            run(&mut **ops, feeds)
        });
        let (found, expected) = (found?, expected?);
        let difference = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let size = expected.iter().map(|value| value * value).sum::<f32>().sqrt();
        if difference <= TOLERANCE * size {
            Ok(())
        } else {
            Err(Mismatch::Differs { operation, error: difference / size })
        }
    }
}

impl Tuned {
    /// Runs each operation once for each combination of weight types that the device holds. Attention goes on for
    /// several steps, so that graphs are replayed and a tiered cache retires a block.
    pub fn check(&mut self, parts: &Parts, settings: &Settings) -> Result<(), Mismatch> {
        let (shape, device, longest) = (self.shape.clone(), self.queue.device().clone(), self.stream.dim(0)?);
        let step = longest.min(FEW_TOKENS);
        let tiered = settings.key_type.is_tiered() || settings.value_type.is_tiered();
        let context_tokens = if tiered { WINDOW_TOKENS + 2 * FEW_TOKENS } else { ATTENDED_TOKENS };
        let settings = Settings { context_tokens, ..settings.clone() };
        let sequence = || Sequence::placed(&[Some(&device)], shape.kv_heads, shape.head_dim, &settings);
        let mut stock = Stock::new(&shape, &device, Products::Exact)?;
        let mut pair = Pair { sides: [(self, sequence()?), (&mut stock, sequence()?)], parts };

        let mut seen = HashSet::new();
        let mut is_new = |operation: &'static str, weights: &[&Weight]| {
            let kinds: Vec<_> = weights.iter().map(|weight| weight.kind()).collect();
            weights[0].resident().is_some() && seen.insert((operation, kinds))
        };
        for &attention in &parts.attention {
            let [queries, keys, values] = attention.projections.each_ref().map(|linear| &linear.weight);
            if !is_new("attention", &[queries, keys, values, &attention.output.weight]) {
                continue;
            }
            for _ in 0..context_tokens / step {
                pair.compare("attention", step, |ops, feeds| {
                    change(ops, |ops| {
                        ops.project(attention)?;
                        ops.attend(0, feeds, Keep::All)?;
                        feeds[0].sequence.commit(feeds[0].tokens);
                        ops.add_output(&attention.output)
                    })
                })?;
            }
            pair.sides.iter_mut().for_each(|(_, sequence)| sequence.truncate(0));
        }
        for &(norm, gated) in &parts.gated {
            if is_new("feed-forward", &[&gated.gate, &gated.up, &gated.down]) {
                pair.compare("feed-forward", step, |ops, _| change(ops, |ops| ops.add_gated(norm, gated)))?;
            }
        }
        for &(norm, routed) in &parts.routed {
            let Gated { gate, up, down } = &routed.experts[0];
            if is_new("experts", &[&routed.router, gate, up, down]) {
                for count in [step, longest.min(2 * FEW_TOKENS)] {
                    pair.compare("experts", count, |ops, _| change(ops, |ops| ops.add_routed(norm, routed)))?;
                }
            }
        }
        let (norm, head) = parts.head;
        pair.compare("head", 1, |ops, _| {
            let mut logits = vec![0.0; head.rows()];
            ops.logits(norm, head, 0, &mut logits).map(|()| logits)
        })
    }
}
