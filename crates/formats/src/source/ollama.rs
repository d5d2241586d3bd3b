//! Finds a model in Ollama's store: its GGUF, and the settings that are kept beside it.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use serde_json::{Map, Value, json};
use tare_files::{Fields, Location, Opener, read_text};
use tare_hub::{Error, Result, files_under, optional, stays_inside};

/// A layer's `mediaType` is this and its kind.
const LAYER_TYPE: &str = "application/vnd.ollama.image.";
/// What a name with no, one and two slashes leaves out.
const DEFAULTS: [&str; 3] = ["registry.ollama.ai/library/", "registry.ollama.ai/", ""];

pub(crate) struct Files {
    pub manifest: PathBuf,
    pub model: PathBuf,
    /// The blob of each layer, by the layer's kind.
    pub blobs: BTreeMap<String, PathBuf>,
}

/// The layers that change what the model says. Its template is in Go's language, and is not read.
#[derive(Debug, Default)]
pub(crate) struct Layers {
    pub has_adapter: bool,
    parameters_file: String,
    parameters: Map<String, Value>,
    system: String,
    /// Turns that come before every conversation.
    messages: Vec<Value>,
}

impl Files {
    pub fn layers(&self) -> Result<Layers> {
        let mut layers = Layers { has_adapter: self.blobs.contains_key("adapter"), ..Layers::default() };
        if let Some(blob) = self.blobs.get("params") {
            layers.parameters_file = blob.display().to_string();
            layers.parameters = Opener::default().open(&Location::Path(blob.clone()))?.json()?;
        }
        if let Some(blob) = self.blobs.get("system") {
            layers.system = read_text(blob)?;
        }
        if let Some(blob) = self.blobs.get("messages") {
            let invalid = |cause| Error::invalid(blob.display(), format!("not a list of messages: {cause}"));
            layers.messages = serde_json::from_str(&read_text(blob)?).map_err(invalid)?;
        }
        Ok(layers)
    }
}

impl Layers {
    pub fn parameters(&self) -> Fields<'_> {
        Fields::new(&self.parameters_file, &self.parameters)
    }

    /// Jinja that goes before a chat template. It gives the store's system prompt to a conversation that has none, and
    /// puts the store's turns before the conversation's own.
    pub fn template_opening(&self) -> String {
        if self.system.is_empty() && self.messages.is_empty() {
            return String::new();
        }
        let literal = |role: &Value, content: &Value| json!({"role": role, "content": content});
        let system =
            if self.system.is_empty() { json!([]) } else { json!([{"role": "system", "content": self.system}]) };
        let turns: Value = self.messages.iter().map(|turn| literal(&turn["role"], &turn["content"])).collect();
        // It names no other role, since a template that does is taken to know that role.
        format!(
            "{{%- if messages[0].role in ['user', 'assistant', 'tool'] %}}\
             {{%- set messages = ({system} + {turns} + messages) | list %}}\
             {{%- else %}}\
             {{%- set messages = ([messages[0]] + {turns} + (messages[1:] | list)) | list %}}\
             {{%- endif %}}\n"
        )
    }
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
        let blob_of = |layer: &Value| {
            let kind = layer["mediaType"].as_str()?.strip_prefix(LAYER_TYPE)?;
            let blob = layer["digest"].as_str()?.replace(':', "-");
            let is_a_name = blob.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            is_a_name.then(|| (kind.to_owned(), store.join("blobs").join(blob)))
        };
        // Of two layers of one kind, the first is kept.
        let blobs: BTreeMap<_, _> = layers.into_iter().flatten().rev().filter_map(blob_of).collect();
        return match blobs.get("model").cloned() {
            Some(model) => Ok(Files { manifest: manifest.local()?.into(), model, blobs }),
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
