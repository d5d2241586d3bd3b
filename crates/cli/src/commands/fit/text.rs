//! `fit` for a reader.

use tare_plan::{Basis, Budget, Plan};

use super::{Findings, PARTS, gpu, is_shown, parts, summed_parts};
use crate::table::{count, size, table, yes_or_no};
use crate::{admission, output, streaming, window};

const BAR_CELLS: usize = 60;
const FILLS: [char; 7] = ['█', '▓', '▒', '░', '▚', '▞', '▄'];

pub(super) fn models(plans: &[Plan]) -> Vec<String> {
    // Scratch is computed just for a model that runs, so its tensors need no second check.
    let obstacles = plans.iter().filter(|plan| plan.scratch_basis != Basis::Computed).filter_map(|plan| {
        let cause = admission::obstacle(plan.spec())?;
        Some(format!("{}: tare cannot run it, and only counts it: {cause}.", plan.spec().name))
    });
    let tables = plans.iter().flat_map(|plan| [Some(model(plan)), gpu::text(plan), cache_parts(plan)]).flatten();
    obstacles.chain(tables).collect()
}

pub(super) fn report(findings: &Findings) -> String {
    let budget = &findings.budget;
    let mut sections = models(&budget.plans);
    sections.extend((findings.gpu_origin.is_none() && !output::is_markdown()).then(|| bar(budget)));
    sections.extend([verdict(findings), ladder(findings)]);
    sections.extend(findings.measurement.as_ref().map(ToString::to_string));
    sections.extend(findings.jobs.iter().map(ToString::to_string));
    sections.join("\n\n")
}

fn model(plan: &Plan) -> String {
    let settings = &plan.settings;
    let [keys, values] = plan.cache_formats();
    let kinds = if keys == values { keys.to_string() } else { format!("{keys} keys, {values} values") };
    let state = match plan.state_bytes() {
        0 => String::new(),
        bytes => format!(", each with {} of recurrent state", size(bytes)),
    };
    let context = count(settings.context_tokens as u64);
    let remarks = [
        String::new(),
        match (plan.sequence_bytes(), plan.pool()) {
            (0, _) => "an embedding model keeps none".into(),
            (_, None) => format!("{} × {context} tokens, {kinds}{state}", settings.slots),
            (_, Some(pool)) => {
                format!(
                    "{} tokens of {kinds} for {} slots of up to {context}{state}",
                    count(pool.tokens() as u64),
                    settings.slots
                )
            }
        },
        match plan.scratch_basis {
            Basis::Computed => format!("steps of {} tokens", plan.scratch.rows),
            _ => "`tare run` does not take this model".into(),
        },
        "program, tokenizer, threads".into(),
        format!("{} × {} saved states", settings.slots, plan.extras().snapshots),
        format!("up to {} guesses by {}", plan.draft().tokens, plan.draft().guessers().join(" and ")),
        streaming::contents(plan),
    ];
    let rows = PARTS.into_iter().zip(parts(plan)).zip(remarks).map(|((name, (bytes, basis)), remark)| {
        [format!("  {name}"), count(bytes), size(bytes), basis.to_string(), remark]
    });
    let rows = rows.enumerate().filter(|&(part, _)| is_shown(std::slice::from_ref(plan), part)).map(|(_, row)| row);
    let total = ["  total".into(), count(plan.total_bytes()), size(plan.total_bytes()), String::new(), String::new()];
    let place = if plan.gpu.is_some() { " on the host" } else { "" };
    format!("{}{place}\n{}", plan.spec().name, table(&["", ">bytes", ">", "", ""], rows.chain([total])))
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
    let scale = budget.total_bytes().max(budget.memory_bytes) as f64;
    let cell_of = |bytes: u64| (bytes as f64 / scale * BAR_CELLS as f64).round() as usize;
    let (mut cells, mut end) = (Vec::new(), 0u64);
    for (bytes, fill) in summed_parts(budget).into_iter().zip(FILLS) {
        end = end.saturating_add(bytes);
        cells.resize(cell_of(end), fill);
    }
    cells.resize(BAR_CELLS, '·');
    cells.insert(cell_of(budget.memory_bytes), '|');
    let shown = (0..PARTS.len()).filter(|&part| is_shown(&budget.plans, part));
    let legend: String = shown.map(|part| format!("{} {}  ", FILLS[part], PARTS[part])).collect();
    format!("{}\n{legend}· free  | {}", String::from_iter(cells), size(budget.memory_bytes))
}

fn verdict(findings: &Findings) -> String {
    let budget = &findings.budget;
    let (total, memory) = (budget.total_bytes(), budget.memory_bytes);
    let against = format!("{} of {} {}", size(total), size(memory), findings.memory_origin);
    let mut lines = vec![match (&findings.gpu_origin, budget.fits()) {
        (Some(origin), _) => gpu::verdict(budget, findings.memory_origin, origin),
        (None, true) => format!("Fits: {against}, with {} to spare.", size(memory - total)),
        (None, false) => format!("Does not fit: {against}, {} over.", size(total - memory)),
    }];
    if budget.fits() && budget.plans.iter().any(|plan| plan.stream().is_some()) {
        let least = size(findings.least.total_bytes());
        lines.push(format!(
            "The smallest bound that works is {least}. The figures below are for the smallest cache of experts."
        ));
    }
    let budget = &findings.least;
    let (largest, window) = (budget.max_context(), budget.window_tokens());
    if largest > 0 {
        let limit = if Some(largest) == window { ", the model's whole window" } else { "" };
        lines.push(format!("Largest context: {} tokens{limit}.", count(largest as u64)));
    }
    lines.extend(past_windows(&budget.plans));
    if budget.fits() {
        let spare = budget.plans.iter().filter(|plan| plan.sequence_bytes() > 0).map(|plan| {
            let whose = if budget.plans.len() > 1 { format!(" of {}", plan.spec().name) } else { String::new() };
            let each = plan.sequence_bytes() + plan.sequence_snapshot_bytes();
            format!("{}{whose} at {} each", count(budget.spare_slots_of(plan) as u64), size(each))
        });
        let spare = spare.collect::<Vec<_>>().join(", or ");
        lines.extend((!spare.is_empty()).then(|| format!("Spare conversation slots: {spare}.")));
    } else {
        lines.push(admission::describe(&findings.remedies));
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
        let offer = window::offer(plan.spec(), context, number);
        Some(format!("The context asked for is past {whose}'s window of {window} tokens{offer}."))
    })
}

fn ladder(findings: &Findings) -> String {
    if findings.gpu_origin.is_some() {
        let rows = findings.ladder.iter().map(|rung| {
            [
                count(rung.context_tokens() as u64),
                size(rung.total_bytes()),
                size(rung.gpu_bytes()),
                yes_or_no(rung.fits()),
            ]
        });
        return table(&[">context", ">host", ">GPU", "fits"], rows);
    }
    let rows = findings.ladder.iter().map(|rung| {
        [
            count(rung.context_tokens() as u64),
            size(summed_parts(rung)[1]),
            size(rung.total_bytes()),
            yes_or_no(rung.fits()),
        ]
    });
    table(&[">context", ">cache", ">total", "fits"], rows)
}
