//! Memory against context, as an SVG.

use anyhow::Result;
use plotters::prelude::*;
use tare_engine::{Budget, CacheType, PartName};

use crate::output::plan::file_type;
use crate::output::plot::{Area, COLOURS, FONT, Sheet};
use crate::output::saving::Saving;
use crate::output::table::{count, size};

const STEPS: usize = 128;
/// The parts from the bottom up, each with its colour. The cache goes on top, as the only one that grows.
const STACK: [(PartName, RGBColor); 8] = [
    (PartName::Weights, COLOURS[0]),
    (PartName::Experts, COLOURS[6]),
    (PartName::Runtime, COLOURS[3]),
    (PartName::Scratch, COLOURS[2]),
    (PartName::Snapshots, COLOURS[4]),
    (PartName::Draft, COLOURS[5]),
    (PartName::Vision, COLOURS[7]),
    (PartName::Cache, COLOURS[1]),
];

pub(super) fn write(file: Saving, budget: &Budget, ladder: &[Budget]) -> Result<()> {
    let longest = ladder.last().unwrap_or(budget).context_tokens();
    let rungs = (0..=STEPS).map(|step| budget.at_context((longest * step / STEPS).max(1)));
    let rungs = rungs.collect::<Result<Vec<_>, _>>()?;
    // A limit far above the models would flatten them.
    let limit = Some(budget.limits.host_bytes).filter(|&limit| limit / 3 < rungs[STEPS].total_bytes());
    let parts = Vec::from_iter(STACK.into_iter().filter(|&(part, _)| !part.is_rare() || budget.part_bytes(part) > 0));
    let legend = parts.iter().map(|&(part, colour)| (part.to_string(), colour));
    let notes = budget.plans.iter().map(|plan| {
        let cache = CacheType::pair_name(plan.settings.cache_types());
        format!(
            "{}: weights in {}, cache in {cache}, slots: {}.",
            plan.spec().name,
            file_type(plan.spec()),
            plan.settings.slots
        )
    });
    let sheet = Sheet {
        title: Vec::from_iter(budget.plans.iter().map(|plan| plan.spec().name.as_str())).join(" + "),
        legend: legend.chain(limit.map(|limit| (format!("the limit, {}", size(limit)), BLACK))).collect(),
        notes: notes.chain([format!("Planned by tare {}.", env!("CARGO_PKG_VERSION"))]).collect(),
    };
    file.finish(sheet.draw(420, |area| chart(area, &rungs, &parts, limit))?.as_bytes())
}

fn chart(area: &Area, rungs: &[Budget], parts: &[(PartName, RGBColor)], limit: Option<u64>) -> Result<()> {
    let gigabytes = |bytes: u64| bytes as f64 / 1e9;
    let longest = rungs[STEPS].context_tokens() as f64;
    let tallest = gigabytes(rungs[STEPS].total_bytes().max(limit.unwrap_or(0)));
    let mut chart = ChartBuilder::on(area)
        .margin(15)
        .margin_right(35)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..longest, 0.0..1.1 * tallest)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_label_formatter(&|&tokens| count(tokens as u64))
        .x_desc("context, tokens")
        .y_desc("main memory, GB")
        .draw()?;
    // Tallest first, so that each area covers the lower part of the one before.
    for (height, &(_, colour)) in parts.iter().enumerate().rev() {
        let top = |rung: &Budget| parts[..=height].iter().map(|&(part, _)| gigabytes(rung.part_bytes(part))).sum();
        let points = rungs.iter().map(|rung| (rung.context_tokens() as f64, top(rung)));
        chart.draw_series(AreaSeries::new(points, 0.0, colour))?;
    }
    if let Some(limit) = limit.map(gigabytes) {
        chart.draw_series(LineSeries::new([(0.0, limit), (longest, limit)], BLACK.stroke_width(2)))?;
    }
    Ok(())
}
