//! Each of the kernels' steps against the reference's, on this device and with this model's weights.

use std::collections::HashSet;

use candle_core::Result;
use tare_cuda::FEW_TOKENS;
use tare_models::{Heads, Memory, Value};
use tare_plan::steps::{Step, Work};
use tare_plan::{Extras, Settings};
use tare_quant::tiers::WINDOW_TOKENS;
use tare_state::Sequence;

use super::steps::Cuda;
use crate::backend::{Backend, Feed, Keep};
use crate::model::Model;
use crate::reference::{Products, Reference};

/// The two sides agree far more closely, but for grouped experts, which round to bf16, and for a value that falls on
/// either side of one of a cache's steps.
const TOLERANCE: f32 = 0.02;
/// Enough for attention to split the cache and merge the parts.
const ATTENDED_TOKENS: usize = 40;

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("tuned {operation} differs from the portable path's by {:.1}%", 100.0 * error)]
    Differs { operation: &'static str, error: f32 },
    #[error("the check of the tuned kernels failed: {0}")]
    Failed(#[from] candle_core::Error),
}

/// Values of about unit size that look random, and are the same on both sides.
fn made_up(count: usize, seed: usize) -> Vec<f32> {
    let hashed = |index: usize| (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15 ^ ((seed as u64) << 20));
    (0..count).map(|index| (hashed(index).wrapping_pow(2) >> 48) as f32 / 32_768.0 - 1.0).collect()
}

/// Starts a pass of `tokens` with made-up rows for each of `inputs`.
fn begin(model: &Model, backend: &mut dyn Backend, feeds: &[Feed], inputs: &[Value]) -> Result<()> {
    backend.begin(feeds)?;
    inputs.iter().try_for_each(|&input| backend.write(input, &rows_for(model, &feeds[0], input)))
}

fn rows_for(model: &Model, feed: &Feed, value: Value) -> Vec<f32> {
    made_up(feed.tokens.len() * model.program().width(value), value.0 + 4096 * feed.sequence.tokens().len())
}

/// Whether a step ends by adding to a residual, which it then names.
fn residual_of(step: &Step) -> Option<Value> {
    step.work.overwritten().filter(|_| step.attention().is_none())
}

/// What some steps yield for `count` more tokens, without any residual that they add to.
fn outcome(
    model: &Model,
    backend: &mut dyn Backend,
    sequence: &mut Sequence,
    steps: &[Step],
    count: usize,
) -> Result<Vec<f32>> {
    let tokens = vec![0; count];
    let feeds = &mut [Feed { sequence, tokens: &tokens }];
    let is_given = |value: &Value| !steps.iter().any(|step| step.outputs.contains(value));
    let inputs: Vec<Value> = steps.iter().flat_map(|step| step.inputs.iter().copied()).filter(is_given).collect();
    begin(model, backend, feeds, &inputs)?;
    steps.iter().try_for_each(|step| backend.run(step, feeds, Keep::All))?;

    let last = &steps[steps.len() - 1];
    let (mut all, mut rows) = (Vec::new(), Vec::new());
    for &output in &last.outputs {
        backend.read(output, &mut rows)?;
        all.extend(&rows);
    }
    if let Some(residual) = residual_of(last).filter(is_given) {
        all.iter_mut().zip(rows_for(model, &feeds[0], residual)).for_each(|(sum, before)| *sum -= before);
    }
    feeds[0].sequence.commit(&tokens);
    Ok(all)
}

fn compare(operation: &'static str, found: &[f32], expected: &[f32]) -> std::result::Result<(), Mismatch> {
    let difference = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let size = expected.iter().map(|value| value * value).sum::<f32>().sqrt();
    if difference <= TOLERANCE * size { Ok(()) } else { Err(Mismatch::Differs { operation, error: difference / size }) }
}

impl Cuda {
    /// Runs the fused steps from one addition to the residual to the next, once for each geometry and combination of
    /// weight types that the device has. Attention goes on for several passes, so that graphs are replayed and a tiered cache retires a block.
    pub fn check(&mut self, settings: &Settings) -> std::result::Result<(), Mismatch> {
        let model = &*self.model.clone();
        let device = self.queue.device().clone();
        let longest = self.positions.dim(0)?;
        let few = longest.min(FEW_TOKENS);
        let is_tiered = settings.key_type.is_tiered() || settings.value_type.is_tiered();
        let context_tokens = if is_tiered { WINDOW_TOKENS + 2 * FEW_TOKENS } else { ATTENDED_TOKENS };
        let offload = settings.gpu.unwrap_or_default();
        let settings = Settings { context_tokens, ..settings.clone() };
        // Only the cache under test needs room.
        let sequence = |tested: Option<usize>| {
            let caches = model.steps.model.caches().enumerate().map(|(index, (_, heads))| {
                let heads = Heads { window: (Some(index) != tested).then_some(1), ..heads };
                (Memory::KeysAndValues(heads), Some(&device))
            });
            Sequence::new(caches, &settings, Extras::default())
        };
        let mut reference = Reference::new(self.model.clone(), &device, Products::Exact);

        let mut seen = HashSet::new();
        let is_elsewhere =
            |step: &Step| matches!(step.work, Work::Single(_)) || !model.steps.is_offloaded(step, offload);
        let runs =
            model.steps.list.split(is_elsewhere).flat_map(|run| run.split_inclusive(|it| residual_of(it).is_some()));
        let mut runs: Vec<&[Step]> = runs.collect();
        // Experts use the dense kernels too, so a fault in those is named by the simpler step.
        runs.sort_by_key(|steps| steps[0].work.kind());
        for steps in runs {
            let attention = steps.iter().find_map(Step::attention);
            let (operation, counts) = match steps[0].work {
                _ if attention.is_some() => ("attention", vec![few; context_tokens / few]),
                Work::Gated { .. } => ("feed-forward", vec![few]),
                Work::Routed { .. } => ("experts", vec![few, longest.min(2 * FEW_TOKENS)]),
                _ => ("projection", vec![few]),
            };
            let products = steps.iter().flat_map(|step| step.products(&model.steps.model));
            let kinds: Vec<_> =
                products.flat_map(|product| product.weights).map(|id| model.matrix(id).kind()).collect();
            if !seen.insert((operation, kinds, attention.map(|attention| attention.heads))) {
                continue;
            }
            let tested = attention.map(|attention| attention.cache);
            let (mut own, mut other) = (sequence(tested)?, sequence(tested)?);
            for count in counts {
                let found = outcome(model, self, &mut own, steps, count)?;
                compare(operation, &found, &outcome(model, &mut reference, &mut other, steps, count)?)?;
            }
        }

        let feeds = [Feed { sequence: &mut sequence(None)?, tokens: &[0] }];
        let logits = |backend: &mut dyn Backend| {
            let mut logits = vec![0.0; model.head().rows()];
            begin(model, backend, &feeds, &[model.program().head.input])?;
            backend.logits(0, &mut logits).map(|()| logits)
        };
        compare("head", &logits(self)?, &logits(&mut reference)?)
    }
}
