//! Running a few steps by themselves, on made-up inputs that are the same for every back end.

use std::sync::Arc;

use candle_core::Result;
use tare_models::{Norm, Op, Value};
use tare_plan::steps::{Step, Work};
use tare_state::Sequence;

use crate::backend::{Backend, Feed, Keep};
use crate::model::Model;

/// Values of unit size times this pass 65,504, where f16 ends. Real models' activations do too.
pub(super) const LARGE: f32 = 262_144.0;

/// Values of up to `size` either way that look random.
pub(super) fn made_up(count: usize, seed: usize, size: f32) -> Vec<f32> {
    let hashed = |index: usize| (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15 ^ ((seed as u64) << 20));
    (0..count).map(|index| size * ((hashed(index).wrapping_pow(2) >> 48) as f32 / 32_768.0 - 1.0)).collect()
}

/// Made-up rows of a value. Choices of experts and of groups are such as a router or an index could make.
pub(super) fn rows_for(model: &Model, feed: &Feed, value: Value, size: f32) -> Vec<f32> {
    let width = model.program().width(value);
    let mut rows = made_up(feed.tokens.len() * width, value.0 + 4096 * feed.sequence.tokens().len(), size);
    for (token, row) in rows.chunks_exact_mut(width).enumerate() {
        match model.program().node(value).op {
            Op::Route(_, router) => {
                for (choice, pair) in row.chunks_exact_mut(2).enumerate() {
                    pair[0] = ((token * router.active + choice) % model.matrix(router.weight).rows()) as f32;
                    pair[1] /= size;
                }
            }
            Op::Index(_) => row.iter_mut().enumerate().for_each(|(group, number)| *number = group as f32),
            _ => {}
        }
    }
    rows
}

/// Whether a step ends by adding to a residual, which it then names.
pub(super) fn residual_of(step: &Step) -> Option<Value> {
    match step.work {
        Work::Output { residual, .. } | Work::Gated { residual, .. } | Work::Routed { residual, .. } => Some(residual),
        Work::Spread { streams, .. } => Some(streams),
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

/// Steps to run on two back ends, and the tokens in each pass.
pub(super) struct Trial<'a> {
    pub steps: &'a [Step],
    pub passes: Vec<usize>,
    /// Its inputs are [`LARGE`], and so are the weights of a norm that would make them small again.
    pub is_large: bool,
    /// Its attention takes the tiles of a chunk that fills the GPU.
    pub is_wide: bool,
}

impl<'a> Trial<'a> {
    pub fn new(steps: &'a [Step], passes: Vec<usize>) -> Self {
        Self { steps, passes, is_large: false, is_wide: false }
    }

    pub fn attends(&self) -> bool {
        self.steps.iter().any(|step| step.attention().is_some())
    }

    /// What both sides run it on.
    pub fn model(&self, loaded: &Arc<Model>) -> Result<Arc<Model>> {
        match norm_of(&self.steps[0]) {
            Some(norm) if self.is_large => loaded.with_scaled(norm.weight, LARGE).map(Arc::new),
            _ => Ok(loaded.clone()),
        }
    }

    pub fn operation(&self) -> &'static str {
        match self.steps[0].work {
            _ if self.attends() => "attention",
            Work::Project { .. } | Work::Output { .. } | Work::Single(Op::Linear(..)) => "projection",
            work => Work::NAMES[work.kind()],
        }
    }

    /// What its steps yield for `count` more tokens, without any residual that they add to. It does not append the tokens.
    pub fn outcome(
        &self,
        model: &Model,
        backend: &mut dyn Backend,
        sequence: &mut Sequence,
        count: usize,
    ) -> Result<Vec<f32>> {
        let steps = self.steps;
        let size = if self.is_large { LARGE } else { 1.0 };
        let tokens = vec![0; count];
        let feeds = &mut [Feed { sequence, tokens: &tokens }];
        let is_given = |value: &Value| !steps.iter().any(|step| step.outputs.contains(value));
        backend.begin(feeds)?;
        for input in steps.iter().flat_map(|step| step.inputs.iter().copied()).filter(is_given) {
            backend.write(input, &rows_for(model, &feeds[0], input, size))?;
        }
        steps.iter().try_for_each(|step| backend.run(step, feeds, Keep::All))?;

        let last = &steps[steps.len() - 1];
        let mut all = Vec::new();
        let mut rows = Vec::new();
        for &output in &last.outputs {
            backend.read(output, &mut rows)?;
            all.extend(&rows);
        }
        if let Some(residual) = residual_of(last).filter(is_given) {
            all.iter_mut().zip(rows_for(model, &feeds[0], residual, size)).for_each(|(sum, before)| *sum -= before);
        }
        Ok(all)
    }
}
