//! How a checkpoint becomes a GGUF, where that is more than a change of names.

use crate::positions::Axes;
use crate::shape::Shape;
use crate::weight::Weight;

pub struct Export {
    pub architecture: &'static str,
    /// As the GGUF lays the model out. Its weights are the file's tensors.
    pub shape: Shape,
    /// Beyond those that every architecture has, and without its name in front.
    pub keys: Vec<(&'static str, Key)>,
    /// Where one of the GGUF's tensors comes from, given the checkpoint's shape.
    pub origin: fn(&Shape, &Weight) -> Origin,
}

pub enum Key {
    Count(usize),
    Counts(Vec<usize>),
    Wide(Vec<u64>),
    Flag(bool),
    Flags(Vec<bool>),
}

/// The default is the checkpoint's weight of the same name, in its own order.
#[derive(Default)]
pub struct Origin {
    /// The name of another weight.
    pub weight: Option<String>,
    /// The source of each row, and of each column. A vector is one row.
    pub rows: Option<Vec<usize>>,
    pub columns: Option<Vec<usize>>,
}

impl Key {
    pub(crate) fn of_axes(axes: Axes) -> Option<(&'static str, Self)> {
        let Axes::Interleaved([time, row, column]) = axes else { return None };
        Some(("rope.dimension_sections", Self::Counts(vec![time, row, column, 0])))
    }
}

impl Export {
    /// For an architecture that only renames the tensors.
    pub fn renamed(architecture: &'static str, shape: &Shape) -> Self {
        Self { architecture, shape: shape.clone(), keys: Vec::new(), origin: |_, _| Origin::default() }
    }
}

impl Origin {
    /// The same weight, with a matrix's rows or a vector's values in another order.
    pub fn reordered(weight: &Weight, order: Vec<usize>) -> Self {
        match weight.shape.len() {
            1 => Self { columns: Some(order), ..Self::default() },
            _ => Self { rows: Some(order), ..Self::default() },
        }
    }
}
