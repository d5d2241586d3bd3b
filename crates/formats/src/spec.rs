//! A model as its headers describe it, whatever the format.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use crate::blueprint::Blueprint;
use crate::error::{Error, Result, printable};
use crate::http::Client;
use crate::location::{Location, Opener};
use crate::sniff::{Content, sniff};
use crate::source::Source;
use crate::tensor::{Role, Tensor};
use crate::{checkpoint, gguf, limits, ollama};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Gguf,
    Safetensors,
    /// A config alone: the tensor table is computed, and there are no files.
    Config,
}

/// One file of weights.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelFile {
    pub location: Location,
    /// `None` where a server does not say.
    pub bytes: Option<u64>,
    /// Everything before the first tensor.
    pub header_bytes: u64,
    /// Tensors start at multiples of this, counted from the header's end.
    pub alignment: u64,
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
    /// `None` where the headers do not describe a transformer in the usual keys; `incomplete` says what is lacking.
    pub blueprint: Option<Blueprint>,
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
    by_name: Arc<HashMap<String, usize>>,
}

impl Spec {
    /// Reads a model's headers, and no weight.
    pub fn read(source: &Source) -> Result<Self> {
        let opener = match source {
            Source::Hub(model) => Opener { client: Client::new(model.settings.clone()) },
            _ => Opener::default(),
        };
        let mut spec = match source {
            Source::Local { path, .. } => Self::at(&opener, &Location::of_model(path)?),
            Source::Ollama(name) => Self::at(&opener, &Location::Path(ollama::find(name)?.model)),
            Source::Url(url) => Self::at(&opener, &Location::Url(url.clone())),
            Source::Hub(model) => model.read(&opener),
        }?;
        spec.name = printable(&source.name());
        spec.fetched_bytes = opener.client.fetched_bytes();
        Ok(spec)
    }

    /// Reads the headers of a local file or folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(&Source::Local { path: path.as_ref().into(), name: None })
    }

    pub(crate) fn at(opener: &Opener, location: &Location) -> Result<Self> {
        let mut stream = opener.open(location)?;
        match sniff(&mut stream)? {
            Content::Gguf => gguf::read(opener, stream),
            Content::Safetensors => checkpoint::read_around(opener, stream),
            Content::Json if location.file_name().ends_with(".safetensors.index.json") => {
                checkpoint::read_indexed(opener, stream)
            }
            Content::Json => checkpoint::read_config(stream),
        }
    }

    /// A model of unknown architecture; the readers fill in the rest.
    pub(crate) fn new(origin: String, format: Format, files: Vec<ModelFile>, tensors: Vec<Tensor>) -> Result<Self> {
        let mut spec = Self {
            name: String::new(),
            architecture: "unknown".into(),
            origin,
            format,
            blueprint: None,
            incomplete: None,
            files,
            tensors: Arc::new([]),
            declared_mix: None,
            quantization: None,
            tokenizer_size: None,
            fetched_bytes: 0,
            by_name: Arc::default(),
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
        (self.tensors, self.by_name) = (tensors.into(), Arc::new(by_name));
        Ok(())
    }

    /// Sets the architecture, and with it the roles that a name alone does not tell.
    pub(crate) fn set_blueprint(&mut self, blueprint: Blueprint) {
        let has_embedding = self.tensors.iter().any(|tensor| tensor.role == Role::Embedding);
        for tensor in Arc::make_mut(&mut self.tensors) {
            if tensor.layer.is_some_and(|layer| (blueprint.layers.len()..).contains(&layer)) {
                tensor.role = Role::Prediction;
            } else if tensor.role == Role::Head && blueprint.tied {
                tensor.role = if has_embedding { Role::Duplicate } else { Role::Embedding };
            }
        }
        self.blueprint = Some(blueprint);
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(*self.by_name.get(name)?)
    }
}

/// The error for a file that ends before its header says that it should.
pub(crate) fn truncated(file: &Location, bytes: u64, needed: u64) -> Error {
    let cause = format!("the file is truncated, as by an incomplete download: it has {bytes} of {needed} bytes");
    Error::invalid(file, cause)
}
