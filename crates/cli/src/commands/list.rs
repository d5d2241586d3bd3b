use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use tare_formats::{Collection, HubSettings, Kept};

use crate::args::flags::Flags;
use crate::output;
use crate::output::advice;
use crate::output::plan::file_type;
use crate::output::table::{size, table, yes_or_no};

/// Show the models in the hub's cache and in Ollama's store
#[derive(clap::Args)]
pub struct Args {}

#[derive(Serialize)]
struct Row {
    model: String,
    bytes: u64,
    path: String,
    runs: bool,
    quant: Option<String>,
    store: &'static str,
    refusal: Option<String>,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let settings = HubSettings::from_env();
        let rows = Vec::from_iter(Collection::read(&settings)?.models().iter().map(row));
        if flags.json {
            output::json(&rows)?;
        } else if rows.is_empty() {
            output::note(format!(
                "no models in {} or in Ollama's store; `tare pull` fetches one",
                settings.cache.display()
            ));
        } else {
            output::line(report(&rows))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(kept: &Kept) -> Row {
    let spec = kept.spec();
    let refusal = spec.as_ref().map_or_else(|error| Some(error.to_string()), advice::obstacle);
    Row {
        model: kept.name.clone(),
        bytes: kept.bytes(),
        path: kept.path.display().to_string(),
        runs: refusal.is_none(),
        quant: spec.ok().map(|spec| file_type(&spec)),
        store: if kept.is_ollamas() { "ollama" } else { "hub" },
        refusal,
    }
}

fn report(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let quant = row.quant.clone().unwrap_or("?".into());
        [row.model.clone(), size(row.bytes), quant, yes_or_no(row.runs), row.path.clone()]
    });
    let mut lines = vec![table(&["model", ">size", "type", "runs", "place"], cells)];
    let refusals = rows.iter().filter_map(|row| {
        let cause = row.refusal.as_ref()?;
        Some(format!(
            "{} does not run: {}.",
            row.model,
            cause.strip_prefix(&format!("{}: ", row.model)).unwrap_or(cause)
        ))
    });
    let refusals = Vec::from_iter(refusals);
    lines.extend((!refusals.is_empty()).then(|| refusals.join("\n")));
    lines.join("\n\n")
}
