//! Choosing the slots and the pool of models that a scheduler runs.
//!
//! Every model gets the same slots, and the same pool as far as its window has use for it. A *share* is each slot's part of a
//! pool whose size is open.

use crate::cost::plan::Plan;
use crate::error::Result;
use crate::fit::budget::{Budget, largest};

const USUAL_SLOTS: usize = 4;
const MOST_SLOTS: usize = 16;
/// Slots are given up before each one's share falls below this.
const USEFUL_TOKENS: usize = 4096;
/// Without a bound, the pool has this much for each slot, and for no fewer than the usual slots.
const MODEST_TOKENS: usize = 8192;
/// A chosen share is a multiple of this.
pub(crate) const TOKEN_STEP: usize = 256;

impl Budget {
    /// With these slots and this share, as far as each is open.
    pub(crate) fn with_pools(&self, slots: usize, share: usize) -> Result<Self> {
        self.changed(|plan, settings| {
            if settings.auto.slots {
                settings.slots = slots;
            }
            if !settings.auto.context {
                return;
            }
            let window = window_tokens(plan);
            // An embedding model holds a text only while it reads it.
            let chosen = if plan.spec().embeds() {
                MODEST_TOKENS.min(settings.slots * share).min(window)
            } else {
                settings.slots * share.min(window)
            };
            if settings.auto.cache_tokens {
                settings.cache_tokens = Some(chosen);
            }
            settings.context_tokens = window.min(settings.cache_tokens.unwrap_or(chosen));
        })
    }

    /// The size that they would get with no bound, if memory were no object.
    pub(crate) fn with_usual_pools(&self) -> Result<Self> {
        let slots = self.fixed_slots().unwrap_or(USUAL_SLOTS);
        self.with_pools(slots, modest_share(slots))
    }

    /// Room for one conversation.
    pub(crate) fn with_modest_pools(&self) -> Result<Self> {
        self.with_pools(1, MODEST_TOKENS)
    }

    /// Where nothing fits, these are the smallest pools that the settings allow.
    pub(crate) fn with_largest_pools(&self) -> Result<Self> {
        let bare = self.without_auto_drafts()?;
        if self.streams() {
            // Streamed experts have the first claim on what is left.
            let limits = self.limits.with_host(bare.with_pools(1, TOKEN_STEP)?.memory_beside_experts());
            let sized = Self { limits, ..bare }.grown(false)?.with_fitting_drafts()?;
            return Ok(Self { limits: self.limits.clone(), ..sized });
        }
        // A drafter has no claim on memory before a pool of the usual size, but it has before a larger one.
        let usual = bare.grown(false)?.with_fitting_drafts()?;
        if self.limits.is_bound && !self.limits.is_swapped { usual.grown(true) } else { Ok(usual) }
    }

    fn fixed_slots(&self) -> Option<usize> {
        self.plans.iter().find(|plan| !plan.settings.auto.slots).map(|plan| plan.settings.slots)
    }

    /// As far as the usual size. If it `fills_memory`, the pool goes on to a window for each slot, and then the slots grow.
    fn grown(&self, fills_memory: bool) -> Result<Self> {
        let fits = |slots, share| self.with_pools(slots, share).is_ok_and(|budget| budget.fits());
        let most_slots = |most: usize, share| {
            self.fixed_slots().or_else(|| (1..=most).rev().find(|&slots| fits(slots, share))).unwrap_or(1)
        };
        let window = self.plans.iter().map(window_tokens).max().unwrap_or(USEFUL_TOKENS);
        let slots = most_slots(USUAL_SLOTS, window.min(USEFUL_TOKENS));
        let most_share = if fills_memory { window } else { window.min(modest_share(slots)) };
        let steps = largest(most_share.div_ceil(TOKEN_STEP), |steps| fits(slots, steps * TOKEN_STEP));
        let share = TOKEN_STEP * steps.max(1);
        self.with_pools(if fills_memory { most_slots(MOST_SLOTS, share) } else { slots }, share)
    }
}

fn modest_share(slots: usize) -> usize {
    (MODEST_TOKENS * USUAL_SLOTS / slots.min(USUAL_SLOTS)).next_multiple_of(TOKEN_STEP)
}

fn window_tokens(plan: &Plan) -> usize {
    plan.spec().window_tokens().unwrap_or(USEFUL_TOKENS)
}
