//! What a tower has made of the images in a decoder's pass.

use candle_core::Result;
use tare_models::{Program, Value};

use crate::backend::Backend;

#[derive(Default)]
pub struct ImageRows {
    /// The pass's rows that are an image's.
    pub rows: Vec<usize>,
    /// For each of those, a row for each of the first inlets.
    pub values: Vec<f32>,
    /// All of the pass's rows of one inlet.
    passing: Vec<f32>,
}

impl ImageRows {
    pub fn clear(&mut self) {
        self.rows.clear();
        self.values.clear();
    }

    /// Adds them to a step's result, if it is one of their inlets.
    pub(crate) fn add_to(&mut self, result: Value, program: &Program, backend: &mut dyn Backend) -> Result<()> {
        let Some(token_values) = self.values.len().checked_div(self.rows.len()) else { return Ok(()) };
        let width = program.width(result);
        let Some(inlet) = program.inlets.iter().take(token_values / width).position(|&it| it == result) else {
            return Ok(());
        };
        backend.read(result, &mut self.passing)?;
        for (&row, values) in self.rows.iter().zip(self.values.chunks_exact(token_values)) {
            let sums = self.passing[row * width..][..width].iter_mut();
            sums.zip(&values[inlet * width..]).for_each(|(sum, value)| *sum += value);
        }
        backend.write(result, &self.passing)
    }
}
