//! One table of all the GGUFs in a repository or a folder.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use tare_engine::{Machine, Options, Settings};
use tare_formats::{Source, Spec, printable};
use tare_plan::Audit;

use crate::args::flags::Flags;
use crate::machine;
use crate::output;
use crate::output::plan;
use crate::output::table::{count, size, table};

#[derive(Default, Serialize)]
struct Row {
    file: String,
    shards: usize,
    bytes: Option<u64>,
    bits_per_weight: Option<f64>,
    max_context: Option<usize>,
    runs: bool,
    /// Why the file could not be read.
    error: Option<String>,
}

pub(super) fn show(
    name: &str,
    models: &[Source],
    fetched: u64,
    memory: Option<u64>,
    flags: &Flags,
    options: &Options,
) -> Result<ExitCode> {
    anyhow::ensure!(!flags.kv_is_auto(), "{name} holds several models, and --kv auto chooses for one; name a file");
    let machine = machine::imagined(options, memory, None)?;
    let memory_bytes = machine.limits.host_bytes;
    let origin = plan::origin(&machine.host_origin);
    let settings = &options.settings;
    let specs = tare_engine::read_all(models);
    let fetched_bytes = fetched + specs.iter().flatten().map(|spec| spec.fetched_bytes).sum::<u64>();
    if let [Err(error), ..] = &specs[..]
        && specs.iter().all(Result::is_err)
    {
        anyhow::bail!("{error}");
    }
    let describe = |(source, spec): (&Source, &tare_formats::Result<Spec>)| {
        let file = if let Source::Hub(model) = source { model.tag.clone().unwrap_or_default() } else { source.name() };
        match spec {
            Ok(spec) => Row { file, ..row(spec, &machine, settings) },
            Err(error) => Row { file, error: Some(error.to_string()), ..Row::default() },
        }
    };
    let mut rows: Vec<Row> = models.iter().zip(&specs).map(describe).collect();
    rows.sort_by_key(|row| row.bytes.unwrap_or(u64::MAX));
    if flags.json {
        output::json(
            &json!({ "model": name, "memory_bytes": memory_bytes, "files": rows, "fetched_bytes": fetched_bytes }),
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let cells = rows.iter().map(|row| {
        [
            printable(&row.file),
            row.bytes.map_or("?".into(), size),
            row.bits_per_weight.map_or("?".into(), |bits| format!("{bits:.2}")),
            row.max_context.map_or("?".into(), |n| if n == 0 { "does not fit".into() } else { count(n as u64) }),
            row.error.clone().unwrap_or_else(|| if row.runs { "yes" } else { "no" }.into()),
        ]
    });
    output::line(format!(
        "{}\n\nContexts are for {} {origin}, with {} keys and {} values.{}",
        table(&["file", ">size\nread", ">bits a weight\ncomputed", ">largest context\ncomputed", "runs"], cells),
        size(memory_bytes),
        settings.key_type,
        settings.value_type,
        if fetched_bytes > 0 { format!(" Fetched {} of headers.", size(fetched_bytes)) } else { String::new() },
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn row(spec: &Spec, machine: &Machine, settings: &Settings) -> Row {
    Row {
        shards: spec.files.len(),
        bytes: spec.files.iter().map(|file| file.bytes).try_fold(0u64, |sum, bytes| sum.checked_add(bytes?)),
        bits_per_weight: Audit::of(spec).bits_per_weight,
        max_context: machine.plan([(spec, settings)]).ok().map(|choice| choice.budget.max_context()),
        runs: spec.check_runs().is_ok(),
        ..Row::default()
    }
}
