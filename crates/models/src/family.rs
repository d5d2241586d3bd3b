//! What each file of `families` provides.

use std::fmt;

use tare_files::Result;

use crate::export::Export;
use crate::headers::{Config, GgufHeader};
use crate::shape::Shape;
use crate::writer::Writer;

pub struct Family {
    /// A config's `model_type`.
    pub model_types: &'static [&'static str],
    /// The class that stands for the first of those, in a config that has none.
    pub class: Option<&'static str>,
    /// A GGUF's `general.architecture`.
    pub architectures: &'static [&'static str],
    /// What transformers assumes for the keys that published configs leave out.
    pub defaults: &'static [(&'static str, u64)],
    pub from_config: fn(&Config) -> Result<Shape>,
    pub from_gguf: fn(&GgufHeader) -> Result<Shape>,
    /// Declares the weights and the state. A family that runs does so by writing its program.
    pub(crate) write: fn(&Writer),
    /// Writes the program of the layer that guesses the token after next, as a model of that one layer.
    pub(crate) write_predictor: Option<fn(&Writer)>,
    /// Present for a family that runs.
    pub export: Option<ExportRule>,
}

/// The error names what llama.cpp would refuse, or would run as some other model.
type ExportRule = fn(&Shape) -> Result<Export, &'static str>;

impl Family {
    pub fn runs(&self) -> bool {
        self.export.is_some()
    }

    pub fn is(&self, other: &Self) -> bool {
        self.model_types == other.model_types
    }

    /// False for the family that stands for all those whose tensors are not known.
    pub fn is_known(&self) -> bool {
        !self.model_types.is_empty()
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.model_types.first().unwrap_or(&"unknown"))
    }
}
