//! The models that the cache holds of one repository.

use std::collections::BTreeSet;
use std::path::PathBuf;

use tare_files::gguf::Shard;
use tare_files::safetensors::INDEX;
use tare_hub::{CachedRepository, Error, Result, Snapshot, is_same_file};

use super::cached::sidecars_of;
use super::meaning;
use crate::checkpoint::SPLIT_TOKENIZER;
use crate::source::choice::gguf_models;
use crate::spec::Spec;

#[doc(hidden)]
pub struct Kept {
    /// As commands take it.
    pub name: String,
    /// The file or the folder that opens it.
    pub path: PathBuf,
    pub files: BTreeSet<PathBuf>,
    pub(crate) kind: Kind,
}

#[derive(PartialEq, Eq)]
pub(crate) enum Kind {
    Checkpoint,
    /// With the repository's name for its first file.
    Gguf(String),
    /// What is left of a download or a removal.
    Remains,
    Ollama,
}

impl Kept {
    pub fn is_ollamas(&self) -> bool {
        self.kind == Kind::Ollama
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum()
    }

    pub fn spec(&self) -> Result<Spec> {
        match self.kind {
            Kind::Remains => Err(Error::missing(&self.name, "it has no whole safetensors or GGUF")),
            _ if self.is_unfinished() => {
                Err(Error::missing(&self.name, "its download is unfinished; `tare pull` resumes it"))
            }
            _ => Spec::open(&self.path),
        }
    }

    fn is_unfinished(&self) -> bool {
        matches!(self.kind, Kind::Gguf(_)) && !self.path.exists()
    }

    /// Whether it is the same model in another revision, with the very same files.
    fn is_twin_of(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.files.len() == other.files.len()
            && self.files.iter().zip(&other.files).all(|(own, others)| is_same_file(own, others))
    }
}

/// The names of a repository's cached models, for a message. `None` if there are none.
pub(crate) fn names_of_models(repository: &CachedRepository) -> Option<String> {
    let models = listed(repository).into_iter().filter(|kept| kept.kind != Kind::Remains);
    let names = Vec::from_iter(
        models.map(|kept| if kept.is_unfinished() { format!("part of {}", kept.name) } else { kept.name }),
    );
    (!names.is_empty()).then(|| names.join(", "))
}

/// Revisions that have the very same files count once.
pub(crate) fn listed(repository: &CachedRepository) -> Vec<Kept> {
    let mut distinct: Vec<Kept> = Vec::new();
    for kept in held(repository, &Vec::from_iter(&repository.snapshots)) {
        if !distinct.iter().any(|other| kept.is_twin_of(other)) {
            distinct.push(kept);
        }
    }
    distinct
}

/// What some of a repository's snapshots hold. Unfinished downloads count among the remains.
pub(crate) fn held(repository: &CachedRepository, snapshots: &[&Snapshot]) -> Vec<Kept> {
    let mut all = Vec::from_iter(snapshots.iter().flat_map(|snapshot| in_snapshot(snapshot)));
    let unfinished = repository.unfinished();
    if let Some(remains) = all.iter_mut().find(|kept| kept.kind == Kind::Remains) {
        remains.files.extend(unfinished);
    } else if all.is_empty() && !unfinished.is_empty() {
        let files = unfinished.into_iter().collect();
        all.push(Kept { name: repository.name.clone(), path: repository.folder.clone(), files, kind: Kind::Remains });
    }
    all
}

/// Its checkpoint and each of its GGUFs; or if it has neither, whatever it does have.
fn in_snapshot(snapshot: &Snapshot) -> Vec<Kept> {
    let Snapshot { folder, files, .. } = snapshot;
    let whole = |kind, own: &[String]| Kept {
        name: snapshot.name(),
        path: folder.clone(),
        files: on_disk(snapshot, own),
        kind,
    };
    let mut all = Vec::new();
    let is_weights = |file: &str| !file.contains('/') && file.to_ascii_lowercase().ends_with(".safetensors");
    if files.iter().any(|file| is_weights(file)) {
        let beside = [&sidecars_of(INDEX, files)[..], &SPLIT_TOKENIZER, &[INDEX]].concat();
        let mut own = snapshot.known_files();
        own.retain(|file| is_weights(file) || beside.contains(&file.as_str()));
        all.push(whole(Kind::Checkpoint, &own));
    }
    all.extend(ggufs_in(snapshot).iter().map(|first| gguf_in(snapshot, first)));
    if all.is_empty() && !files.is_empty() {
        all.push(whole(Kind::Remains, files));
    }
    all
}

/// The first file of each GGUF model that a snapshot holds.
pub(crate) fn ggufs_in(snapshot: &Snapshot) -> Vec<String> {
    gguf_models(&snapshot.known_files())
        .into_iter()
        .filter(|first| has_any_of(snapshot, first))
        .map(String::from)
        .collect()
}

fn shards_of(first: &str) -> Vec<String> {
    Shard::of(first).map_or(vec![first.into()], |shard| shard.names().collect())
}

/// Whether a snapshot holds a GGUF, or some of it.
pub(crate) fn has_any_of(snapshot: &Snapshot, first: &str) -> bool {
    !on_disk(snapshot, &shards_of(first)).is_empty()
}

/// What the cache has of these files, whole or in part.
fn on_disk(snapshot: &Snapshot, files: &[String]) -> BTreeSet<PathBuf> {
    let whole = files.iter().filter(|file| snapshot.has(file)).map(|file| snapshot.folder.join(file));
    whole.chain(files.iter().filter_map(|file| snapshot.partial(file))).collect()
}

pub(crate) fn gguf_in(snapshot: &Snapshot, first: &str) -> Kept {
    Kept {
        name: format!("{}:{}", snapshot.name(), meaning::shortest_tag(snapshot, first)),
        path: snapshot.folder.join(first),
        files: on_disk(snapshot, &shards_of(first)),
        kind: Kind::Gguf(first.into()),
    }
}
