//! The flags for images.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tare_engine::{Image, MAX_IMAGE_BYTES, Settings, USUAL_IMAGE_TOKENS};

use crate::args::numbers;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Images")]
pub struct ImageArgs {
    /// The most tokens that one image becomes; a larger one is scaled down. 0 leaves the image tower out [default: 2048, if the
    /// tower fits]
    #[arg(long, value_name = "N", value_parser = numbers::tokens)]
    max_image_tokens: Option<usize>,
    /// The GGUF that has the model's image tower [default: the mmproj beside the model]
    #[arg(long, value_name = "F")]
    pub mmproj: Option<PathBuf>,
}

impl ImageArgs {
    /// A tower that a flag asks for has to fit.
    pub fn apply(&self, settings: &mut Settings) {
        settings.image_tokens = self.max_image_tokens.unwrap_or(USUAL_IMAGE_TOKENS);
        settings.auto.tower = self.max_image_tokens.is_none() && self.mmproj.is_none();
    }
}

/// Reads an image file, and checks its header. The plan has room for it together with the conversation's `others`.
pub fn read<'a>(path: &Path, others: impl IntoIterator<Item = &'a Image>) -> Result<Image> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| name.clone())?;
    let image = Image::new(&name, bytes)?;
    let all_bytes = image.file_bytes() + others.into_iter().map(Image::file_bytes).sum::<usize>();
    ensure!(
        all_bytes <= MAX_IMAGE_BYTES,
        "{name}: a conversation's images may have {} MiB in all",
        MAX_IMAGE_BYTES >> 20
    );
    Ok(image)
}
