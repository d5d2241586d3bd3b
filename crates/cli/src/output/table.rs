//! Tables, and the figures in them.

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{DecimalBytes, HumanCount};

use crate::output::{is_markdown, printable};

/// A table without borders. A heading that starts with `>` aligns its column to the right.
pub fn table<Row: IntoIterator<Item = String>>(headings: &[&str], rows: impl IntoIterator<Item = Row>) -> String {
    if is_markdown() {
        return markdown(headings, rows);
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    for row in rows {
        table.add_row(row.into_iter().map(|cell| printable(&cell)));
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// With a blank line at each end, since a line of text after a table would become a row.
fn markdown<Row: IntoIterator<Item = String>>(headings: &[&str], rows: impl IntoIterator<Item = Row>) -> String {
    fn line(cells: impl Iterator<Item = String>) -> String {
        format!("| {} |\n", Vec::from_iter(cells).join(" | "))
    }
    let mut text = "\n".to_owned();
    text += &line(headings.iter().map(|heading| escaped(&heading.trim_start_matches('>').replace('\n', ", "))));
    text += &line(headings.iter().map(|heading| if heading.starts_with('>') { "---:" } else { "---" }.into()));
    text.extend(rows.into_iter().map(|row| line(row.into_iter().map(|cell| escaped(&cell)))));
    text
}

/// A cell that Markdown shows as it stands. An underscore within a word starts nothing.
fn escaped(cell: &str) -> String {
    let characters = Vec::from_iter(printable(cell.trim()).replace('\n', " ").chars());
    let is_in_word = |at: usize| at > 0 && characters[at - 1].is_alphanumeric();
    let mut text = String::new();
    for (at, &character) in characters.iter().enumerate() {
        text.extend(("\\|*`<[&~$".contains(character) || character == '_' && !is_in_word(at)).then_some('\\'));
        text.push(character);
    }
    text
}

/// `1,376,256`
pub fn count(value: u64) -> String {
    HumanCount(value).to_string()
}

/// `1.38 MB`
pub fn size(bytes: u64) -> String {
    DecimalBytes(bytes).to_string()
}

pub fn yes_or_no(holds: bool) -> String {
    if holds { "yes" } else { "no" }.into()
}
