//! How a prompt follows from those that the pool has had, and which snapshots its conversation has turned away from.
//!
//! Requests do not name their conversations, so this goes by their tokens. A mistake costs reading, and changes no result.

use std::collections::BTreeSet;

use super::Pool;
use super::index::Anchor;
use crate::snapshots::demand::{Echo, Outline, Step};

/// Prompts that share so many forks have a question and its reply in common, and not just a system prompt.
const SAME_CONVERSATION_FORKS: usize = 5;
/// So many tokens do not come twice by chance.
const TELLING_TOKENS: usize = 32;

pub(super) struct Lineage {
    pub step: Step,
    /// Snapshots of the same conversation, past the place where the prompt goes another way.
    pub abandoned: Vec<Anchor>,
}

impl Pool {
    pub(super) fn lineage(&self, outline: Outline, salt: Option<&str>) -> Lineage {
        let shared = outline.shared_tokens;
        let longest = Vec::from_iter(self.index.matches(outline.prompt, salt).filter(|found| found.shared >= shared));
        // The pages in which the prompt parts from earlier ones, and all that follow those.
        let onward =
            self.index.with_descendants(longest.iter().filter_map(|found| found.path.last().copied()).collect());

        let shared_forks = BTreeSet::from_iter(outline.forks.iter().filter(|&&fork| fork <= shared));
        let shares_a_turn = shared_forks.len() >= SAME_CONVERSATION_FORKS;
        let past = self.snapshots.keys().filter(|anchor| anchor.position > shared && onward.contains(&anchor.page));
        let abandoned = Vec::from_iter(past.filter(|&anchor| shares_a_turn || self.comes_again(anchor, outline)));

        let ends = onward.iter().filter_map(|&page| self.index.page(page).prompt_end);
        let step = match ends.filter(|end| end.position > shared).min_by_key(|end| end.position) {
            Some(edited) if shares_a_turn || !abandoned.is_empty() => {
                let distance = edited.position - shared;
                let is_repeated = matches!(edited.step, Step::Edits { distance: earlier, .. } if earlier == distance);
                Step::Edits { distance, is_repeated }
            }
            Some(_) => Step::Parts,
            None => match longest
                .iter()
                .filter_map(|found| self.index.last_prompt_end(&found.path))
                .map(|end| end.position)
                .max()
            {
                None => Step::Parts,
                Some(_) if onward.iter().all(|&page| self.ends_within(page, shared)) => Step::GoesOn(Echo::Whole),
                Some(reply) if shared >= reply + TELLING_TOKENS => Step::GoesOn(Echo::Start),
                Some(_) => Step::GoesOn(Echo::Nothing),
            },
        };
        Lineage { step, abandoned }
    }

    /// Whether the text just before a snapshot is in the prompt's history, past what the two share: the prompt is then of the
    /// same conversation, with an early message changed.
    fn comes_again(&self, anchor: Anchor, outline: Outline) -> bool {
        let path = self.index.path_to(anchor.page);
        let first_page = path.len().saturating_sub(2);
        let tokens = Vec::from_iter(path[first_page..].iter().flat_map(|&page| &self.index.page(page).tokens).copied());
        let before = &tokens[..tokens.len().min(anchor.position - self.spans.tokens(first_page))];
        let Some(text) = before.last_chunk::<TELLING_TOKENS>() else { return false };
        let history = outline.prompt.get(outline.shared_tokens..outline.latest_question()).unwrap_or_default();
        history.windows(TELLING_TOKENS).any(|window| window == text)
    }

    /// Whether a page has no token past a branch's first `tokens`.
    fn ends_within(&self, page: u32, tokens: usize) -> bool {
        let own_tokens = self.index.page(page).tokens.len();
        own_tokens == 0 || self.spans.tokens(self.index.path_to(page).len() - 1) + own_tokens <= tokens
    }
}
