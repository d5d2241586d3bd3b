//! Divergence against size, and pass keys by depth and length, as SVGs.

use anyhow::{Result, ensure};
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tare_plan::CacheType;

use super::row::{Row, has_several_models};
use super::text::{method, rate};
use crate::output::plot::{Area, COLOURS, FONT, Sheet, colour};
use crate::output::printable;
use crate::output::table::count;

/// A name, a colour, and which types belong.
type Family = (&'static str, RGBColor, fn(CacheType) -> bool);
const FAMILIES: [Family; 4] = [
    ("tiered", COLOURS[0], |format| format.is_tiered() && !format.is_shaped()),
    ("shaped", COLOURS[3], CacheType::is_shaped),
    ("rotated blocks", COLOURS[5], |format| format.is_quantized() && !format.is_tiered()),
    ("floats", COLOURS[2], |format| !format.is_quantized()),
];

/// The rows that share a colour.
struct Series<'a> {
    name: String,
    colour: RGBColor,
    rows: Vec<&'a Row>,
}

/// What lies along the bottom.
struct Axis {
    name: &'static str,
    value: Box<dyn Fn(&Row) -> f64>,
    /// Whether a row is on its series' line.
    is_joined: fn(&Row) -> bool,
}

fn version_note(rows: &[Row]) -> String {
    let run = &rows[0].run;
    format!("tare {}, {} {}.", run.version, run.device, run.kernel)
}

/// The baseline diverges by zero, which a log scale cannot show, so it is left out.
pub(super) fn divergence(subject: &str, all: &[Row]) -> Result<String> {
    let rows = || all.iter().filter(|row| row.kl_mean > 0.0);
    ensure!(rows().next().is_some(), "no row differs from the baseline, so there is nothing to plot");
    let (axis, mut series): (_, Vec<_>) = if has_several_models(all) {
        let is_large = all.iter().any(|row| row.total_bytes > 2_000_000_000);
        let (name, unit) = if is_large { ("weights and cache, GB", 1e9) } else { ("weights and cache, MB", 1e6) };
        let of_one = |(index, own): (usize, &[Row])| Series {
            name: own[0].weights_label(all),
            colour: colour(index),
            rows: rows().filter(|row| row.has_weights_of(&own[0])).collect(),
        };
        let axis = Axis { name, value: Box::new(move |row| row.total_bytes as f64 / unit), is_joined: |_| true };
        (axis, all.chunk_by(Row::has_weights_of).enumerate().map(of_one).collect())
    } else {
        let of_one = |(name, colour, belongs): Family| Series {
            name: name.into(),
            colour,
            rows: rows().filter(|row| belongs(row.formats[0])).collect(),
        };
        let is_joined = |row: &Row| row.formats[0] == row.formats[1] && row.formats[0].is_quantized();
        let axis =
            Axis { name: "bits a value, everything counted", value: Box::new(|row| row.bits_per_value), is_joined };
        (axis, FAMILIES.map(of_one).into())
    };
    series.retain(|series| !series.rows.is_empty());
    series.iter_mut().for_each(|series| series.rows.sort_by(|a, b| (axis.value)(a).total_cmp(&(axis.value)(b))));
    let mut notes = vec![method(all), version_note(all)];
    notes.extend(all[0].run.kl_floor.map(|floor| format!("Rounded activations alone give a mean KL of {floor:.6}.")));
    let legend = series.iter().map(|series| (series.name.clone(), series.colour)).collect();
    Sheet { title: subject.into(), legend, notes }.draw(420, |area| chart(area, &series, &axis))
}

fn chart(area: &Area, series: &[Series], axis: &Axis) -> Result<()> {
    let point = |row: &Row| ((axis.value)(row), row.kl_mean.log10());
    let points = || series.iter().flat_map(|series| &series.rows).map(|row| point(row));
    let span = |values: Vec<f64>| {
        (values.iter().copied().fold(f64::MAX, f64::min), values.into_iter().fold(f64::MIN, f64::max))
    };
    let ((left, right), (low, high)) =
        (span(points().map(|it| it.0).collect()), span(points().map(|it| it.1).collect()));
    // The outer points need room for their labels.
    let (low, high) = (low.floor(), (high + 0.3).ceil());
    let margin = 0.1 * (right - left).max(0.5 * right);
    let mut chart = ChartBuilder::on(area)
        .margin(15)
        .x_label_area_size(45)
        .y_label_area_size(90)
        .build_cartesian_2d((left - margin).max(0.0)..right + margin, low..high)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .y_labels((high - low) as usize + 1)
        .y_label_formatter(&|&power| format!("{:.*}", (-power).max(0.0).round() as usize, 10f64.powf(power)))
        .x_label_formatter(&|&value| ((100.0 * value).round() / 100.0).to_string())
        .x_desc(axis.name)
        .y_desc("mean KL divergence, nats")
        .draw()?;
    for Series { colour, rows, .. } in series {
        let line = rows.iter().filter(|row| (axis.is_joined)(row));
        chart.draw_series(LineSeries::new(line.map(|row| point(row)), colour.stroke_width(2)))?;
        chart.draw_series(rows.iter().filter_map(|row| {
            let ends = row.intervals.kl_mean_interval?.map(|end| (point(row).0, end.log10().clamp(low, high)));
            Some(PathElement::new(ends, colour))
        }))?;
        chart.draw_series(rows.iter().map(|row| {
            // A shaped type stands just under its plain one.
            let label = if row.formats[0].is_shaped() { (-24, 6) } else { (8, -16) };
            EmptyElement::at(point(row))
                + Circle::new((0, 0), 4, colour.filled())
                + Text::new(row.kv.clone(), label, FONT.into_font().color(colour))
        }))?;
    }
    Ok(())
}

/// A grid for each row: a line for each length, and a column for each depth.
pub(super) fn recall(subject: &str, rows: &[Row]) -> Result<String> {
    const LINE: i32 = 28;
    const LEFT: i32 = 160;
    const WIDTH: i32 = 620;
    let cells = &rows[0].recall.pass_key_rates;
    let lengths = cells.iter().map(|cell| cell.length).dedup().count();
    let depths = cells.len() / lengths;
    let (cell_width, height) = (WIDTH / depths as i32, LINE * (lengths as i32 + 1) + 12);
    let notes = vec![
        "Pass keys recalled, by the prompt's length and the key's depth in it, with 95% intervals.".into(),
        version_note(rows),
    ];
    let legend = vec![("all recalled".into(), shade(1.0)), ("none".into(), shade(0.0))];
    Sheet { title: subject.into(), legend, notes }.draw(height * rows.len() as i32, |area| {
        let font = ("sans-serif", if depths > 5 { 11 } else { 16 });
        let centred = TextStyle::from(font).pos(Pos::new(HPos::Center, VPos::Center));
        for (top, row) in (0..).step_by(height as usize).zip(rows) {
            area.draw(&Text::new(printable(&row.label(rows)), (20, top + 8), FONT))?;
            for (index, cell) in row.recall.pass_key_rates.iter().enumerate() {
                let (x, y) = (LEFT + cell_width * (index % depths) as i32, top + LINE * (1 + index / depths) as i32);
                let middle = (x + cell_width / 2, y + LINE / 2);
                if index < depths {
                    area.draw(&Text::new(
                        format!("at {:.0}%", 100.0 * cell.depth),
                        (middle.0, middle.1 - LINE),
                        &centred,
                    ))?;
                }
                if index % depths == 0 {
                    area.draw(&Text::new(format!("{} tokens", count(cell.length as u64)), (40, y + 8), FONT))?;
                }
                area.draw(&Rectangle::new(
                    [(x + 1, y + 1), (x + cell_width - 1, y + LINE - 1)],
                    shade(cell.rate.rate).filled(),
                ))?;
                area.draw(&Text::new(rate(cell.rate), middle, &centred))?;
            }
        }
        Ok(())
    })
}

/// From orange for none to blue for all.
fn shade(rate: f64) -> RGBColor {
    let (none, all) = (COLOURS[1], COLOURS[4]);
    let between = |none: u8, all: u8| (f64::from(none) + rate * (f64::from(all) - f64::from(none))) as u8;
    RGBColor(between(none.0, all.0), between(none.1, all.1), between(none.2, all.2))
}
