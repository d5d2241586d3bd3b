//! Models on the Hugging Face hub: which files make one, and whether the cache already has them.

pub(crate) mod cached;
pub(crate) mod kept;
pub(crate) mod meaning;

use std::fmt;
use std::path::{Path, PathBuf};

use tare_files::gguf::Shard;
use tare_files::safetensors::{INDEX, shard_names};
use tare_files::{Location, Opener};
use tare_hub::{
    Check, Client, Error, HubSettings, Listing, Patience, Progress, Repository, Result, Snapshot, optional, printable,
    stays_inside,
};

use self::cached::{open_local, sidecars_of};
use crate::checkpoint::{CONFIG, tokenizer_files};
use crate::source::choice::{self, DEFAULT_TAG, gguf_models};
use crate::source::open;
use crate::spec::{Format, Spec, no_weights};

/// `owner/model[@revision][:tag]`, where the tag picks a GGUF by its type or its file name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubModel {
    pub repository: String,
    pub revision: String,
    pub tag: Option<String>,
    pub settings: HubSettings,
}

/// A model whose weights are in the cache.
struct Cached {
    snapshot: Snapshot,
    /// As the repository names the file that leads to the model.
    entry: String,
    spec: Spec,
}

impl Cached {
    /// `None` if the snapshot lacks some of it, and an error if some of it is damaged.
    fn open(snapshot: Snapshot, entry: &str) -> Result<Option<Box<Self>>> {
        if !stays_inside(entry) {
            return Ok(None);
        }
        let spec = optional(open_local(&snapshot.folder.join(entry)))?;
        Ok(spec.map(|spec| Box::new(Self { snapshot, entry: entry.into(), spec })))
    }
}

/// The settings and the tokenizer's files that the repository is known to have, and the cache has not.
fn absent_sidecars(snapshot: &Snapshot, entry: &str) -> Vec<&'static str> {
    let mut sidecars = sidecars_of(entry, &snapshot.known_files());
    sidecars.retain(|name| !snapshot.has(name));
    sidecars
}

/// For a model whose weights are in the cache.
fn has_all_to_run(snapshot: &Snapshot, entry: &str) -> bool {
    if snapshot.knows_all_files() {
        return absent_sidecars(snapshot, entry).is_empty();
    }
    choice::is_gguf(entry) || tokenizer_files(&snapshot.folder.join(entry)).is_some()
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
    /// Downloads the files that have changed or are damaged, makes the model's name mean them, and returns the first.
    pub fn fetch(&self, progress: &mut Progress<'_>) -> Result<PathBuf> {
        let client = Client::new(self.model.settings.clone());
        self.model.download(&client, &self.listing, &self.entry, Check::Checksum, progress)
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
        let cached = self.hub().snapshot().map(|snapshot| snapshot.files);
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
            Place::Hub { listing, entry } => self.read_remote(opener, &listing, &entry),
        }
    }

    fn read_remote(&self, opener: &Opener, listing: &Listing, entry: &str) -> Result<Spec> {
        let at = |file| Location::Url(self.hub().url(&listing.commit, file));
        let mut spec = open::at(opener, &at(entry))?;
        if spec.wants_mmproj()
            && let Some(name) = choice::mmproj_of(entry, &listing.files)
        {
            spec.attach_mmproj(opener, &at(name));
        }
        Ok(spec)
    }

    /// Whether the cache has the files that go with the weights, such as the tokenizer's. It reads no header.
    pub fn has_sidecars(&self) -> bool {
        let Some(snapshot) = self.hub().snapshot() else { return false };
        meaning::in_cache(&snapshot, self.tag.as_deref()).is_some_and(|entry| has_all_to_run(&snapshot, &entry))
    }

    /// The cached model's first file, after downloading whatever is not there.
    pub(crate) fn fetch(&self, progress: &mut Progress<'_>) -> Result<PathBuf> {
        let client = Client::new(self.settings.clone());
        match self.locate(&client, |cached| has_all_to_run(&cached.snapshot, &cached.entry))? {
            Place::Cache(cached) => {
                for name in absent_sidecars(&cached.snapshot, &cached.entry) {
                    log::warn!("{self}: the cache lacks its {name}, and the hub cannot be reached");
                }
                Ok(cached.snapshot.folder.join(&cached.entry))
            }
            Place::Hub { listing, entry } => self.download(&client, &listing, &entry, Check::Exists, progress),
        }
    }

    /// The model as the hub has it now, whatever the cache holds.
    #[doc(hidden)]
    pub fn latest(&self) -> Result<Latest<'_>> {
        let opener = Opener { client: Client::new(self.settings.clone()) };
        let hub = self.hub();
        let listing = hub.list(&opener.client, Patience::Retries)?;
        let entry = self.entry(&listing)?;
        self.warn_of_other_type(&entry, "the repository");
        let sound = |snapshot| Cached::open(snapshot, &entry).ok().flatten();
        let cached = hub.snapshot_of(&listing.commit).and_then(sound).map(|cached| cached.spec);
        let cached = cached.filter(|spec| spec.format != Format::Config && spec.incomplete.is_none());
        let is_cached = cached.is_some();
        let spec = cached.map_or_else(|| self.read_remote(&opener, &listing, &entry), Ok)?;
        let earlier = hub.snapshot().filter(|snapshot| snapshot.commit != listing.commit && snapshot.has(&entry));
        let earlier_commit = earlier.map(|snapshot| snapshot.commit);
        Ok(Latest { model: self, listing, entry, spec, is_cached, earlier_commit })
    }

    fn warn_of_other_type(&self, entry: &str, choices: &str) {
        if meaning::spelt_out(self.tag.as_deref()).is_none() && choice::is_other_than_default(entry) {
            log::warn!("{self}: {choices} has no {DEFAULT_TAG}, so this is the nearest: {}", printable(entry));
        }
    }

    fn download(
        &self,
        client: &Client,
        listing: &Listing,
        entry: &str,
        check: Check,
        progress: &mut Progress<'_>,
    ) -> Result<PathBuf> {
        if entry == CONFIG {
            return Err(no_weights(&format!("{self} (no safetensors or GGUF)")));
        }
        let hub = self.hub();
        hub.remember(listing);
        let mut fetch = |file: &str| hub.fetch(client, &listing.commit, file, check, progress);
        // Weights come last, so that a model whose weights are whole is whole.
        for name in sidecars_of(entry, &listing.files) {
            fetch(name)?;
        }
        let path = fetch(entry)?;
        let shards: Vec<String> = match Shard::of(entry).filter(|_| choice::is_gguf(entry)) {
            Some(shard) => shard.names().collect(),
            None if entry == INDEX => shard_names(Opener::default().open(&Location::Path(path.clone()))?)?,
            None => Vec::new(),
        };
        for shard in shards.iter().filter(|shard| *shard != entry) {
            fetch(shard)?;
        }
        if let Some(mmproj) = choice::mmproj_of(entry, &listing.files)
            && self.would_see(&path, &hub.url(&listing.commit, mmproj))?
        {
            fetch(mmproj)?;
        }
        hub.carry_over(client, listing);
        hub.point_at(&listing.commit)?;
        Ok(path)
    }

    /// Whether the mmproj at `url` is one that runs with the model at `path`. It reads only their headers.
    fn would_see(&self, path: &Path, url: &str) -> Result<bool> {
        let model = open::at(&Opener::default(), &Location::Path(path.into()));
        let Some(model) = model.ok().filter(Spec::wants_mmproj) else { return Ok(false) };
        match model.read_mmproj(&Opener { client: Client::new(self.settings.clone()) }, &Location::Url(url.into())) {
            Ok(_) => Ok(true),
            Err(error @ Error::Network { .. }) => Err(error),
            Err(_) => Ok(false),
        }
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
        let place = match self.cached()? {
            Some(cached) if self.settings.offline || self.is_certain(&cached) && suffices(&cached) => {
                Place::Cache(cached)
            }
            Some(cached) if cached.spec.format != Format::Config => match self.hub().list(client, Patience::OneTry) {
                Ok(listing) => self.among(listing)?,
                Err(_) => Place::Cache(cached),
            },
            _ => {
                self.among(self.hub().list(client, Patience::Retries).map_err(|error| self.with_cached_names(error))?)?
            }
        };
        match &place {
            Place::Cache(cached) if !cached.snapshot.knows_all_files() => {
                self.warn_of_other_type(&cached.entry, "the cache")
            }
            Place::Cache(cached) => self.warn_of_other_type(&cached.entry, "the repository"),
            Place::Hub { entry, .. } => self.warn_of_other_type(entry, "the repository"),
        }
        Ok(place)
    }

    fn among(&self, listing: Listing) -> Result<Place> {
        let hub = self.hub();
        let entry = self.entry(&listing)?;
        if hub.snapshot_of(&listing.commit).is_some() {
            hub.remember(&listing);
        }
        // As for any cached model, a newer commit is no reason to download it again.
        if choice::is_gguf(&entry)
            && let Some(snapshot) = hub.snapshot()
            && let Some(cached) = Cached::open(snapshot, &entry)?
        {
            return Ok(Place::Cache(cached));
        }
        Ok(Place::Hub { listing, entry })
    }

    /// Whether the repository can hold nothing that the name would mean instead.
    fn is_certain(&self, cached: &Cached) -> bool {
        match cached.spec.format {
            Format::Safetensors => cached.snapshot.has(CONFIG),
            Format::Gguf => meaning::is_certain(&cached.snapshot, &cached.entry, self.tag.as_deref()),
            Format::Config => false,
        }
    }

    fn entry(&self, listing: &Listing) -> Result<String> {
        meaning::in_repository(&self.repository, &listing.files, self.tag.as_deref()).map(String::from)
    }

    fn cached(&self) -> Result<Option<Box<Cached>>> {
        let Some(snapshot) = self.hub().snapshot() else { return Ok(None) };
        let Some(entry) = meaning::in_cache(&snapshot, self.tag.as_deref()) else { return Ok(None) };
        // With no network, a checkpoint's config is enough for the commands that need no weights.
        let entry = if choice::is_gguf(&entry) || snapshot.has(&entry) { &entry } else { CONFIG };
        Cached::open(snapshot, entry)
    }

    /// Tells someone who cannot reach the hub what of this repository would run without it.
    fn with_cached_names(&self, error: Error) -> Error {
        match (error, self.hub().cached().as_ref().and_then(kept::names_of_models)) {
            (Error::Network { url, cause }, Some(names)) => {
                Error::Network { url, cause: format!("{cause}; the cache has {names}") }
            }
            (error, _) => error,
        }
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
