//! What every plot has: a title, notes that say what was run, and a legend that covers nothing.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::output::printable;

/// Okabe and Ito's palette, which readers with any colour vision can tell apart.
pub const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(240, 228, 66),
    RGBColor(90, 90, 90),
];
pub const FONT: (&str, u32) = ("sans-serif", 16);
const WIDTH: i32 = 800;
const MARGIN: i32 = 20;
const LINE: i32 = 20;
/// More than a character of [`FONT`] takes, on average.
const CHARACTER: i32 = 7;
const SWATCH: i32 = 24;

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub struct Sheet {
    pub title: String,
    pub legend: Vec<(String, RGBColor)>,
    pub notes: Vec<String>,
}

impl Sheet {
    /// The SVG, with what `chart` draws in an area of so many pixels' height.
    pub fn draw(&self, height: i32, chart: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
        let columns = (WIDTH - 2 * MARGIN) / CHARACTER;
        let title = wrapped(&self.title, columns * 2 / 3);
        let notes = Vec::from_iter(self.notes.iter().flat_map(|note| wrapped(note, columns)));
        let legend_top = MARGIN + (LINE + 6) * title.len() as i32 + height;
        let places = self.legend_places(legend_top);
        let notes_top = places.last().map_or(legend_top, |&(_, y)| y + LINE + 8);
        let size = (WIDTH as u32, (notes_top + LINE * notes.len() as i32 + MARGIN / 2) as u32);

        let mut svg = String::new();
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        for (y, line) in (MARGIN..).step_by(LINE as usize + 6).zip(title) {
            page.draw(&Text::new(line, (MARGIN, y), ("sans-serif", 22)))?;
        }
        chart(&page.clone().shrink((0, legend_top - height), (WIDTH, height)))?;
        for (&(x, y), (name, colour)) in places.iter().zip(&self.legend) {
            page.draw(&Rectangle::new([(x, y), (x + SWATCH - 6, y + 11)], colour.filled()))?;
            page.draw(&Text::new(printable(name), (x + SWATCH, y), FONT))?;
        }
        for (y, line) in (notes_top..).step_by(LINE as usize).zip(notes) {
            page.draw(&Text::new(line, (MARGIN, y), FONT.into_font().color(&COLOURS[7])))?;
        }
        page.present()?;
        drop(page);
        Ok(svg)
    }

    /// The entries flow as words do.
    fn legend_places(&self, top: i32) -> Vec<(i32, i32)> {
        let mut x = MARGIN;
        let mut y = top;
        let place = |(name, _): &(String, RGBColor)| {
            let width = SWATCH + CHARACTER * name.chars().count() as i32 + MARGIN;
            if x > MARGIN && x + width > WIDTH {
                (x, y) = (MARGIN, y + LINE);
            }
            x += width;
            (x - width, y)
        };
        self.legend.iter().map(place).collect()
    }
}

/// The palette, and then ever darker rounds of it.
pub fn colour(index: usize) -> RGBColor {
    let RGBColor(red, green, blue) = COLOURS[index % COLOURS.len()];
    let darker = |channel: u8| (f64::from(channel) * 0.6f64.powi((index / COLOURS.len()) as i32)) as u8;
    RGBColor(darker(red), darker(green), darker(blue))
}

/// The last part of a model's path or name, unless another of `all` has the same.
pub fn short_name<'a>(model: &'a str, mut all: impl Iterator<Item = &'a str>) -> &'a str {
    let shortened = |model: &'a str| {
        let mut parts = model.rsplit(std::path::is_separator).filter(|part| !["", "config.json"].contains(part));
        parts.next().unwrap_or(model).trim_end_matches(".gguf").trim_end_matches(".json")
    };
    if all.any(|other| other != model && shortened(other) == shortened(model)) { model } else { shortened(model) }
}

fn wrapped(text: &str, columns: i32) -> Vec<String> {
    textwrap::wrap(&printable(text), columns as usize).into_iter().map(String::from).collect()
}
