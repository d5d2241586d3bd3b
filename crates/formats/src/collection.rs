//! The models on this machine: those in the hub's cache, and those in Ollama's store.

use std::collections::BTreeSet;
use std::path::PathBuf;

use tare_files::gguf::Shard;
use tare_files::safetensors::INDEX;
use tare_hub::{CachedRepository, Error, HubSettings, Removal, Result, Snapshot, cached_repositories, is_same_file};

use crate::checkpoint::SPLIT_TOKENIZER;
use crate::choice::{gguf_models, is_gguf};
use crate::hub_model::cached::sidecars_of;
use crate::hub_model::{HubModel, meaning};
use crate::ollama;
use crate::spec::Spec;

/// The hub's cache as it was when this was made.
#[doc(hidden)]
pub struct Collection(Vec<CachedRepository>);

#[doc(hidden)]
pub struct Kept {
    /// As commands take it.
    pub name: String,
    /// The file or the folder that opens it.
    pub path: PathBuf,
    pub files: BTreeSet<PathBuf>,
    kind: Kind,
}

#[derive(PartialEq, Eq)]
enum Kind {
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

impl Collection {
    pub fn read(settings: &HubSettings) -> Result<Self> {
        cached_repositories(settings).map(Self)
    }

    pub fn models(&self) -> Vec<Kept> {
        let ollamas = ollama::all().into_iter().map(|(name, path)| Kept {
            name,
            files: [path.clone()].into(),
            path,
            kind: Kind::Ollama,
        });
        self.0.iter().flat_map(listed).chain(ollamas).collect()
    }

    /// What a name means, in the revision that it gives or else in all, and what deleting that takes.
    pub fn removal(&self, model: &HubModel, has_revision: bool) -> Result<(Vec<Kept>, Removal<'_>)> {
        let absent = || Error::missing(model, "it is not in the hub's cache; `tare list` shows what is");
        let repository = self.0.iter().find(|it| it.name == model.repository).ok_or_else(absent)?;
        let snapshots =
            Vec::from_iter(repository.snapshots.iter().filter(|it| !has_revision || it.is_called(&model.revision)));
        if has_revision && snapshots.is_empty() {
            return Err(absent());
        }
        let tag = meaning::spelt_out(model.tag.as_deref());
        let mut found = held(repository, &snapshots);
        found.retain(|kept| tag.is_none() && !matches!(kept.kind, Kind::Gguf(_)));
        if found.is_empty() {
            let file = gguf_to_remove(repository, &snapshots, &model.revision, tag)?;
            found.extend(snapshots.iter().filter(|it| has_any_of(it, &file)).map(|it| gguf_in(it, &file)));
        }
        let mut files = BTreeSet::from_iter(found.iter().flat_map(|kept| kept.files.iter().cloned()));
        for snapshot in snapshots {
            files.extend(documents_left_alone(snapshot, &files));
        }
        Ok((found, Removal::new(repository, &files)))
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

/// The GGUF that a name means, if one of `snapshots` holds it. `revision` decides which that is. Failing that another
/// revision does, unless it would choose a variant.
fn gguf_to_remove(
    repository: &CachedRepository,
    snapshots: &[&Snapshot],
    revision: &str,
    tag: Option<&str>,
) -> Result<String> {
    let refusal = |cause: String| {
        let names = names_of_models(repository).unwrap_or("no model of it".into());
        Error::missing(&repository.name, format!("{cause}; the cache has {names}"))
    };
    let ggufs = BTreeSet::from_iter(snapshots.iter().flat_map(|snapshot| ggufs_in(snapshot)));
    // A download takes the default of several, but a deletion has to be exact.
    if tag.is_none() && ggufs.len() > 1 {
        return Err(refusal("name one of its GGUFs".into()));
    }
    let meant = |snapshot: &&Snapshot| {
        let file = meaning::in_cache(snapshot, tag)?;
        (snapshot.is_called(revision) || !meaning::is_unnamed_variant(snapshot, &file, tag)).then_some(file)
    };
    let Some(file) = snapshots.iter().find_map(meant) else {
        return Err(refusal(format!("`{}` names no one cached file", tag.unwrap_or(&repository.name))));
    };
    if !is_gguf(&file) || !snapshots.iter().any(|snapshot| has_any_of(snapshot, &file)) {
        return Err(refusal(format!("this name means {file}, which is not in the hub's cache")));
    }
    Ok(file)
}

/// A snapshot's model card and licence, if nothing else of it stays once `going` is deleted.
fn documents_left_alone(snapshot: &Snapshot, going: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let is_document = |file: &&String| {
        let name = file.to_ascii_lowercase();
        name.ends_with(".md") || [".gitattributes", "license", "license.txt", "notice"].contains(&name.as_str())
    };
    let staying = Vec::from_iter(snapshot.files.iter().filter(|file| !going.contains(&snapshot.folder.join(file))));
    if staying.len() == snapshot.files.len() || !staying.iter().all(is_document) {
        return Vec::new();
    }
    staying.into_iter().map(|file| snapshot.folder.join(file)).collect()
}

/// Revisions that have the very same files count once.
fn listed(repository: &CachedRepository) -> Vec<Kept> {
    let mut distinct: Vec<Kept> = Vec::new();
    for kept in held(repository, &Vec::from_iter(&repository.snapshots)) {
        if !distinct.iter().any(|other| kept.is_twin_of(other)) {
            distinct.push(kept);
        }
    }
    distinct
}

/// What some of a repository's snapshots hold. Unfinished downloads count among the remains.
fn held(repository: &CachedRepository, snapshots: &[&Snapshot]) -> Vec<Kept> {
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
fn ggufs_in(snapshot: &Snapshot) -> Vec<String> {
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
fn has_any_of(snapshot: &Snapshot, first: &str) -> bool {
    !on_disk(snapshot, &shards_of(first)).is_empty()
}

/// What the cache has of these files, whole or in part.
fn on_disk(snapshot: &Snapshot, files: &[String]) -> BTreeSet<PathBuf> {
    let whole = files.iter().filter(|file| snapshot.has(file)).map(|file| snapshot.folder.join(file));
    whole.chain(files.iter().filter_map(|file| snapshot.partial(file))).collect()
}

fn gguf_in(snapshot: &Snapshot, first: &str) -> Kept {
    Kept {
        name: format!("{}:{}", snapshot.name(), meaning::shortest_tag(snapshot, first)),
        path: snapshot.folder.join(first),
        files: on_disk(snapshot, &shards_of(first)),
        kind: Kind::Gguf(first.into()),
    }
}
