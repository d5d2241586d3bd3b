//! `choose` for a reader.

use itertools::Itertools;
use tare_engine::processor_name;

use super::row::{LEAST_BITS, Row, Setup};
use crate::output::plan;
use crate::output::table::{count, size, table, yes_or_no};

pub(super) fn report(rows: &[Row], setup: &Setup, least_speed: f64) -> String {
    [rows_table(rows, setup), method(rows, setup).join("\n"), verdict(rows, least_speed)].join("\n\n")
}

fn rows_table(rows: &[Row], setup: &Setup) -> String {
    let has_gpu = setup.machine.gpu_origin.is_some();
    let caches_differ = !rows.iter().map(|row| &row.kv).all_equal();
    let mut headings = vec!["model", "type", ">bits\ncomputed", "runs", "fits"];
    headings.extend(caches_differ.then_some("cache"));
    headings.extend(if has_gpu { &[">host\ncomputed", ">GPU\ncomputed", "split"][..] } else { &[">memory\ncomputed"] });
    headings.extend([">longest context\ncomputed", ">read/token\ncomputed", ">decode/s\nestimated", ""]);
    let cells = rows.iter().map(|row| {
        let bits = format!("{:.2}", row.bits_per_weight);
        let fits = if row.streams { "no*".into() } else { yes_or_no(row.fits) };
        let mut cells = vec![row.model.clone(), row.quant.clone(), bits, yes_or_no(row.runs), fits];
        cells.extend(caches_differ.then(|| row.kv.clone()));
        cells.push(size(row.total_bytes));
        cells.extend(row.gpu_bytes.into_iter().flat_map(|bytes| [size(bytes), row.split.clone().unwrap_or_default()]));
        cells.extend([
            if row.max_context == 0 { "none".into() } else { count(row.max_context as u64) },
            size(row.read_bytes_per_token),
            row.estimated_tokens_per_s.map_or("-".into(), |rate| format!("{rate:.*}", usize::from(rate < 10.0))),
            if row.best { "best" } else { "" }.into(),
        ]);
        cells
    });
    table(&headings, cells)
}

fn method(rows: &[Row], setup: &Setup) -> Vec<String> {
    let Setup { machine, settings, .. } = setup;
    let cache = rows.iter().map(|row| &row.kv).all_equal_value().map_or(String::new(), |kv| format!(" in {kv}"));
    let gpu = machine
        .gpu_origin
        .as_ref()
        .map(|origin| format!(", and a GPU with {} {}", size(machine.limits.gpu_bytes), plan::origin(origin)));
    let mut lines = vec![
        format!(
            "For {} tokens{cache}, with {} {}{}.",
            count(settings.context_tokens as u64),
            size(machine.limits.host_bytes),
            plan::origin(&machine.host_origin),
            gpu.as_deref().unwrap_or_default()
        ),
        format!(
            "Speed is an estimate for the start of a conversation, from timing each type on this {} with {} threads.",
            processor_name(),
            settings.threads
        ),
    ];
    lines.extend(gpu.map(|_| format!("The GPU is not timed, but taken to read {}/s.", size(setup.gpu_bytes_per_s))));
    if !rows.iter().all(|row| row.exists) {
        lines.push(
            "A type with no file at hand is sized as llama.cpp writes it; a publisher's may differ a little.".into(),
        );
    }
    if rows.iter().any(|row| row.streams) {
        lines.push("* It runs with --stream-experts, but more slowly than estimated, at the pace of the disk.".into());
    }
    let refusals =
        rows.iter().filter_map(|row| Some(format!("{} does not run: {}.", row.model, row.refusal.as_ref()?)));
    lines.extend(refusals.unique());
    lines
}

fn verdict(rows: &[Row], least_speed: f64) -> String {
    let Some(Row { command: Some(command), .. }) = rows.iter().find(|row| row.best) else {
        return "No row both runs and fits. Try a shorter -c, or --kv auto; `tare fit` gives advice for one model."
            .into();
    };
    format!(
        "Best means the model with the most parameters that runs and fits, in its largest file up to Q8_0. It has at least\n\
         {LEAST_BITS} bits a weight if any row does, and then at least {least_speed} tokens a second, or else is the fastest. \
         Quality is not measured.\n\n    {command}"
    )
}
