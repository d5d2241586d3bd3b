//! Quality against bits, as an SVG.

use anyhow::{Result, ensure};
use plotters::prelude::*;
use tare_plan::CacheType;

use super::row::Row;
use super::text::method;
use crate::output::plot::{Area, COLOURS, FONT, Sheet};

/// A name, a colour, and which types belong.
type Family = (&'static str, RGBColor, fn(CacheType) -> bool);
const FAMILIES: [Family; 4] = [
    ("tiered", COLOURS[0], |format| format.is_tiered() && !format.is_shaped()),
    ("shaped", COLOURS[3], CacheType::is_shaped),
    ("rotated blocks", COLOURS[5], |format| format.is_quantized() && !format.is_tiered()),
    ("floats", COLOURS[2], |format| !format.is_quantized()),
];

/// The baseline diverges by zero, which a log scale cannot show, so it is left out.
pub(super) fn draw(subject: &str, all: &[Row]) -> Result<String> {
    let mut rows: Vec<&Row> = all.iter().filter(|row| row.kl_mean > 0.0).collect();
    ensure!(!rows.is_empty(), "no cache type differs from f16, so there is nothing to plot");
    rows.sort_by(|a, b| a.bits_per_value.total_cmp(&b.bits_per_value));
    let families = FAMILIES.into_iter().filter(|(.., belongs)| rows.iter().any(|row| belongs(row.formats[0])));
    let families = Vec::from_iter(families);
    let run = &all[0].run;
    let mut notes = vec![method(all), format!("tare {}, {} {}.", run.version, run.device, run.kernel)];
    notes.extend(run.kl_floor.map(|floor| format!("Rounded activations alone give a mean KL of {floor:.6}.")));
    let legend = families.iter().map(|&(name, colour, _)| (name.into(), colour)).collect();
    Sheet { title: subject.into(), legend, notes }.draw(420, |area| chart(area, &rows, &families))
}

fn chart(area: &Area, rows: &[&Row], families: &[Family]) -> Result<()> {
    let point = |row: &Row| (row.bits_per_value, row.kl_mean.log10());
    let powers = || rows.iter().map(|row| point(row).1);
    let low = powers().fold(f64::MAX, f64::min).floor();
    // The top point needs room for its label.
    let high = (powers().fold(f64::MIN, f64::max) + 0.3).ceil();
    let bits = rows[0].bits_per_value.floor() - 1.0..rows[rows.len() - 1].bits_per_value.ceil() + 1.0;
    let mut chart = ChartBuilder::on(area)
        .margin(15)
        .x_label_area_size(45)
        .y_label_area_size(90)
        .build_cartesian_2d(bits, low..high)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .y_labels((high - low) as usize + 1)
        .y_label_formatter(&|&power| format!("{:.*}", (-power).max(0.0).round() as usize, 10f64.powf(power)))
        .x_desc("bits a value, everything counted")
        .y_desc("mean KL divergence from f16, nats")
        .draw()?;
    for &(_, colour, belongs) in families {
        let members = || rows.iter().filter(|row| belongs(row.formats[0]));
        let line = members().filter(|row| row.formats[0] == row.formats[1] && row.formats[0].is_quantized());
        chart.draw_series(LineSeries::new(line.map(|row| point(row)), colour.stroke_width(2)))?;
        chart.draw_series(members().filter_map(|row| {
            let ends = row.intervals.kl_mean_interval?.map(|end| (row.bits_per_value, end.log10().clamp(low, high)));
            Some(PathElement::new(ends, colour))
        }))?;
        chart.draw_series(members().map(|row| {
            // A shaped type stands just under its plain one.
            let label = if row.formats[0].is_shaped() { (-24, 6) } else { (8, -16) };
            EmptyElement::at(point(row))
                + Circle::new((0, 0), 4, colour.filled())
                + Text::new(row.kv.clone(), label, FONT.into_font().color(&colour))
        }))?;
    }
    Ok(())
}
