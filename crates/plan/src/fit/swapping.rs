//! Models that take turns within one set of limits.

use crate::cost::plan::Plan;
use crate::fit::budget::Budget;

impl Budget {
    /// The indices of the models that must be unloaded for `newcomer` to fit, or `None` if it does not fit even alone.
    ///
    /// The plans are in the order in which they should go. One stays if the others that go make enough room without it.
    pub fn to_unload_for(&self, newcomer: &Plan) -> Option<Vec<usize>> {
        let fits_without = |going: &[usize]| {
            let staying = self.plans.iter().enumerate().filter(|(index, _)| !going.contains(index));
            let plans = staying.map(|(_, plan)| plan).chain([newcomer]).cloned().collect();
            Self { plans, limits: self.limits.clone() }.fits()
        };
        let mut going = (0..=self.plans.len()).map(|count| Vec::from_iter(0..count)).find(|it| fits_without(it))?;
        for place in (0..going.len()).rev() {
            let spared = going.remove(place);
            if !fits_without(&going) {
                going.insert(place, spared);
            }
        }
        Some(going)
    }
}
