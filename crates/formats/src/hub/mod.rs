//! Models on the Hugging Face hub: which files make one, and whether the cache already has them.

mod checksum;
mod download;
mod settings;

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use serde_json::Value;

pub use self::settings::HubSettings;
pub(crate) use self::settings::variable;
use crate::checkpoint::{self, CONFIG, INDEX, SIDECARS, SPLIT_TOKENIZER, TOKENIZER};
use crate::choice::{self, DEFAULT_TAG, entry_file, gguf_models};
use crate::error::{Error, Result, printable};
use crate::gguf::Shard;
use crate::http::{Client, Patience, network};
use crate::location::{Location, Opener, stays_inside};
use crate::source::{Progress, no_weights};
use crate::spec::{Format, Spec};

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

/// A model whose files are in the cache.
struct Cached {
    /// As the repository names the file that leads to the model.
    entry: String,
    path: PathBuf,
    spec: Spec,
}

enum Place {
    Cache(Box<Cached>),
    Hub { listing: Listing, entry: String },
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
        let patience = if self.snapshot().is_some() { Patience::OneTry } else { Patience::Retries };
        let listed = self.list(&Client::new(self.settings.clone()), patience);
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
        match self.locate(&opener.client, |_| true)? {
            Place::Cache(cached) => Ok(cached.spec),
            Place::Hub { listing, entry } => Spec::at(opener, &Location::Url(self.url(&listing.commit, &entry))),
        }
    }

    /// The cached model's first file, after downloading whatever is not there.
    pub(crate) fn fetch(&self, progress: &mut Progress<'_>) -> Result<PathBuf> {
        let client = Client::new(self.settings.clone());
        let has_text =
            |cached: &Cached| cached.spec.format == Format::Gguf || checkpoint::tokenizer_files(&cached.path).is_some();
        let (listing, entry) = match self.locate(&client, has_text)? {
            Place::Cache(cached) => return Ok(cached.path),
            Place::Hub { listing, entry } => (listing, entry),
        };
        let entry = entry.as_str();
        if entry == CONFIG {
            return Err(no_weights(&format!("{self} (no safetensors or GGUF)")));
        }
        let snapshot = self.cache().pointer_path(&listing.commit);
        let mut get = |file: &str| {
            if !stays_inside(file) {
                return Err(Error::invalid(self, format!("the file name `{file}` leaves the model's folder")));
            }
            download::into_cache(
                &client,
                &self.url(&listing.commit, file),
                &self.folder(),
                &listing.commit,
                file,
                progress,
            )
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
        self.point_revision_at(&listing.commit).map_err(|cause| Error::io(self.folder().display(), cause))?;
        Ok(snapshot.join(entry))
    }

    /// Every file that the cache holds of the repository, and the stored token.
    pub(crate) fn files_at_hand(&self) -> Vec<PathBuf> {
        let folder = self.folder();
        files_under(&folder, 0).into_iter().map(|file| folder.join(file)).chain([settings::token_file()]).collect()
    }

    fn point_revision_at(&self, commit: &str) -> std::io::Result<()> {
        let path = self.folder().join("refs").join(&self.revision);
        path.parent().map(std::fs::create_dir_all).transpose()?;
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(commit.as_bytes())?;
        file.commit()
    }

    /// Asks the hub only where the cache cannot tell what the name means, or has less than `suffices` wants. Whatever
    /// is cached serves if the hub cannot be reached.
    fn locate(&self, client: &Client, suffices: impl Fn(&Cached) -> bool) -> Result<Place> {
        let cached = self.cached();
        let place = match cached {
            Some(cached) if self.settings.offline || self.is_certain(&cached) && suffices(&cached) => {
                Place::Cache(cached)
            }
            Some(cached) if cached.spec.format != Format::Config => match self.list(client, Patience::OneTry) {
                Ok(listing) => self.among(listing)?,
                Err(_) => Place::Cache(cached),
            },
            _ => self.among(self.list(client, Patience::Retries)?)?,
        };
        let (entry, choices) = match &place {
            Place::Cache(cached) => (&cached.entry, "the cache"),
            Place::Hub { entry, .. } => (entry, "the repository"),
        };
        if self.tag.is_none() && choice::is_other_than_default(entry) {
            log::warn!("{self}: {choices} has no {DEFAULT_TAG}, so this is the nearest: {}", printable(entry));
        }
        Ok(match place {
            // As for any cached model, a newer commit is no reason to download it again.
            Place::Hub { ref entry, .. } if choice::is_gguf(entry) => self.cached_at(entry).map_or(place, Place::Cache),
            other => other,
        })
    }

    fn among(&self, listing: Listing) -> Result<Place> {
        let entry = self.entry(&listing.files)?.into();
        Ok(Place::Hub { listing, entry })
    }

    /// Whether the repository can hold nothing that the name would mean instead.
    fn is_certain(&self, cached: &Cached) -> bool {
        match cached.spec.format {
            Format::Safetensors => cached.path.with_file_name(CONFIG).exists(),
            Format::Gguf => choice::is_named_by(&cached.entry, self.tag.as_deref().unwrap_or(DEFAULT_TAG)),
            Format::Config => false,
        }
    }

    fn entry<'a>(&self, files: &'a [String]) -> Result<&'a str> {
        // Ollama calls the default `latest`.
        let tag = self.tag.as_deref().filter(|tag| !tag.eq_ignore_ascii_case("latest"));
        entry_file(&self.repository, files, tag).or_else(|error| match tag {
            None => choice::nearest_to_default(files).ok_or(error),
            Some(_) => Err(error),
        })
    }

    fn cached(&self) -> Option<Box<Cached>> {
        self.cached_at(self.entry(&files_under(&self.snapshot()?, 0)).ok()?)
    }

    fn cached_at(&self, entry: &str) -> Option<Box<Cached>> {
        let path = self.snapshot().filter(|_| stays_inside(entry))?.join(entry);
        let spec = Spec::at(&Opener::default(), &Location::Path(path.clone())).ok()?;
        Some(Box::new(Cached { entry: entry.into(), path, spec }))
    }

    fn folder(&self) -> PathBuf {
        self.settings.cache.join(self.repo().folder_name())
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
        let file = file.replace('%', "%25").replace('#', "%23").replace('?', "%3F");
        format!("{}/{}/resolve/{commit}/{file}", self.settings.endpoint, self.repository)
    }

    fn list(&self, client: &Client, patience: Patience) -> Result<Listing> {
        let revision = self.revision.replace('/', "%2F");
        let url = format!("{}/api/models/{}/revision/{revision}", self.settings.endpoint, self.repository);
        let body = client.body(&url, patience).map_err(|error| match error {
            Error::Missing { cause, .. } => {
                Error::missing(self, format!("no such path, nor model on the hub: {cause}"))
            }
            Error::Network { cause, .. } => {
                network(&self.to_string(), format!("no such path, and from {}: {cause}", self.settings.endpoint))
            }
            other => other,
        })?;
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
        } else if depth < 6 {
            files.extend(files_under(&path, depth + 1).into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
