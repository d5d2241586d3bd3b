//! The pool of pages that a scheduler's conversations share.

use tare_models::State;
use tare_quant::pages::{PAGE_TOKENS, Spans};
use tare_quant::tiers::{FIRST_TOKENS, WINDOW_TOKENS};

use crate::config::cache_type::CacheTypeError;
use crate::config::settings::Settings;
use crate::cost::cache::{CacheFormula, Held, Term};

/// Under a tiered type, so many different beginnings stay usable for each slot.
const HEADERS_PER_SLOT: usize = 4;
/// What the prefix index knows of a page: its tokens, its links, and for a first page a salt of up to 1 KiB.
const INDEX_BYTES_PER_PAGE: u64 = 1536;

/// Pages + slots + prefix headers. Computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolPlan {
    pub pages: usize,
    pub page_bytes: u64,
    pub slots: usize,
    /// What a slot has of its own: windows and recurrent state.
    pub slot_bytes: u64,
    /// Copies of what a tiered type needs beside its pages: the first tokens, and the keys' balance.
    pub headers: usize,
    pub header_bytes: u64,
}

impl PoolPlan {
    /// The part for `states`, which are some of the model's `all`.
    pub(crate) fn new(states: &[State], all: &CacheFormula, settings: &Settings) -> Result<Self, CacheTypeError> {
        let is_paged = |term: &Term| term.held != Held::State && settings.ring_tokens(term.window).is_none();
        let is_tiered = all.terms.iter().any(|term| is_paged(term) && term.kind.is_tiered());
        let one = Spans { is_tiered }.pages(settings.context_tokens);
        let pages = match settings.cache_tokens {
            Some(tokens) if all.terms.iter().any(is_paged) => tokens.div_ceil(PAGE_TOKENS).max(one),
            _ => one * settings.slots,
        };
        let headers = if is_tiered { HEADERS_PER_SLOT * settings.slots } else { 0 };
        let mut plan = Self { pages, page_bytes: 0, slots: settings.slots, slot_bytes: 0, headers, header_bytes: 0 };
        let context = settings.context_tokens as u64;
        for term in CacheFormula::planned(states, settings).terms {
            let bytes = |tokens: u64| term.bytes(tokens).map(|bytes| bytes.total());
            let unbounded = |tokens: usize| Term { window: None, ..term }.bytes(tokens as u64).map(|it| it.total());
            if !is_paged(&term) {
                plan.slot_bytes += bytes(context)?;
                continue;
            }
            // Past its window, a tiered type grows as any other does.
            plan.page_bytes += unbounded(WINDOW_TOKENS + PAGE_TOKENS)? - unbounded(WINDOW_TOKENS)?;
            if term.kind.is_tiered() {
                plan.slot_bytes += bytes(context.min(WINDOW_TOKENS as u64))?;
                plan.header_bytes += bytes(context.min(FIRST_TOKENS as u64))?;
            }
        }
        Ok(plan)
    }

    /// What its pages have room for, in all conversations together.
    pub fn tokens(&self) -> usize {
        self.pages * PAGE_TOKENS
    }

    pub fn total_bytes(&self) -> u64 {
        let parts = [(self.pages, self.page_bytes), (self.slots, self.slot_bytes), (self.headers, self.header_bytes)];
        parts.iter().fold(0, |total, &(count, bytes)| total.saturating_add(bytes.saturating_mul(count as u64)))
    }

    pub(crate) fn index_bytes(&self) -> u64 {
        INDEX_BYTES_PER_PAGE.saturating_mul(self.pages as u64)
    }
}
