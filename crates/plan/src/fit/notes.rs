//! What the planner has chosen, for the caller to put in its own words.

use crate::config::choices::Streaming;
use crate::config::split::Split;
use crate::cost::plan::Plan;
use crate::fit::budget::Budget;

/// An index counts among the budget's plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The context of a conversation that has its cache to itself.
    Context { tokens: usize, limit: ContextLimit },
    /// The type of this model's cache, and of each other that was open.
    CacheType { index: usize },
    /// No type is small enough, so the starting one stays.
    NoCacheType,
    /// The GPU is too small for all of the models.
    Split(Split),
    /// This model fits only with its experts on disk.
    Streams { index: usize },
    /// This model was to stream, but has no experts in main memory.
    NothingToStream { index: usize },
    /// This model is left to read only text, since its tower would take so much more.
    NoRoomForTower { index: usize, bytes: u64 },
    /// The weights do not all fit in free memory, and so will be read from disk again and again.
    Pages,
    /// The plans are within their bound, but the system does not have that much free.
    OverFreeMemory,
}

/// What kept a context from being longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextLimit {
    Memory,
    Window,
    /// It is the most that is chosen unasked.
    Default,
}

impl Note {
    /// Where the plans are refused, nothing has been chosen that is worth telling.
    pub(crate) fn all(asked: &Budget, chosen: &Budget) -> Vec<Self> {
        let mut notes = Vec::new();
        if chosen.is_admitted() && asked.any(|settings| settings.auto.context && !settings.is_pooled) {
            notes.push(Self::context(chosen));
        }
        let has_open_cache = |plan: &Plan| plan.settings.auto.key_type || plan.settings.auto.value_type;
        if let Some(index) = asked.plans.iter().position(has_open_cache) {
            notes.push(if chosen.fits() { Self::CacheType { index } } else { Self::NoCacheType });
        }
        if let Some((before, after)) = asked.plans.first().zip(chosen.plans.first())
            && before.split() != after.split()
        {
            notes.push(Self::Split(after.split()));
        }
        for (index, (before, after)) in asked.plans.iter().zip(&chosen.plans).enumerate() {
            match (before.settings.streaming, after.stream()) {
                (Streaming::Auto, Some(_)) => notes.push(Self::Streams { index }),
                (Streaming::On, None) => notes.push(Self::NothingToStream { index }),
                _ => {}
            }
        }
        if chosen.is_admitted() && !chosen.fits() {
            notes.push(Self::Pages);
        } else if chosen.fits() && chosen.total_bytes() > chosen.limits.free_bytes {
            notes.push(Self::OverFreeMemory);
        }
        notes
    }

    fn context(chosen: &Budget) -> Self {
        let tokens = chosen.context_tokens();
        let limit = if tokens < chosen.roomy_tokens() {
            ContextLimit::Memory
        } else if Some(tokens) == chosen.window_tokens() {
            ContextLimit::Window
        } else {
            ContextLimit::Default
        };
        Self::Context { tokens, limit }
    }
}
