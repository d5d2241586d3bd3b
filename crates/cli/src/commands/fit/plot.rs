//! Memory against context, as an SVG.

use anyhow::Result;
use plotters::prelude::*;
use tare_plan::Budget;

use super::{PARTS, context_of, is_shown, summed_parts};
use crate::saving::Saving;
use crate::table::{count, size};

const STEPS: usize = 128;
/// Indexes into `PARTS` from the bottom up: the cache goes on top, as the only part that grows.
const STACK: [usize; 6] = [0, 3, 2, 4, 5, 1];
/// From Okabe and Ito's palette, which readers with any colour vision can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(240, 228, 66),
];

pub(super) fn write(file: Saving, budget: &Budget, ladder: &[Budget]) -> Result<()> {
    file.finish(draw(budget, context_of(ladder.last().unwrap_or(budget)))?.as_bytes())
}

fn draw(budget: &Budget, longest: usize) -> Result<String> {
    let gigabytes = |bytes: u64| bytes as f64 / 1e9;
    let rungs = (0..=STEPS).map(|step| budget.at_context((longest * step / STEPS).max(1)));
    let rungs = rungs.collect::<Result<Vec<_>, _>>()?;
    let tallest = gigabytes(rungs[STEPS].total_bytes());
    // A limit far above the models would flatten them.
    let limit = Some(gigabytes(budget.memory_bytes)).filter(|&limit| limit < 3.0 * tallest);
    let names: Vec<&str> = budget.plans.iter().map(|plan| plan.spec().name.as_str()).collect();

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(names.join(" + "), ("sans-serif", 22))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(60)
            .build_cartesian_2d(0.0..longest as f64, 0.0..1.1 * tallest.max(limit.unwrap_or(0.0)))?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_label_formatter(&|&tokens| count(tokens as u64))
            .x_desc("context, tokens")
            .y_desc("memory, GB")
            .draw()?;
        // Tallest first, so that each area covers the lower part of the one before.
        for (height, &part) in STACK.iter().enumerate().rev().filter(|&(_, &part)| is_shown(&budget.plans, part)) {
            let top = |rung: &Budget| STACK[..=height].iter().map(|&part| gigabytes(summed_parts(rung)[part])).sum();
            let points = rungs.iter().map(|rung| (context_of(rung) as f64, top(rung)));
            chart
                .draw_series(AreaSeries::new(points, 0.0, COLOURS[part]))?
                .label(PARTS[part])
                .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 18, y + 5)], COLOURS[part].filled()));
        }
        if let Some(limit) = limit {
            chart
                .draw_series(LineSeries::new([(0.0, limit), (longest as f64, limit)], BLACK.stroke_width(2)))?
                .label(size(budget.memory_bytes))
                .legend(|(x, y)| PathElement::new([(x, y), (x + 18, y)], BLACK.stroke_width(2)));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
