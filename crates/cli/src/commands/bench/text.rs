//! `bench` for a reader.

use super::row::{Phase, Row, varied};
use crate::output::notes;
use crate::output::streaming::Cost;
use crate::output::table::{count, size, table};

pub(super) fn report(rows: &[Row]) -> String {
    let mut sections = vec![rates(rows), method(rows).join("\n")];
    sections.extend(rows.iter().filter_map(|row| {
        let (planned, used) = row.gpu_planned_bytes.zip(row.gpu_used_bytes)?;
        Some(format!("{} on the GPU: {} planned, {} measured", label(row, varied(rows)), size(planned), size(used)))
    }));
    sections.extend(rows.iter().filter(|row| row.expert_cache_bytes > 0).map(|row| {
        let prefill = row.prefill_streaming.and_then(Cost::words).map(|words| format!("\n  prefill: {words}"));
        let decode = row.decode_tokens_per_s.and(row.streaming.words()).map(|words| format!("\n  decode: {words}"));
        let phases: String = prefill.into_iter().chain(decode).collect();
        format!(
            "{}, with {} of experts cached (measured):{phases}",
            label(row, varied(rows)),
            size(row.expert_cache_bytes)
        )
    }));
    sections.extend(rows.iter().filter(|row| !row.profile.is_empty()).map(|row| profile(row, varied(rows))));
    sections.extend(rows.iter().filter(|row| !row.threading.is_empty()).map(|row| threading(row, varied(rows))));
    sections.join("\n\n")
}

/// The model with some of its settings.
pub(super) fn label(row: &Row, shown: [bool; 4]) -> String {
    labelled(&row.model, row, shown)
}

pub(super) fn labelled(model: &str, row: &Row, shown: [bool; 4]) -> String {
    let settings = row.settings().into_iter().zip(shown).filter(|&(_, is_shown)| is_shown);
    settings.fold(format!("{model}, {}", row.quant), |label, ((name, value), _)| format!("{label}, {name} {value}"))
}

/// What every row shares.
pub(super) fn method(rows: &[Row]) -> Vec<String> {
    let Row { prompt_tokens, decode_tokens, samples, device, kernel, processor, version, .. } = &rows[0];
    let shared = rows[0].settings().into_iter().zip(varied(rows)).filter(|&(_, is_varied)| !is_varied);
    let shared: String = shared.map(|((name, value), _)| format!(", {name} {value}")).collect();
    let weights = if rows[0].random_weights { "Random weights" } else { "The files' own weights" };
    let turns = if rows.len() > 1 { " by turns" } else { "" };
    let mut lines = vec![
        format!(
            "{prompt_tokens} prompt tokens and {decode_tokens} steps{shared}; median and range of {}{turns}.",
            samples.len()
        ),
        format!("{weights}; tare {version}, {device} {kernel}, on {processor}."),
    ];
    lines.extend(notes::of_busyness(rows[0].busy_share));
    lines
}

fn rates(rows: &[Row]) -> String {
    let shown = varied(rows);
    let settings =
        |row: &Row| row.settings().into_iter().zip(shown).filter(|&(_, is_shown)| is_shown).map(|(it, _)| it);
    let names = Vec::from_iter(settings(&rows[0]).map(|(name, _)| format!(">{name}")));
    let figures = [
        ">parameters\ncomputed",
        ">active\ncomputed",
        ">read/token\ncomputed",
        ">prefill/s\nmeasured",
        ">decode/s\nmeasured",
        ">of bandwidth\nmeasured",
        ">first token\nmeasured",
        ">planned\ncomputed",
        ">peak\nmeasured",
    ];
    let headings = Vec::from_iter(["model", "type"].into_iter().chain(names.iter().map(String::as_str)).chain(figures));
    let cells = rows.iter().map(|row| {
        let figures = [
            count(row.total_parameters),
            count(row.active_parameters),
            size(row.read_bytes_per_token),
            rate(row, Phase::Prefill),
            rate(row, Phase::Decode),
            row.decode_bandwidth_share.zip(row.bandwidth_bytes_per_s).map_or("-".into(), |(share, bandwidth)| {
                format!("{:.0}% of {:.1} GB/s", 100.0 * share, bandwidth / 1e9)
            }),
            format!("{:.2} s", row.first_token_s),
            size(row.planned_bytes),
            size(row.peak_rss_bytes),
        ];
        [row.model.clone(), row.quant.clone()].into_iter().chain(settings(row).map(|(_, value)| value)).chain(figures)
    });
    table(&headings, cells)
}

fn rate(row: &Row, phase: Phase) -> String {
    match row.spread(phase) {
        None => "-".into(),
        Some(spread) if row.samples.len() == 1 => format!("{:.1}", spread.median),
        Some(spread) => format!("{:.1} ({:.1}–{:.1})", spread.median, spread.slowest, spread.fastest),
    }
}

fn profile(row: &Row, shown: [bool; 4]) -> String {
    let cells = row.profile.iter().map(|spent| {
        let whole: f64 =
            row.profile.iter().filter(|other| other.phase == spent.phase).map(|other| other.seconds_per_token).sum();
        let time = format!("{:.3} ms", 1e3 * spent.seconds_per_token);
        [spent.phase.clone(), spent.operation.clone(), time, format!("{:.1}%", 100.0 * spent.seconds_per_token / whole)]
    });
    table(&[&label(row, shown), "operation", ">a token\nmeasured", ">share"], cells)
}

fn threading(row: &Row, shown: [bool; 4]) -> String {
    let cells = row.threading.iter().map(|it| {
        [
            it.phase.clone(),
            format!("{:.1}%", 100.0 * it.serial_share),
            format!("{:.1}%", 100.0 * it.barrier_share),
            format!("{:.1}", it.barriers_per_token),
            format!("{:.1}", it.short_barriers_per_token),
        ]
    });
    let headings =
        [">serial\nmeasured", ">lost at barriers\nmeasured", ">barriers\na token", ">with fewer parts\nthan threads"];
    table(&[&[&*label(row, shown)], &headings[..]].concat(), cells)
}
