//! The models on this machine: those in the hub's cache, and those in Ollama's store.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use tare_files::gguf::Shard;
use tare_files::safetensors::INDEX;
use tare_hub::{CachedRepository, Error, HubSettings, Removal, Result, Snapshot, cached_repositories};

use crate::checkpoint::{SIDECARS, SPLIT_TOKENIZER, TOKENIZER};
use crate::choice::{entry_file, gguf_models, shortest_tag};
use crate::hub_model::HubModel;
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
    /// `None` for a model of Ollama's.
    hub: Option<InHub>,
}

struct InHub {
    /// The commit, and the branches and tags that mean it.
    revisions: Vec<String>,
    /// Its first file, for a GGUF.
    gguf: Option<String>,
    /// False for what is left of a download or a removal.
    is_model: bool,
}

impl Kept {
    pub fn is_ollamas(&self) -> bool {
        self.hub.is_none()
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum()
    }

    pub fn spec(&self) -> Result<Spec> {
        match self.hub {
            Some(InHub { is_model: false, .. }) => {
                Err(Error::missing(&self.name, "it has no whole safetensors or GGUF"))
            }
            _ => Spec::open(&self.path),
        }
    }
}

impl Collection {
    pub fn read(settings: &HubSettings) -> Result<Self> {
        cached_repositories(settings).map(Self)
    }

    /// Revisions that have the very same files count once.
    pub fn models(&self) -> Vec<Kept> {
        let mut seen = HashSet::new();
        let content = |kept: &Kept| BTreeSet::from_iter(kept.files.iter().filter_map(|file| file.canonicalize().ok()));
        let in_hub =
            (0..self.0.len()).flat_map(|index| self.models_of(index)).filter(|kept| seen.insert(content(kept)));
        let ollamas =
            ollama::all().into_iter().map(|(name, path)| Kept { name, files: [path.clone()].into(), path, hub: None });
        in_hub.chain(ollamas).collect()
    }

    fn models_of(&self, index: usize) -> Vec<Kept> {
        let repository = &self.0[index];
        let mut all = Vec::from_iter(repository.snapshots.iter().flat_map(|it| in_snapshot(&repository.name, it)));
        let unfinished = repository.unfinished();
        if let Some(rest) = all.iter_mut().find(|kept| kept.hub.as_ref().is_some_and(|it| !it.is_model)) {
            rest.files.extend(unfinished);
        } else if all.is_empty() && !unfinished.is_empty() {
            let hub = InHub { revisions: Vec::new(), gguf: None, is_model: false };
            let files = unfinished.into_iter().collect();
            all.push(Kept { name: repository.name.clone(), path: repository.folder.clone(), files, hub: Some(hub) });
        }
        all
    }

    /// What a name means, in the revision that it gives or else in all, and what deleting that takes.
    pub fn removal(&self, model: &HubModel, has_revision: bool) -> Result<(Vec<Kept>, Removal<'_>)> {
        let absent = || Error::missing(model, "it is not in the hub's cache; `tare list` shows what is");
        let index = self.0.iter().position(|it| it.name == model.repository).ok_or_else(absent)?;
        let hub = |kept: &Kept| kept.hub.as_ref().map(|it| (it.gguf.clone(), it.revisions.contains(&model.revision)));
        let mut found = self.models_of(index);
        found.retain(|kept| hub(kept).is_some_and(|(_, is_of_revision)| is_of_revision || !has_revision));
        let ggufs = Vec::from_iter(BTreeSet::from_iter(found.iter().filter_map(|kept| hub(kept)?.0)));
        let has_other = found.iter().any(|kept| hub(kept).is_some_and(|(gguf, _)| gguf.is_none()));
        let wanted = match &model.tag {
            _ if found.is_empty() => return Err(absent()),
            None if has_other => None,
            // Never the default of several, as for a download.
            tag => Some(entry_file(&format!("{} in the cache", model.repository), &ggufs, tag.as_deref())?.to_owned()),
        };
        found.retain(|kept| hub(kept).is_some_and(|(gguf, _)| gguf == wanted));
        let files = found.iter().flat_map(|kept| kept.files.iter().cloned()).collect();
        Ok((found, self.0[index].removal(&files)))
    }
}

/// Its checkpoint and each of its GGUFs; or if it has neither, whatever it does have.
fn in_snapshot(repository: &str, snapshot: &Snapshot) -> Vec<Kept> {
    let Snapshot { folder, files, .. } = snapshot;
    let name = match snapshot.revision() {
        "main" => repository.to_owned(),
        revision => format!("{repository}@{revision}"),
    };
    let kept = |gguf: Option<&str>, is_model: bool, is_own: &dyn Fn(&str) -> bool| {
        let revisions = snapshot.revisions.iter().chain([&snapshot.commit]).cloned().collect();
        Kept {
            name: gguf.map_or(name.clone(), |file| format!("{name}:{}", shortest_tag(files, file))),
            path: gguf.map_or(folder.clone(), |file| folder.join(file)),
            files: files.iter().filter(|file| is_own(file)).map(|file| folder.join(file)).collect(),
            hub: Some(InHub { revisions, gguf: gguf.map(String::from), is_model }),
        }
    };
    let is_weights = |file: &str| !file.contains('/') && file.to_ascii_lowercase().ends_with(".safetensors");
    let beside = [&SIDECARS[..], &SPLIT_TOKENIZER, &[TOKENIZER, INDEX]].concat();
    let has_checkpoint = files.iter().any(|file| is_weights(file));
    let mut all =
        Vec::from_iter(has_checkpoint.then(|| kept(None, true, &|file| is_weights(file) || beside.contains(&file))));
    all.extend(gguf_models(files).into_iter().map(|first| {
        let shards = Shard::of(first).map_or(vec![first.into()], |shard| shard.names().collect());
        kept(Some(first), true, &|file| shards.iter().any(|shard| shard == file))
    }));
    all.extend((all.is_empty() && !files.is_empty()).then(|| kept(None, false, &|_| true)));
    all
}
