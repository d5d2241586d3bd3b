//! A tensor that a model must have, and the ways in which files keep it.

use tare_files::{Role, classify};

use crate::names;

#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    /// As in a GGUF, where a layer's experts are one tensor.
    pub name: String,
    /// For a stack of experts, `{expert}` stands for the number of each.
    pub in_checkpoint: String,
    /// Outermost first. A stack of experts is `[experts, rows, columns]`.
    pub shape: Vec<u64>,
    pub role: Role,
    pub layer: Option<usize>,
    /// What makes a checkpoint's values into those that the program uses. A GGUF holds them ready.
    pub from_checkpoint: Change,
    /// Where a GGUF may keep it instead of under its own name.
    pub merged: Option<Merged>,
}

/// What is done to each value of a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Same,
    PlusOne,
    /// −eˣ.
    NegatedExp,
}

/// A matrix's place in a tensor that has several, one under another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merged {
    pub name: String,
    pub first_row: u64,
    pub all_rows: u64,
}

impl Change {
    pub fn apply(self, values: &mut [f32]) {
        match self {
            Self::Same => {}
            Self::PlusOne => values.iter_mut().for_each(|value| *value += 1.0),
            Self::NegatedExp => values.iter_mut().for_each(|value| *value = -value.exp()),
        }
    }
}

impl Weight {
    pub fn new(name: String, in_checkpoint: String, shape: Vec<u64>) -> Self {
        let (role, layer) = classify(&name);
        Self { name, in_checkpoint, shape, role, layer, from_checkpoint: Change::Same, merged: None }
    }

    pub fn values(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().nth(1).map_or(1, |&rows| rows as usize)
    }

    pub fn columns(&self) -> usize {
        self.shape.last().map_or(1, |&columns| columns as usize)
    }

    /// How many matrices it is, if it is a stack of experts.
    pub fn experts(&self) -> Option<usize> {
        (self.shape.len() == 3).then(|| self.shape[0] as usize)
    }

    /// Whether it is small, and is copied to f32 when it is loaded. A matrix stays as it is stored.
    pub fn is_widened(&self) -> bool {
        self.shape.len() == 1 || self.name.ends_with(names::CONVOLUTION.0)
    }
}
