//! A model that is quantised as it is read, so that its larger form is never in memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tare_files::{Error, Map, Result};
use tare_models::Description;

use super::recipe::{Recipe, Threads};
use crate::gguf::export;
use crate::mix::{Mix, computed};
use crate::spec::{Format, OnLoad, Spec, no_weights};
use crate::weights::{Weights, place};

/// An engine's own threads each read less than this at once. Whoever reads more has no others at work.
const SHARED_READ_BYTES: usize = 1 << 20;

struct Quantizer {
    recipe: Recipe,
    /// Where each of the recipe's targets starts, and where the last ends.
    starts: Vec<usize>,
    end: usize,
    done_bytes: AtomicU64,
}

impl Spec {
    /// The same model, whose weights are rounded as they are loaded, to the bits that a [`crate::Conversion`] writes. It
    /// reads no weight. Its plan is that of the smaller model, whose experts cannot be streamed.
    pub fn quantized(&self, mix: Mix) -> Result<Self> {
        mix.check_writes()?;
        let stored = self.as_stored();
        if stored.format == Format::Config {
            return Err(no_weights(&stored.origin));
        }
        let model = stored.runnable()?;
        // A model that no GGUF can describe keeps its own layout.
        let export = if stored.format == Format::Gguf { None } else { export::rule(stored, &model).ok() };
        let recipe = Recipe::new(stored, mix, export, None)?;
        let mut tensors = Vec::from_iter(recipe.targets.iter().map(|target| computed(&target.tensor, target.kind)));
        let end = place(tensors.iter_mut(), 0) as usize;
        let starts = tensors.iter().map(|tensor| tensor.offset as usize).collect();
        let mut spec =
            stored.retyped(&mix.to_string(), tensors, Description::new(model.family, recipe.shape.clone()))?;
        spec.on_load = Some(Arc::new(Quantizer { recipe, starts, end, done_bytes: AtomicU64::new(0) }));
        Ok(spec)
    }

    /// Whether it came from [`Self::quantized`].
    pub fn is_quantized_on_load(&self) -> bool {
        self.on_load.is_some()
    }

    /// Whether that rounds some tensor a second time.
    #[doc(hidden)]
    pub fn rounds_again(&self) -> bool {
        self.on_load.as_ref().is_some_and(|on_load| on_load.rounds_again())
    }

    /// The bytes that it has made since its weights were last mapped. Another thread can show this as progress.
    pub fn quantized_bytes(&self) -> u64 {
        self.on_load.as_ref().map_or(0, |on_load| on_load.done_bytes())
    }

    /// What each thread holds as it quantises: a matrix that lies scattered in its file can only be read whole.
    #[doc(hidden)]
    pub fn quantizing_bytes(&self) -> u64 {
        let stored = self.as_stored();
        let Some(model) = stored.description().filter(|_| self.is_quantized_on_load()) else { return 0 };
        let scattered = model.weights.iter().filter(|weight| stored.interleaved_tensors(weight).is_some());
        let bytes =
            scattered.filter_map(|weight| Some(stored.type_of(weight, 0)?.bytes(weight.rows() * weight.columns())));
        bytes.max().unwrap_or(0) as u64
    }
}

impl OnLoad for Quantizer {
    fn map(self: Arc<Self>) -> Result<Map> {
        let source = Weights::map(&self.recipe.spec)?;
        self.done_bytes.store(0, Ordering::Relaxed);
        let own = self.clone();
        let map = Map::generated(self.end, move |offset, out| own.read(&source, offset, out));
        map.map_err(|cause| Error::io(&self.recipe.spec.origin, cause))
    }

    fn rounds_again(&self) -> bool {
        self.recipe.rounds_again()
    }

    fn done_bytes(&self) -> u64 {
        self.done_bytes.load(Ordering::Relaxed)
    }
}

impl Quantizer {
    /// `out` lies within one tensor.
    fn read(&self, source: &Weights, offset: usize, out: &mut [u8]) -> Result<()> {
        let index = self.starts.partition_point(|&start| start <= offset) - 1;
        let threads = if out.len() < SHARED_READ_BYTES { Threads::Caller } else { Threads::Pool };
        self.recipe.read(source, &self.recipe.targets[index], offset - self.starts[index], out, threads)?;
        self.done_bytes.fetch_add(out.len() as u64, Ordering::Relaxed);
        Ok(())
    }
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quantizer({} bytes)", self.end)
    }
}
