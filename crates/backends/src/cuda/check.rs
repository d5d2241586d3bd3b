//! The checks at load: each path that a run will take, on this device and with this model's weights.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use tare_cuda::{BATCH_TOKENS, FEW_TOKENS, HEAD_SIZES, MOST_EXPERTS, MOST_KEY_CHANNELS, MOST_TAPS, UNIT};
use tare_models::{Activation, Focus, Gating, Heads, Memory, Norm, Value};
use tare_plan::steps::{Step, Steps, Work};
use tare_plan::{GpuScratch, Placement, Settings};
use tare_quant::tiers::WINDOW_TOKENS;
use tare_state::Sequence;

use super::steps::Cuda;
use crate::backend::{Backend, Feed, Keep};
use crate::model::Model;
use crate::reference::{Products, Reference};

/// The two sides agree far more closely, but for rounding to 16 bits, and for a value that falls on either side of one of
/// a cache's steps.
const TOLERANCE: f32 = 0.02;
/// On the tensor cores a score is rounded in proportion to its size, which a model's head norms can make large.
const TILED_ATTENTION_TOLERANCE: f32 = 0.1;
/// Enough for attention to split the cache and merge the parts.
const ATTENDED_TOKENS: usize = 40;
/// A pass for each form that the kernels have.
const PASSES: [usize; 4] = [1, FEW_TOKENS, 2 * FEW_TOKENS, GpuScratch::CHECKED_TOKENS];
/// Values of unit size times this pass 65,504, where f16 ends. Real models' activations do too.
const LARGE: f32 = 262_144.0;
/// Of a matrix, that the host multiplies too.
const SAMPLED_ROWS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("tuned {operation} differs from the portable path's by {:.1}%", 100.0 * error)]
    Differs { operation: &'static str, error: f32 },
    #[error("the check of the tuned kernels failed: {0}")]
    Failed(#[from] candle_core::Error),
}

/// Values of up to `size` either way that look random, and are the same on both sides.
fn made_up(count: usize, seed: usize, size: f32) -> Vec<f32> {
    let hashed = |index: usize| (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15 ^ ((seed as u64) << 20));
    (0..count).map(|index| size * ((hashed(index).wrapping_pow(2) >> 48) as f32 / 32_768.0 - 1.0)).collect()
}

/// Starts a pass of `tokens` with made-up rows for each of `inputs`.
fn begin(model: &Model, backend: &mut dyn Backend, feeds: &[Feed], inputs: &[Value], size: f32) -> Result<()> {
    backend.begin(feeds)?;
    inputs.iter().try_for_each(|&input| backend.write(input, &rows_for(model, &feeds[0], input, size)))
}

fn rows_for(model: &Model, feed: &Feed, value: Value, size: f32) -> Vec<f32> {
    made_up(feed.tokens.len() * model.program().width(value), value.0 + 4096 * feed.sequence.tokens().len(), size)
}

/// Whether a step ends by adding to a residual, which it then names.
fn residual_of(step: &Step) -> Option<Value> {
    match step.work {
        Work::Output { residual, .. } | Work::Gated { residual, .. } | Work::Routed { residual, .. } => Some(residual),
        _ => None,
    }
}

/// The norm that a step's products read their input through.
fn norm_of(step: &Step) -> Option<Norm> {
    match step.work {
        Work::Project { norm, .. } => norm,
        Work::Gated { norm, .. } | Work::Routed { norm, .. } => Some(norm),
        _ => None,
    }
}

/// What a trial's steps yield for `count` more tokens, without any residual that they add to.
fn outcome(
    model: &Model,
    backend: &mut dyn Backend,
    sequence: &mut Sequence,
    trial: &Trial,
    count: usize,
) -> Result<Vec<f32>> {
    let steps = trial.steps;
    let tokens = vec![0; count];
    let feeds = &mut [Feed { sequence, tokens: &tokens }];
    let is_given = |value: &Value| !steps.iter().any(|step| step.outputs.contains(value));
    let inputs: Vec<Value> = steps.iter().flat_map(|step| step.inputs.iter().copied()).filter(is_given).collect();
    begin(model, backend, feeds, &inputs, trial.size())?;
    steps.iter().try_for_each(|step| backend.run(step, feeds, Keep::All))?;

    let last = &steps[steps.len() - 1];
    let mut all = Vec::new();
    let mut rows = Vec::new();
    for &output in &last.outputs {
        backend.read(output, &mut rows)?;
        all.extend(&rows);
    }
    if let Some(residual) = residual_of(last).filter(is_given) {
        all.iter_mut().zip(rows_for(model, &feeds[0], residual, trial.size())).for_each(|(sum, before)| *sum -= before);
    }
    feeds[0].sequence.commit(&tokens);
    Ok(all)
}

/// The relative error, if it is too large or not a number.
fn excess(found: &[f32], expected: &[f32], tolerance: f32) -> Option<f32> {
    let difference = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
    let size = expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    if difference <= f64::from(tolerance) * size { None } else { Some((difference / size) as f32) }
}

/// Holds the device's products against the host's, for each type of weight that it has, in a short step and a long one,
/// and with large inputs.
///
/// The portable path is made of these, and so is the reference for [`Cuda::check`]. No other path is left if they fail.
pub fn check_products(model: &Model) -> Result<()> {
    let mut seen = HashSet::new();
    for (matrix, resident) in model.resident_matrices().filter(|(matrix, _)| seen.insert(matrix.kind())) {
        let columns = matrix.columns();
        let sampled = Vec::from_iter((0..matrix.rows()).rev().step_by(matrix.rows().div_ceil(SAMPLED_ROWS)));
        let mut weights = vec![0.0; sampled.len() * columns];
        let stored = matrix.gathered()?;
        sampled.iter().zip(weights.chunks_mut(columns)).for_each(|(&row, out)| stored.decode_row(row, out));
        for (tokens, size) in [(1, 1.0), (GpuScratch::CHECKED_TOKENS, 1.0), (1, LARGE)] {
            let inputs = made_up(tokens * columns, tokens, size);
            let dot = |row: &[f32], input: &[f32]| row.iter().zip(input).map(|(a, b)| a * b).sum::<f32>();
            let of_token = |input| weights.chunks(columns).map(move |row| dot(row, input));
            let expected: Vec<f32> = inputs.chunks(columns).flat_map(of_token).collect();
            // Damaged weights are reported when they reach the logits.
            if !expected.iter().all(|value| value.is_finite()) {
                continue;
            }
            let inputs = Tensor::from_slice(&inputs, (tokens, columns), resident.device())?;
            for products in [Products::Stored, Products::Exact] {
                let all = products.multiply(&inputs, matrix)?.to_vec2::<f32>()?;
                let found: Vec<f32> = all.iter().flat_map(|token| sampled.iter().map(|&row| token[row])).collect();
                if let Some(error) = excess(&found, &expected, TOLERANCE) {
                    candle_core::bail!(
                        "the GPU multiplies {} weights wrongly, by {:.1}% in a step of {tokens}; build tare again on \
                         this machine with `scripts/build-cuda`, or use the CPU",
                        matrix.kind(),
                        100.0 * error
                    );
                }
            }
        }
    }
    Ok(())
}

/// Steps to run on both sides, and the tokens in each pass.
struct Trial<'a> {
    steps: &'a [Step],
    passes: Vec<usize>,
    /// Its inputs are [`LARGE`], and so are the weights of a norm that would make them small again.
    is_large: bool,
}

impl Trial<'_> {
    /// Of its inputs.
    fn size(&self) -> f32 {
        if self.is_large { LARGE } else { 1.0 }
    }

    /// What both sides run it on.
    fn model(&self, loaded: &Arc<Model>) -> Result<Arc<Model>> {
        match norm_of(&self.steps[0]) {
            Some(norm) if self.is_large => loaded.with_scaled(norm.weight, LARGE).map(Arc::new),
            _ => Ok(loaded.clone()),
        }
    }

    fn operation(&self) -> &'static str {
        match self.steps[0].work {
            _ if self.steps.iter().any(|step| step.attention().is_some()) => "attention",
            Work::Project { .. } | Work::Output { .. } => "projection",
            work => Work::NAMES[work.kind()],
        }
    }
}

/// Each step alone in every form, and the fused products again on large values, in the forms that round them. Then
/// attention with its neighbours for many short passes, so that graphs are replayed and a tiered cache retires a block.
fn trials<'a>(steps: &'a Steps, placement: Placement, settings: &Settings, most_rows: usize) -> Vec<Trial<'a>> {
    let is_elsewhere = |step: &Step| step.work.reads_a_table() || !steps.is_offloaded(step, placement);
    let mut passes = PASSES.map(|tokens| tokens.min(most_rows)).to_vec();
    passes.dedup();
    let alone = steps.list.iter().filter(|step| !is_elsewhere(step)).map(std::slice::from_ref);
    let mut all: Vec<Trial> =
        alone.clone().map(|steps| Trial { steps, passes: passes.clone(), is_large: false }).collect();
    passes.retain(|&tokens| tokens > FEW_TOKENS);
    if !passes.is_empty() {
        let multiplying = alone.filter(|steps| norm_of(&steps[0]).is_some() || residual_of(&steps[0]).is_some());
        all.extend(multiplying.map(|steps| Trial { steps, passes: passes.clone(), is_large: true }));
    }
    // Experts use the dense kernels too, so a fault in those is named by the simpler step.
    all.sort_by_key(|trial| trial.steps[0].work.kind());

    let few = most_rows.min(FEW_TOKENS);
    let is_tiered = settings.key_type.is_tiered() || settings.value_type.is_tiered();
    let passes = vec![few; if is_tiered { WINDOW_TOKENS + 2 * FEW_TOKENS } else { ATTENDED_TOKENS } / few];
    let stretches = steps.list.split(is_elsewhere).flat_map(|run| run.split_inclusive(|it| residual_of(it).is_some()));
    let attending = stretches.filter(|steps| steps.iter().any(|step| step.attention().is_some()));
    all.extend(attending.map(|steps| Trial { steps, passes: passes.clone(), is_large: false }));
    all
}

impl Cuda {
    /// What the kernels need that these steps lack, if anything.
    pub fn lacks(steps: &Steps) -> Option<String> {
        let model = &*steps.model;
        let mut head_dims = steps.list.iter().filter_map(Step::attention).map(|attention| attention.heads.key_dim);
        let suits = |step: &Step| {
            let columns = |product: &tare_plan::steps::Product| model.weight(product.weights[0]).columns();
            step.products(model).iter().all(|product| columns(product).is_multiple_of(UNIT))
                && step.routing(model).is_none_or(|(experts, _)| experts <= MOST_EXPERTS)
        };
        let recurs = |step: &Step| {
            step.delta_rule().is_none_or(|rule| rule.heads.key_dim <= MOST_KEY_CHANNELS)
                && step.convolution().is_none_or(|it| (2..=MOST_TAPS).contains(&model.weight(it.weight).columns()))
        };
        let is_plain = |step: &Step| match step.work {
            Work::Attend(attention, _) => attention.focus == Focus::default(),
            Work::Routed { router, experts, .. } => {
                router.bias.is_none() && experts.biases.is_none() && experts.gating == Gating::Silu
            }
            Work::Delta { gate, .. } => gate == Activation::Silu,
            _ => true,
        };
        if steps.program().head.norm.is_none() || !steps.list.iter().all(is_plain) {
            Some("one residual stream, attention with no sinks or index, and experts with no biases".into())
        } else if let Some(head_dim) = head_dims.find(|head_dim| !HEAD_SIZES.contains(head_dim)) {
            Some(format!("a head size among {HEAD_SIZES:?}, not {head_dim}"))
        } else if !steps.list.iter().all(suits) {
            Some(format!("widths that are multiples of {UNIT}, and at most {MOST_EXPERTS} experts"))
        } else if !steps.list.iter().all(recurs) {
            Some(format!("a delta rule with keys of up to {MOST_KEY_CHANNELS} channels, and 2 to {MOST_TAPS} taps"))
        } else {
            None
        }
    }

    /// Runs the kernels beside the reference, once for each geometry and combination of weight types on the device.
    pub fn check(&mut self, settings: &Settings, placement: Placement) -> std::result::Result<(), Mismatch> {
        let model = &self.model.clone();
        let description = &*model.steps.model;
        let mut seen = HashSet::new();
        for trial in trials(&model.steps, placement, settings, self.most_rows) {
            let steps = trial.steps;
            let weights = steps.iter().flat_map(|step| step.products(description)).flat_map(|product| product.weights);
            let matrices =
                Vec::from_iter(weights.map(|id| model.matrix(id)).map(|it| (it.kind(), it.rows(), it.columns())));
            let works = Vec::from_iter(steps.iter().map(|it| (it.work.kind(), model.program().width(it.outputs[0]))));
            let attention = steps.iter().find_map(Step::attention);
            if !seen.insert((works, matrices, attention.map(|attention| attention.heads), trial.is_large)) {
                continue;
            }
            self.model = trial.model(model)?;
            let compared = self.compare(&trial, settings);
            self.model = model.clone();
            compared?;
        }

        let settings = Settings { context_tokens: 1, ..settings.clone() };
        let feeds = [Feed { sequence: &mut self.sequence_for(&[], &settings)?, tokens: &[0] }];
        let logits = |backend: &mut dyn Backend| {
            let mut logits = vec![0.0; model.head().rows()];
            begin(model, backend, &feeds, &[model.program().head.input], 1.0)?;
            backend.logits(0, &mut logits).map(|()| logits)
        };
        let error = excess(&logits(self)?, &logits(&mut self.reference())?, TOLERANCE);
        error.map_or(Ok(()), |error| Err(Mismatch::Differs { operation: "head", error }))
    }

    fn reference(&self) -> Reference {
        Reference::new(self.model.clone(), self.queue.device(), Products::Exact)
    }

    /// Runs a trial's passes on the kernels and on the reference.
    fn compare(&mut self, trial: &Trial, settings: &Settings) -> std::result::Result<(), Mismatch> {
        let model = &*self.model.clone();
        let mut reference = self.reference();
        let settings = Settings { context_tokens: trial.passes.iter().sum(), ..settings.clone() };
        let mut own = self.sequence_for(trial.steps, &settings)?;
        let mut other = self.sequence_for(trial.steps, &settings)?;
        let attends = trial.steps.iter().any(|step| step.attention().is_some());
        for &count in &trial.passes {
            let found = outcome(model, self, &mut own, trial, count)?;
            let expected = outcome(model, &mut reference, &mut other, trial, count)?;
            let tolerance = if attends && count > BATCH_TOKENS { TILED_ATTENTION_TOLERANCE } else { TOLERANCE };
            if let Some(error) = excess(&found, &expected, tolerance) {
                return Err(Mismatch::Differs { operation: trial.operation(), error });
            }
        }
        Ok(())
    }

    /// Only the layers of `steps` have their state on the device, and room in it.
    fn sequence_for(&self, steps: &[Step], settings: &Settings) -> Result<Sequence> {
        let states = self.model.steps.model.states.iter().map(|state| match state.memory {
            memory if steps.iter().any(|step| step.layer == Some(state.layer)) => (memory, Some(self.queue.device())),
            Memory::KeysAndValues(heads) => (Memory::KeysAndValues(Heads { window: Some(1), ..heads }), None),
            memory => (memory, None),
        });
        Sequence::new(states, &Settings { snapshots: 0, ..settings.clone() })
    }
}
