//! Memory against context, as an SVG.

use anyhow::Result;
use plotters::prelude::*;
use tare_plan::Budget;

use super::{PARTS, is_shown, summed_parts};
use crate::cache_choice;
use crate::model::file_type;
use crate::plot::{Area, COLOURS, FONT, Sheet};
use crate::saving::Saving;
use crate::table::{count, size};

const STEPS: usize = 128;
/// Indexes into `PARTS` from the bottom up: the cache goes on top, as the only part that grows.
const STACK: [usize; 7] = [0, 6, 3, 2, 4, 5, 1];

pub(super) fn write(file: Saving, budget: &Budget, ladder: &[Budget]) -> Result<()> {
    let longest = ladder.last().unwrap_or(budget).context_tokens();
    let rungs = (0..=STEPS).map(|step| budget.at_context((longest * step / STEPS).max(1)));
    let rungs = rungs.collect::<Result<Vec<_>, _>>()?;
    // A limit far above the models would flatten them.
    let limit = Some(budget.memory_bytes).filter(|&limit| limit / 3 < rungs[STEPS].total_bytes());
    let parts = Vec::from_iter(STACK.into_iter().filter(|&part| is_shown(&budget.plans, part)));
    let legend = parts.iter().map(|&part| (PARTS[part].into(), COLOURS[part]));
    let notes = budget.plans.iter().map(|plan| {
        let cache = cache_choice::name(plan.cache_formats());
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

fn chart(area: &Area, rungs: &[Budget], parts: &[usize], limit: Option<u64>) -> Result<()> {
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
    for (height, &part) in parts.iter().enumerate().rev() {
        let top = |rung: &Budget| parts[..=height].iter().map(|&part| gigabytes(summed_parts(rung)[part])).sum();
        let points = rungs.iter().map(|rung| (rung.context_tokens() as f64, top(rung)));
        chart.draw_series(AreaSeries::new(points, 0.0, COLOURS[part]))?;
    }
    if let Some(limit) = limit.map(gigabytes) {
        chart.draw_series(LineSeries::new([(0.0, limit), (longest, limit)], BLACK.stroke_width(2)))?;
    }
    Ok(())
}
