//! `/markdown`, by which the page has a reply parsed. The answer is a flat list, and never markup: a string is text,
//! `[tag, detail]` opens an element, and null closes one.

use pulldown_cmark::{Alignment, Event, Options, Parser, Tag, TagEnd};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::fields::Fields;
use super::{App, Refusal, Result, json_text, whole};
use crate::buffers::Buffer;

pub const PATH: &str = "/markdown";
/// The parser's tree of so much text stays inside the plan's allowance for reading a body.
const TEXT_BYTES: usize = 64 << 10;

pub fn parse(app: &App, body: &mut [u8]) -> Result<Buffer> {
    let text: String = Fields::new(String::new(), json_text::parse(body)?.fields).need("text")?;
    if text.len() > TEXT_BYTES {
        return Err(Refusal::invalid("text", format!("is longer than the limit of {TEXT_BYTES} bytes")));
    }
    whole::leased(&app.pool, 0, &Pieces(&text))
}

struct Pieces<'a>(&'a str);

impl Serialize for Pieces<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
        let mut table = Table::default();
        serializer.collect_seq(Parser::new_ext(self.0, options).flat_map(|event| match event {
            Event::Start(tag) => vec![opening(tag, &mut table)],
            Event::End(end) => {
                table.is_in_head &= end != TagEnd::TableHead;
                vec![Value::Null]
            }
            Event::Text(text) | Event::InlineHtml(text) => vec![json!(*text)],
            Event::Html(line) => vec![json!(line.trim_end_matches('\n')), json!(["br"]), Value::Null],
            Event::Code(text) => vec![json!(["code"]), json!(*text), Value::Null],
            // A model that ends a line means it.
            Event::SoftBreak | Event::HardBreak => vec![json!(["br"]), Value::Null],
            Event::Rule => vec![json!(["hr"]), Value::Null],
            Event::TaskListMarker(is_done) => vec![json!(if is_done { "☑ " } else { "☐ " })],
            _ => Vec::new(),
        }))
    }
}

#[derive(Default)]
struct Table {
    alignments: Vec<Alignment>,
    /// So far, in all rows.
    cells: usize,
    is_in_head: bool,
}

fn opening(tag: Tag, table: &mut Table) -> Value {
    match tag {
        // The page has the first two levels for itself.
        Tag::Heading { level, .. } => json!([format!("h{}", (level as usize + 2).min(6))]),
        Tag::BlockQuote(_) => json!(["blockquote"]),
        Tag::CodeBlock(_) => json!(["pre"]),
        Tag::List(Some(first)) => json!(["ol", first.to_string()]),
        Tag::List(None) => json!(["ul"]),
        Tag::Item => json!(["li"]),
        Tag::Table(alignments) => {
            *table = Table { alignments, cells: 0, is_in_head: true };
            json!(["table"])
        }
        Tag::TableHead | Tag::TableRow => json!(["tr"]),
        Tag::TableCell => {
            let side = match table.alignments.get(table.cells % table.alignments.len().max(1)) {
                Some(Alignment::Center) => "center",
                Some(Alignment::Right) => "right",
                _ => "",
            };
            table.cells += 1;
            json!([if table.is_in_head { "th" } else { "td" }, side])
        }
        Tag::Emphasis => json!(["em"]),
        Tag::Strong => json!(["strong"]),
        Tag::Strikethrough => json!(["del"]),
        // An image is only a link to it, so that nothing is loaded.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => json!(["a", *dest_url]),
        _ => json!(["p"]),
    }
}
