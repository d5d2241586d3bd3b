//! A tensor that a model must have, and the ways in which files keep it.

use tare_files::{Role, classify};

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
    /// Where a file may keep it instead of under its own name.
    pub merged: Option<Merged>,
    pub interleaving: Option<Interleaving>,
}

/// What is done to each value of a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Same,
    PlusOne,
    /// −eˣ.
    NegatedExp,
}

/// A matrix's place in a tensor that has several, one under another. Their biases lie end to end in the same way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merged {
    pub name: String,
    pub in_checkpoint: String,
    pub first_row: u64,
    pub all_rows: u64,
}

/// The place of a stack of experts, or of their biases, in a checkpoint's tensor where `count` of them take the outputs in
/// turn.
///
/// Biases are `[experts, outputs]`. Matrices of floats are `[experts, inputs, outputs]`. In MXFP4 the codes and the scales
/// are two tensors of bytes, whose names end in `_blocks` and `_scales`: `[experts, outputs, blocks, 16]` and
/// `[experts, outputs, blocks]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interleaving {
    pub name: String,
    pub place: u64,
    pub count: u64,
    /// They do not take turns: each has one run of the outputs.
    pub is_in_runs: bool,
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
        Self {
            name,
            in_checkpoint,
            shape,
            role,
            layer,
            from_checkpoint: Change::Same,
            merged: None,
            interleaving: None,
        }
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
        self.shape.len() == 1 || self.is_taps() || self.name.ends_with(".bias")
    }

    /// Whether it is a convolution's.
    pub fn is_taps(&self) -> bool {
        self.name.ends_with("conv1d.weight")
    }
}
