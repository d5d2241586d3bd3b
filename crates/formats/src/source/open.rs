//! From a file to the reader for its format.

use std::path::{Path, PathBuf};

use tare_files::gguf::Gguf;
use tare_files::{Content, Location, Opener, Result, safetensors};
use tare_models::families;

use crate::spec::{Format, Spec};
use crate::text::TextAssets;
use crate::{checkpoint, gguf};

/// Reads the headers of the model that a file belongs to.
pub(crate) fn at(opener: &Opener, location: &Location) -> Result<Spec> {
    let mut stream = opener.open(location)?;
    match stream.content()? {
        Content::Gguf => gguf::describe(Gguf::read(opener, stream)?),
        Content::Safetensors => checkpoint::describe(opener, safetensors::read_around(opener, stream)?),
        Content::Json if location.file_name().ends_with(".safetensors.index.json") => {
            checkpoint::describe(opener, safetensors::read_indexed(opener, stream)?)
        }
        Content::Json => checkpoint::describe_config(stream),
    }
}

impl Spec {
    /// The local files that decide what the model computes: its weights, and a checkpoint's config.
    #[doc(hidden)]
    pub fn defining_files(&self) -> Vec<PathBuf> {
        if self.is_quantized_on_load() {
            return self.as_stored().defining_files();
        }
        let weights = self.files.iter().filter_map(|file| file.location.local().ok()).map(PathBuf::from);
        weights.chain((self.format == Format::Safetensors).then(|| PathBuf::from(&self.origin))).collect()
    }

    /// Reads the tokenizer, the chat template and the sampling defaults. `None` where the model has no tokenizer,
    /// or is not on this machine.
    pub fn text(&self) -> Result<Option<TextAssets>> {
        if self.is_quantized_on_load() {
            return self.as_stored().text();
        }
        let assets = match self.files.first().map(|file| &file.location).filter(|location| location.local().is_ok()) {
            Some(first) if self.format == Format::Gguf => gguf::text_assets(first, self.ollama.as_deref())?,
            Some(_) => checkpoint::text_assets(Path::new(&self.origin))?,
            None => None,
        };
        let Some(mut assets) = assets else { return Ok(None) };
        let is_gpt_oss = self.description().is_some_and(|model| model.family.is(&families::gpt_oss::FAMILY));
        if is_gpt_oss && assets.chat_template.is_none() {
            assets.chat_template = Some(families::gpt_oss::HARMONY_TEMPLATE.into());
        }
        if let (Some(layers), Some(template)) = (&self.ollama, &mut assets.chat_template) {
            template.insert_str(0, &layers.template_opening());
        }
        Ok(Some(assets))
    }
}
