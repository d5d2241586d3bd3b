//! `eval` for a reader.

use itertools::Itertools;
use tare_quant::tiers::WINDOW_TOKENS;

use super::recall::{Cell, Rate};
use super::row::{MOST_PASSAGES, Row, has_several_models};
use super::scoring::LONG_TOKENS;
use crate::output::table::{count, size, table};

/// Names the first model and the text.
pub(super) fn subject(rows: &[Row]) -> String {
    let run = &rows[0].run;
    format!("{} in {}, on {}", rows[0].model(rows), run.quant, run.text.text)
}

pub(super) fn report(rows: &[Row], subject: &str) -> String {
    let run = &rows[0].run;
    let mut lines = vec![rows_table(rows), String::new()];
    if rows.iter().any(|row| row.recall.pass_key_rate.is_some_and(|rate| rate.recalled < rate.asked)) {
        lines.extend([recall_table(rows), String::new()]);
    }
    lines.extend([format!("{subject}."), method(rows)]);
    lines.extend(doubts(rows));
    lines.extend(window_note(rows));
    lines.extend(run.kl_floor.map(|floor| {
        format!("This run rounds activations, so even an f32 cache has a mean KL of {floor:.6}; less is only noise.")
    }));
    let [planned, peak] = [run.planned_bytes, run.peak_rss_bytes].map(size);
    lines
        .push(format!("tare {}, {} {}; {planned} planned, {peak} measured peak.", run.version, run.device, run.kernel));
    lines.join("\n")
}

pub(super) fn method(rows: &[Row]) -> String {
    let Row { run, intervals, .. } = &rows[0];
    format!(
        "Scored {} tokens, the second half of {} × {}. KL is from {}, in nats. {}",
        count(run.scored_tokens as u64),
        run.passages,
        count(run.context as u64),
        if has_several_models(rows) {
            format!("{} with an f16 cache", rows[0].weights_label(rows))
        } else {
            "the f16 cache".into()
        },
        if intervals.kl_mean_interval.is_some() { "Intervals are of 95%." } else { "That is too few for intervals." }
    )
}

fn rows_table(rows: &[Row]) -> String {
    let several = has_several_models(rows);
    let mut headings = match several {
        true => vec!["model", "type", "cache", ">with weights\ncomputed"],
        false => vec!["cache", ">bits a value\ncomputed", ">bytes\ncomputed"],
    };
    headings.extend([
        ">perplexity\nmeasured",
        if several { ">over the base's\nmeasured" } else { ">over f16's\nmeasured" },
        ">mean KL\nmeasured",
        ">99% KL\nmeasured",
        ">same top-1\nmeasured",
        ">decode/s\nmeasured",
    ]);
    headings.extend(rows[0].recall.pass_key_rate.and(Some(">pass keys\nmeasured")));
    let cells = rows.iter().map(|row| {
        let intervals = &row.intervals;
        // An interval that was cut short at one end reaches further at the other.
        let reach = |mean: f64, interval: Option<[f64; 2]>, scale: f64, decimals: usize| {
            let reach = interval.map(|[low, high]| scale * (high - mean).max(mean - low)).filter(|_| row.kl_mean > 0.0);
            reach.map_or(String::new(), |reach| format!(" ±{reach:.decimals$}"))
        };
        let change = intervals.perplexity_change;
        let mut cells = match several {
            true => vec![row.model(rows).into(), row.run.quant.clone(), row.kv.clone(), size(row.total_bytes)],
            false => vec![row.kv.clone(), format!("{:.2}", row.bits_per_value), count(row.cache_bytes)],
        };
        cells.extend([
            format!("{:.3}", row.perplexity),
            format!("{:+.2}%{}", 100.0 * change, reach(change, intervals.perplexity_change_interval, 100.0, 2)),
            format!("{:.6}{}", row.kl_mean, reach(row.kl_mean, intervals.kl_mean_interval, 1.0, 6)),
            format!("{:.6}", row.kl_p99),
            format!(
                "{:.1}%{}",
                100.0 * row.top1_agreement,
                reach(row.top1_agreement, intervals.top1_agreement_interval, 100.0, 1)
            ),
            format!("{:.1}", row.decode_tokens_per_s),
        ]);
        cells.extend(row.recall.pass_key_rate.map(rate));
        cells
    });
    table(&headings, cells)
}

pub(super) fn rate(Rate { asked, recalled, interval: [low, high], .. }: Rate) -> String {
    format!("{recalled}/{asked} ({:.0}–{:.0}%)", 100.0 * low, 100.0 * high)
}

/// A line for each row and length, and a column for each depth.
fn recall_table(rows: &[Row]) -> String {
    let by_length = |row| Vec::from_iter(<[_]>::chunk_by(row, |one: &Cell, next: &Cell| one.length == next.length));
    let depths =
        by_length(&rows[0].recall.pass_key_rates)[0].iter().map(|cell| format!(">at {:.0}%", 100.0 * cell.depth));
    let depths = Vec::from_iter(depths);
    let headings =
        Vec::from_iter(["pass keys (measured)", ">tokens"].into_iter().chain(depths.iter().map(String::as_str)));
    let lines = rows.iter().flat_map(|row| {
        by_length(&row.recall.pass_key_rates).into_iter().map(|cells| {
            [row.label(rows), count(cells[0].length as u64)].into_iter().chain(cells.iter().map(|cell| rate(cell.rate)))
        })
    });
    table(&headings, lines)
}

/// Why a tiered type takes more bits here than its name says.
fn window_note(rows: &[Row]) -> Option<String> {
    let swollen = rows.iter().filter(|row| row.formats.iter().any(|kind| kind.is_tiered()));
    let swollen = swollen.filter(|row| row.bits_per_value > row.long_bits_per_value + 0.5).unique_by(|row| &row.kv);
    let at_length = swollen.map(|row| format!("{} takes {:.2}", row.kv, row.long_bits_per_value)).join(", ");
    (!at_length.is_empty()).then(|| {
        format!(
            "A tiered cache keeps {WINDOW_TOKENS} tokens in f16. In so short a context that adds to its bits, and lowers its KL.\n\
             At {} tokens {at_length} bits a value; give -c the length that you will use.",
            count(LONG_TOKENS)
        )
    })
}

/// What this much text does not settle.
fn doubts(rows: &[Row]) -> Vec<String> {
    let needed = |passages: usize| match passages {
        MOST_PASSAGES => format!("over {}", count(MOST_PASSAGES as u64)),
        _ => format!("about {}", count(passages as u64)),
    };
    let by_perplexity = rows
        .iter()
        .filter_map(|row| Some(format!("{} ({})", row.label(rows), needed(row.intervals.perplexity_passages_needed?))));
    let by_divergence = rows.iter().enumerate().flat_map(|(index, row)| {
        let later = row.too_close.iter().filter(move |close| close.row > index);
        later.map(|close| {
            format!("{} from {} ({})", row.label(rows), rows[close.row].label(rows), needed(close.passages_needed))
        })
    });
    let from_base = if has_several_models(rows) { "by perplexity, the base from" } else { "by perplexity, f16 from" };
    let lines = [(from_base, Vec::from_iter(by_perplexity)), ("by mean KL,", Vec::from_iter(by_divergence))];
    let lines = lines.into_iter().filter(|(_, cases)| !cases.is_empty());
    lines.map(|(measure, cases)| format!("It takes more --passages to tell, {measure} {}.", cases.join(", "))).collect()
}
