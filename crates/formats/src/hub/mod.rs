//! Models on the Hugging Face hub: which files make one, and whether the cache already has them.

mod download;
mod settings;

use std::fmt;
use std::path::{Path, PathBuf};

use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use serde_json::Value;

pub use self::settings::HubSettings;
use crate::checkpoint::{self, CONFIG, INDEX};
use crate::error::{Error, Result};
use crate::gguf::Shard;
use crate::http::{Ask, Client, network};
use crate::limits;
use crate::location::{Location, Opener, read_limited, stays_inside};
use crate::source::{Progress, entry_file, gguf_models, no_weights};
use crate::spec::{Format, Spec};

/// What a repository of several GGUFs means when no tag is given, as in llama.cpp and Ollama.
const DEFAULT_TAG: &str = "Q4_K_M";
const TOKENIZER: &str = "tokenizer.json";
const SPLIT_TOKENIZER: [&str; 2] = ["vocab.json", "merges.txt"];
const SIDECARS: [&str; 6] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// `owner/model[@revision][:tag]`, where the tag picks a GGUF by its type or its file name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubModel {
    pub repository: String,
    pub revision: String,
    pub tag: Option<String>,
    pub settings: HubSettings,
}

/// A repository's files at one commit.
struct Listing {
    commit: String,
    files: Vec<String>,
}

impl HubModel {
    /// `None` for text that is not of this form, or is more likely a mistyped path.
    pub fn parse(text: &str, settings: HubSettings) -> Option<Self> {
        let text = ["hf.co/", "huggingface.co/"].iter().find_map(|host| text.strip_prefix(host)).unwrap_or(text);
        let (rest, tag) = text.split_once(':').map_or((text, None), |(rest, tag)| (rest, Some(tag)));
        let (repository, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
        };
        let is_file = [".gguf", ".json", ".safetensors"].iter().any(|end| text.to_ascii_lowercase().ends_with(end));
        let (owner, model) = repository.split_once('/')?;
        let valid = is_word(owner) && is_word(model) && revision.split('/').all(is_word);
        (valid && tag.map_or(!is_file, |tag| !tag.is_empty())).then(|| Self {
            repository: repository.into(),
            revision: revision.into(),
            tag: tag.map(String::from),
            settings,
        })
    }

    /// Each GGUF model of the repository; none for a checkpoint.
    pub fn ggufs(&self) -> Result<Vec<Self>> {
        let listed = self.list(&Client::new(self.settings.clone()));
        let files = match (listed, self.snapshot()) {
            (Ok(listing), _) => listing.files,
            (Err(_), Some(snapshot)) => files_under(&snapshot, 0),
            (Err(error), None) => return Err(error),
        };
        let is_checkpoint = files.iter().any(|file| file == INDEX || file == "model.safetensors");
        let models = gguf_models(&files).into_iter().filter(|_| self.tag.is_some() || !is_checkpoint);
        Ok(models.map(|file| Self { tag: Some(file.into()), ..self.clone() }).collect())
    }

    /// Reads the headers from the cache if the model is there, else by ranges.
    pub(crate) fn read(&self, opener: &Opener) -> Result<Spec> {
        if let Some((_, spec)) = self.cached() {
            return Ok(spec);
        }
        let listing = self.list(&opener.client)?;
        let entry = self.entry(&listing.files)?;
        Spec::at(opener, &Location::Url(self.url(&listing.commit, entry)))
    }

    /// The cached model's first file, after downloading whatever is not there.
    pub(crate) fn fetch(&self, progress: &mut Progress<'_>) -> Result<PathBuf> {
        let cached = self.cached();
        if let Some((entry, spec)) = &cached
            && (spec.format == Format::Gguf || checkpoint::tokenizer_files(entry).is_some() || self.settings.offline)
        {
            return Ok(entry.clone());
        }
        let client = Client::new(self.settings.clone());
        let listing = match (self.list(&client), cached) {
            (Ok(listing), _) => listing,
            (Err(_), Some((entry, _))) => return Ok(entry),
            (Err(error), None) => return Err(error),
        };
        let entry = self.entry(&listing.files)?;
        if entry == CONFIG {
            return Err(no_weights(&format!("{self} (no safetensors or GGUF)")));
        }
        let snapshot = self.cache().pointer_path(&listing.commit);
        let mut get = |file: &str| {
            if !stays_inside(file) {
                return Err(Error::invalid(self, format!("the file name `{file}` leaves the model's folder")));
            }
            download::into_cache(&client, &self.url(&listing.commit, file), &snapshot, file, progress)
        };
        // Weights come last, so that a model whose weights are whole is whole.
        if entry.to_ascii_lowercase().ends_with(".gguf") {
            match Shard::of(entry) {
                Some(shard) => shard.names().try_for_each(|name| get(&name))?,
                None => get(entry)?,
            }
        } else {
            let has = |name: &&str| listing.files.iter().any(|file| file == name);
            let tokenizer = if has(&TOKENIZER) { &[TOKENIZER][..] } else { &SPLIT_TOKENIZER };
            SIDECARS.iter().chain(tokenizer).copied().filter(has).chain([entry]).try_for_each(&mut get)?;
            if entry == INDEX {
                let index = Opener::default().open(&Location::Path(snapshot.join(INDEX)))?;
                checkpoint::shard_names(index)?.iter().try_for_each(|name| get(name))?;
            }
        }
        self.cache().create_ref(&listing.commit).map_err(|cause| Error::io(self.settings.cache.display(), cause))?;
        Ok(snapshot.join(entry))
    }

    fn entry<'a>(&self, files: &'a [String]) -> Result<&'a str> {
        entry_file(&self.repository, files, self.tag.as_deref()).or_else(|error| match self.tag {
            None => entry_file(&self.repository, files, Some(DEFAULT_TAG)).map_err(|_| error),
            Some(_) => Err(error),
        })
    }

    fn cached(&self) -> Option<(PathBuf, Spec)> {
        let snapshot = self.snapshot()?;
        let files = files_under(&snapshot, 0);
        let entry = self.entry(&files).ok()?;
        let path = snapshot.join(entry);
        let spec = Spec::at(&Opener::default(), &Location::Path(path.clone())).ok()?;
        let is_the_model = match spec.format {
            Format::Safetensors => snapshot.join(CONFIG).exists(),
            // The cache's only GGUF need not be the one that the bare name means.
            Format::Gguf => self.tag.is_some() || entry_file("", &files, Some(DEFAULT_TAG)).is_ok(),
            Format::Config => false,
        };
        (is_the_model || self.settings.offline).then_some((path, spec))
    }

    fn repo(&self) -> Repo {
        Repo::with_revision(self.repository.clone(), RepoType::Model, self.revision.clone())
    }

    fn cache(&self) -> CacheRepo {
        Cache::new(self.settings.cache.clone()).repo(self.repo())
    }

    fn snapshot(&self) -> Option<PathBuf> {
        self.cache().get("").or_else(|| Some(self.cache().pointer_path(&self.revision)).filter(|path| path.is_dir()))
    }

    fn url(&self, commit: &str, file: &str) -> String {
        format!("{}/{}/resolve/{commit}/{file}", self.settings.endpoint, self.repository)
    }

    fn list(&self, client: &Client) -> Result<Listing> {
        let revision = self.revision.replace('/', "%2F");
        let url = format!("{}/api/models/{}/revision/{revision}", self.settings.endpoint, self.repository);
        let response = client.request(&url, Ask::Whole { patient: false }).map_err(|error| match error {
            Error::Missing { cause, .. } => {
                Error::missing(self, format!("no such path, nor model on the hub: {cause}"))
            }
            Error::Network { cause, .. } => {
                network(&self.to_string(), format!("no such path, and from {}: {cause}", self.settings.endpoint))
            }
            other => other,
        })?;
        let body = read_limited(response.into_body().into_reader(), &url, limits::JSON_BYTES)?;
        client.count(body.len());
        let info: Value = serde_json::from_slice(&body).unwrap_or_default();
        let commit =
            info["sha"].as_str().filter(|sha| !sha.is_empty() && sha.chars().all(|c| c.is_ascii_alphanumeric()));
        let (Some(commit), Some(files)) = (commit, info["siblings"].as_array()) else {
            return Err(network(&url, "the answer is not a hub's list of files"));
        };
        let files = files.iter().filter_map(|file| file["rfilename"].as_str()).map(String::from).collect();
        Ok(Listing { commit: commit.into(), files })
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        if self.revision != "main" {
            write!(f, "@{}", self.revision)?;
        }
        self.tag.as_ref().map_or(Ok(()), |tag| write!(f, ":{tag}"))
    }
}

/// Relative names, with `/` between folders as on the hub.
fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if path.is_file() {
            files.push(name);
        } else if depth < 4 {
            files.extend(files_under(&path, depth + 1).into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
