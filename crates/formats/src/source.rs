//! The ways to name a model.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::gguf::Shard;
use crate::hub::{HubModel, HubSettings};
use crate::location::{Location, names_in};
use crate::ollama;
use crate::spec::{Format, Spec};

/// Told a file's name, the bytes that have arrived and the bytes that it has.
pub type Progress<'a> = dyn FnMut(&str, u64, u64) + 'a;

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
    /// Reads a `MODEL` argument. A path that exists wins over a hub name of the same spelling.
    pub fn parse(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        if Path::new(text).exists() {
            Ok(Self::Local { path: text.into(), name: None })
        } else if lower.starts_with("http://") || lower.starts_with("https://") {
            Ok(Self::Url(text.into()))
        } else if lower.starts_with("ollama:") {
            Ok(Self::Ollama(text["ollama:".len()..].into()))
        } else if let Some(model) = HubModel::parse(text, HubSettings::from_env()) {
            Ok(Self::Hub(model))
        } else {
            Err(Error::missing(text, "no such file or folder, and not a hub name (`owner/model`) or a URL"))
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
            Self::Ollama(name) => ollama::model_file(name)?,
            Self::Url(url) => Location::Url(url.clone()).local()?.into(),
        };
        Ok(Self::Local { path, name: Some(self.name()) })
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

pub(crate) fn no_weights(config: &str) -> Error {
    Error::unsupported(config, "a config has no weights: it serves `inspect`, `fit` and `bench --random-weights`")
}

/// The first file of each GGUF model among `names`, leaving out image projectors and importance matrices.
pub(crate) fn gguf_models(names: &[String]) -> Vec<&str> {
    let is_model = |name: &&str| {
        let file = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
        file.ends_with(".gguf")
            && !["mmproj", "imatrix", "._"].iter().any(|other| file.starts_with(other))
            && Shard::of(name).is_none_or(|shard| shard.number == 1)
    };
    let mut models: Vec<&str> = names.iter().map(String::as_str).filter(is_model).collect();
    models.sort_unstable();
    models
}

/// Of the files in a folder or a repository, the one that leads to its model. `tag` picks among GGUFs.
pub(crate) fn entry_file<'a>(place: &str, names: &'a [String], tag: Option<&str>) -> Result<&'a str> {
    let named = |wanted: &str| names.iter().map(String::as_str).find(|name| *name == wanted);
    let models = gguf_models(names);
    let choices = |models: &[&str]| models.join(", ");
    if let Some(tag) = tag {
        return match tagged(&models, tag)[..] {
            [one] => Ok(one),
            [] if models.is_empty() => Err(Error::missing(place, format!("`{tag}` names a GGUF, and it has none"))),
            [] => Err(Error::missing(place, format!("no GGUF matches `{tag}`; it has {}", choices(&models)))),
            ref several => Err(Error::invalid(place, format!("`{tag}` matches {}; name one", choices(several)))),
        };
    }
    let mut loose = names.iter().map(String::as_str).filter(|name| name.to_ascii_lowercase().ends_with(".safetensors"));
    let checkpoint = named("model.safetensors.index.json").or(named("model.safetensors"));
    match (checkpoint, loose.next(), loose.next(), &models[..]) {
        (Some(entry), ..) | (None, Some(entry), None, []) | (None, _, _, &[entry]) => Ok(entry),
        (None, Some(_), _, []) => Err(Error::missing(place, "it has shards but no model.safetensors.index.json")),
        (None, _, _, []) => {
            named("config.json").ok_or_else(|| Error::missing(place, "no safetensors, GGUF or config.json here"))
        }
        _ => Err(Error::invalid(place, format!("it holds several GGUFs; name one of {}", choices(&models)))),
    }
}

/// The models that a tag such as `q4_k_m` or a file name picks. `Q4_K` does not pick `Q4_K_M`, nor `F16` `BF16`.
fn tagged<'a>(models: &[&'a str], tag: &str) -> Vec<&'a str> {
    let stem = |name: &str| {
        let name = name.to_ascii_lowercase();
        Shard::of(&name).map_or(name.trim_end_matches(".gguf"), |shard| shard.stem).to_owned()
    };
    let tag = stem(tag);
    let ends_in_tag = |name: &&str| {
        stem(name).strip_suffix(&tag).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
    };
    let mut found: Vec<&str> = models.iter().copied().filter(ends_in_tag).collect();
    // `Q4_K_M` means the plain file where there is also a `UD-Q4_K_M`.
    let shortest = found.iter().map(|name| stem(name)).min_by_key(String::len).unwrap_or_default();
    let base = shortest.strip_suffix(&tag).unwrap_or_default();
    if found.iter().all(|name| stem(name).starts_with(base)) {
        found.retain(|name| stem(name) == shortest);
    }
    found
}
