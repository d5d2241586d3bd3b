//! The plan's say before a download or an allocation.

use tare_formats::Source;
use tare_plan::{Choice, Note, Plan, Remedy, Split};

use crate::engine::Engine;
use crate::error::{Error, Result, Shortfall};
use crate::loading::machine::Machine;
use crate::loading::remedies::remedies;

/// One model's plan, which fits.
#[derive(Clone, Debug)]
pub struct Admission {
    machine: Machine,
    choice: Choice,
}

impl Admission {
    pub(crate) fn new(machine: Machine, choice: Choice) -> Result<Self> {
        if choice.budget.is_admitted() {
            Ok(Self { machine, choice })
        } else {
            Err(Error::DoesNotFit(Box::new(Shortfall { budget: choice.budget })))
        }
    }

    /// With every setting resolved.
    pub fn plan(&self) -> &Plan {
        &self.choice.budget.plans[0]
    }

    /// What was chosen, and whether the weights will page.
    pub fn notes(&self) -> &[Note] {
        &self.choice.notes
    }

    /// The split that [`crate::Device::Auto`] took because the GPU is too small for the whole model.
    pub fn chosen_split(&self) -> Option<Split> {
        self.notes().iter().find_map(|note| if let Note::Split(split) = note { Some(*split) } else { None })
    }

    /// Loads this very plan. The model's files must be on this machine.
    pub fn load(&self) -> Result<Engine> {
        self.machine.load(self.plan())
    }
}

impl Shortfall {
    /// The nearest changes that fit. `source` is where the model came from, and its neighbours' headers are read.
    pub fn remedies(&self, source: &Source) -> Vec<Remedy> {
        remedies(std::slice::from_ref(source), &self.budget)
    }
}
