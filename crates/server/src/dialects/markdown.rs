//! `/markdown`, by which the page has a reply parsed. The answer is a flat list, and never markup: a string is text,
//! `[tag, detail]` opens an element, and null closes one.
//!
//! Models write sums, paths and code in their prose, from which CommonMark would take characters: `2*3*4` would read
//! "234". So what is not plainly markup is shown as it was written.

use std::ops::Range;

use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::app::App;
use crate::buffers::Buffer;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;
use crate::request::json_text::Body;
use crate::response::non_streaming;

/// The parser's tree of so much text stays inside the plan's allowance for reading a body.
const TEXT_BYTES: usize = 64 << 10;
/// Elements nested deeper are shown as written. Each level reads its source again, here and in the page.
const DEEPEST: usize = 32;
/// What blocks and emphasis are spelled with.
const MARKS: &str = "#>-+*_~=|:`";
const EMPHASIS_MARKS: [char; 3] = ['*', '_', '~'];

pub fn parse(app: &App, body: Body) -> Result<Buffer> {
    let text: String = Fields::new(String::new(), body.fields).need("text")?;
    if text.len() > TEXT_BYTES {
        return Err(Refusal::invalid("text", format!("is longer than the limit of {TEXT_BYTES} bytes")));
    }
    non_streaming::leased(&app.buffers, 0, &Pieces(&text))
}

struct Pieces<'a>(&'a str);

impl Serialize for Pieces<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let source = self.0;
        let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
        // An empty text at the end brings out whatever the parser passed over after its last event.
        let end = (Event::Text("".into()), source.len()..source.len());
        let events = Parser::new_ext(source, options).into_offset_iter().chain([end]);
        let mut writer = Writer { source, ..Writer::default() };
        serializer.collect_seq(events.flat_map(|(event, range)| writer.pieces_of(event, range)))
    }
}

#[derive(Default)]
struct Writer<'a> {
    source: &'a str,
    /// The source before this offset has been shown, or was markup.
    done: usize,
    /// The elements that are open.
    depth: usize,
    /// Inside an element whose whole source has been shown, how many elements are open, with that one.
    verbatim_depth: usize,
    /// For each open list, the number that a browser would give its next item. A list of bullets has none.
    lists: Vec<Option<u64>>,
    table: Option<Table>,
    /// The pieces of the current event.
    pieces: Vec<Value>,
}

struct Table {
    alignments: Vec<Alignment>,
    column: usize,
    is_in_head: bool,
}

impl<'a> Writer<'a> {
    fn pieces_of(&mut self, event: Event, range: Range<usize>) -> Vec<Value> {
        match event {
            Event::Start(_) if self.verbatim_depth > 0 => self.verbatim_depth += 1,
            Event::End(_) if self.verbatim_depth > 0 => self.verbatim_depth -= 1,
            _ if self.verbatim_depth > 0 => {}
            Event::Start(tag) => self.start(tag, range),
            Event::End(tag) => self.end(tag, range),
            leaf => self.leaf(leaf, range),
        }
        std::mem::take(&mut self.pieces)
    }

    fn text(&mut self, text: &str) {
        if !text.is_empty() {
            self.pieces.push(json!(text));
        }
    }

    fn element(&mut self, tag: &str, text: &str) {
        self.pieces.push(json!([tag]));
        self.text(text);
        self.pieces.push(Value::Null);
    }

    /// Moves on to `offset`, and returns the source on the way there unless it is only marks. The parser has no events
    /// for a link's definition, or for the cells of a row beyond its table's columns.
    fn pass_to(&mut self, offset: usize) -> Option<&'a str> {
        let passed = self.source.get(self.done..offset)?;
        self.done = offset;
        (!is_only_marks(passed)).then_some(passed.trim())
    }

    fn show_up_to(&mut self, offset: usize) {
        if let Some(passed) = self.pass_to(offset) {
            self.text(passed);
        }
    }

    fn leaf(&mut self, event: Event, range: Range<usize>) {
        let written = &self.source[range.clone()];
        // The backslash of an escape is in no event. It stays, as in `\(x\)` and `C:\*.txt`, but for a table's `\|`.
        let is_escaped = range.start > self.done && self.source[..range.start].ends_with('\\');
        self.show_up_to(range.start - usize::from(is_escaped));
        if is_escaped && !(self.table.is_some() && written.starts_with('|')) {
            self.text("\\");
        }
        self.done = self.done.max(range.end);
        match event {
            // An entity, such as `&lt;`.
            Event::Text(_) if written.starts_with('&') => self.text(written),
            Event::Text(text) | Event::InlineHtml(text) => self.text(&text),
            Event::Html(line) => {
                self.text(line.trim_end_matches('\n'));
                self.element("br", "");
            }
            Event::Code(text) => self.element("code", &text),
            // A model that ends a line means it, and it means a backslash there too.
            Event::SoftBreak | Event::HardBreak => {
                self.text(written.trim());
                self.element("br", "");
            }
            Event::Rule => self.element("hr", ""),
            Event::TaskListMarker(is_done) => self.text(if is_done { "☑ " } else { "☐ " }),
            _ => self.text(written),
        }
    }

    fn start(&mut self, tag: Tag, range: Range<usize>) {
        // A cell that the parser adds to a short row has no source.
        if !range.is_empty() {
            self.show_up_to(range.start);
        }
        let written = &self.source[range.clone()];
        if self.depth == DEEPEST || is_text(&tag, written) {
            match tag {
                Tag::Heading { .. } | Tag::BlockQuote(_) | Tag::List(_) => self.element("p", written.trim()),
                _ => self.text(written),
            }
            self.done = range.end;
            self.verbatim_depth = 1;
            return;
        }
        self.depth += 1;
        if let Some(marks) = self.marks_that_are_text(tag.to_end(), range.clone()) {
            self.text(marks);
        } else {
            let opening = self.opening(tag, range);
            self.pieces.push(opening);
        }
    }

    fn opening(&mut self, tag: Tag, range: Range<usize>) -> Value {
        let written = &self.source[range.clone()];
        match tag {
            // The page has the first two levels for itself.
            Tag::Heading { level, .. } => json!([format!("h{}", (level as usize + 2).min(6))]),
            Tag::BlockQuote(_) => json!(["blockquote"]),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                self.done = range.start + written.find('\n').unwrap_or(written.len());
                // Anything after the fence but a language's name, such as a file's, goes above the code.
                if !info.chars().all(|character| character.is_ascii_alphanumeric() || "+#-".contains(character)) {
                    self.element("p", &info);
                }
                json!(["pre"])
            }
            Tag::CodeBlock(CodeBlockKind::Indented) => json!(["pre"]),
            Tag::List(first) => {
                self.lists.push(first);
                first.map_or(json!(["ul"]), |first| json!(["ol", first.to_string()]))
            }
            Tag::Item => self.item(range),
            Tag::Table(alignments) => {
                self.table = Some(Table { alignments, column: 0, is_in_head: true });
                json!(["table"])
            }
            Tag::TableHead | Tag::TableRow => json!(["tr"]),
            Tag::TableCell => self.table.as_mut().map_or(json!(["td"]), Table::cell),
            Tag::Emphasis => json!(["em"]),
            Tag::Strong => json!(["strong"]),
            Tag::Strikethrough => json!(["del"]),
            // An image is only a link to it, so that nothing is loaded.
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                self.done = range.start + written.find(['[', '<']).map_or(0, |bracket| bracket + 1);
                json!(["a", *dest_url])
            }
            _ => json!(["p"]),
        }
    }

    /// An item's detail is its marker, where a browser would draw another: a number out of sequence, `2)`, or `+`.
    fn item(&mut self, range: Range<usize>) -> Value {
        let written = self.source[range.clone()].trim_start();
        let marker = written.split_whitespace().next().unwrap_or_default();
        self.done = range.end - written.len() + marker.len();
        let is_usual = match self.lists.last_mut() {
            Some(Some(next)) => {
                let usual = format!("{next}.");
                *next += 1;
                marker == usual
            }
            _ => marker != "+",
        };
        if is_usual { json!(["li"]) } else { json!(["li", marker]) }
    }

    fn end(&mut self, tag: TagEnd, range: Range<usize>) {
        self.depth -= 1;
        match tag {
            // What is left is the address, which the element has.
            TagEnd::Link | TagEnd::Image => self.done = range.end,
            TagEnd::TableHead | TagEnd::TableRow => {
                if let Some(more_cells) = self.pass_to(range.end) {
                    self.element("td", more_cells.trim_matches('|').trim());
                }
                if let Some(table) = &mut self.table {
                    table.column = 0;
                    table.is_in_head = false;
                }
            }
            _ if range.is_empty() => {}
            _ => self.show_up_to(range.end),
        }
        match tag {
            TagEnd::List(_) => {
                self.lists.pop();
            }
            TagEnd::Table => self.table = None,
            _ => {}
        }
        match self.marks_that_are_text(tag, range) {
            Some(marks) => self.text(marks),
            None => self.pieces.push(Value::Null),
        }
    }

    /// The marks at either end of what the parser took for emphasis, if they are rather a part of the text.
    fn marks_that_are_text(&self, tag: TagEnd, range: Range<usize>) -> Option<&'a str> {
        let written = &self.source[range.clone()];
        // Emphasis within emphasis is judged by what stands around them both.
        let before = self.source[..range.start].trim_end_matches(EMPHASIS_MARKS).chars().next_back().unwrap_or(' ');
        let after = self.source[range.end..].trim_start_matches(EMPHASIS_MARKS).chars().next().unwrap_or(' ');
        let inner = written.trim_matches(EMPHASIS_MARKS);
        let follows_operand = before.is_ascii_alphanumeric() || ")]}/\\^".contains(before);
        let (length, is_text) = match tag {
            TagEnd::Emphasis => {
                // `2*3*4`, `长*宽*高`, `*a, b*c`
                let is_product = follows_operand || before.is_alphanumeric() || after.is_alphanumeric();
                // `*.c,*.h`, `COUNT(*), MAX(*)`, `'*' or '*'`
                let is_wildcard = inner.starts_with(['.', '/', ',', ')'])
                    || before.is_ascii_punctuation() && inner.starts_with(before);
                (1, is_product || is_wildcard || before == '.')
            }
            // Scripts without spaces have bold in the middle of a run of letters, so only ASCII counts here.
            TagEnd::Strong => {
                // `2**3 + 4**2`
                let is_power = follows_operand || after.is_ascii_digit();
                // `**/build/**`
                let is_wildcard = inner.starts_with('/') && inner.ends_with('/');
                // `__init__`
                let is_name = written.starts_with('_') && !inner.contains(' ');
                (2, is_power || is_wildcard || is_name)
            }
            // `~5 to 7~`
            TagEnd::Strikethrough => (1, !written.starts_with("~~")),
            _ => return None,
        };
        is_text.then(|| &written[..length])
    }
}

impl Table {
    fn cell(&mut self) -> Value {
        let side = match self.alignments.get(self.column) {
            Some(Alignment::Center) => "center",
            Some(Alignment::Right) => "right",
            _ => "",
        };
        self.column += 1;
        json!([if self.is_in_head { "th" } else { "td" }, side])
    }
}

fn is_only_marks(text: &str) -> bool {
    text.chars().all(|character| character.is_whitespace() || MARKS.contains(character))
}

/// Whether the whole source of an element is better shown as it was written.
fn is_text(tag: &Tag, written: &str) -> bool {
    match tag {
        // `handlers[i](event)` and `Vec<std::string>` are no links, and a link has no place for a title or a label.
        Tag::Link { link_type, dest_url, title, .. } => {
            let address = dest_url.to_ascii_lowercase();
            let is_on_the_web = ["http://", "https://", "mailto:"].iter().any(|scheme| address.starts_with(scheme));
            !(is_on_the_web && title.is_empty() && matches!(link_type, LinkType::Inline | LinkType::Autolink))
        }
        Tag::Image { link_type, title, .. } => !(title.is_empty() && *link_type == LinkType::Inline),
        // A lone `=` or `-` under a line is a part of a formula.
        Tag::Heading { .. } => {
            let underline = written.trim_end().rsplit_once('\n').map(|(_, last)| last.trim());
            is_only_marks(written) || underline.is_some_and(|underline| underline.len() < 3)
        }
        // `>= 5`, `>>> print(1)`
        Tag::BlockQuote(_) => {
            let first = written.trim_start().chars().nth(1);
            is_only_marks(written) || !first.is_some_and(char::is_whitespace)
        }
        Tag::List(_) => is_only_marks(written),
        _ => false,
    }
}
