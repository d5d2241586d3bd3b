//! Holds a reply's content to a grammar while it is sampled, through llguidance. Thinking stays free.
//!
//! llguidance bounds the work of each step of matching, but not that of compiling, nor what the steps add up to. So what a
//! matcher allocates is counted, in a program whose allocator is metered, and a stranger's grammar is first compiled in a
//! helper process, under a cap.

use std::fmt::{self, Display};
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
use tare_plan::GRAMMAR_BYTES;
use tare_text::harmony::{ANALYSIS, CHANNEL, END, MARKERS, MESSAGE};
use tare_text::{Thinking, Tokenizer};

use crate::grammar::error::GrammarError;
use crate::grammar::{lark, schema};

/// An object's optional properties can all come next at once, and each is four of the parser's items.
const ITEMS_IN_A_ROW: usize = 8 * schema::MOST_PROPERTIES;

/// How llguidance spells a token that no text matches, and that a grammar names.
fn special(name: &str) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat()
}

/// A model's vocabulary, in the form that grammars are matched against. Make it once; clones share it.
#[derive(Clone)]
pub struct Grammars {
    factory: Arc<ParserFactory>,
    think: Option<u32>,
    is_harmony: bool,
}

/// What a reply's content must match, for [`crate::Sampling::grammar`]. It is compiled when a reply begins.
#[derive(Clone)]
pub struct Grammar {
    grammars: Grammars,
    lark: Arc<str>,
}

impl PartialEq for Grammar {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.grammars.factory, &other.grammars.factory) && self.lark == other.lark
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grammar").field(&self.lark).finish()
    }
}

impl Grammars {
    /// `vocab` is the length of a row of logits, as [`crate::Engine::vocab`] gives it.
    pub fn new(tokenizer: &Tokenizer, vocab: usize) -> Result<Self, GrammarError> {
        let ends: Vec<u32> = tokenizer.end_tokens().iter().copied().filter(|&end| (end as usize) < vocab).collect();
        let is_harmony = tokenizer.speaks_harmony();
        // A token that spells nothing is never allowed. No UTF-8 holds the byte that llguidance uses as a marker.
        let spelled = |token| {
            let bytes = tokenizer.reply_bytes(token);
            match tokenizer.added_text(token) {
                Some(name) if is_harmony && MARKERS.contains(&name) => special(name),
                _ if ends.contains(&token) || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
                _ => bytes,
            }
        };
        Self::over((0..vocab as u32).map(spelled).collect(), &ends, tokenizer.think_token(), is_harmony)
    }

    /// A vocabulary of single bytes, which is enough to learn whether a grammar is sound and what it costs.
    #[doc(hidden)]
    pub fn of_bytes() -> Result<Self, GrammarError> {
        let words = Vec::from_iter((0..u8::MAX).map(|byte| vec![byte]).chain(MARKERS.map(special)).chain([Vec::new()]));
        let end = words.len() as u32 - 1;
        Self::over(words, &[end], None, false)
    }

    fn over(words: Vec<Vec<u8>>, ends: &[u32], think: Option<u32>, is_harmony: bool) -> Result<Self, GrammarError> {
        let first_end = *ends.first().ok_or_else(|| failure("the model has no end token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words);
        drop(words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(ends)));
        drop(trie);
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(failure)?;
        let bounds = factory.quiet().limits_mut();
        bounds.max_items_in_row = ITEMS_IN_A_ROW;
        bounds.verbose_errors = false;
        Ok(Self { factory: Arc::new(factory), think, is_harmony })
    }

    /// JSON that a schema describes, spaced as Python writes it. Fails on a schema that is past the limits of size.
    pub fn json_schema(&self, schema: Value) -> Result<Grammar, GrammarError> {
        let schema = if schema == true { serde_json::json!({}) } else { schema };
        schema::check_depth(&schema)?;
        let properties = schema::properties(&schema);
        let lark = lark::answer_alone(&lark::json_rule(schema), self.is_harmony);
        schema::check_size(lark.len(), properties)?;
        Ok(self.lark(&lark))
    }

    /// A grammar in llguidance's dialect of Lark.
    pub fn lark(&self, grammar: &str) -> Grammar {
        Grammar { grammars: self.clone(), lark: grammar.into() }
    }
}

impl Grammar {
    pub fn as_lark(&self) -> &str {
        &self.lark
    }

    /// Compiles it, and fails if it is faulty or too large, or if nothing matches it.
    pub fn check(&self) -> Result<(), GrammarError> {
        self.constraint(Thinking::Possible).map(drop)
    }

    /// `thinking` is where the prompt leaves the reply.
    pub(crate) fn constraint(&self, thinking: Thinking) -> Result<Constraint, GrammarError> {
        let Grammars { ref factory, think, is_harmony } = self.grammars;
        let compile = || Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(self.as_lark().into())));
        let (matcher, held_bytes) = tare_heap::growth(compile);
        let vocabulary = factory.tok_env().clone();
        let trie = vocabulary.tok_trie();
        let marker = |name| if is_harmony { trie.get_special_token(name) } else { None };
        // Harmony's grammar begins before the first header, which the prompt may have written.
        let channel = match thinking {
            Thinking::Open if is_harmony => Some(ANALYSIS),
            Thinking::Off if is_harmony => Some("final"),
            _ => None,
        };
        let header =
            channel.map(|name| marker(CHANNEL).into_iter().chain(vocabulary.tokenize(name)).chain(marker(MESSAGE)));
        let header: Vec<u32> = header.into_iter().flatten().collect();
        let markers = MARKERS.into_iter().filter(|&name| name != END).filter_map(marker);
        let not_in_thinking = trie.eos_tokens().iter().copied().chain(markers).collect();
        let mut constraint =
            Constraint { matcher, held_bytes, vocabulary, not_in_thinking, is_harmony, aside: None, think };
        constraint.step(|matcher| matcher.consume_tokens(&header))?;
        constraint.step(|matcher| matcher.compute_mask().map(drop))?;
        Ok(constraint)
    }
}

pub(crate) struct Constraint {
    matcher: Matcher,
    /// What the matcher has allocated.
    held_bytes: isize,
    vocabulary: TokEnv,
    not_in_thinking: Vec<u32>,
    /// The grammar is of the whole reply but the text of its thinking.
    is_harmony: bool,
    /// Opens a think block, if it comes first.
    think: Option<u32>,
    /// May come next, outside the grammar: the blank line after a think block.
    aside: Option<u32>,
}

impl Constraint {
    /// Runs a step of the matcher, and fails if that takes it past its share of the plan.
    fn step<E: Display>(&mut self, step: impl FnOnce(&mut Matcher) -> Result<(), E>) -> Result<(), GrammarError> {
        let (outcome, grown_bytes) = tare_heap::growth(|| step(&mut self.matcher));
        self.held_bytes += grown_bytes;
        if self.held_bytes > GRAMMAR_BYTES as isize {
            let most = GRAMMAR_BYTES / 1_000_000;
            return Err(GrammarError::Costly(format!(
                "it needs more than the limit of {most} MB of memory for a reply"
            )));
        }
        outcome.map_err(failure)
    }

    /// Rules out the tokens that may not come next.
    pub fn mask(&mut self, logits: &mut [f32], thinking: Thinking) -> Result<(), GrammarError> {
        if thinking == Thinking::Open {
            self.not_in_thinking.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
            return Ok(());
        }
        let also = if thinking == Thinking::Possible { self.think } else { self.aside };
        self.step(|matcher| {
            matcher.compute_mask_or_eos().map(|allowed| {
                for (token, logit) in (0..).zip(logits) {
                    if !allowed.is_allowed(token) && Some(token) != also {
                        *logit = f32::NEG_INFINITY;
                    }
                }
            })
        })
    }

    /// Follows a token that took the reply from `before` to `after`, and settled `content`.
    pub fn follow(&mut self, token: u32, [before, after]: [Thinking; 2], content: &str) -> Result<(), GrammarError> {
        let aside = self.aside.take();
        self.think = None;
        let tokens = match (before, after) {
            _ if self.is_harmony && [before, after] != [Thinking::Open; 2] => vec![token],
            (_, Thinking::Open) => return Ok(()),
            (Thinking::Open, _) if content.is_empty() => {
                self.aside = self.vocabulary.tok_trie().token_id(b"\n\n");
                return Ok(());
            }
            // One token ended the tag and began the content.
            (Thinking::Open, _) => self.vocabulary.tokenize(content),
            _ if aside == Some(token) => return Ok(()),
            _ => vec![token],
        };
        self.step(|matcher| matcher.consume_tokens(&tokens))
    }
}

/// llguidance goes on to quote the grammar, which is ours and not the client's, and speaks of its limits in its own terms.
fn failure(cause: impl Display) -> GrammarError {
    const LIMITS: [&str; 5] = ["Current row has", "Too many items", "too many expressions", "too many states", "fuel"];
    GrammarError::Unsound(match cause.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no text can go on to match it".into(),
        line if LIMITS.iter().any(|words| line.contains(words)) => {
            "it allows too many ways to go on at one point; use fewer alternatives, or simpler patterns".into()
        }
        line => line.into(),
    })
}
