//! Closes a reply's thinking when its budget is spent, or when it repeats itself without end.

use tare_text::{Thinking, Tokenizer};

/// The longest passage whose repetition is noticed.
const LONGEST_PERIOD_TOKENS: usize = 2048;
/// A loop has at least this many tokens, and this many copies of its passage. Tables and long numbers stay under that.
const LOOP_TOKENS: usize = 400;
const LOOP_COPIES: usize = 4;

pub(crate) struct ThinkingLimit {
    budget_tokens: Option<usize>,
    thought_tokens: usize,
    /// For each distance, from 1 up, how many of the latest tokens in a row equal the token that far before them.
    matches: Vec<u16>,
    has_looped: bool,
}

impl ThinkingLimit {
    pub fn new(budget_tokens: Option<usize>) -> Self {
        Self { budget_tokens, thought_tokens: 0, matches: Vec::new(), has_looped: false }
    }

    pub fn has_looped(&self) -> bool {
        self.has_looped
    }

    /// Once the thinking is to end, leaves in `logits` only the token that closes it, and keeps it from opening again.
    pub fn steer(&self, tokenizer: &Tokenizer, thinking: Thinking, last_token: Option<u32>, logits: &mut [f32]) {
        let is_spent = self.budget_tokens.is_some_and(|budget| self.thought_tokens >= budget);
        if !is_spent && !self.has_looped {
            return;
        }
        let rethinking = last_token.and_then(|last| tokenizer.rethinking_token(last));
        if let Some(logit) = rethinking.and_then(|token| logits.get_mut(token as usize)) {
            *logit = f32::NEG_INFINITY;
        } else if thinking == Thinking::Open
            && let Some(close) = tokenizer.think_end_token()
        {
            for (token, logit) in (0..).zip(logits) {
                *logit = if token == close { 0.0 } else { f32::NEG_INFINITY };
            }
        }
    }

    /// Follows the last of a reply's `tokens`, which was drawn while its thinking was open.
    pub fn follow(&mut self, tokens: &[u32]) {
        let Some((&token, earlier)) = tokens.split_last() else { return };
        self.matches.resize(self.thought_tokens.min(LONGEST_PERIOD_TOKENS), 0);
        self.thought_tokens += 1;
        for (index, (matches, &before)) in self.matches.iter_mut().zip(earlier.iter().rev()).enumerate() {
            *matches = if before == token { matches.saturating_add(1) } else { 0 };
            let period = index + 1;
            self.has_looped |= usize::from(*matches) + period >= LOOP_TOKENS.max(LOOP_COPIES * period);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `tokens` have been followed when a loop is noticed.
    fn noticed_after(tokens: impl Iterator<Item = usize>) -> Option<usize> {
        let tokens: Vec<u32> = tokens.map(|token| token as u32).collect();
        let mut limit = ThinkingLimit::new(None);
        (1..=tokens.len()).find(|&count| {
            limit.follow(&tokens[..count]);
            limit.has_looped()
        })
    }

    #[test]
    fn an_exact_loop_is_noticed_after_400_tokens_and_four_copies() {
        for (period, tokens) in [(1, 400), (7, 400), (100, 400), (101, 404), (2048, 8192)] {
            let lead_in = 10_000..10_050;
            assert_eq!(noticed_after(lead_in.chain((0..9000).map(|at| at % period))), Some(50 + tokens), "{period}");
        }
    }

    #[test]
    fn thinking_that_changes_as_it_repeats_is_no_loop() {
        let numbered_rows = (0..9000).map(|at| if at % 300 == 0 { 1000 + at } else { 7 });
        assert_eq!(noticed_after(numbered_rows), None);
    }
}
