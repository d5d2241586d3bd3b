//! A pass's memory. It is all made at the start, in the sizes that the plan gives.

use std::ops::Range;

use candle_core::{Error, Result};
use tare_plan::Scratch;
use tare_plan::steps::Place;

pub(super) struct Buffers {
    /// Every value, at its [`Place`].
    pub activations: Vec<f32>,
    pub inputs: Vec<f32>,
    /// For each of the model's rotaries in turn, a row for each token.
    pub angles: Vec<f32>,
    pub partials: Vec<f32>,
    pub routing: Vec<f32>,
    pub tiles: Vec<f32>,
}

impl Buffers {
    /// Their pages become resident only when they are written.
    pub fn new(scratch: &Scratch) -> Result<Self> {
        let buffer = |words: usize| {
            bytemuck::try_zeroed_vec(words)
                .map_err(|()| Error::Msg(format!("out of memory for a buffer of {words} f32")))
        };
        Ok(Self {
            activations: buffer(scratch.hidden.saturating_add(scratch.inner))?,
            inputs: buffer(scratch.inputs)?,
            angles: buffer(scratch.angles)?,
            partials: buffer(scratch.partials)?,
            routing: buffer(scratch.routing)?,
            tiles: buffer(scratch.per_thread * scratch.threads)?,
        })
    }
}

/// The rows of the current pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Rows {
    /// As many as it began with, which decides where each place is.
    pub laid_out: usize,
    /// As many as still have work.
    pub count: usize,
}

impl Rows {
    pub fn words(self, place: Place) -> Range<usize> {
        let start = place.start * self.laid_out;
        start..start + place.width * self.count
    }

    /// The rows at several places.
    pub fn at<const N: usize>(self, buffer: &mut [f32], places: [Place; N]) -> [&mut [f32]; N] {
        buffer.get_disjoint_mut(places.map(|place| self.words(place))).expect("the plan keeps a step's places apart")
    }
}

/// Cuts `count` items off the front of a buffer.
pub(super) fn take<'a, T>(buffer: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    buffer.split_off_mut(..count).expect("the plan sized this buffer")
}
