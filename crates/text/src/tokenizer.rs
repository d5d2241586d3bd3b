//! A model's tokenizer, with the template and the special tokens that come with it.

use tare_formats::{SamplingDefaults, Spec, TextAssets};

use crate::chat::Chat;
use crate::error::{Error, Result};
use crate::reply::{THINK_CLOSE, THINK_OPEN, Thinking};
use crate::template::ChatTemplate;
use crate::{forks, harmony, vocabulary};

/// Tokens that end a reply whether or not the model lists them. A Qwen3 GGUF names only one of its two.
const END_MARKERS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// The most text that [`Tokenizer::encode_in_pieces`] encodes at once.
pub const LONGEST_RUN_BYTES: usize = 32 << 10;

/// Where words are of the usual length, a piece is no longer than this.
const USUAL_PIECE_BYTES: usize = 2 << 10;

/// A longer text is always encoded in pieces.
const WHOLE_TEXT_BYTES: usize = 1 << 20;

/// What is left of a text that does not fit is still counted if it is no longer than this, so that the writer of a
/// prompt that nearly fits learns how much to cut.
const COUNTED_EXCESS_BYTES: usize = 128 << 10;

/// A text with more tokens than were allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overflow {
    /// Counted before tokenizing stopped.
    pub tokens: usize,
    pub uncounted_bytes: usize,
}

/// What the model is to continue.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub thinking: Thinking,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, thinking: Thinking::Off }
    }
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    /// Opens every raw prompt. A chat template writes its own.
    start_token: Option<u32>,
    end_tokens: Vec<u32>,
    sampling: SamplingDefaults,
    speaks_harmony: bool,
    /// The most text that is encoded at once, where it is encoded in pieces.
    run_bytes: usize,
}

impl Tokenizer {
    /// Reads the model's tokenizer, and none of its weights.
    pub fn load(spec: &Spec) -> Result<Self> {
        Self::new(spec.text()?.ok_or(Error::NoTokenizer)?)
    }

    pub fn new(assets: TextAssets) -> Result<Self> {
        let inner = vocabulary::build(assets.tokenizer)?;
        // Building it takes half as much again as it keeps.
        tare_heap::give_back();
        let id = |text: &str| inner.token_to_id(text);
        let is_special = |text: &&str| inner.get_added_vocabulary().is_special_token(text);

        let mut end_tokens = assets.end_tokens;
        end_tokens.extend(END_MARKERS.into_iter().filter(is_special).chain(assets.eos_token.as_deref()).filter_map(id));
        let has_harmony = harmony::MARKERS.iter().all(|marker| id(marker).is_some());
        if has_harmony {
            end_tokens.retain(|&end| Some(end) != id(harmony::END));
            end_tokens.extend(harmony::ENDS.into_iter().filter_map(id));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        // Llama 3 asks for its start token only through the post-processor.
        let wrapping = inner.encode_fast("", true).map_err(|cause| Error::Vocabulary(cause.to_string()))?;
        let start_token = assets.bos_token.as_deref().and_then(id);
        let start_token = start_token.filter(|start| assets.add_bos || wrapping.get_ids().first() == Some(start));

        // Most GGUFs carry no sampling settings, and Qwen warns that greedy thinking repeats itself without end.
        let mut sampling = assets.sampling;
        if sampling == SamplingDefaults::default() && id(THINK_OPEN).is_some() {
            (sampling.temperature, sampling.top_k, sampling.top_p) = (Some(0.6), Some(20), Some(0.95));
        } else if sampling == SamplingDefaults::default() && has_harmony {
            sampling.temperature = Some(1.0);
        }

        let template = assets.chat_template.map(|source| ChatTemplate::new(source, assets.bos_token, assets.eos_token));
        let speaks_harmony = has_harmony && template.as_ref().is_some_and(ChatTemplate::writes_harmony);
        Ok(Self { inner, template, start_token, end_tokens, sampling, speaks_harmony, run_bytes: LONGEST_RUN_BYTES })
    }

    /// From now on a run with no word's end in it is cut after 4 KiB, so that encoding in pieces fits beside a full cache.
    #[doc(hidden)]
    pub fn cut_runs_short(&mut self) {
        self.run_bytes = 4 << 10;
    }

    /// `assets` as a GGUF would carry them, for a model with `vocab` rows in its embedding.
    pub fn export(assets: TextAssets, vocab: usize) -> Result<TextAssets> {
        let Self { start_token, mut end_tokens, .. } = Self::new(assets.clone())?;
        end_tokens.retain(|&id| (id as usize) < vocab);
        let tokenizer = vocabulary::for_gguf(assets.tokenizer, vocab)?;
        Ok(TextAssets { tokenizer, add_bos: start_token.is_some(), end_tokens, ..assets })
    }

    /// The ids of `text`, with none added. A special token spelled in the text becomes its id.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if text.len() > WHOLE_TEXT_BYTES {
            return self.encode_in_pieces(text);
        }
        let encoding = self.inner.encode_fast(text, false).map_err(|cause| Error::Encode(cause.to_string()))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// As [`Self::encode`], which takes some hundred times the text's size, but in bounded memory. The ids are the
    /// same, unless a run of [`LONGEST_RUN_BYTES`] has no word's end in it and has to be cut elsewhere.
    pub fn encode_in_pieces(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_until(text, |_, _| false)?.0)
    }

    /// As [`Self::encode_in_pieces`], but it gives up soon after passing `most_tokens`.
    pub fn encode_within(&self, text: &str, most_tokens: usize) -> Result<std::result::Result<Vec<u32>, Overflow>> {
        let is_hopeless = |tokens: usize, left_bytes: usize| tokens > most_tokens && left_bytes > COUNTED_EXCESS_BYTES;
        let (tokens, uncounted_bytes) = self.encode_until(text, is_hopeless)?;
        Ok(if tokens.len() > most_tokens {
            Err(Overflow { tokens: tokens.len(), uncounted_bytes })
        } else {
            Ok(tokens)
        })
    }

    /// The ids, and the bytes that were left when `stops` said so of the tokens so far and those bytes.
    fn encode_until(&self, mut text: &str, stops: impl Fn(usize, usize) -> bool) -> Result<(Vec<u32>, usize)> {
        let mut tokens = Vec::new();
        while !text.is_empty() && !stops(tokens.len(), text.len()) {
            let piece;
            (piece, text) = text.split_at(first_piece(text, self.run_bytes));
            tokens.extend(self.encode(piece)?);
        }
        Ok((tokens, text.len()))
    }

    /// The text of a token that was added to the vocabulary whole, such as `<|im_start|>` or `<think>`.
    pub fn added_text(&self, token: u32) -> Option<&str> {
        Some(&self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token)?.content)
    }

    /// The token that closes a think block, in a model that has one.
    pub fn think_end_token(&self) -> Option<u32> {
        self.inner.token_to_id(if self.speaks_harmony { harmony::END } else { THINK_CLOSE })
    }

    /// Whether a chat's reply is in gpt-oss's Harmony.
    pub fn speaks_harmony(&self) -> bool {
        self.speaks_harmony
    }

    /// The token that would begin another message of thinking after `last`, in Harmony.
    pub fn rethinking_token(&self, last: u32) -> Option<u32> {
        let names_channel = self.speaks_harmony && self.added_text(last) == Some(harmony::CHANNEL);
        names_channel.then(|| self.encode(harmony::ANALYSIS).ok()?.first().copied()).flatten()
    }

    /// The token that opens a think block, in a model that has one.
    pub fn think_token(&self) -> Option<u32> {
        self.inner.token_to_id(THINK_OPEN)
    }

    /// The positions in a chat's prompt at which a later prompt is likely to differ from it, the most useful first: the
    /// start of the reply, the end of the system prompt, and the start of the first reply to the latest question. None for
    /// a prompt that is not in turns.
    pub fn forks(&self, prompt: &[u32]) -> Vec<usize> {
        let opener = if self.speaks_harmony { harmony::START } else { forks::TURN_OPEN };
        let Some(opener) = self.inner.token_to_id(opener) else { return Vec::new() };
        forks::find(prompt, opener, |tokens| self.decode(tokens))
    }

    /// The bytes of any token, special or not.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        self.spell(token, true)
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.spell(token, true)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// What `token` adds to a reply: maybe part of a character, and nothing for a special or unassigned id.
    pub fn reply_bytes(&self, token: u32) -> Vec<u8> {
        self.spell(token, false)
    }

    fn spell(&self, token: u32, special_too: bool) -> Vec<u8> {
        if let Some(added) = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token) {
            let shown = special_too || !added.special || [THINK_OPEN, THINK_CLOSE].contains(&added.content.as_str());
            return if shown { added.content.clone().into_bytes() } else { Vec::new() };
        }
        let symbols = self.inner.id_to_token(token).unwrap_or_default();
        symbols.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| symbols.into_bytes())
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// How the model's publisher asks for it to be sampled. A thinking model that does not say gets Qwen3's
    /// settings, and one with Harmony's tokens gpt-oss's.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.sampling
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or(Error::NoTemplate)
    }

    /// `text` as it stands, after the start token if the model wants one.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        Ok(self.with_start(self.encode(text)?))
    }

    /// `tokens`, after the start token if the model wants one.
    pub fn with_start(&self, mut tokens: Vec<u32>) -> Prompt {
        if let Some(start) = self.start_token.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        tokens.into()
    }

    /// `chat` through the model's template, ready for the reply.
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Prompt> {
        let text = self.template()?.render(chat)?;
        Ok(Prompt { tokens: self.encode(&text)?, thinking: Thinking::after(&text) })
    }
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

/// Undoes GPT-2's alphabet: printable Latin-1 stands for itself, and the other 68 bytes count up from U+0100.
fn byte_of(symbol: char) -> Option<u8> {
    let byte = match u32::from(symbol) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}
