//! The ways to name a model.

pub(crate) mod choice;
pub(crate) mod collection;
pub(crate) mod ollama;
pub(crate) mod open;
pub(crate) mod short_name;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tare_files::safetensors::INDEX;
use tare_files::{Location, Opener};
use tare_hub::{Client, Error, HubSettings, Progress, Result, printable};

use crate::checkpoint::{SIDECARS, SPLIT_TOKENIZER, TOKENIZER};
use crate::hub_model::HubModel;
use crate::hub_model::cached::open_local;
use crate::source::choice::{entry_file, gguf_models, names_in};
use crate::source::collection::Collection;
use crate::spec::{Format, Spec, no_weights};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A GGUF, a checkpoint or a config. `name` is what to call it, where the path would not tell.
    Local {
        path: PathBuf,
        name: Option<String>,
    },
    Hub(HubModel),
    /// A name in the Ollama store, such as `qwen2.5:7b`.
    Ollama(String),
    Url(String),
}

impl Source {
    /// Reads a `MODEL` argument. A path that exists wins over a hub name of the same spelling. Any other word is taken as
    /// short for the name of a model on this machine.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(source) = Self::spelt_out(text) {
            return Ok(source);
        }
        let whole_name = Collection::whole_name(text)?;
        whole_name.as_deref().and_then(Self::spelt_out).ok_or_else(|| {
            let cause =
                "no such file or folder, and not a hub name (`owner/model`), a URL or a model that `tare list` shows";
            Error::missing(text, cause)
        })
    }

    fn spelt_out(text: &str) -> Option<Self> {
        let lower = text.to_ascii_lowercase();
        if Path::new(text).exists() {
            Some(Self::Local { path: text.into(), name: None })
        } else if lower.starts_with("http://") || lower.starts_with("https://") {
            Some(Self::Url(text.into()))
        } else if lower.starts_with("ollama:") {
            Some(Self::Ollama(text["ollama:".len()..].into()))
        } else {
            HubModel::parse(text, HubSettings::from_env()).map(Self::Hub)
        }
    }

    /// A short name for tables.
    pub fn name(&self) -> String {
        match self {
            Self::Local { name: Some(name), .. } => name.clone(),
            Self::Local { path, .. } => {
                let whole = std::path::absolute(path).unwrap_or_else(|_| path.clone());
                let name = Location::Path(whole.clone()).file_name();
                let generic = name == "config.json" || name.starts_with("model") && name.contains(".safetensors");
                whole.parent().filter(|_| generic).map_or(name, |folder| Location::Path(folder.into()).file_name())
            }
            Self::Hub(model) => model.to_string(),
            Self::Ollama(name) => format!("ollama:{name}"),
            Self::Url(url) => Location::Url(url.clone()).file_name(),
        }
    }

    /// The same model with its weights on this machine, downloading from the hub what is not yet cached.
    pub fn fetch(&self, progress: &mut Progress<'_>) -> Result<Self> {
        let path = match self {
            Self::Local { path, .. } => match Spec::read(self)? {
                Spec { format: Format::Config, origin, .. } => return Err(no_weights(&origin)),
                _ => path.clone(),
            },
            Self::Hub(model) => model.fetch(progress)?,
            // Its settings are in the store, so the path of its weights would not do.
            Self::Ollama(name) => return ollama::find(name).map(|_| self.clone()),
            Self::Url(url) => Location::Url(url.clone()).local()?.into(),
        };
        Ok(Self::Local { path, name: Some(self.name()) })
    }

    /// The files on this machine that opening the model reads, so that a caller can keep from writing over them.
    /// Some of the paths may not exist.
    pub fn files_at_hand(&self) -> Result<Vec<PathBuf>> {
        let mut paths = match self {
            Self::Url(_) => return Ok(Vec::new()),
            Self::Hub(model) => return Ok(model.hub().files_at_hand()),
            Self::Ollama(name) => {
                let files = ollama::find(name)?;
                files.blobs.into_values().chain([files.manifest]).collect()
            }
            Self::Local { .. } => Vec::new(),
        };
        let spec = Spec::read(self)?;
        let origin = PathBuf::from(&spec.origin);
        if spec.format == Format::Safetensors {
            let names = SIDECARS.iter().chain(&SPLIT_TOKENIZER).chain(&[TOKENIZER, INDEX]);
            paths.extend(names.map(|name| origin.with_file_name(name)));
        }
        let of_tower = spec.tower().iter().flat_map(|tower| tower.files.clone()).collect::<Vec<_>>();
        paths.extend(
            spec.files.iter().chain(&of_tower).filter_map(|file| file.location.local().ok().map(PathBuf::from)),
        );
        paths.push(origin);
        Ok(paths)
    }

    /// The models in a folder and in the folders within it, down to `depth` of them: each GGUF, and each checkpoint.
    #[doc(hidden)]
    pub fn all_under(folder: &Path, depth: usize) -> Result<Vec<Self>> {
        let mut names = names_in(folder)?;
        names.retain(|name| !name.starts_with('.'));
        names.sort_unstable();
        let local = |path: PathBuf| Self::Local { path, name: None };
        let mut all = Vec::from_iter(gguf_models(&names).into_iter().map(|name| local(folder.join(name))));
        let is_checkpoint = entry_file("", &names, None).is_ok_and(|entry| entry.contains(".safetensors"));
        if is_checkpoint {
            all.insert(0, local(folder.into()));
        }
        for inner in names.iter().map(|name| folder.join(name)).filter(|path| depth > 0 && path.is_dir()) {
            // One that cannot be read, such as a disk's `lost+found`, holds no model of this user's.
            all.extend(Self::all_under(&inner, depth - 1).unwrap_or_default());
        }
        Ok(all)
    }

    /// The GGUF models of the hub repository or the folder that this source names or lies in.
    pub fn neighbours(&self) -> Result<Vec<Self>> {
        match self {
            Self::Hub(model) => Ok(model.ggufs()?.into_iter().map(Self::Hub).collect()),
            Self::Local { path, .. } => {
                let folder = if path.is_dir() { path.clone() } else { path.with_file_name(".") };
                let local = |name| Self::Local { path: folder.join(name), name: None };
                Ok(gguf_models(&names_in(&folder)?).into_iter().map(local).collect())
            }
            Self::Ollama(_) | Self::Url(_) => Ok(Vec::new()),
        }
    }
}

impl Spec {
    /// Reads a model's headers, and no weight.
    pub fn read(source: &Source) -> Result<Self> {
        let opener = match source {
            Source::Hub(model) => Opener { client: Client::new(model.settings.clone()) },
            _ => Opener::default(),
        };
        let mut spec = match source {
            Source::Local { path, .. } => open_local(entry_of(path)?.local()?),
            Source::Ollama(name) => in_ollama(&opener, name),
            Source::Url(url) => open::at(&opener, &Location::Url(url.clone())),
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
}

fn in_ollama(opener: &Opener, name: &str) -> Result<Spec> {
    let files = ollama::find(name)?;
    let mut spec = open::at(opener, &Location::Path(files.model.clone()))?;
    let layers = files.layers()?;
    if layers.has_adapter {
        spec.refuse("Ollama's store gives it a LoRA adapter, which tare does not apply".into());
    }
    if spec.wants_mmproj()
        && let Some(mmproj) = files.blobs.get("projector")
    {
        spec.attach_mmproj(opener, &Location::Path(mmproj.clone()));
    }
    spec.ollama = Some(Arc::new(layers));
    Ok(spec)
}

/// The file to start from, for a model given as a file or as a folder.
fn entry_of(path: &Path) -> Result<Location> {
    if !path.is_dir() {
        return Ok(Location::Path(path.into()));
    }
    Ok(Location::Path(path.join(entry_file(&path.display().to_string(), &names_in(path)?, None)?)))
}
