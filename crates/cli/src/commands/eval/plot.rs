//! Quality against bits, as an SVG.

use anyhow::{Result, ensure};
use plotters::prelude::*;
use tare_plan::CacheType;

use super::Row;

/// A name, a colour from Okabe and Ito's palette, and which types belong.
type Family = (&'static str, RGBColor, fn(CacheType) -> bool);
const FAMILIES: [Family; 3] = [
    ("tiered", RGBColor(0, 114, 178), CacheType::is_tiered),
    ("rotated blocks", RGBColor(213, 94, 0), |kind| kind.is_quantized() && !kind.is_tiered()),
    ("floats", RGBColor(0, 158, 115), |kind| !kind.is_quantized()),
];

/// The baseline diverges by zero, which a log scale cannot show, so it is left out.
pub(super) fn draw(title: &str, rows: &[Row]) -> Result<String> {
    let mut rows: Vec<&Row> = rows.iter().filter(|row| row.kl_mean > 0.0).collect();
    ensure!(!rows.is_empty(), "no cache type differs from f16, so there is nothing to plot");
    rows.sort_by(|a, b| a.bits_per_value.total_cmp(&b.bits_per_value));
    let point = |row: &Row| (row.bits_per_value, row.kl_mean.log10());
    let powers = || rows.iter().map(|row| point(row).1);
    let low = powers().fold(f64::MAX, f64::min).floor();
    // The top point needs room for its label.
    let high = (powers().fold(f64::MIN, f64::max) + 0.3).ceil();
    let bits = rows[0].bits_per_value.floor() - 1.0..rows[rows.len() - 1].bits_per_value.ceil() + 1.0;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(90)
            .build_cartesian_2d(bits, low..high)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .y_labels((high - low) as usize + 1)
            .y_label_formatter(&|&power| format!("{:.*}", (-power).max(0.0).round() as usize, 10f64.powf(power)))
            .x_desc("bits a value, everything counted")
            .y_desc("mean KL divergence from f16")
            .draw()?;
        for (name, colour, belongs) in FAMILIES {
            let members = || rows.iter().filter(|row| belongs(row.types[0]));
            if members().count() == 0 {
                continue;
            }
            let line = members().filter(|row| row.types[0] == row.types[1] && row.types[0].is_quantized());
            chart.draw_series(LineSeries::new(line.map(|row| point(row)), colour.stroke_width(2)))?;
            let marks = members().map(|row| {
                EmptyElement::at(point(row))
                    + Circle::new((0, 0), 5, colour.filled())
                    + Text::new(row.kv.clone(), (8, -16), ("sans-serif", 16).into_font().color(&colour))
            });
            chart.draw_series(marks)?.label(name).legend(move |(x, y)| Circle::new((x + 9, y), 5, colour.filled()));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperRight)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
