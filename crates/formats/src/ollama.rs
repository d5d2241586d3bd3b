//! Finds a model's GGUF in Ollama's store.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use tare_files::{Location, Opener};
use tare_hub::{Error, Result, files_under, optional, stays_inside};

const MODEL_LAYER: &str = "application/vnd.ollama.image.model";
/// What a name with no, one and two slashes leaves out.
const DEFAULTS: [&str; 3] = ["registry.ollama.ai/library/", "registry.ollama.ai/", ""];

pub(crate) struct Files {
    pub manifest: PathBuf,
    pub model: PathBuf,
}

/// `name` is `[[host/]namespace/]model[:tag]`.
pub(crate) fn find(name: &str) -> Result<Files> {
    let shown = format!("ollama:{name}");
    let (model, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let defaults = DEFAULTS[model.matches('/').count().min(2)];
    let relative = format!("{defaults}{model}/{tag}");
    if model.is_empty() || tag.is_empty() || !stays_inside(&relative) {
        return Err(Error::invalid(shown, "not an Ollama name, such as `ollama:qwen2.5:7b`"));
    }
    let stores = stores();
    for store in &stores {
        let manifest = Location::Path(relative.split('/').fold(store.join("manifests"), any_case));
        let Some(stream) = optional(Opener::default().open(&manifest))? else { continue };
        let fields = stream.json()?;
        let layers = fields.get("layers").and_then(|layers| layers.as_array());
        let layer = layers.into_iter().flatten().find(|layer| layer["mediaType"] == MODEL_LAYER);
        let blob = layer.and_then(|layer| layer["digest"].as_str()).map(|digest| digest.replace(':', "-"));
        return match blob.filter(|blob| blob.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')) {
            Some(blob) => Ok(Files { manifest: manifest.local()?.into(), model: store.join("blobs").join(blob) }),
            None => Err(Error::invalid(manifest, "the manifest has no model layer with a valid digest")),
        };
    }
    let cause = format!("not in the Ollama store at {}; pull it, or set OLLAMA_MODELS", stores[0].display());
    Err(Error::missing(shown, cause))
}

fn stores() -> Vec<PathBuf> {
    match env::var_os("OLLAMA_MODELS").filter(|store| !store.is_empty()) {
        Some(store) => vec![PathBuf::from(store)],
        None => {
            let home = env::home_dir().map(|home| home.join(".ollama/models"));
            home.into_iter().chain([PathBuf::from("/usr/share/ollama/.ollama/models")]).collect()
        }
    }
}

/// Each model's name as commands take it, with its GGUF. One that has none, such as a cloud model, is left out.
pub(crate) fn all() -> BTreeMap<String, PathBuf> {
    let manifests = stores().into_iter().flat_map(|store| files_under(&store.join("manifests"), 0));
    let found = manifests.filter_map(|manifest| {
        let (model, tag) = manifest.rsplit_once('/')?;
        let model = DEFAULTS.iter().find_map(|default| model.strip_prefix(default))?;
        let name = format!("{model}:{tag}");
        Some((format!("ollama:{name}"), find(&name).ok()?.model))
    });
    found.collect()
}

/// Ollama's names ignore letter case.
fn any_case(folder: PathBuf, name: &str) -> PathBuf {
    let exact = folder.join(name);
    if exact.exists() {
        return exact;
    }
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    entries.find(|entry| entry.file_name().eq_ignore_ascii_case(name)).map_or(exact, |entry| entry.path())
}
