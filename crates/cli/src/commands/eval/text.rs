//! `eval` for a reader.

use itertools::Itertools;

use super::row::{MOST_PASSAGES, Row};
use crate::output::table::{count, size, table};

/// `subject` names the model and the text.
pub(super) fn report(rows: &[Row], subject: &str) -> String {
    let Row { pass_keys, run, .. } = &rows[0];
    let mut lines = vec![rows_table(rows), String::new(), format!("{subject}."), method(rows)];
    lines.extend(doubts(rows));
    if !pass_keys.is_empty() {
        lines.push(format!("The pass keys are at tokens {}.", pass_keys.iter().map(|key| key.position).join(", ")));
    }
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
        "Scored {} tokens, the second half of {} × {}. KL is from the f16 cache, in nats. {}",
        count(run.scored_tokens as u64),
        run.passages,
        count(run.context as u64),
        if intervals.kl_mean_interval.is_some() { "Intervals are of 95%." } else { "That is too few for intervals." }
    )
}

fn rows_table(rows: &[Row]) -> String {
    let mut headings = vec![
        "cache",
        ">bits a value\ncomputed",
        ">bytes\ncomputed",
        ">perplexity\nmeasured",
        ">over f16's\nmeasured",
        ">mean KL\nmeasured",
        ">99% KL\nmeasured",
        ">same top-1\nmeasured",
        ">decode/s\nmeasured",
    ];
    headings.extend((!rows[0].pass_keys.is_empty()).then_some("pass keys\nmeasured"));
    let cells = rows.iter().map(|row| {
        let intervals = &row.intervals;
        // An interval that was cut short at one end reaches further at the other.
        let reach = |mean: f64, interval: Option<[f64; 2]>, scale: f64, decimals: usize| {
            let reach = interval.map(|[low, high]| scale * (high - mean).max(mean - low)).filter(|_| row.kl_mean > 0.0);
            reach.map_or(String::new(), |reach| format!(" ±{reach:.decimals$}"))
        };
        let change = intervals.perplexity_change;
        let mut cells = vec![
            row.kv.clone(),
            format!("{:.2}", row.bits_per_value),
            count(row.cache_bytes),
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
        ];
        let marks = row.pass_keys.iter().map(|key| if key.recalled { "yes" } else { "no " }).join(" ");
        cells.extend((!marks.is_empty()).then_some(marks));
        cells
    });
    table(&headings, cells)
}

/// What this much text does not settle.
fn doubts(rows: &[Row]) -> Vec<String> {
    let needed = |passages: usize| match passages {
        MOST_PASSAGES => format!("over {}", count(MOST_PASSAGES as u64)),
        _ => format!("about {}", count(passages as u64)),
    };
    let by_perplexity = rows
        .iter()
        .filter_map(|row| Some(format!("{} ({})", row.kv, needed(row.intervals.perplexity_passages_needed?))));
    let by_divergence = rows.iter().enumerate().flat_map(|(index, row)| {
        let later = row.too_close.iter().filter(move |close| rows[index..].iter().any(|other| other.kv == close.kv));
        later.map(|close| format!("{} from {} ({})", row.kv, close.kv, needed(close.passages_needed)))
    });
    let lines =
        [("by perplexity, f16 from", Vec::from_iter(by_perplexity)), ("by mean KL,", Vec::from_iter(by_divergence))];
    let lines = lines.into_iter().filter(|(_, cases)| !cases.is_empty());
    lines.map(|(measure, cases)| format!("It takes more --passages to tell, {measure} {}.", cases.join(", "))).collect()
}
