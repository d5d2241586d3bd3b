//! A model rewritten as one GGUF in another mix of types, a few rows at a time.

pub(crate) mod importance;
pub(crate) mod mmproj;
mod on_load;
mod recipe;

use std::fmt::Display;
use std::io::Write;

use tare_files::gguf::ALIGNMENT;
use tare_files::{Error, Result};

use self::importance::Importance;
use self::recipe::{Recipe, Threads};
use crate::gguf::export;
use crate::mix::Mix;
use crate::spec::{Format, Spec};
use crate::text::TextAssets;
use crate::weights::Weights;

/// Values that are read, encoded and written together. This bounds the memory in use.
const BATCH_VALUES: usize = 4 << 20;

pub struct Conversion {
    recipe: Recipe,
    header: Vec<u8>,
}

impl Conversion {
    /// Reads no weight. A checkpoint's `text` must have a [`crate::TokenizerSource::Gguf`]; a GGUF keeps its own.
    pub fn new(spec: &Spec, mix: Mix, text: Option<&TextAssets>) -> Result<Self> {
        Self::weighted(spec, mix, text, None)
    }

    /// The same, rounding most carefully the columns that an importance matrix says count most.
    pub fn weighted(spec: &Spec, mix: Mix, text: Option<&TextAssets>, importance: Option<Importance>) -> Result<Self> {
        mix.check_writes()?;
        let model = spec.runnable()?;
        let export = (spec.format != Format::Gguf).then(|| export::rule(spec, &model)).transpose()?;
        let recipe = Recipe::new(spec, mix, export, importance)?;
        let importance_file = recipe.importance.as_ref().map(Importance::file_name);
        let header =
            export::header(spec, recipe.export.as_ref(), mix, text, importance_file.as_deref(), &recipe.targets)?;
        Ok(Self { recipe, header })
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.header.len() as u64
            + self.recipe.targets.iter().map(|target| target.bytes().next_multiple_of(ALIGNMENT)).sum::<u64>()
    }

    /// Whether some tensor will go from one block type to another, and so be rounded a second time.
    pub fn rounds_again(&self) -> bool {
        self.recipe.rounds_again()
    }

    /// Writes the file from front to back, on the current rayon pool. `name` is for errors.
    pub fn write(&self, out: &mut dyn Write, name: impl Display) -> Result<()> {
        let weights = Weights::map(&self.recipe.spec)?;
        let mut emit = |bytes: &[u8]| out.write_all(bytes).map_err(|cause| Error::io(&name, cause));
        emit(&self.header)?;
        let mut buffer = Vec::new();
        for target in &self.recipe.targets {
            let (bytes, columns) = (target.bytes() as usize, target.tensor.columns());
            let batch_bytes = target.kind.bytes(BATCH_VALUES.next_multiple_of(columns));
            for start in (0..bytes).step_by(batch_bytes) {
                buffer.resize(batch_bytes.min(bytes - start), 0);
                self.recipe.read(&weights, target, start, &mut buffer, Threads::Pool)?;
                emit(&buffer)?;
            }
            emit(&[0; ALIGNMENT as usize][..bytes.next_multiple_of(ALIGNMENT as usize) - bytes])?;
        }
        Ok(())
    }
}
