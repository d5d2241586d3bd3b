//! Keeps a template's control tokens apart from someone's text that only spells them.
//!
//! Before a template is rendered, a mark is put before each control token in its source. The mark is random and new each
//! time, so no text can hold it, however the template cuts and joins that text. Only a marked spelling becomes a token.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tokenizers::AddedToken;

/// The parts of a token that a template may take from the conversation, as in `'<|' + message.role + '|>'`.
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];

/// Whether an added token gives a prompt its form. Qwen's `<think>` and `<tool_call>` do, though they are not special.
/// A word or a run of spaces that was added to the vocabulary is ordinary text.
pub(crate) fn is_control(token: &AddedToken) -> bool {
    let text = token.content.as_str();
    let is_tag = text.starts_with('<') && text.ends_with('>') && !text.contains(char::is_whitespace);
    is_tag || token.special && text.contains(|it: char| !it.is_alphanumeric() && !it.is_whitespace())
}

/// The control tokens that one template can write.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ControlTokens {
    /// Those that are written in one piece, the longest first.
    whole: Vec<String>,
    /// Those that the template puts together, each after its first piece.
    composed: Vec<(String, String)>,
}

impl ControlTokens {
    /// `others` are texts that are written into a prompt on the template's behalf.
    pub fn of(jinja: &str, others: &[&str], vocabulary: &[&str]) -> Self {
        let is_written = |token: &&&str| jinja.contains(**token) || others.contains(*token);
        let mut whole: Vec<String> = vocabulary.iter().filter(is_written).map(|&token| token.into()).collect();
        whole.sort_by(|one, other| other.len().cmp(&one.len()).then(one.cmp(other)));

        // Each string and each run of the template's own text is among these.
        let literals: HashSet<&str> = jinja.split(['\'', '"', '{', '}']).collect();
        let openings: HashSet<&str> =
            literals.iter().filter_map(|literal| Some(&literal[literal.rfind(['<', '['])?..])).collect();
        let mut composed = Vec::new();
        for opening in openings {
            for &token in vocabulary {
                if token.strip_prefix(opening).is_some_and(|rest| !rest.is_empty() && can_join(&literals, rest)) {
                    composed.push((opening.into(), token.into()));
                }
            }
        }
        Self { whole, composed }
    }
}

/// Whether `text` can be made of whole literals and roles, and then the start of a literal.
fn can_join(literals: &HashSet<&str>, text: &str) -> bool {
    let joins_at = |(cut, _): (usize, char)| {
        let (first, rest) = text.split_at(cut);
        (literals.contains(first) || ROLES.contains(&first)) && can_join(literals, rest)
    };
    literals.iter().any(|literal| literal.starts_with(text)) || text.char_indices().skip(1).any(joins_at)
}

/// 64 random bits, in characters of a private use plane.
pub(crate) fn random_mark() -> String {
    let bits = RandomState::new().hash_one(());
    let character = |shift: u32| char::from_u32(0xF_0000 + u32::from((bits >> shift) as u16));
    [0, 16, 32, 48].into_iter().filter_map(character).collect()
}

/// The marks of one rendering.
pub(crate) struct Marks<'a> {
    tokens: &'a ControlTokens,
    mark: String,
}

/// Follows the mark where only the first piece of a token is known to be the template's.
const COMPOSED: char = '\u{10fffd}';

impl<'a> Marks<'a> {
    pub fn new(tokens: &'a ControlTokens) -> Self {
        Self { tokens, mark: random_mark() }
    }

    /// `text` with a mark before each control token that it spells.
    pub fn mark(&self, text: &str) -> String {
        let mut marked = String::with_capacity(text.len());
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            let token = self.whole_at(rest);
            if token.is_some() {
                marked += &self.mark;
            } else if self.begins_composed(rest) {
                marked += &self.mark;
                marked.push(COMPOSED);
            }
            let (passed, after) = rest.split_at(token.map_or(next.len_utf8(), str::len));
            marked += passed;
            rest = after;
        }
        marked
    }

    fn whole_at(&self, text: &str) -> Option<&str> {
        self.tokens.whole.iter().map(String::as_str).find(|token| text.starts_with(token))
    }

    fn begins_composed(&self, source: &str) -> bool {
        let ends_literal = |after: &str| after.starts_with(['\'', '"', '{']);
        self.tokens.composed.iter().any(|(opening, _)| source.strip_prefix(opening).is_some_and(ends_literal))
    }

    /// The text without its marks, and where its control tokens are.
    pub fn unmark(&self, marked: &str) -> (String, Vec<Range<usize>>) {
        let mut parts = marked.split(&self.mark);
        let mut text = String::with_capacity(marked.len());
        text.extend(parts.next());
        let mut places = Vec::new();
        for part in parts {
            let (part, token) = match part.strip_prefix(COMPOSED) {
                Some(part) => {
                    let mut tokens = self.tokens.composed.iter().map(|(_, token)| token.as_str());
                    (part, tokens.find(|token| part.starts_with(token)))
                }
                None => (part, self.whole_at(part)),
            };
            places.extend(token.map(|token| text.len()..text.len() + token.len()));
            text += part;
        }
        (text, places)
    }
}
