//! Each phase's rate, as an SVG: lines against a setting that is a list, or else a bar for each row.

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::row::{Phase, Row, varied};
use super::text::{labelled, method};
use crate::output::plot::{Area, FONT, Sheet, colour, short_name};
use crate::output::table::count;

/// A setting that is a number: its place in [`Row::settings`], its name on an axis, and its value.
type Axis = (usize, &'static str, fn(&Row) -> usize);
const AXES: [Axis; 3] = [
    (1, "tokens already in the cache", |row| row.depth),
    (2, "threads", |row| row.threads),
    (3, "sequences in a step", |row| row.batch),
];

/// The rows that share a colour.
type Series<'a> = (RGBColor, Vec<&'a Row>);

pub(super) fn draw(rows: &[Row]) -> Result<String> {
    let mut shown = varied(rows);
    let axis = AXES.into_iter().find(|&(at, ..)| std::mem::take(&mut shown[at]));
    let label = |row: &Row, shown| labelled(short_name(&row.model, rows.iter().map(|row| &*row.model)), row, shown);
    let labels = Vec::from_iter(rows.iter().map(|row| label(row, shown)).unique());
    let legend = Vec::from_iter(labels.into_iter().enumerate().map(|(index, label)| (label, colour(index))));
    let members = |(name, colour): &(String, RGBColor)| {
        let rows = rows.iter().filter(|row| label(row, shown) == *name);
        (*colour, rows.sorted_by_key(|row| axis.map(|(.., value)| value(row))).collect())
    };
    let series: Vec<Series> = legend.iter().map(members).collect();
    let phases = Vec::from_iter([Phase::Prefill, Phase::Decode].into_iter().filter(|&it| rows[0].spread(it).is_some()));
    let title = format!("Speed of {}", phases.iter().map(|phase| phase.name()).join(" and "));
    Sheet { title, legend, notes: method(rows) }.draw(380, |area| {
        let panels = area.split_evenly((1, phases.len()));
        panels.iter().zip(&phases).try_for_each(|(area, &phase)| panel(area, phase, axis, &series))
    })
}

fn panel(area: &Area, phase: Phase, axis: Option<Axis>, series: &[Series]) -> Result<()> {
    let rows = || series.iter().flat_map(|(_, rows)| rows);
    let top = rows().filter_map(|row| row.spread(phase)).map(|spread| spread.fastest).fold(0.0, f64::max);
    let values = Vec::from_iter(rows().filter_map(|row| axis.map(|(.., value)| value(row))).sorted().dedup());
    let places = if axis.is_some() { values.len() } else { series.len() };
    let mut chart = ChartBuilder::on(area)
        .margin(15)
        .x_label_area_size(if axis.is_some() { 45 } else { 5 })
        .y_label_area_size(70)
        .build_cartesian_2d(-0.5..places as f64 - 0.5, 0.0..1.15 * top)?;
    let tick = |&place: &f64| {
        let value = values.get(place.round() as usize).filter(|_| (place - place.round()).abs() < 0.01);
        value.map_or(String::new(), |&value| count(value as u64))
    };
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_labels(values.len() + usize::from(axis.is_some()))
        .x_label_formatter(&tick)
        .x_desc(axis.map_or("", |(_, name, _)| name))
        .y_label_formatter(&|&rate| format!("{rate:.*}", if top < 10.0 { 1 } else { 0 }))
        .y_desc(format!("{}, tokens a second", phase.name()))
        .draw()?;
    for (index, (colour, rows)) in series.iter().enumerate() {
        let place = |row: &Row| axis.map_or(index, |(.., value)| values.partition_point(|&it| it < value(row))) as f64;
        let points = Vec::from_iter(rows.iter().filter_map(|row| Some((place(row), row.spread(phase)?))));
        let medians = || points.iter().map(|&(x, spread)| (x, spread.median));
        if axis.is_some() {
            chart.draw_series(LineSeries::new(medians(), colour.filled().stroke_width(2)).point_size(4))?;
        } else {
            chart.draw_series(
                medians().map(|(x, y)| Rectangle::new([(x - 0.35, 0.0), (x + 0.35, y)], colour.filled())),
            )?;
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Bottom));
            chart.draw_series(points.iter().map(|&(x, spread)| {
                let value = format!("{:.*}", usize::from(spread.median < 100.0), spread.median);
                EmptyElement::at((x, spread.fastest)) + Text::new(value, (0, -4), style.clone())
            }))?;
        }
        let ink = if axis.is_some() { *colour } else { BLACK };
        chart.draw_series(points.iter().flat_map(|&(x, spread)| {
            let across = |y: f64| PathElement::new([(x - 0.04, y), (x + 0.04, y)], ink);
            [
                across(spread.slowest),
                across(spread.fastest),
                PathElement::new([(x, spread.slowest), (x, spread.fastest)], ink),
            ]
        }))?;
    }
    Ok(())
}
