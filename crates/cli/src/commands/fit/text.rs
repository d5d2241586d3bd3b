//! `fit` for a reader.

use tare_engine::{Budget, PartName, Plan};

use super::findings::{Details, Findings};
use crate::output::table::{count, size, table, yes_or_no};
use crate::output::{self, advice, notes, plan};

const BAR_CELLS: usize = 60;
/// The parts of the bar, from the left.
const FILLS: [(PartName, char); 8] = [
    (PartName::Weights, '█'),
    (PartName::Cache, '▓'),
    (PartName::Scratch, '▒'),
    (PartName::Runtime, '░'),
    (PartName::Snapshots, '▚'),
    (PartName::Draft, '▞'),
    (PartName::Experts, '▄'),
    (PartName::Vision, '▀'),
];

pub(super) fn models(plans: &[Plan]) -> Vec<String> {
    let mut sections = Vec::new();
    for plan in plans.iter().filter(|plan| !plan.runs()) {
        if let Some(cause) = advice::obstacle(plan.spec()) {
            sections.push(format!("{}: tare cannot run it, and only counts it: {cause}.", plan.spec().name));
        }
    }
    for plan in plans {
        sections.extend(plan::tables(plan));
        sections.extend(cache_parts(plan));
    }
    sections
}

pub(super) fn report(findings: &Findings, details: &Details) -> String {
    let budget = &findings.budget;
    let mut sections = models(&budget.plans);
    if findings.gpu_origin.is_none() && !output::is_markdown() {
        sections.push(bar(budget));
    }
    sections.extend([verdict(findings, &details.least), ladder(findings, &details.ladder)]);
    sections.extend(details.measurement.as_ref().map(ToString::to_string));
    sections.extend(details.jobs.iter().map(ToString::to_string));
    sections.join("\n\n")
}

/// What a quantised cache's bytes hold.
fn cache_parts(plan: &Plan) -> Option<String> {
    let tokens = plan.settings.context_tokens as u64;
    let bytes = plan.cache.parts(tokens).ok().filter(|bytes| bytes.total() > bytes.payload)?;
    let parts = [bytes.payload, bytes.scales, bytes.windows, bytes.statistics].into_iter();
    let parts = parts.zip(["payload", "scales", "f16 windows", "statistics"]).filter(|(bytes, _)| *bytes > 0);
    let parts: Vec<_> = parts.map(|(bytes, name)| format!("{} {name}", count(bytes))).collect();
    let bits = plan.cache.bits_per_value(tokens).ok()?;
    Some(format!("One cache: {} = {} bytes, {bits:.2} bits a value.", parts.join(" + "), count(bytes.total())))
}

/// The parts end to end, with `|` where memory ends.
fn bar(budget: &Budget) -> String {
    let memory_bytes = budget.limits.host_bytes;
    let scale = budget.total_bytes().max(memory_bytes) as f64;
    let cell_of = |bytes: u64| (bytes as f64 / scale * BAR_CELLS as f64).round() as usize;
    let mut cells = Vec::new();
    let mut legend = String::new();
    let mut end = 0u64;
    for (part, fill) in FILLS {
        let bytes = budget.part_bytes(part);
        end = end.saturating_add(bytes);
        cells.resize(cell_of(end), fill);
        if bytes > 0 || !part.is_rare() {
            legend += &format!("{fill} {part}  ");
        }
    }
    cells.resize(BAR_CELLS, '·');
    cells.insert(cell_of(memory_bytes), '|');
    format!("{}\n{legend}· free  | {}", String::from_iter(cells), size(memory_bytes))
}

pub(super) fn verdict_by_device(findings: &Findings) -> String {
    let line = |device: &str, total: u64, memory: u64, origin: &str| {
        let margin = if total <= memory { "to spare" } else { "over" };
        format!(
            "\n  {device}: {} of {} {origin}, {} {margin}.",
            size(total),
            size(memory),
            size(total.abs_diff(memory))
        )
    };
    let budget = &findings.budget;
    let mut verdict = if budget.fits() { "Fits:" } else { "Does not fit:" }.to_owned();
    verdict += &line("host", budget.total_bytes(), budget.limits.host_bytes, &findings.memory_origin);
    if let Some(origin) = &findings.gpu_origin {
        verdict += &line("GPU", budget.gpu_bytes(), budget.limits.gpu_bytes, origin);
    }
    verdict
}

fn verdict(findings: &Findings, least: &Budget) -> String {
    let budget = &findings.budget;
    let total = budget.total_bytes();
    let memory = budget.limits.host_bytes;
    let against = format!("{} of {} {}", size(total), size(memory), findings.memory_origin);
    let mut lines = vec![match (&findings.gpu_origin, budget.fits()) {
        (Some(_), _) => verdict_by_device(findings),
        (None, true) => format!("Fits: {against}, with {} to spare.", size(memory - total)),
        (None, false) => format!("Does not fit: {against}, {} over.", size(total - memory)),
    }];
    if budget.fits() && budget.streams() {
        let least = size(least.total_bytes());
        lines.push(format!(
            "The smallest bound that works is {least}. The figures below are for the smallest cache of experts."
        ));
    }
    let budget = least;
    let largest = budget.max_context();
    if largest > 0 {
        let limit = if Some(largest) == budget.window_tokens() { ", the model's whole window" } else { "" };
        lines.push(format!("Largest context: {} tokens{limit}.", count(largest as u64)));
    }
    lines.extend(past_windows(&budget.plans));
    if budget.fits() {
        let spare =
            budget.plans.iter().enumerate().filter(|(_, plan)| plan.sequence_bytes() > 0).map(|(index, plan)| {
                let whose = if budget.plans.len() > 1 { format!(" of {}", plan.spec().name) } else { String::new() };
                let each = plan.sequence_bytes() + plan.sequence_snapshot_bytes();
                format!("{}{whose} at {} each", count(budget.spare_slots_of(index) as u64), size(each))
            });
        let spare = spare.collect::<Vec<_>>().join(", or ");
        if !spare.is_empty() {
            lines.push(format!("Spare conversation slots: {spare}."));
        }
    } else {
        lines.push(advice::describe(&findings.remedies));
    }
    lines.join("\n")
}

/// A line for each model whose context is longer than it was made for.
pub(super) fn past_windows(plans: &[Plan]) -> impl Iterator<Item = String> {
    let generating = (1..).zip(plans).filter(|(_, plan)| plan.sequence_bytes() > 0);
    generating.filter_map(|(number, plan)| {
        let context = plan.settings.context_tokens;
        let window = count(plan.spec().window_tokens().filter(|&window| window < context)? as u64);
        let number = (plans.len() > 1).then_some(number);
        let whose = number.map_or("the model", |_| &plan.spec().name);
        let offer = notes::yarn_offer(plan.spec(), context, number);
        Some(format!("The context asked for is past {whose}'s window of {window} tokens{offer}."))
    })
}

fn ladder(findings: &Findings, ladder: &[Budget]) -> String {
    if findings.gpu_origin.is_some() {
        let rows = ladder.iter().map(|rung| {
            [
                count(rung.context_tokens() as u64),
                size(rung.total_bytes()),
                size(rung.gpu_bytes()),
                yes_or_no(rung.fits()),
            ]
        });
        return table(&[">context", ">host", ">GPU", "fits"], rows);
    }
    let rows = ladder.iter().map(|rung| {
        [
            count(rung.context_tokens() as u64),
            size(rung.part_bytes(PartName::Cache)),
            size(rung.total_bytes()),
            yes_or_no(rung.fits()),
        ]
    });
    table(&[">context", ">cache", ">total", "fits"], rows)
}
