//! Cuts a reply's content at the first stop string, holding back whatever could still become one.

#[derive(Default)]
pub(crate) struct Stops {
    strings: Vec<String>,
    held: String,
    /// For each byte held, whether the reader is to see it. A special token's text is searched but not shown.
    shown: Vec<bool>,
    /// The stop string is part of the content.
    pub keeps_match: bool,
    pub matched: bool,
}

impl Stops {
    pub fn new(strings: &[String]) -> Self {
        Self { strings: strings.iter().filter(|stop| !stop.is_empty()).cloned().collect(), ..Self::default() }
    }

    pub fn strings(&self) -> &[String] {
        &self.strings
    }

    /// Returns the text that is now certain. `ended` says that no more will come.
    pub fn push(&mut self, text: &str, is_shown: bool, ended: bool) -> String {
        self.held += text;
        self.shown.resize(self.held.len(), is_shown);
        // The stop string that is complete first wins, as it would if the bytes came one at a time.
        let found = self.strings.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at))).min();
        let certain = match found {
            Some((end, _)) if self.keeps_match => end,
            Some((_, start)) => start,
            None if ended => self.held.len(),
            None => self.strings.iter().map(|stop| undecided_from(&self.held, stop)).min().unwrap_or(self.held.len()),
        };
        self.matched = found.is_some();
        let visible = self.held[..certain].char_indices().filter(|&(at, _)| self.shown[at]);
        let released = visible.map(|(_, character)| character).collect();
        self.held.drain(..certain);
        self.shown.drain(..certain);
        released
    }
}

/// Where the longest tail of `text` that could grow into `marker` begins.
pub(crate) fn undecided_from(text: &str, marker: &str) -> usize {
    let tails = text.len().saturating_sub(marker.len())..text.len();
    tails.into_iter().find(|&at| text.get(at..).is_some_and(|tail| marker.starts_with(tail))).unwrap_or(text.len())
}
