//! Holds a reply's content to a grammar while it is sampled, through llguidance. Thinking stays free.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use tare_text::{Thinking, Tokenizer};

use crate::job::Failure;
use crate::limits;

/// A model's vocabulary, in the form that grammars are matched against.
pub struct Grammars {
    factory: ParserFactory,
    think: Option<u32>,
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer, vocab: usize) -> Result<Self, Failure> {
        let ends: Vec<u32> = tokenizer.end_tokens().iter().copied().filter(|&end| (end as usize) < vocab).collect();
        let first_end = *ends.first().ok_or_else(|| failure("the model has no end token"))?;
        // A token that spells nothing is never allowed. No UTF-8 holds the byte that llguidance uses as a marker.
        let spelled = |token| {
            let bytes = tokenizer.reply_bytes(token);
            if ends.contains(&token) || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) { Vec::new() } else { bytes }
        };
        let words: Vec<_> = (0..vocab as u32).map(spelled).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab as u32, first_end), &words);
        drop(words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        drop(trie);
        let mut factory = ParserFactory::new_simple(&environment).map_err(failure)?;
        let bounds = factory.quiet().limits_mut();
        (bounds.max_lexer_states, bounds.max_grammar_size) = (limits::LEXER_STATES, limits::GRAMMAR_SYMBOLS);
        bounds.verbose_errors = false;
        Ok(Self { factory, think: tokenizer.think_token() })
    }

    /// Fails on a grammar that is faulty, too large, or that nothing matches.
    pub fn constraint(&self, grammar: &str) -> Result<Constraint, Failure> {
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
        matcher.compute_mask().map_err(failure)?;
        let vocabulary = self.factory.tok_env().clone();
        Ok(Constraint { matcher, vocabulary, aside: None, think: self.think })
    }
}

pub struct Constraint {
    matcher: Matcher,
    vocabulary: TokEnv,
    /// Opens a think block, if it comes first.
    think: Option<u32>,
    /// May come next, outside the grammar: the blank line after a think block.
    aside: Option<u32>,
}

impl Constraint {
    /// Rules out the tokens that may not come next.
    pub fn mask(&mut self, logits: &mut [f32], thinking: Thinking) -> Result<(), Failure> {
        if thinking == Thinking::Open {
            let ends = self.vocabulary.tok_trie().eos_tokens();
            ends.iter().for_each(|&end| logits[end as usize] = f32::NEG_INFINITY);
            return Ok(());
        }
        let allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        let also = if thinking == Thinking::Possible { self.think } else { self.aside };
        for (token, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(token) && Some(token) != also {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    /// Follows a token that took the reply from `before` to `after`, and settled `content`.
    pub fn follow(&mut self, token: u32, [before, after]: [Thinking; 2], content: &str) -> Result<(), Failure> {
        let aside = self.aside.take();
        self.think = None;
        let tokens = match (before, after) {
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
        self.matcher.consume_tokens(&tokens).map_err(failure)
    }
}

/// llguidance goes on to quote the grammar, which is ours and not the client's.
fn failure(cause: impl Display) -> Failure {
    Failure::Grammar(match cause.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no text can go on to match it".into(),
        line => line.into(),
    })
}
