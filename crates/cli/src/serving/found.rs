//! The models that no one has named: those that `tare list` shows, and those in the folders of `--models`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use itertools::Itertools;
use tare_engine::{Machine, Settings, Source, Spec};
use tare_formats::{Collection, HubSettings, Mix};
use tare_server::{Defaults, Listing, Offer};

use crate::args::flags::Flags;
use crate::serving::on_disk::{OnDisk, Sizing};

/// Folders within a folder, as in LM Studio's `publisher/model/type/m.gguf`.
pub const FOLDER_DEPTH: usize = 3;

/// How all such models are served.
pub struct Common {
    pub flags: Flags,
    pub quant: Option<Mix>,
    pub settings: Settings,
    pub defaults: Defaults,
    pub machine: Machine,
}

pub struct Finder {
    common: Common,
    has_collection: bool,
    folders: Vec<PathBuf>,
    /// From the latest scan, so that headers are read once. An error is why the model does not run.
    known: HashMap<Sighting, Result<Arc<Offer>, String>>,
}

/// A model's name, and enough of its files to tell that they have changed.
#[derive(PartialEq, Eq, Hash)]
struct Sighting {
    id: String,
    files: Vec<(PathBuf, u64, Option<SystemTime>)>,
}

impl Sighting {
    fn new(id: String, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let stamped = paths.into_iter().filter_map(|path| {
            let metadata = path.metadata().ok()?;
            Some((path, metadata.len(), metadata.modified().ok()))
        });
        Self { id, files: stamped.sorted().collect() }
    }
}

impl Finder {
    pub fn new(common: Common, has_collection: bool, folders: Vec<PathBuf>) -> Self {
        Self { common, has_collection, folders, known: HashMap::new() }
    }

    /// `named`, and then what is on disk under other names.
    pub fn scan(&mut self, named: &[Arc<Offer>]) -> Listing {
        let mut listing = Listing { offers: named.to_vec(), refused: Vec::new() };
        let mut known = HashMap::new();
        for (sighting, source) in on_disk(self.has_collection, &self.folders) {
            if listing.offers.iter().any(|offer| offer.id == sighting.id) {
                continue;
            }
            let outcome = self.known.remove(&sighting).unwrap_or_else(|| self.offer(&sighting.id, source));
            match &outcome {
                Ok(offer) => listing.offers.push(offer.clone()),
                Err(cause) => listing.refused.push((sighting.id.clone(), cause.clone())),
            }
            known.insert(sighting, outcome);
        }
        self.known = known;
        listing
    }

    fn offer(&self, id: &str, source: Source) -> Result<Arc<Offer>, String> {
        let Common { flags, quant, settings, defaults, machine } = &self.common;
        let sizing = Sizing::Alone(settings.clone());
        let on_disk = OnDisk { source, flags: flags.clone(), quant: *quant, sizing, machine: machine.clone() };
        let offer = on_disk.offer(id.into(), id.into(), defaults.clone());
        tare_heap::give_back();
        offer.map(Arc::new).map_err(|cause| format!("{cause:#}"))
    }
}

/// Whether any of the models that a finder would offer has an image tower.
pub fn any_sees(has_collection: bool, folders: &[PathBuf]) -> bool {
    on_disk(has_collection, folders).iter().any(|(_, source)| Spec::read(source).is_ok_and(|spec| spec.sees()))
}

fn on_disk(has_collection: bool, folders: &[PathBuf]) -> Vec<(Sighting, Source)> {
    let mut seen = Vec::from_iter(folders.iter().flat_map(|folder| in_folder(folder)));
    if has_collection {
        seen.extend(in_collection());
    }
    seen
}

fn in_collection() -> Vec<(Sighting, Source)> {
    let models = match Collection::read(&HubSettings::from_env()) {
        Ok(collection) => collection.models(),
        Err(cause) => {
            log::warn!("{cause}");
            return Vec::new();
        }
    };
    let seen = models.into_iter().map(|kept| {
        let source = match kept.name.strip_prefix("ollama:") {
            Some(name) if kept.is_ollamas() => Source::Ollama(name.into()),
            _ => Source::Local { path: kept.path, name: Some(kept.name.clone()) },
        };
        (Sighting::new(kept.name, kept.files), source)
    });
    seen.collect()
}

/// Each has its path within the folder for a name.
fn in_folder(folder: &Path) -> Vec<(Sighting, Source)> {
    let sources = Source::all_under(folder, FOLDER_DEPTH).unwrap_or_else(|cause| {
        log::warn!("{cause}");
        Vec::new()
    });
    let seen = sources.into_iter().filter_map(|source| {
        let Source::Local { path, .. } = &source else { return None };
        let within = path.strip_prefix(folder).ok()?.iter().map(|part| part.to_string_lossy()).join("/");
        let id = tare_formats::printable(&if within.is_empty() { source.name() } else { within });
        Some((Sighting::new(id.clone(), files_of(path)), Source::Local { path: path.clone(), name: Some(id) }))
    });
    seen.collect()
}

/// All that is in a checkpoint's folder, or a GGUF with the other shards of its set.
fn files_of(model: &Path) -> Vec<PathBuf> {
    let within = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    if model.is_dir() {
        return within(model).collect();
    }
    let whole = model.to_string_lossy();
    match (whole.rsplit_once("-00001-of-"), model.parent()) {
        (Some((stem, _)), Some(folder)) => {
            within(folder).filter(|path| path.to_string_lossy().starts_with(stem)).collect()
        }
        _ => vec![model.into()],
    }
}
