//! Follows the Markdown of a reply's text, as far as it shows that a call is only being quoted.

/// The HTML elements that quote code.
const ELEMENTS: [(&str, &str); 3] = [("<pre", "</pre>"), ("<code", "</code>"), ("<!--", "-->")];
const FENCE_MARKS: usize = 3;

#[derive(Default)]
pub(super) struct Prose {
    /// What the finished lines have left open.
    open: Open,
    line: String,
    has_text: bool,
}

#[derive(Clone, Default)]
struct Open {
    /// Each run of backticks or tildes that opened a block of code. Models nest them.
    fences: Vec<String>,
    /// The backticks that opened code within a paragraph.
    span: Option<String>,
    /// The closing tag of one of [`ELEMENTS`].
    element: Option<&'static str>,
}

/// Where a call's opening tag stands.
#[derive(Default)]
pub(super) struct Setting {
    /// In a block quote, a list or an indented block.
    pub is_set_off: bool,
    /// What would close the code that it is in.
    pub closer: Option<String>,
    /// After a colon, a quotation mark or the like, on the same line.
    pub is_introduced: bool,
}

/// What may stand before a line's own text.
fn is_margin(character: char) -> bool {
    character.is_whitespace() || character.is_ascii_digit() || ">-*+.)".contains(character)
}

fn leading_run(text: &str, mark: char) -> &str {
    &text[..text.len() - text.trim_start_matches(mark).len()]
}

impl Prose {
    pub fn read(&mut self, text: &str) {
        for part in text.split_inclusive('\n') {
            self.line += part;
            if part.ends_with('\n') {
                if self.line.trim().is_empty() {
                    self.open.span = None;
                }
                self.end_line();
            }
        }
    }

    /// What follows a call counts as the start of a line.
    pub fn end_line(&mut self) {
        self.has_text |= !self.line.trim().is_empty();
        self.open.read_line(&self.line);
        self.line.clear();
    }

    /// Whether the text so far is inside code.
    pub fn is_in_code(&self) -> bool {
        self.setting().closer.is_some()
    }

    /// The setting of a tag that comes next.
    pub fn setting(&self) -> Setting {
        let mut open = self.open.clone();
        open.read_line(&self.line);
        let before = self.line.trim();
        let is_indented = self.has_text && (self.line.starts_with("    ") || self.line.starts_with('\t'));
        let has_marker = before.chars().all(is_margin) && !before.ends_with(|it: char| it.is_ascii_digit());
        Setting {
            is_set_off: if before.is_empty() { is_indented } else { has_marker || before.starts_with('>') },
            closer: open.fences.pop().or(open.span).or(open.element.map(String::from)),
            is_introduced: before.ends_with([':', '"', '\'', '(', '`', '“', '‘', '「', '：']),
        }
    }
}

impl Open {
    fn read_line(&mut self, line: &str) {
        let text = line.trim_start_matches(is_margin);
        let run = leading_run(text, if text.starts_with('~') { '~' } else { '`' });
        let label = text[run.len()..].trim();
        match self.fences.last() {
            Some(fence) if run.starts_with(fence.as_str()) && label.is_empty() => _ = self.fences.pop(),
            Some(fence) if !run.starts_with(fence.as_str()) => {}
            _ if run.len() >= FENCE_MARKS && !label.contains('`') => {
                self.span = None;
                self.fences.push(run.into());
            }
            Some(_) => {}
            None => self.read_spans(line),
        }
    }

    fn read_spans(&mut self, line: &str) {
        let mut rest = line;
        while let Some(next) = rest.chars().next() {
            let run = leading_run(rest, '`');
            if self.span.as_deref() == Some(run) {
                self.span = None;
            } else if self.span.is_none() && !run.is_empty() {
                self.span = Some(run.into());
            } else if self.element.is_some_and(|closer| rest.starts_with(closer)) {
                self.element = None;
            } else if self.span.is_none() && self.element.is_none() {
                self.element = ELEMENTS.iter().find(|(opener, _)| rest.starts_with(opener)).map(|&(_, closer)| closer);
            }
            rest = &rest[run.len().max(next.len_utf8())..];
        }
        // A fence that was opened at the end of a sentence.
        self.fences.extend(self.span.take_if(|span| span.len() >= FENCE_MARKS));
    }
}
