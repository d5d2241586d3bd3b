//! A model as its headers describe it, whatever the format.

pub(crate) mod locate;
pub(crate) mod predictor;
pub(crate) mod reshaped;
pub(crate) mod runnable;
pub(crate) mod tower;
pub(crate) mod unapplied;

use std::collections::HashMap;
use std::sync::Arc;

use tare_files::{Error, Map, ModelFile, Result, Role, Tensor, limits};
use tare_models::{Description, names};

use crate::source::ollama::Layers;

/// Llama 3's and gpt-oss's tokenizers list every pair that makes a token. Other vocabularies have about one merge a token.
const LLAMA_3_VOCAB: u64 = 128_256;
const LLAMA_3_MERGES: u64 = 280_147;
const O200K_VOCAB: u64 = 201_088;
const O200K_MERGES: u64 = 446_189;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Gguf,
    Safetensors,
    /// The tensor table is computed, and no file has those tensors.
    Config,
}

/// Makes a model's tensors from another's, as they are read.
pub(crate) trait OnLoad: std::fmt::Debug + Send + Sync {
    fn map(self: Arc<Self>) -> Result<Map>;
    fn rounds_again(&self) -> bool;
    /// Since the latest [`Self::map`].
    fn done_bytes(&self) -> u64;
}

/// The architecture and the tensor table. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Spec {
    /// A short name for tables, safe to print.
    pub name: String,
    /// As the file spells it, safe to print.
    pub architecture: String,
    /// The file that errors about the whole model name.
    pub origin: String,
    pub format: Format,
    /// What is lacking, where the headers do not describe a transformer in the usual keys.
    pub incomplete: Option<String>,
    pub files: Vec<ModelFile>,
    pub tensors: Arc<[Tensor]>,
    /// The mix of types that a GGUF's `general.file_type` claims.
    pub declared_mix: Option<String>,
    /// A config's `quant_method`. Its tensors are then packed, and their shapes do not count parameters.
    pub quantization: Option<String>,
    /// The tokens and merges of the tokenizer, where the headers tell; both 0 for a model that has none.
    pub tokenizer_size: Option<(u64, u64)>,
    /// Bytes that came over the network to read this.
    pub fetched_bytes: u64,
    /// What Ollama's store keeps beside the GGUF, for a model that is named there.
    pub(crate) ollama: Option<Arc<Layers>>,
    /// The model as it is stored, where this is that model in other types.
    pub(crate) retyped_from: Option<Arc<Spec>>,
    /// What makes the tensors of a model that is quantised as it loads.
    pub(crate) on_load: Option<Arc<dyn OnLoad>>,
    /// Its image tower, or why that does not run.
    tower: Option<Arc<std::result::Result<Spec, String>>>,
    by_name: Arc<HashMap<String, usize>>,
    description: Option<Arc<Description>>,
}

impl Spec {
    /// A model of unknown architecture; the readers fill in the rest.
    pub(crate) fn new(origin: String, format: Format, files: Vec<ModelFile>, tensors: Vec<Tensor>) -> Result<Self> {
        let mut spec = Self {
            name: String::new(),
            architecture: "unknown".into(),
            origin,
            format,
            incomplete: None,
            files,
            tensors: Arc::new([]),
            declared_mix: None,
            quantization: None,
            tokenizer_size: None,
            fetched_bytes: 0,
            ollama: None,
            retyped_from: None,
            on_load: None,
            tower: None,
            by_name: Arc::default(),
            description: None,
        };
        spec.set_tensors(tensors)?;
        Ok(spec)
    }

    pub(crate) fn set_tensors(&mut self, tensors: Vec<Tensor>) -> Result<()> {
        let invalid = |cause: String| Err(Error::invalid(&self.origin, cause));
        let mut by_name = HashMap::with_capacity(tensors.len());
        let mut size = 0u64;
        for (index, tensor) in tensors.iter().enumerate() {
            if by_name.insert(tensor.name.clone(), index).is_some() {
                return invalid(format!("tensor `{}` appears twice", tensor.name));
            }
            size = size.saturating_add(tensor.values().max(tensor.bytes));
            if size > limits::MODEL_SIZE || tensor.shape.iter().any(|&dimension| dimension > limits::MODEL_SIZE) {
                return invalid(format!("with tensor `{}` the model is past the limit of 2^56 values", tensor.name));
            }
        }
        for (index, tensor) in tensors.iter().enumerate() {
            if let Some(usual) = names::usual_name(&self.architecture, &tensor.name) {
                by_name.entry(usual).or_insert(index);
            }
        }
        (self.tensors, self.by_name) = (tensors.into(), Arc::new(by_name));
        Ok(())
    }

    /// Sets the architecture, and with it the roles that a name alone does not tell.
    pub(crate) fn describe(&mut self, model: Description) {
        let has_embedding = self.tensors.iter().any(|tensor| tensor.role == Role::Embedding);
        for tensor in Arc::make_mut(&mut self.tensors) {
            if tensor.layer.is_some_and(|layer| (model.shape.layers.len()..).contains(&layer)) {
                tensor.role = Role::Prediction;
            } else if tensor.role == Role::Head && model.shape.tied {
                tensor.role = if has_embedding { Role::Duplicate } else { Role::Embedding };
            }
        }
        self.description = Some(Arc::new(model));
    }

    /// Keeps the model from running. It can still be counted.
    pub(crate) fn refuse(&mut self, cause: String) {
        let Some(model) = self.description() else { return };
        let mut shape = model.shape.clone();
        shape.obstacles.push(cause);
        self.describe(Description::new(model.family, shape));
    }

    /// `None` where the headers do not describe a transformer in the usual keys.
    #[doc(hidden)]
    pub fn description(&self) -> Option<Arc<Description>> {
        self.description.clone()
    }

    /// The rows of logits that a token yields; 0 where the headers do not say.
    pub fn vocab(&self) -> usize {
        self.description().map_or(0, |model| model.shape.vocab)
    }

    /// [`Self::tokenizer_size`], or where the headers do not tell, what is usual for the vocabulary.
    #[doc(hidden)]
    pub fn likely_tokenizer_size(&self) -> (u64, u64) {
        self.tokenizer_size.unwrap_or_else(|| match self.vocab() as u64 {
            LLAMA_3_VOCAB => (LLAMA_3_VOCAB, LLAMA_3_MERGES),
            O200K_VOCAB => (O200K_VOCAB, O200K_MERGES),
            vocab => (vocab, vocab),
        })
    }

    /// The context that the model was made for, RoPE scaling included.
    pub fn window_tokens(&self) -> Option<usize> {
        self.description()?.shape.window_tokens
    }

    /// One that Ollama's converter named in its own way is also found by llama.cpp's name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(*self.by_name.get(name)?)
    }
}

pub(crate) fn no_weights(config: &str) -> Error {
    Error::unsupported(config, "a config has no weights: it serves `inspect`, `fit` and `bench --random-weights`")
}
