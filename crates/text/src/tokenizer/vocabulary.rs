//! Builds one byte-level BPE pipeline from any of the three ways that a model stores its tokenizer.

use std::fmt;
use std::path::Path;

use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tare_formats::{TokenizerSource, read_text};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, SplitDelimiterBehavior,
};

use crate::error::{Error, Result};
use crate::tokenizer::merges::{self, Stored};
use crate::tokenizer::words::Words;

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// Qwen3.5's published vocabulary has 256 bytes, 247,587 merges, and this many tokens more.
const QWEN35_UNMADE: usize = 201;

/// How text is cut into words before merging, for sources that only name the rule.
#[derive(Clone, Copy, PartialEq)]
enum Splitting {
    Qwen2,
    /// The same, but a combining mark counts as a letter.
    Qwen35,
    Llama3,
    /// gpt-oss's. A word also ends before a capital that follows a small letter.
    O200k,
    SmolLm,
    Gpt2,
}

const GGUF_RULES: &[(&str, Splitting)] = &[
    ("qwen2", Splitting::Qwen2),
    ("deepseek-r1-qwen", Splitting::Qwen2),
    ("qwen35", Splitting::Qwen35),
    ("llama-bpe", Splitting::Llama3),
    ("llama3", Splitting::Llama3),
    ("llama-v3", Splitting::Llama3),
    ("gpt-4o", Splitting::O200k),
    ("smollm", Splitting::SmolLm),
    ("gpt-2", Splitting::Gpt2),
];
const CLASS_RULES: &[(&str, Splitting)] = &[
    ("Qwen2Tokenizer", Splitting::Qwen2),
    ("Qwen2TokenizerFast", Splitting::Qwen2),
    ("Qwen3_5Tokenizer", Splitting::Qwen35),
    ("GPT2Tokenizer", Splitting::Gpt2),
    ("GPT2TokenizerFast", Splitting::Gpt2),
];
/// How the model types start whose rule is [`Splitting::Qwen35`].
const QWEN35_TYPES: [&str; 2] = ["qwen3_5", "qwen4"];

impl Splitting {
    fn named(key: &'static str, name: Option<&str>, rules: &[(&str, Self)]) -> Result<Self> {
        let rule = rules.iter().find(|(known, _)| Some(*known) == name);
        rule.map(|(_, rule)| *rule).ok_or_else(|| Error::UnknownSplitting {
            key,
            found: name.map_or("missing".into(), |name| format!("{name:?}")),
            known: rules.iter().map(|(known, _)| *known).collect::<Vec<_>>().join(", "),
        })
    }

    /// The rule that a checkpoint's model type dictates. Qwen3.5 and its successors name Qwen2's tokenizer class, so a
    /// library that saves one again writes Qwen2's rule into its files. transformers too goes by the type.
    fn of_model_beside(file: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Config {
            model_type: Option<String>,
        }
        let path = file.with_file_name("config.json");
        if !path.exists() {
            return Ok(None);
        }
        let model_type = read_json::<Config>(&path)?.model_type.unwrap_or_default();
        Ok(QWEN35_TYPES.iter().any(|start| model_type.starts_with(start)).then_some(Self::Qwen35))
    }

    /// Whether text is first brought to Unicode's composed form, NFC.
    fn composes(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen35)
    }

    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    fn takes_whole_words(self) -> bool {
        matches!(self, Self::Llama3 | Self::O200k)
    }

    /// `None` for the rules that use GPT-2's own.
    fn pattern(self) -> Option<String> {
        let (letter, letters, digits) = match self {
            Self::Qwen2 => (r"\p{L}", r"\p{L}", r"\p{N}"),
            Self::Qwen35 => (r"[\p{L}\p{M}]", r"\p{L}\p{M}", r"\p{N}"),
            Self::Llama3 => (r"\p{L}", r"\p{L}", r"\p{N}{1,3}"),
            Self::O200k => {
                let lead = r"[^\r\n\p{L}\p{N}]?";
                let ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
                let capital = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
                let small = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
                let rest = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
                return Some(format!("{lead}{capital}*{small}+{ending}|{lead}{capital}+{small}*{ending}|{rest}"));
            }
            Self::SmolLm | Self::Gpt2 => return None,
        };
        Some(format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    }

    fn pre_tokenizer(self) -> PreTokenizerWrapper {
        let split = |pattern| Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false);
        let split = self.pattern().map(|pattern| split(pattern).expect("the pattern is valid").into());
        Sequence::new(split.into_iter().chain(self.steps_after_pattern()).collect()).into()
    }

    fn steps_after_pattern(self) -> Vec<PreTokenizerWrapper> {
        let bytes = |gpt2_words| ByteLevel::new(false, false, gpt2_words).into();
        match self {
            Self::SmolLm => vec![Digits::new(true).into(), bytes(true)],
            Self::Gpt2 => vec![bytes(true)],
            _ => vec![bytes(false)],
        }
    }

    /// Whether these are the steps of [`Self::pre_tokenizer`]. Making or cloning a `Split` would compile its pattern.
    fn has_steps(self, steps: &[&PreTokenizerWrapper]) -> bool {
        let rest = match (self.pattern(), steps) {
            (None, steps) => steps,
            (Some(pattern), [PreTokenizerWrapper::Split(split), rest @ ..])
                if split.pattern == SplitPattern::Regex(pattern.clone())
                    && split.behavior == SplitDelimiterBehavior::Isolated
                    && !split.invert =>
            {
                rest
            }
            _ => return false,
        };
        let is_same = |(own, wanted): (&&PreTokenizerWrapper, &PreTokenizerWrapper)| match own {
            PreTokenizerWrapper::ByteLevel(bytes) => *wanted == bytes.trim_offsets(false).into(),
            other => *other == wanted,
        };
        let wanted = self.steps_after_pattern();
        rest.len() == wanted.len() && rest.iter().zip(&wanted).all(is_same)
    }
}

/// The layout of `tokenizer.json`. The library's own reader buffers the vocabulary twice over, which would set the
/// peak memory of a small model.
#[derive(Deserialize)]
struct Parts {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
    model: Bpe,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: Vocab,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

/// Written as `"a b"` or as `["a", "b"]`.
struct Merge(String, String);

impl Merge {
    fn parse(line: &str) -> std::result::Result<Self, String> {
        let (left, right) = line.split_once(' ').ok_or_else(|| format!("the merge {line:?} is not two tokens"))?;
        Ok(Self(left.into(), right.into()))
    }
}

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Merge;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a pair of tokens")
            }
            fn visit_str<E: de::Error>(self, line: &str) -> std::result::Result<Merge, E> {
                Merge::parse(line).map_err(E::custom)
            }
            fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> std::result::Result<Merge, A::Error> {
                let (left, right) = Deserialize::deserialize(de::value::SeqAccessDeserializer::new(pair))?;
                Ok(Merge(left, right))
            }
        }
        deserializer.deserialize_any(Either)
    }
}

impl Parts {
    fn with_rule(rule: Splitting, vocab: Vocab, merges: Vec<Merge>, added_tokens: Vec<Added>) -> Self {
        let ignore_merges = rule.takes_whole_words();
        Self {
            added_tokens,
            normalizer: rule.composes().then(|| NFC.into()),
            pre_tokenizer: Some(rule.pre_tokenizer()),
            post_processor: None,
            decoder: Some(ByteLevel::default().into()),
            model: Bpe { vocab, merges, ignore_merges, continuing_subword_prefix: None, end_of_word_suffix: None },
        }
    }

    fn from_json(path: &Path) -> Result<Self> {
        let mut parts: Self = read_json(path)?;
        if let Some(rule) = Splitting::of_model_beside(path)? {
            parts.normalizer = rule.composes().then(|| NFC.into());
            parts.pre_tokenizer = Some(rule.pre_tokenizer());
            parts.model.ignore_merges = rule.takes_whole_words();
        }
        Ok(parts)
    }

    fn from_vocab_and_merges(vocab: &Path, merges: &Path, config: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            tokenizer_class: Option<String>,
            /// Qwen3.5 names Qwen2's class, and gives its own pattern here.
            pretokenize_regex: Option<String>,
            #[serde(default)]
            added_tokens_decoder: std::collections::BTreeMap<u32, AddedToken>,
        }
        let config: Config = read_json(config)?;
        let rule = match Splitting::of_model_beside(vocab)? {
            Some(rule) => rule,
            None if config.pretokenize_regex == Splitting::Qwen35.pattern() => Splitting::Qwen35,
            None => Splitting::named("tokenizer_class", config.tokenizer_class.as_deref(), CLASS_RULES)?,
        };
        let added = config.added_tokens_decoder.into_iter().map(|(id, token)| Added { id, token }).collect();
        let pairs = read_text(merges)?
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with("#version"))
            .map(|line| Merge::parse(line).map_err(|cause| Error::File { path: merges.into(), cause }))
            .collect::<Result<_>>()?;
        let parts = Self::with_rule(rule, read_json(vocab)?, pairs, added);
        let unmade = if rule == Splitting::Qwen35 { QWEN35_UNMADE } else { 0 };
        parts.check_merges(Stored::AsLines { unmade }).map_err(|cause| Error::File { path: merges.into(), cause })?;
        Ok(parts)
    }

    fn from_gguf(rule: Splitting, tokens: Vec<String>, kinds: &[i32], merges: Vec<String>) -> Result<Self> {
        if !kinds.is_empty() && kinds.len() != tokens.len() {
            return Err(Error::Vocabulary(format!("{} tokens have {} types", tokens.len(), kinds.len())));
        }
        let mut vocab = Vocab::with_capacity(tokens.len() - kinds.iter().filter(|&&kind| kind == UNUSED).count());
        let mut added = Vec::new();
        for (id, text) in (0u32..).zip(tokens) {
            match kinds.get(id as usize) {
                Some(&UNUSED) => {}
                Some(&kind @ (CONTROL | USER_DEFINED)) => {
                    added.push(Added { id, token: AddedToken::from(text, kind == CONTROL).normalized(false) });
                }
                _ => _ = vocab.insert(text, id),
            }
        }
        let merges = merges.into_iter().map(|line| Merge::parse(&line).map_err(Error::Vocabulary));
        Ok(Self::with_rule(rule, vocab, merges.collect::<Result<_>>()?, added))
    }

    fn check_merges(&self, stored: Stored) -> std::result::Result<(), String> {
        let added = self.added_tokens.iter().map(|added| added.token.content.as_str()).collect();
        let pairs = self.model.merges.iter().map(|Merge(left, right)| (left.as_str(), right.as_str()));
        // Under `ignore_merges` a word that is a token needs no merge.
        if self.model.ignore_merges { Ok(()) } else { merges::check(&self.model.vocab, pairs, &added, stored) }
    }

    /// The rule that cuts text as these parts do, after its name in a GGUF.
    fn rule(&self) -> Option<(&'static str, Splitting)> {
        fn steps(pre_tokenizer: &PreTokenizerWrapper) -> Vec<&PreTokenizerWrapper> {
            match pre_tokenizer {
                PreTokenizerWrapper::Sequence(sequence) => sequence.as_ref().iter().flat_map(steps).collect(),
                other => vec![other],
            }
        }
        let is_same = |rule: Splitting| {
            self.pre_tokenizer.as_ref().is_some_and(|own| rule.has_steps(&steps(own)))
                && self.model.ignore_merges == rule.takes_whole_words()
                && matches!((&self.normalizer, rule.composes()), (None, _) | (Some(NormalizerWrapper::NFC(_)), true))
        };
        GGUF_RULES.iter().find(|(_, rule)| is_same(*rule)).copied()
    }

    /// With a token for each of the model's `rows`.
    fn into_gguf(self, rows: usize) -> Result<TokenizerSource> {
        let (pre, _) = self.rule().ok_or(Error::UnnamedSplitting)?;
        let mut tokens = Vec::from_iter((0..rows).map(|id| format!("[PAD{id}]")));
        let mut kinds = vec![UNUSED; rows];
        let plain = self.model.vocab.into_iter().map(|(text, id)| (id, text, NORMAL));
        let added = self
            .added_tokens
            .into_iter()
            .map(|Added { id, token }| (id, token.content, if token.special { CONTROL } else { USER_DEFINED }));
        for (id, text, kind) in plain.chain(added) {
            if id as usize >= rows {
                return Err(Error::Vocabulary(format!("token {id} is outside the model's vocabulary of {rows}")));
            }
            (tokens[id as usize], kinds[id as usize]) = (text, kind);
        }
        let merges = self.model.merges.into_iter().map(|Merge(left, right)| format!("{left} {right}")).collect();
        Ok(TokenizerSource::Gguf { model: "gpt2".into(), pre: Some(pre.into()), tokens, kinds, merges })
    }

    fn assemble(self) -> Result<Pipeline> {
        let words = self.rule().and_then(|(_, rule)| rule.pattern()).map(|pattern| Words::new(&pattern));
        self.check_merges(Stored::InJsonOrGguf).map_err(Error::Vocabulary)?;
        let pre_tokenizer = if words.is_some() { None } else { self.pre_tokenizer };
        let Bpe { mut vocab, merges, ignore_merges, continuing_subword_prefix, end_of_word_suffix } = self.model;
        let marks_words = [continuing_subword_prefix, end_of_word_suffix].iter().flatten().any(|mark| !mark.is_empty());
        if marks_words || !matches!(self.decoder, Some(DecoderWrapper::ByteLevel(_))) {
            return Err(Error::UnsupportedTokenizer("BPE over characters".into()));
        }
        // The library would number added tokens itself; it keeps the id of one that the vocabulary already has.
        vocab.extend(self.added_tokens.iter().map(|added| (added.token.content.clone(), added.id)));
        // It panics on a merge that is longer than every token.
        let longest = vocab.keys().map(String::len).max().unwrap_or(0);
        if let Some(Merge(left, right)) = merges.iter().find(|Merge(left, right)| left.len() + right.len() > longest) {
            return Err(Error::Vocabulary(format!("merging {left:?} and {right:?} gives no token")));
        }
        let merges: Merges = merges.into_iter().map(|Merge(left, right)| (left, right)).collect();
        let damaged = |cause: tokenizers::Error| Error::Vocabulary(cause.to_string());
        // The cache of words would grow with what a server is sent, outside any plan.
        let model =
            BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(ignore_merges).cache_capacity(0).build();
        let mut tokenizer = tokenizers::Tokenizer::new(model.map_err(damaged)?);
        tokenizer.with_normalizer(self.normalizer).map_err(damaged)?;
        tokenizer.with_pre_tokenizer(pre_tokenizer).with_post_processor(self.post_processor);
        tokenizer.add_tokens(self.added_tokens.into_iter().map(|added| added.token)).map_err(damaged)?;
        Ok((tokenizer, words))
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| Error::File { path: path.into(), cause: format!("not a byte-level BPE tokenizer: {cause}") })
}

/// The library's tokenizer, and what cuts words in place of its pre-tokenizer, if anything does.
type Pipeline = (tokenizers::Tokenizer, Option<Words>);

pub(crate) fn build(source: TokenizerSource) -> Result<Pipeline> {
    match source {
        TokenizerSource::Json(path) => {
            Parts::from_json(&path)?.assemble().map_err(|cause| Error::File { path, cause: cause.to_string() })
        }
        TokenizerSource::VocabAndMerges { vocab, merges, config } => {
            Parts::from_vocab_and_merges(&vocab, &merges, &config)?.assemble()
        }
        TokenizerSource::Gguf { model, .. } if model != "gpt2" => Err(Error::UnsupportedTokenizer(model)),
        TokenizerSource::Gguf { pre, tokens, kinds, merges, .. } => {
            let rule = Splitting::named("tokenizer.ggml.pre", pre.as_deref(), GGUF_RULES)?;
            Parts::from_gguf(rule, tokens, &kinds, merges)?.assemble()
        }
    }
}

/// The same tokenizer as a GGUF stores it, for a model with `rows` in its embedding.
pub(crate) fn for_gguf(source: TokenizerSource, rows: usize) -> Result<TokenizerSource> {
    match source {
        TokenizerSource::Json(path) => Parts::from_json(&path)?.into_gguf(rows),
        TokenizerSource::VocabAndMerges { vocab, merges, config } => {
            Parts::from_vocab_and_merges(&vocab, &merges, &config)?.into_gguf(rows)
        }
        gguf @ TokenizerSource::Gguf { .. } => Ok(gguf),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::tokenizer::encoder::{Controls, Encoder};

    /// Every pair of bytes is a token, so that a word's end in another place changes the ids.
    fn parts(rule: Splitting) -> Parts {
        let mut symbols = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
        symbols.sort();
        let pairs = Vec::from_iter(symbols.iter().flat_map(|left| symbols.iter().map(move |right| (left, right))));
        let tokens = symbols.iter().cloned().chain(pairs.iter().map(|(left, right)| format!("{left}{right}")));
        let merges = pairs.iter().map(|(left, right)| Merge(left.to_string(), right.to_string()));
        let added = ["<|end|>", "\t\t\t"].into_iter().zip(70_000..);
        let added = added.map(|(text, id)| Added { id, token: AddedToken::from(text, false).normalized(false) });
        Parts::with_rule(rule, tokens.zip(0..).collect(), merges.collect(), added.collect())
    }

    #[test]
    fn words_get_the_ids_that_the_librarys_own_pipeline_gives() {
        const PIECES: [&str; 32] = [
            " ", " ", "  ", "\t", "\n", "\r", "\r\n", "\u{a0}", "\u{85}", "\u{2028}", "\u{3000}", "\u{1c}", "\0", "a",
            "the", "É", "e\u{301}", "\u{301}", "ǅ", "'s", "'LL", "'", "ſ", "1", "2024", "½", "中文", "。", "/", "😀",
            "<|end|>", "\u{ad}",
        ];
        let rng = &mut StdRng::seed_from_u64(7);
        for rule in [Splitting::Qwen2, Splitting::Qwen35, Splitting::Llama3, Splitting::O200k] {
            let (pipeline, words) = parts(rule).assemble().unwrap();
            assert!(words.is_some());
            let mut library = pipeline.clone();
            library.with_pre_tokenizer(Some(rule.pre_tokenizer()));
            let encoder = Encoder::new(pipeline, words).unwrap();
            let mut texts = Vec::from_iter(
                (0..3000).map(|at| String::from_iter((0..at % 12).map(|_| *PIECES.choose(rng).unwrap()))),
            );
            // More different words than are remembered, each twice.
            let word = |_| String::from_iter([' '].into_iter().chain((0..4).map(|_| rng.random_range('a'..='z'))));
            texts.push(String::from_iter((0..16_000).map(word)).repeat(2));
            for text in texts {
                let found = encoder.encode_whole(&text, Controls::Everywhere).unwrap();
                assert!(
                    found == library.encode_fast(text.as_str(), false).unwrap().get_ids(),
                    "{:?}",
                    text.get(..99).unwrap_or(&text)
                );
            }
        }
    }
}
