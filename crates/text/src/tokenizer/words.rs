//! Cuts text into words by a pattern that tare knows, and merges each word only once in a text.
//!
//! It gives the ids of the library's own pipeline, which is several times slower since it keeps track of every byte's origin.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use tokenizers::Model;

/// The one part of the patterns that looks ahead. [`Words::first`] does its job.
const SPACES_BEFORE_SPACE: &str = r"\s+(?!\S)|";
/// With these, what a text remembers stays under a megabyte.
const MOST_KNOWN_WORDS: usize = 14_000;
const MOST_KNOWN_IDS: usize = 32 << 10;
const AUTOMATON_BYTES: usize = 512 << 10;

pub(crate) struct Words {
    pattern: Regex,
    /// The pattern's own would be taken and put back for every word.
    caches: Pool<Cache, NewCache>,
}

type NewCache = Box<dyn Fn() -> Cache + Send + Sync + UnwindSafe + RefUnwindSafe>;

/// The ids of words that a text has already had.
#[derive(Default)]
pub(crate) struct Known {
    /// A word's bytes, padded, and then their count.
    places: HashMap<[u8; 16], Range<u16>>,
    ids: Vec<u32>,
}

impl Words {
    pub fn new(pattern: &str) -> Self {
        let config = Regex::config().hybrid_cache_capacity(AUTOMATON_BYTES);
        let pattern = pattern.replace(SPACES_BEFORE_SPACE, "");
        let pattern = Regex::builder().configure(config).build(&pattern).expect("the pattern is valid");
        let same = pattern.clone();
        Self { pattern, caches: Pool::new(Box::new(move || same.create_cache())) }
    }

    /// The first word of a text that is not empty. The patterns match at any character.
    fn first<'a>(&self, cache: &mut Cache, text: &'a str) -> &'a str {
        let found = self.pattern.search_half_with(cache, &Input::new(text).anchored(Anchored::Yes));
        let word = &text[..found.map_or(text.len(), |end| end.offset())];
        let mut characters = word.chars();
        // A run of spaces leaves its last to the word that follows, unless that one ends a line.
        let ends_in_space =
            characters.next_back().is_some_and(|last| last.is_whitespace() && !matches!(last, '\r' | '\n'));
        let shortened = characters.as_str();
        if ends_in_space && !shortened.is_empty() && word.len() < text.len() { shortened } else { word }
    }

    /// Appends the ids of a text that has been normalised, and that has no added token in it.
    pub fn encode(
        &self,
        model: &impl Model,
        mut text: &str,
        known: &mut Known,
        ids: &mut Vec<u32>,
    ) -> tokenizers::Result<()> {
        let mut cache = self.caches.get();
        while !text.is_empty() {
            let word = self.first(&mut cache, text);
            text = &text[word.len()..];
            let key = Known::key(word);
            if let Some(place) = key.and_then(|key| known.places.get(&key)) {
                ids.extend(&known.ids[usize::from(place.start)..usize::from(place.end)]);
                continue;
            }
            let first = ids.len();
            ids.extend(model.tokenize(&String::from_iter(word.bytes().map(symbol_of)))?.iter().map(|token| token.id));
            if let Some(key) = key {
                known.add(key, &ids[first..]);
            }
        }
        Ok(())
    }
}

impl Known {
    /// A long word seldom comes again.
    fn key(word: &str) -> Option<[u8; 16]> {
        let mut key = [0; 16];
        let (count, bytes) = key.split_last_mut()?;
        bytes.get_mut(..word.len())?.copy_from_slice(word.as_bytes());
        *count = word.len() as u8;
        Some(key)
    }

    fn add(&mut self, key: [u8; 16], ids: &[u32]) {
        if self.places.len() == MOST_KNOWN_WORDS || self.ids.len() + ids.len() > MOST_KNOWN_IDS {
            self.places.clear();
            self.ids.clear();
        }
        self.places.insert(key, self.ids.len() as u16..(self.ids.len() + ids.len()) as u16);
        self.ids.extend(ids);
    }
}

/// GPT-2's alphabet: printable Latin-1 stands for itself, and the other 68 bytes count up from U+0100.
fn symbol_of(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => 0x100 + code,
        code @ 0x7F..=0xA0 => 0x121 + code - 0x7F,
        0xAD => 0x143,
        code => code,
    };
    char::from_u32(code).expect("it is under the surrogates")
}

/// Undoes [`symbol_of`].
pub(crate) fn byte_of(symbol: char) -> Option<u8> {
    let byte = match u32::from(symbol) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}
