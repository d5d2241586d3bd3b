//! Speculation: guess some tokens, and check them all in one pass over the weights. This decides what is guessed.
//!
//! No choice here can change a token, so each may go by the clock.

mod acceptance;
mod costs;
mod drafter;
mod lookup;

use std::time::{Duration, Instant};

use candle_core::Result;
use tare_plan::DraftPlan;

use self::acceptance::AcceptanceRate;
use self::costs::Costs;
use self::drafter::Drafter;
pub(crate) use self::drafter::Host;
use self::lookup::Lookup;
use crate::packing::Packing;

/// A drafter's guesses are classed by the probability that it gives them.
const CONFIDENCES: usize = 8;
/// The chance that is assumed of a guess before it is made.
const FURTHER_CHANCE: f32 = 0.7;
/// A lookup that promises this many tokens for a step's time is taken without asking the drafter.
const AMPLE_RATE: f32 = 1.8;
/// The steps that a drafter may lose before it rests, the most that it can save up, and its first and longest rests.
const ALLOWANCE: f32 = 2.0;
const MOST_CREDIT: f32 = 6.0;
const FIRST_REST: usize = 128;
const LONGEST_REST: usize = 4096;

pub(crate) struct Speculator {
    most_guesses: usize,
    is_fixed: bool,
    costs: Costs,
    lookup: Option<Lookup>,
    drafter: Option<Drafter>,
    acceptance_rates: [AcceptanceRate; CONFIDENCES],
    /// The class of each of the drafter's latest guesses, and the steps that they took. Empty if it was not asked.
    classes: Vec<usize>,
    spent: f32,
    /// The steps that the drafter has saved lately, less those that it has cost.
    credit: f32,
    /// The passes that it still sits out, and the length of its next rest.
    resting: usize,
    next_rest: usize,
}

impl Speculator {
    /// `None` where the plan has no guesses.
    pub fn load(plan: &DraftPlan, host: Host, packing: &mut Packing) -> crate::error::Result<Option<Self>> {
        if plan.tokens == 0 {
            return Ok(None);
        }
        let drafter = plan.drafter().map(|plan| Drafter::load(plan, host, packing));
        Ok(Some(Self {
            most_guesses: plan.tokens,
            is_fixed: plan.fixed_tokens.is_some(),
            costs: Costs::new(plan.tokens),
            lookup: plan.looks_up().then(Lookup::new),
            drafter: drafter.transpose()?,
            acceptance_rates: std::array::from_fn(|class| {
                AcceptanceRate::new((class as f32 + 0.5) / CONFIDENCES as f32)
            }),
            classes: Vec::with_capacity(plan.tokens),
            spent: 0.0,
            credit: ALLOWANCE,
            resting: 0,
            next_rest: FIRST_REST,
        }))
    }

    pub fn reads_states(&self) -> bool {
        self.drafter.as_ref().is_some_and(Drafter::is_predictor)
    }

    /// Takes the states of a conversation's last tokens, if it reads states.
    pub fn follow(&mut self, tokens: &[u32], states: &[f32]) -> Result<()> {
        self.drafter.iter_mut().filter(|it| it.is_predictor()).try_for_each(|it| it.follow(tokens, states))
    }

    pub fn fill(&mut self) -> Result<()> {
        self.drafter.iter_mut().try_for_each(Drafter::fill)
    }

    /// Adds up to `room` guesses to `row`, which holds the token that comes after `held`.
    pub fn guess(&mut self, held: &[u32], row: &mut Vec<u32>, room: usize, vocab: usize) -> Result<()> {
        let next = row[0];
        let most = if self.costs.needs_plain_step() && !self.is_fixed { 0 } else { room.min(self.most_guesses) };
        let mut looked_up = (0, 0.0);
        self.classes.clear();
        if let Some(lookup) = &mut self.lookup {
            lookup.search(held, next);
            let chances = lookup.guesses(held, next).take(most).map(|(_, chance)| chance);
            looked_up = if self.is_fixed { (chances.count(), 0.0) } else { self.costs.best(chances, 0.0) };
        }
        self.resting = self.resting.saturating_sub(1);
        let is_asked = most > 0 && self.resting == 0 && looked_up.1 < AMPLE_RATE;
        if !(is_asked && self.ask_drafter(held, row, most, vocab)?) {
            row.extend(self.lookup.iter().flat_map(|it| it.guesses(held, next)).take(looked_up.0).map(|it| it.0));
        }
        Ok(())
    }

    /// Returns whether there is a drafter that could follow. It goes on for as long as another guess is likely to pay.
    fn ask_drafter(&mut self, held: &[u32], row: &mut Vec<u32>, most: usize, vocab: usize) -> Result<bool> {
        let Some(drafter) = &mut self.drafter else { return Ok(false) };
        let started = Instant::now();
        if !drafter.catch_up(held, row[0])? {
            return Ok(false);
        }
        let mut all_right = 1.0;
        let mut guess_started = started;
        loop {
            let (token, probability) = drafter.guess(vocab)?;
            let class = ((probability * CONFIDENCES as f32) as usize).min(CONFIDENCES - 1);
            row.push(token);
            self.classes.push(class);
            all_right *= self.acceptance_rates[class].chance();
            let count = self.classes.len();
            // The first guess's time has the catching up in it.
            let guess_cost = self.costs.in_steps(guess_started.elapsed()).min(if count == 1 { 0.2 } else { f32::MAX });
            let further_cost = guess_cost + (self.costs.of(count + 1) - self.costs.of(count)).max(0.0);
            guess_started = Instant::now();
            if count == most || !self.is_fixed && all_right * FURTHER_CHANCE < further_cost || !drafter.go_on(token)? {
                break;
            }
        }
        self.spent = self.costs.in_steps(started.elapsed());
        if !self.is_fixed {
            let chances = self.classes.iter().map(|&class| self.acceptance_rates[class].chance());
            row.truncate(1 + self.costs.best(chances, self.spent).0);
        }
        Ok(true)
    }

    /// After the pass over `row`, of which the model kept `kept` tokens and then drew `drawn`. `held` came before the row.
    pub fn learn(&mut self, held: &[u32], row: &[u32], kept: usize, drawn: Option<u32>, time: Duration) {
        self.costs.note(row.len() - 1, time);
        let came = || row[1..kept].iter().copied().chain(drawn);
        self.lookup.iter_mut().for_each(|lookup| lookup.learn(held, row[0], came()));
        if self.classes.is_empty() || self.is_fixed {
            return;
        }
        for ((&class, &guess), token) in self.classes.iter().zip(&row[1..]).zip(came()) {
            self.acceptance_rates[class].note(guess == token);
        }
        let saved = kept as f32 - self.costs.of(row.len() - 1) - self.spent.min(ALLOWANCE / 2.0);
        self.credit = (self.credit + saved).min(MOST_CREDIT);
        if self.credit < 0.0 {
            self.credit = ALLOWANCE;
            self.resting = self.next_rest;
            self.next_rest = (2 * self.next_rest).min(LONGEST_REST);
        } else if self.credit == MOST_CREDIT {
            self.next_rest = FIRST_REST;
        }
    }
}
