//! The planner. The order in which open settings are chosen is written here and nowhere else.

use crate::config::choices::{Backing, Draft, Pack, Streaming};
use crate::config::settings::Settings;
use crate::cost::plan::Plan;
use crate::error::Result;
use crate::fit::budget::Budget;
use crate::fit::limits::Limits;
use crate::fit::notes::Note;

/// Plans with every setting resolved. They are the ones to load, if [`Budget::is_admitted`].
#[derive(Clone, Debug)]
pub struct Choice {
    pub budget: Budget,
    /// What was chosen, for the caller to tell its user.
    pub notes: Vec<Note>,
}

/// Settles what the settings of `plans` leave open. Each choice takes the earlier ones as given:
///
/// 1. the cache type, for a context or a pool of the usual size;
/// 2. the context, or the slots and their pool;
/// 3. the split with a GPU that is too small, and then the size again;
/// 4. the drafters;
/// 5. if that does not fit, streamed experts, and all of the above again;
/// 6. if that is not admitted either, a context under the usual one;
/// 7. the caches of streamed experts;
/// 8. packing.
///
/// Where nothing fits, the result is what came of the first four. All of that is done with the image towers that are open, and
/// without. They stay if they fit, and cost the text nothing but context past the usual and spare slots.
pub fn choose(plans: Vec<Plan>, limits: Limits) -> Result<Choice> {
    let asked = Budget { plans, limits };
    let seeing = with_towers_settled(&asked)?;
    let has_open_tower = |plan: &Plan| plan.settings.auto.tower && plan.vision().is_some();
    let Some(index) = asked.plans.iter().position(has_open_tower) else { return Ok(seeing) };
    let mut blind = with_towers_settled(&asked.changed(|_, settings| {
        if settings.auto.tower {
            settings.image_tokens = 0;
        }
    })?)?;
    if seeing.budget.fits() && seeing.budget.plans.iter().zip(&blind.budget.plans).all(serves_text_as_well) {
        return Ok(seeing);
    } else if blind.budget.is_admitted() {
        blind.notes.push(Note::NoRoomForTower { index, bytes: asked.plans[index].vision_bytes() });
    }
    Ok(blind)
}

fn serves_text_as_well((plan, other): (&Plan, &Plan)) -> bool {
    let usual_tokens = other.settings.context_tokens.min(Settings::default().context_tokens);
    plan.settings.context_tokens >= usual_tokens
        && plan.settings.cache_types() == other.settings.cache_types()
        && plan.settings.gpu == other.settings.gpu
        && plan.stream().is_some() == other.stream().is_some()
}

fn with_towers_settled(asked: &Budget) -> Result<Choice> {
    let asked = asked.changed(|_, settings| {
        settings.auto.draft |= settings.draft == Draft::Auto;
        if settings.backing == Backing::Random && settings.auto.draft {
            // Random weights have no prediction layer, and no text to draft.
            settings.auto.draft = false;
            settings.draft = Draft::Off;
        }
    })?;
    let mut budget = arranged(&asked)?;
    if !budget.fits() && asked.any(|settings| settings.streaming == Streaming::Auto) {
        let streamed = asked.streaming().map(|least| arranged(&least)).transpose()?;
        if let Some(streamed) = streamed.filter(Budget::fits) {
            budget = streamed;
        }
    }
    budget = budget.with_packing_decided()?;
    if !budget.is_admitted() {
        budget = shortened(&asked)?.unwrap_or(budget);
    }
    let budget = budget.with_full_expert_caches()?.with_packing_decided()?;
    Ok(Choice { notes: Note::all(&asked, &budget), budget })
}

/// Choices 1 to 4.
fn arranged(asked: &Budget) -> Result<Budget> {
    let typed = with_best_cache(&asked.at_usual_size()?).unwrap_or_else(|| asked.clone());
    let sized = typed.sized()?;
    if sized.fits() || !typed.any(|settings| settings.auto.split) {
        return Ok(sized);
    }
    // One conversation of a useful length has a claim on the GPU before the last of the weights.
    match typed.at_modest_size()?.fastest_split() {
        Some(split) => split.sized(),
        None => Ok(sized),
    }
}

/// Choice 1. `None` if the type is not open, or if none is small enough.
fn with_best_cache(usual: &Budget) -> Option<Budget> {
    if !usual.any(|settings| settings.auto.key_type || settings.auto.value_type) {
        return None;
    }
    usual.cache_types_by_quality().iter().find_map(|&kind| usual.with_auto_cache(kind).ok().filter(Budget::fits))
}

/// Choice 6. A pool has already been made as small as it can be.
fn shortened(asked: &Budget) -> Result<Option<Budget>> {
    if !asked.any(|settings| settings.auto.context && !settings.is_pooled) {
        return Ok(None);
    }
    for tokens in asked.short_contexts() {
        let fixed = asked.changed(|_, settings| settings.auto.context = false)?.at_context(tokens)?;
        let budget = arranged(&fixed)?;
        if budget.fits() {
            return Ok(Some(budget));
        }
    }
    Ok(None)
}

impl Budget {
    fn is_pooled(&self) -> bool {
        self.any(|settings| settings.is_pooled)
    }

    fn at_usual_size(&self) -> Result<Self> {
        if self.is_pooled() && !self.streams() {
            self.with_usual_pools()
        } else {
            // Beside streamed experts a pool gets little memory, so a smaller type would not buy it more slots.
            self.at_modest_size()
        }
    }

    fn at_modest_size(&self) -> Result<Self> {
        if self.is_pooled() { self.with_modest_pools() } else { self.with_usual_context() }
    }

    /// Choices 2 and 4.
    fn sized(&self) -> Result<Self> {
        if self.is_pooled() { self.with_largest_pools() } else { self.with_longest_context() }
    }

    /// Choice 8. A plan is left with [`Pack::Auto`] only where its weights are mapped first, so that packing can stop if the
    /// system runs short meanwhile.
    fn with_packing_decided(&self) -> Result<Self> {
        let has_room = self.total_bytes() <= self.limits.free_bytes.min(self.limits.host_bytes);
        self.changed(|plan, settings| {
            settings.pack = match settings.pack {
                Pack::Auto if !plan.can_map() => Pack::On,
                Pack::Auto if !has_room => Pack::Off,
                other => other,
            };
        })
    }
}
