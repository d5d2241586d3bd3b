//! Tables, and the figures in them.

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{DecimalBytes, HumanCount};

use crate::output::printable;

/// A table without borders. A heading that starts with `>` aligns its column to the right.
pub fn table<Row: IntoIterator<Item = String>>(headings: &[&str], rows: impl IntoIterator<Item = Row>) -> String {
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

/// `1,376,256`
pub fn count(value: u64) -> String {
    HumanCount(value).to_string()
}

/// `1.38 MB`
pub fn size(bytes: u64) -> String {
    DecimalBytes(bytes).to_string()
}
