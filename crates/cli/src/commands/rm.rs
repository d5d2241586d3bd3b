use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tare_formats::{Collection, HubModel, HubSettings};

use crate::args::flags::Flags;
use crate::output::table::size;
use crate::output::{self, note};

const EXAMPLES: &str = "\
Examples:
  tare rm Qwen/Qwen3-0.6B
  tare rm unsloth/Qwen3-8B-GGUF:Q4_K_M --yes      the repository's other files stay

Exits 1 if the answer is no.";

/// Delete a model from the hub's cache
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A name as `tare list` shows it. Without @REVISION it means every revision
    model: String,
    /// Do not ask. Off a terminal this is required
    #[arg(short, long)]
    yes: bool,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let name = &Collection::whole_name(&self.model)?.unwrap_or(self.model);
        ensure!(!name.to_ascii_lowercase().starts_with("ollama:"), "{name} is Ollama's; `ollama rm` deletes it");
        let model = HubModel::parse(name, HubSettings::from_env())
            .with_context(|| format!("{name} is not a hub name; `tare rm` deletes only from the hub's cache"))?;
        let collection = Collection::read(&model.settings)?;
        let has_revision = name.split(':').next().is_some_and(|repository| repository.contains('@'));
        let (found, removal) = collection.removal(&model, has_revision)?;

        let freed_bytes = removal.bytes();
        for kept in &found {
            note(format!("{}: {} at {}", kept.name, size(kept.bytes()), kept.path.display()));
        }
        note(format!("deleting this frees {}", size(freed_bytes)));
        ensure!(self.yes || output::can_ask(), "nothing was deleted; off a terminal, give --yes");
        if !self.yes && !output::ask("Delete it?")? {
            note("nothing was deleted");
            return Ok(ExitCode::FAILURE);
        }
        removal.carry_out()?;
        if flags.json {
            output::json(
                &json!({"models": Vec::from_iter(found.iter().map(|kept| &kept.name)), "freed_bytes": freed_bytes}),
            )?;
        } else {
            output::line(format!("Deleted {name}, which freed {}.", size(freed_bytes)))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
