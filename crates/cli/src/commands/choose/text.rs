//! `choose` for a reader.

use itertools::Itertools;
use tare_engine::processor_name;

use super::row::{ENOUGH_BITS, LEAST_BITS, Row, Setup};
use crate::output::table::{count, size, table, yes_or_no};
use crate::output::{notes, plan};

/// The most rows that are shown without `--all`.
const NEAR_ROWS: usize = 8;

pub(super) fn report(rows: &[Row], setup: &Setup, least_speed: f64, shows_all: bool) -> String {
    let shown = if shows_all { Vec::from_iter(rows) } else { near(rows, least_speed) };
    let mut lines = method(&shown, setup);
    if shown.len() < rows.len() {
        lines.insert(0, format!("These are {} of {} rows; --all shows the rest.", shown.len(), rows.len()));
    }
    if rows.iter().any(|row| row.best) {
        lines.push(rule(setup, least_speed));
    }
    [verdict(rows, setup), rows_table(&shown, setup), lines.join("\n")].join("\n\n")
}

/// The first of the greatest.
fn greatest<'a, T: PartialOrd>(rows: impl Iterator<Item = &'a Row>, key: impl Fn(&Row) -> T) -> Option<&'a Row> {
    rows.reduce(|best, other| if key(other) > key(best) { other } else { best })
}

/// The best row that runs only with its experts on disk, if it is of a larger model than the best that fits.
fn larger_from_disk(rows: &[Row]) -> Option<&Row> {
    let least = rows.iter().find(|row| row.best).map_or(0, |best| best.parameters);
    let streamed = rows.iter().filter(|row| row.runs && row.streams && row.bits_per_weight >= LEAST_BITS);
    // The smallest of those reads least from the disk.
    let parameters = streamed.clone().map(|row| row.parameters).filter(|&parameters| parameters > least).min()?;
    greatest(streamed.filter(|row| row.parameters == parameters), Row::worth)
}

/// In their own order: the best row and the files beside it, and then each other model's best, nearest in size first.
fn near(rows: &[Row], least_speed: f64) -> Vec<&Row> {
    let place = |row: &Row| rows.iter().position(|other| std::ptr::eq(other, row)).unwrap_or(0);
    let best = rows.iter().find(|row| row.best);
    let parameters = best.map_or(0, |best| best.parameters);
    let beside =
        best.into_iter().flat_map(|best| &rows[place(best).saturating_sub(1)..rows.len().min(place(best) + 2)]);
    let sizes = rows.iter().map(|row| row.parameters).unique().sorted_by_key(|size| size.abs_diff(parameters));
    let of_each = sizes.filter_map(|size| {
        let own = rows.iter().filter(|row| row.parameters == size);
        greatest(own, |row| (row.merit(least_speed), row.bits_per_weight >= LEAST_BITS, -row.bits_per_weight))
    });
    let few = rows.iter().filter(|_| rows.len() <= NEAR_ROWS);
    let all = few.chain(beside.filter(|row| row.parameters == parameters)).chain(larger_from_disk(rows)).chain(of_each);
    all.map(place).unique().take(NEAR_ROWS).sorted().map(|at| &rows[at]).collect()
}

fn rows_table(rows: &[&Row], setup: &Setup) -> String {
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
            speed(row),
            if row.best { "best" } else { "" }.into(),
        ]);
        cells
    });
    table(&headings, cells)
}

fn method(rows: &[&Row], setup: &Setup) -> Vec<String> {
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
        match setup.host_bytes_per_s {
            Some(bytes) => {
                format!("Speed is the most that a memory of {}/s allows, at the start of a conversation.", size(bytes))
            }
            None => format!(
                "Speed is an estimate for the start of a conversation, from timing each type on this {} with {} threads.",
                processor_name(),
                settings.threads
            ),
        },
    ];
    lines.extend(gpu.map(|_| format!("The GPU is not timed, but taken to read {}/s.", size(setup.gpu_bytes_per_s))));
    if !rows.iter().all(|row| row.exists) {
        lines.push(
            "A type with no file at hand is sized as llama.cpp writes it; a publisher's may differ a little.".into(),
        );
    }
    if rows.iter().any(|row| row.streams) {
        lines.push("* It runs with --stream-experts, at the pace of the disk.".into());
    }
    let refusals =
        rows.iter().filter_map(|row| Some(format!("{} does not run: {}.", row.model, row.refusal.as_ref()?)));
    lines.extend(refusals.unique());
    lines
}

fn verdict(rows: &[Row], setup: &Setup) -> String {
    let command = |row: &Row| format!("    {}", row.command.as_deref().unwrap_or_default());
    let mut parts = match rows.iter().find(|row| row.best) {
        Some(row) => {
            let on_gpu = row.gpu_bytes.map_or(String::new(), |bytes| format!(" and {} on the GPU", size(bytes)));
            let (memory, speed) = (format!("{} of memory{on_gpu}", size(row.total_bytes)), speed(row));
            vec![
                format!("Run {} in {}: {memory}, and about {speed} tokens a second.", row.model, row.quant),
                command(row),
            ]
        }
        None => vec![
            "No row both runs and fits. Try a shorter -c, or --kv auto; `tare fit` gives advice for one model.".into(),
        ],
    };
    if let Some(row) = larger_from_disk(rows) {
        parts.extend([
            format!("{} runs too, with its experts on disk and at the disk's pace:", row.model),
            command(row),
        ]);
    }
    if let Some(obstacle) = setup.gpu_obstacle.as_ref().filter(|_| parts.len() > 1) {
        parts.push(format!("That is for a machine with a GPU. Here, {obstacle}."));
    }
    let busy = notes::of_busyness(setup.speeds.busy_share());
    parts.extend(busy.map(|busy| format!("{busy}\nThe answer may differ once it is quiet, or with --bandwidth.")));
    parts.join("\n\n")
}

fn speed(row: &Row) -> String {
    row.estimated_tokens_per_s.map_or("-".into(), |rate| format!("{rate:.*}", usize::from(rate < 10.0)))
}

fn rule(setup: &Setup, least_speed: f64) -> String {
    let room = match setup.system_bytes {
        0 => String::new(),
        bytes => format!(" leaves {} for the system,", size(bytes)),
    };
    format!(
        "Best means the model with the most parameters, in its smallest file of {ENOUGH_BITS} bits a weight or else its largest. Where\n\
         any row can, it has {LEAST_BITS} bits,{room} and makes {least_speed} tokens a second. `tare eval` measures quality."
    )
}
