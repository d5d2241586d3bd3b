//! Turns text into ids: with control tokens read wherever they are spelled, or only where a template wrote them.

use std::ops::Range;

use tokenizers::{AddedToken, AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizer};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use crate::error::{Error, Result};
use crate::template::control::is_control;
use crate::tokenizer::words::{Known, Words};

/// The most text that is encoded at once, where it is encoded in pieces.
pub const LONGEST_RUN_BYTES: usize = 32 << 10;

/// Where words are of the usual length, a piece is no longer than this.
const USUAL_PIECE_BYTES: usize = 2 << 10;

/// What is left of a text that does not fit is still counted if it is no longer than this, so that the writer of a
/// prompt that nearly fits learns how much to cut.
const COUNTED_EXCESS_BYTES: usize = 128 << 10;

/// Which spellings of control tokens, such as `<|im_start|>`, become those tokens. Any other is ordinary text.
#[derive(Clone, Copy, Debug)]
pub enum Controls<'a> {
    /// Whoever wrote the text also wrote its format.
    Everywhere,
    Nowhere,
    /// These bytes of the text, in order.
    At(&'a [Range<usize>]),
}

/// A text with more tokens than were allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overflow {
    /// Counted before tokenizing stopped.
    pub tokens: usize,
    pub uncounted_bytes: usize,
}

pub(crate) struct Encoder {
    pub pipeline: tokenizers::Tokenizer,
    /// With this, the pipeline has no pre-tokenizer, and no normalizer but NFC.
    words: Option<Words>,
    /// The added tokens that are not control tokens.
    added_words: AddedVocabulary,
    /// The most text that is encoded at once, where it is encoded in pieces.
    pub run_bytes: usize,
}

impl Encoder {
    pub fn new(pipeline: tokenizers::Tokenizer, words: Option<Words>) -> Result<Self> {
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder().values();
        let mut added_words = AddedVocabulary::new();
        added_words
            .add_tokens(added.filter(|it| !is_control(it)).cloned(), pipeline.get_model(), pipeline.get_normalizer())
            .map_err(|cause| Error::Vocabulary(cause.to_string()))?;
        Ok(Self { pipeline, words, added_words, run_bytes: LONGEST_RUN_BYTES })
    }

    pub fn added(&self, token: u32) -> Option<&AddedToken> {
        self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token)
    }

    pub fn control_tokens(&self) -> Vec<&str> {
        let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder().values();
        added.filter(|token| is_control(token)).map(|token| token.content.as_str()).collect()
    }

    /// All of `text` at once, which takes some hundred times its size.
    pub fn encode_whole(&self, text: &str, controls: Controls) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.append(text, controls, &mut Known::default(), &mut ids)?;
        Ok(ids)
    }

    fn append(&self, text: &str, controls: Controls, known: &mut Known, ids: &mut Vec<u32>) -> Result<()> {
        let added = match controls {
            Controls::Everywhere => self.pipeline.get_added_vocabulary(),
            Controls::Nowhere | Controls::At(_) => &self.added_words,
        };
        let outcome = match &self.words {
            Some(words) => self.append_by_words(words, text, added, known, ids),
            None => self.append_by_pipeline(text, added, ids),
        };
        outcome.map_err(|cause| Error::Encode(cause.to_string()))
    }

    fn append_by_words(
        &self,
        words: &Words,
        text: &str,
        added: &AddedVocabulary,
        known: &mut Known,
        ids: &mut Vec<u32>,
    ) -> tokenizers::Result<()> {
        let model = self.pipeline.get_model();
        let is_composed = text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes;
        let normalizer = if is_composed { None } else { self.pipeline.get_normalizer() };
        if normalizer.is_none() && added.is_empty() {
            return words.encode(model, text, known, ids);
        }
        let runs = added.extract_and_normalize(normalizer, text);
        for (run, _, tokens) in runs.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match tokens {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => words.encode(model, run, known, ids)?,
            }
        }
        Ok(())
    }

    fn append_by_pipeline(&self, text: &str, added: &AddedVocabulary, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        let mut words = added.extract_and_normalize(self.pipeline.get_normalizer(), text);
        if let Some(splitter) = self.pipeline.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.pipeline.get_model().tokenize(word.get()))?;
        ids.extend(words.into_encoding(None, 0, OffsetType::None)?.get_ids());
        Ok(())
    }

    /// A piece at a time, in bounded memory. It gives up soon after passing `most_tokens`.
    pub fn encode_within(
        &self,
        text: &str,
        controls: Controls,
        most_tokens: usize,
    ) -> Result<std::result::Result<Vec<u32>, Overflow>> {
        let places = if let Controls::At(places) = controls { places } else { &[] };
        let mut tokens = Vec::new();
        let mut known = Known::default();
        let mut start = 0;
        let mut follows_stripping_token = false;
        for place in places.iter().map(Some).chain([None]) {
            let control = place.map(|place| self.control_at(text, place)).transpose()?;
            let end = place.map_or(text.len(), |place| place.start);
            let mut run = text.get(start..end).ok_or_else(misplaced)?;
            if follows_stripping_token {
                run = run.trim_start();
            }
            if control.is_some_and(|(_, token)| token.lstrip) {
                run = run.trim_end();
            }
            while !run.is_empty() {
                let uncounted_bytes = run.len() + text.len() - end;
                if tokens.len() > most_tokens && uncounted_bytes > COUNTED_EXCESS_BYTES {
                    return Ok(Err(Overflow { tokens: tokens.len(), uncounted_bytes }));
                }
                let (piece, rest) = run.split_at(first_piece(run, self.run_bytes));
                self.append(piece, controls, &mut known, &mut tokens)?;
                run = rest;
            }
            if let Some((id, token)) = control {
                tokens.push(id);
                start = end + token.content.len();
                follows_stripping_token = token.rstrip;
            }
        }
        if tokens.len() > most_tokens {
            return Ok(Err(Overflow { tokens: tokens.len(), uncounted_bytes: 0 }));
        }
        Ok(Ok(tokens))
    }

    fn control_at(&self, text: &str, place: &Range<usize>) -> Result<(u32, &AddedToken)> {
        let id = text.get(place.clone()).and_then(|spelling| self.pipeline.token_to_id(spelling));
        id.and_then(|id| Some((id, self.added(id)?))).ok_or_else(misplaced)
    }
}

fn misplaced() -> Error {
    Error::Encode("its control tokens are not where they are said to be".into())
}

/// The length of the first piece to encode. Every splitting rule cuts between a letter and one of these marks.
fn first_piece(text: &str, run_bytes: usize) -> usize {
    if text.len() <= USUAL_PIECE_BYTES {
        return text.len();
    }
    let head = &text[..text.floor_char_boundary(run_bytes)];
    let last_word_end = |bytes: usize| {
        let mut marks =
            head[..head.floor_char_boundary(bytes)].rmatch_indices([' ', '\n', '，', '。']).map(|(at, _)| at);
        marks.find(|&at| head[..at].ends_with(char::is_alphabetic))
    };
    let word_end = last_word_end(USUAL_PIECE_BYTES).or_else(|| last_word_end(run_bytes));
    // Failing that, a special token is at least not cut in two.
    word_end.or(head.rfind('<').filter(|&at| at > 0 && head.len() < text.len())).unwrap_or(head.len())
}
