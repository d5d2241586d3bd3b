//! What every form of a call comes out as.

pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    /// A call of this function begins.
    Call(String),
    /// More of the latest call's arguments, as JSON text.
    Arguments(String),
}

/// The pieces that have been found and not yet taken, and a count of all the calls.
#[derive(Default)]
pub(super) struct Pieces {
    found: Vec<Piece>,
    pub calls: usize,
    /// The calls whose arguments are sound JSON.
    pub whole_calls: usize,
    /// Only white space has come since a call. That is the template's, and is not passed on.
    pub follows_call: bool,
}

impl Pieces {
    pub fn text(&mut self, text: &str) {
        match self.found.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Text(last)) => *last += text,
            _ => self.found.push(Piece::Text(text.into())),
        }
    }

    /// Adds text that stands between calls.
    pub fn prose(&mut self, text: &str) {
        let shown = if self.follows_call { text.trim_start() } else { text };
        self.follows_call &= shown.is_empty();
        self.text(shown);
    }

    pub fn begin_call(&mut self, name: &str) {
        self.calls += 1;
        self.found.push(Piece::Call(name.into()));
    }

    pub fn arguments(&mut self, json: &str) {
        match self.found.last_mut() {
            _ if json.is_empty() => {}
            Some(Piece::Arguments(last)) => *last += json,
            _ => self.found.push(Piece::Arguments(json.into())),
        }
    }

    pub fn finish_call(&mut self) {
        self.whole_calls += 1;
    }

    /// Leaves the calls.
    pub fn take_text(&mut self) -> String {
        let texts = self.found.extract_if(.., |piece| matches!(piece, Piece::Text(_)));
        texts.map(|(Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text))| text).collect()
    }

    pub fn take(&mut self) -> Vec<Piece> {
        std::mem::take(&mut self.found)
    }
}
