//! Opens a model that may lie in the hub's cache, where more is known of its files than their headers tell.

use std::path::Path;

use tare_files::{Location, Opener};
use tare_hub::{Error, Result, Snapshot};

use crate::checkpoint::{SIDECARS, SPLIT_TOKENIZER, TOKENIZER};
use crate::source::choice::{is_gguf, mmproj_of, names_in};
use crate::source::open;
use crate::spec::Spec;

/// Says how an embedding model pools.
const POOLING: &str = "1_Pooling/config.json";

/// Of a repository's files, those that are fetched and checked with `entry`, other than weights and their index.
pub(crate) fn sidecars_of(entry: &str, files: &[String]) -> Vec<&'static str> {
    if is_gguf(entry) {
        return Vec::new();
    }
    let has = |name: &&str| files.iter().any(|file| file == name);
    let tokenizer = if has(&TOKENIZER) { &[TOKENIZER][..] } else { &SPLIT_TOKENIZER };
    SIDECARS.iter().chain(&[POOLING]).chain(tokenizer).copied().filter(has).collect()
}

/// Reads the headers of the model that a local file leads to.
pub(crate) fn open_local(path: &Path) -> Result<Spec> {
    if let Some(snapshot) = Snapshot::around(path)
        && let Some(entry) = snapshot.name_of(path)
    {
        return open_in(&snapshot, &entry, path);
    }
    let mut spec = open::at(&Opener::default(), &Location::Path(path.into()))?;
    if spec.wants_mmproj() {
        // A folder that cannot be listed may still let its files be read.
        let names = names_in(&path.with_file_name(".")).unwrap_or_default();
        if let Some(name) = mmproj_of(&Location::Path(path.into()).file_name(), &names) {
            spec.attach_mmproj(&Opener::default(), &Location::Path(path.with_file_name(name)));
        }
    }
    Ok(spec)
}

/// Refuses a model that has a file of the wrong size, or one that has failed its checksum.
fn open_in(snapshot: &Snapshot, entry: &str, path: &Path) -> Result<Spec> {
    let name = if is_gguf(entry) { format!("{}:{entry}", snapshot.name()) } else { snapshot.name() };
    let check = |file: &str| match snapshot.damage(file) {
        None => Ok(()),
        Some(damage) => {
            let cause = format!("this cached file is damaged: {damage}; `tare pull {name}` mends it");
            Err(Error::invalid(snapshot.folder.join(file).display(), cause))
        }
    };
    for file in sidecars_of(entry, &snapshot.known_files()).into_iter().chain([entry]) {
        check(file)?;
    }
    let mut spec = open::at(&Opener::default(), &Location::Path(path.into())).map_err(|error| match error {
        Error::Invalid { file, cause } => {
            Error::invalid(file, format!("{cause}; if the cached copy is damaged, `tare pull {name}` mends it"))
        }
        other => other,
    })?;
    for shard in spec.files.iter().filter_map(|file| snapshot.name_of(file.location.local().ok()?)) {
        check(&shard)?;
    }
    if spec.wants_mmproj()
        && let Some(name) = mmproj_of(entry, &snapshot.files)
    {
        match check(name) {
            Ok(()) => spec.attach_mmproj(&Opener::default(), &Location::Path(snapshot.folder.join(name))),
            Err(damage) => spec.set_tower(Err(damage)),
        }
    }
    Ok(spec)
}
