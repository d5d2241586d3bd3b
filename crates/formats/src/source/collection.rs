//! The models on this machine: those in the hub's cache, and those in Ollama's store.

use std::collections::BTreeSet;
use std::path::PathBuf;

use tare_hub::{CachedRepository, Error, HubSettings, Removal, Result, Snapshot, cached_repositories};

use crate::hub_model::kept::{Kept, Kind, gguf_in, ggufs_in, has_any_of, held, listed, names_of_models};
use crate::hub_model::{HubModel, meaning};
use crate::source::choice::{is_gguf, mmproj_of};
use crate::source::ollama;
use crate::source::short_name::meant_by;

/// The hub's cache as it was when this was made.
#[doc(hidden)]
pub struct Collection(Vec<CachedRepository>);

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

    /// The name in [`Self::models`] that a word is short for, if there is one. Several are an error. A word that looks like a
    /// path is short for nothing.
    pub fn whole_name(short: &str) -> Result<Option<String>> {
        let is_file = [".gguf", ".json", ".safetensors"].iter().any(|end| short.to_ascii_lowercase().ends_with(end));
        if is_file || short.contains(['/', '\\']) {
            return Ok(None);
        }
        let models = Self::read(&HubSettings::from_env())?.models();
        let whole = models.iter().filter(|kept| kept.kind != Kind::Remains);
        let names = Vec::from_iter(whole.map(|kept| kept.name.as_str()));
        let meant = Vec::from_iter(meant_by(short, &names).into_iter().map(|index| names[index]));
        match meant[..] {
            [] => Ok(None),
            [only] => Ok(Some(only.into())),
            _ => Err(Error::invalid(short, format!("it could be any of {}; give more of the name", meant.join(", ")))),
        }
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
            files.extend(mmprojs_left_alone(snapshot, &files));
            files.extend(documents_left_alone(snapshot, &files));
        }
        Ok((found, Removal::new(repository, &files)))
    }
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

/// The mmproj of each GGUF that is `going`, unless one that stays has it too.
fn mmprojs_left_alone(snapshot: &Snapshot, going: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let (gone, staying): (Vec<_>, _) =
        ggufs_in(snapshot).into_iter().partition(|first| going.contains(&snapshot.folder.join(first)));
    let mmprojs =
        |models: &[String]| BTreeSet::from_iter(models.iter().filter_map(|it| mmproj_of(it, &snapshot.files)));
    mmprojs(&gone).difference(&mmprojs(&staying)).map(|name| snapshot.folder.join(name)).collect()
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
