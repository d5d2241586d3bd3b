//! The checks at load: each path that a run will take, on this device and with this model's weights.

use std::collections::HashSet;

use candle_core::{Result, Tensor};
use tare_cuda::{BATCH_TOKENS, FEW_TOKENS};
use tare_models::{Gating, Heads, Memory, Op};
use tare_plan::steps::{Step, Steps, Work};
use tare_plan::{GpuScratch, Placement, Settings};
use tare_quant::tiers::WINDOW_TOKENS;
use tare_state::Sequence;

use super::steps::Cuda;
use super::trial::{LARGE, Trial, made_up, residual_of, rows_for};
use crate::backend::{Backend, Feed};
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
/// The longest window in a trial. The last of [`PASSES`] fills it, and has enough tokens left to attend in tiles.
const WINDOW_OF_TRIAL: usize = 20;
/// Of a matrix, that the host multiplies too.
const SAMPLED_ROWS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("tuned {operation} differs from the portable path's by {:.1}%", 100.0 * error)]
    Differs { operation: &'static str, error: f32 },
    #[error("experts on loan to the GPU differ from the CPU's by {:.1}%", 100.0 * error)]
    Borrowed { error: f32 },
    #[error("the check of the tuned kernels failed: {0}")]
    Failed(#[from] candle_core::Error),
}

/// The relative error, if it is too large or not a number.
pub(super) fn excess(found: &[f32], expected: &[f32], tolerance: f32) -> Option<f32> {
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
                        "the GPU multiplies {} weights wrongly, by {:.1}% in a step of {tokens}; give `--device cpu`, or \
                         build tare again on this machine with `scripts/build-cuda`",
                        matrix.kind(),
                        100.0 * error
                    );
                }
            }
        }
    }
    Ok(())
}

/// Whether a step's result grows with its input, so that it can be compared on large values.
fn multiplies_large_values(steps: &Steps, step: &Step) -> bool {
    let is_bounded = matches!(step.work, Work::Single(Op::Route(..)))
        || step.experts().is_some_and(|experts| experts.gating != Gating::Silu);
    !step.products(&steps.model).is_empty() && !is_bounded
}

/// Each step alone in every form, and the fused products again on large values, in the forms that round them. Then
/// attention with its neighbours for many short passes, so that graphs are replayed and a tiered cache retires a block.
fn trials<'a>(steps: &'a Steps, placement: Placement, settings: &Settings, most_rows: usize) -> Vec<Trial<'a>> {
    let is_elsewhere = |step: &Step| {
        step.work.reads_a_table() || !steps.is_offloaded(step, placement) || steps.gpu_kernel_for(step).is_err()
    };
    let passes_over = |fewest: usize| {
        let mut passes =
            Vec::from_iter(PASSES.map(|tokens| tokens.min(most_rows)).into_iter().filter(|&it| it > fewest));
        passes.dedup();
        passes
    };
    let mut all = Vec::new();
    for step in steps.list.iter().filter(|step| !is_elsewhere(step)) {
        let alone = |fewest| Trial::new(std::slice::from_ref(step), passes_over(fewest));
        all.push(alone(0));
        if multiplies_large_values(steps, step) {
            all.push(Trial { is_large: true, ..alone(FEW_TOKENS) });
        } else if step.attention().is_some() {
            all.push(Trial { is_wide: true, ..alone(BATCH_TOKENS) });
        }
    }
    all.retain(|trial| !trial.passes.is_empty());
    // Experts use the dense kernels too, so a fault in those is named by the simpler step.
    all.sort_by_key(|trial| trial.steps[0].work.kind());

    let few = most_rows.min(FEW_TOKENS);
    let is_tiered = settings.key_type.is_tiered() || settings.value_type.is_tiered();
    let passes = vec![few; if is_tiered { WINDOW_TOKENS + 2 * FEW_TOKENS } else { ATTENDED_TOKENS } / few];
    let stretches = steps.list.split(is_elsewhere).flat_map(|run| run.split_inclusive(|it| residual_of(it).is_some()));
    let attending = stretches.filter(|steps| steps.iter().any(|step| step.attention().is_some()));
    all.extend(attending.map(|steps| Trial::new(steps, passes.clone())));
    all
}

impl Cuda {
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
            if !seen.insert((
                works,
                matrices,
                attention.map(|attention| attention.heads),
                trial.is_large,
                trial.is_wide,
            )) {
                continue;
            }
            self.model = trial.model(model)?;
            self.queue.takes_widest_tiles = trial.is_wide;
            let compared = self.compare(&trial, settings);
            self.queue.takes_widest_tiles = false;
            self.model = model.clone();
            compared?;
        }

        let settings = Settings { context_tokens: 1, ..settings.clone() };
        let feeds = [Feed { sequence: &mut self.sequence_for(&[], &settings)?, tokens: &[0] }];
        let logits = |backend: &mut dyn Backend| {
            let mut logits = vec![0.0; model.head().rows()];
            let input = model.program().head().input;
            backend.begin(&feeds)?;
            backend.write(input, &rows_for(model, &feeds[0], input, 1.0))?;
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
        for &count in &trial.passes {
            let found = trial.outcome(model, self, &mut own, count)?;
            let expected = trial.outcome(model, &mut reference, &mut other, count)?;
            own.commit(&vec![0; count]);
            other.commit(&vec![0; count]);
            let tolerance = if trial.attends() && count > BATCH_TOKENS { TILED_ATTENTION_TOLERANCE } else { TOLERANCE };
            if let Some(error) = excess(&found, &expected, tolerance) {
                return Err(Mismatch::Differs { operation: trial.operation(), error });
            }
        }
        Ok(())
    }

    /// Only the layers of `steps` have their state on the device, and room in it.
    pub(super) fn sequence_for(&self, steps: &[Step], settings: &Settings) -> Result<Sequence> {
        let states = self.model.steps.model.states.iter().map(|state| {
            let is_tried = steps.iter().any(|step| step.layer == Some(state.layer));
            let mut memory = state.memory;
            if let Memory::KeysAndValues(Heads { window, .. }) = &mut memory {
                *window = if is_tried { window.map(|tokens| tokens.min(WINDOW_OF_TRIAL)) } else { Some(1) };
            }
            (memory, is_tried.then(|| self.queue.device()))
        });
        Sequence::new(states, &Settings { snapshots: 0, ..settings.clone() })
    }
}
