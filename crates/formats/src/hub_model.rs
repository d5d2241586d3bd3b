//! Models on the Hugging Face hub: which files make one, and whether the cache already has them.

use std::fmt;
use std::path::PathBuf;

use tare_files::gguf::Shard;
use tare_files::safetensors::{INDEX, shard_names};
use tare_files::{Location, Opener};
use tare_hub::{Client, HubSettings, Listing, Patience, Progress, Repository, Result, printable, stays_inside};

use crate::checkpoint::{CONFIG, SIDECARS, SPLIT_TOKENIZER, TOKENIZER, tokenizer_files};
use crate::choice::{self, DEFAULT_TAG, entry_file, gguf_models};
use crate::open;
use crate::spec::{Format, Spec, no_weights};

/// `owner/model[@revision][:tag]`, where the tag picks a GGUF by its type or its file name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubModel {
    pub repository: String,
    pub revision: String,
    pub tag: Option<String>,
    pub settings: HubSettings,
}

/// A model whose files are in the cache.
struct Cached {
    /// As the repository names the file that leads to the model.
    entry: String,
    path: PathBuf,
    spec: Spec,
}

#[doc(hidden)]
pub struct Latest<'a> {
    model: &'a HubModel,
    listing: Listing,
    entry: String,
    pub spec: Spec,
    /// Its weights are here already.
    pub is_cached: bool,
    /// The commit at which the cache has it instead.
    pub earlier_commit: Option<String>,
}

impl Latest<'_> {
    /// Downloads the files that have changed, makes the model's name mean them, and returns the first.
    pub fn fetch(&self, progress: &mut Progress<'_>) -> Result<PathBuf> {
        self.model.download(&Client::new(self.model.settings.clone()), &self.listing, &self.entry, progress)
    }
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
        let cached = self.hub().cached_files();
        let patience = if cached.is_some() { Patience::OneTry } else { Patience::Retries };
        let files = match self.hub().list(&Client::new(self.settings.clone()), patience) {
            Ok(listing) => listing.files,
            Err(error) => cached.ok_or(error)?,
        };
        let is_checkpoint = files.iter().any(|file| file == INDEX || file == "model.safetensors");
        let models = gguf_models(&files).into_iter().filter(|_| self.tag.is_some() || !is_checkpoint);
        Ok(models.map(|file| Self { tag: Some(file.into()), ..self.clone() }).collect())
    }

    /// Reads the headers from the cache if the model is there, else by ranges.
    pub(crate) fn read(&self, opener: &Opener) -> Result<Spec> {
        match self.locate(&opener.client, |_| true)? {
            Place::Cache(cached) => Ok(cached.spec),
            Place::Hub { listing, entry } => open::at(opener, &Location::Url(self.hub().url(&listing.commit, &entry))),
        }
    }

    /// The cached model's first file, after downloading whatever is not there.
    pub(crate) fn fetch(&self, progress: &mut Progress<'_>) -> Result<PathBuf> {
        let client = Client::new(self.settings.clone());
        let has_text = |cached: &Cached| cached.spec.format == Format::Gguf || tokenizer_files(&cached.path).is_some();
        match self.locate(&client, has_text)? {
            Place::Cache(cached) => Ok(cached.path),
            Place::Hub { listing, entry } => self.download(&client, &listing, &entry, progress),
        }
    }

    /// The model as the hub has it now, whatever the cache holds.
    #[doc(hidden)]
    pub fn latest(&self) -> Result<Latest<'_>> {
        let opener = Opener { client: Client::new(self.settings.clone()) };
        let hub = self.hub();
        let listing = hub.list(&opener.client, Patience::Retries)?;
        let entry = self.entry(&listing.files)?.to_owned();
        self.warn_of_other_type(&entry, "the repository");
        let path = Some(hub.snapshot_of(&listing.commit).join(&entry)).filter(|_| stays_inside(&entry));
        let cached = path.and_then(|path| open::at(&opener, &Location::Path(path)).ok());
        let cached = cached.filter(|spec| spec.format != Format::Config && spec.incomplete.is_none());
        let is_cached = cached.is_some();
        let spec = cached.map_or_else(|| open::at(&opener, &Location::Url(hub.url(&listing.commit, &entry))), Ok)?;
        let earlier_commit = hub.snapshot().and_then(|it| Some(it.file_name()?.to_str()?.to_owned()));
        let earlier_commit =
            earlier_commit.filter(|commit| *commit != listing.commit && self.cached_at(&entry).is_some());
        Ok(Latest { model: self, listing, entry, spec, is_cached, earlier_commit })
    }

    fn warn_of_other_type(&self, entry: &str, choices: &str) {
        if self.tag.is_none() && choice::is_other_than_default(entry) {
            log::warn!("{self}: {choices} has no {DEFAULT_TAG}, so this is the nearest: {}", printable(entry));
        }
    }

    fn download(
        &self,
        client: &Client,
        listing: &Listing,
        entry: &str,
        progress: &mut Progress<'_>,
    ) -> Result<PathBuf> {
        if entry == CONFIG {
            return Err(no_weights(&format!("{self} (no safetensors or GGUF)")));
        }
        let hub = self.hub();
        let mut fetch = |file: &str| hub.fetch(client, &listing.commit, file, progress);
        // Weights come last, so that a model whose weights are whole is whole.
        if !choice::is_gguf(entry) {
            let has = |name: &&str| listing.files.iter().any(|file| file == name);
            let tokenizer = if has(&TOKENIZER) { &[TOKENIZER][..] } else { &SPLIT_TOKENIZER };
            for name in SIDECARS.iter().chain(tokenizer).copied().filter(has) {
                fetch(name)?;
            }
        }
        let path = fetch(entry)?;
        let shards: Vec<String> = match Shard::of(entry).filter(|_| choice::is_gguf(entry)) {
            Some(shard) => shard.names().collect(),
            None if entry == INDEX => shard_names(Opener::default().open(&Location::Path(path.clone()))?)?,
            None => Vec::new(),
        };
        for shard in shards {
            fetch(&shard)?;
        }
        hub.carry_over(client, listing);
        hub.point_at(&listing.commit)?;
        Ok(path)
    }

    pub(crate) fn hub(&self) -> Repository<'_> {
        Repository {
            name: &self.repository,
            revision: &self.revision,
            settings: &self.settings,
            shown: self.to_string(),
        }
    }

    /// Asks the hub only where the cache cannot tell what the name means, or has less than `suffices` wants. Whatever
    /// is cached serves if the hub cannot be reached.
    fn locate(&self, client: &Client, suffices: impl Fn(&Cached) -> bool) -> Result<Place> {
        let cached = self.cached();
        let place = match cached {
            Some(cached) if self.settings.offline || self.is_certain(&cached) && suffices(&cached) => {
                Place::Cache(cached)
            }
            Some(cached) if cached.spec.format != Format::Config => match self.hub().list(client, Patience::OneTry) {
                Ok(listing) => self.among(listing)?,
                Err(_) => Place::Cache(cached),
            },
            _ => self.among(self.hub().list(client, Patience::Retries)?)?,
        };
        let (entry, choices) = match &place {
            Place::Cache(cached) => (&cached.entry, "the cache"),
            Place::Hub { entry, .. } => (entry, "the repository"),
        };
        self.warn_of_other_type(entry, choices);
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
        self.cached_at(self.entry(&self.hub().cached_files()?).ok()?)
    }

    fn cached_at(&self, entry: &str) -> Option<Box<Cached>> {
        let path = self.hub().snapshot().filter(|_| stays_inside(entry))?.join(entry);
        let spec = open::at(&Opener::default(), &Location::Path(path.clone())).ok()?;
        Some(Box::new(Cached { entry: entry.into(), path, spec }))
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
