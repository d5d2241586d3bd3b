//! Where later prompts are likely to part from one prompt, and so where snapshots of it are worth most.
//!
//! A later prompt resumes from the last snapshot before the place where it parts. Without that snapshot it would go back to
//! the one before. So a snapshot's *worth* is the chance that it is resumed from, times the tokens between the two.

use std::collections::BTreeMap;

/// The chances are rough, and only their ratios matter. This one is the first fork's: the conversation goes on.
pub(crate) const NEXT_TURN_CHANCE: f32 = 1.0;
/// Each of the next few forks', such as the end of the system prompt.
const NAMED_CHANCE: f32 = 0.1;
/// A third prompt parts where two have.
const SAME_PARTING_CHANCE: f32 = 0.5;
/// That of all the later forks together, which are the edges of messages.
const EDITED_MESSAGE_CHANCE: f32 = 0.15;
/// That of an edit at any token.
const EDITED_TOKEN_CHANCE: f32 = 0.15;
/// A client that has just edited a message is so many times likelier to do so again.
const EDITOR_FACTOR: f32 = 10.0;
/// Two prompts may agree for so many tokens into the text that changes, as two times of one day do.
const DRIFT_TOKENS: usize = 32;
/// The tokens before an edit that it may change, by merging with them.
const MERGED_TOKENS: usize = 2;

/// So many first forks get a snapshot whatever it is worth.
const REQUIRED_FORKS: usize = 3;
/// So many have a chance of their own.
const NAMED_FORKS: usize = 4;
/// The others are the edges of messages, from the last back. A question and its reply add so many.
const EDGES_PER_TURN: usize = 4;
/// From the end of one message to the start of the next is less than this.
const NEAR_TOKENS: usize = 16;

/// What it costs to stop a prompt's reading for a snapshot.
#[derive(Clone, Copy, Debug)]
pub struct CutCost {
    /// A pass ends at each multiple of this anyway.
    pub chunk_tokens: usize,
    /// Another pass takes about as long as reading so many more tokens.
    pub pass_tokens: usize,
}

impl CutCost {
    /// With the default chunk, and weights that are in memory.
    pub const USUAL: Self = Self { chunk_tokens: 512, pass_tokens: 8 };
}

/// What is known of a prompt as its reading starts.
#[derive(Clone, Copy)]
pub struct Outline<'a> {
    pub prompt: &'a [u32],
    /// Where later prompts may part from it, the likeliest first. With none, that is just before its last token.
    pub forks: &'a [usize],
    /// The most of it that an earlier prompt had too.
    pub shared_tokens: usize,
    pub cut_cost: CutCost,
}

impl Outline<'_> {
    /// Where the conversation's next prompt will part from it.
    pub(crate) fn next_turn(&self) -> usize {
        self.forks.first().copied().unwrap_or(self.prompt.len().saturating_sub(1))
    }

    /// Where its history ends, or 0 if its forks do not tell.
    pub(crate) fn latest_question(&self) -> usize {
        self.forks.get(NAMED_FORKS - 1).copied().unwrap_or(0)
    }

    /// Where a later prompt may have changed a message, each with its chance.
    fn likely_edits(&self, step: Step) -> Vec<(usize, f32)> {
        let edges = self.forks.get(NAMED_FORKS..).unwrap_or_default();
        let mut edits = Vec::new();
        let mut chance = EDITED_MESSAGE_CHANCE;
        if let Step::Edits { distance, is_repeated } = step {
            chance *= EDITOR_FACTOR;
            let as_many_tokens_back = self.next_turn().saturating_sub(distance + MERGED_TOKENS);
            edits.push((as_many_tokens_back, if is_repeated { NEXT_TURN_CHANCE } else { NAMED_CHANCE }));
            if let Some(edited) = edges.iter().position(|&edge| edge <= self.shared_tokens) {
                let as_many_messages_back = edges[edited.checked_sub(EDGES_PER_TURN).unwrap_or(edited)];
                edits.push((as_many_messages_back, SAME_PARTING_CHANCE));
            }
        }
        let weight = |rank: usize| 1.0 / (rank as f32 + 2.0).sqrt();
        let total_weight: f32 = (0..edges.len()).map(weight).sum();
        edits.extend(edges.iter().enumerate().map(|(rank, &edge)| (edge, chance * weight(rank) / total_weight)));
        edits
    }
}

/// How a prompt follows from earlier ones. Its client is likely to do the same next time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// It has all of an earlier prompt, and so much of its reply.
    GoesOn(Echo),
    /// It changes an earlier prompt of its conversation, so many tokens before that one's reply.
    Edits {
        distance: usize,
        /// That prompt did just the same, as when only the latest question ends with a reminder.
        is_repeated: bool,
    },
    /// It shares a system prompt or some other text, or nothing.
    Parts,
}

/// How much of a reply comes back in the next prompt as it was written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Echo {
    Whole,
    /// Its end is written otherwise, as a call may be.
    Start,
    /// As when its thinking is dropped.
    Nothing,
}

/// A position that is to have a snapshot.
#[derive(Clone, Copy, Debug)]
pub struct Fork {
    pub position: usize,
    /// That a later prompt resumes from it.
    pub(crate) chance: f32,
    /// It is not merely one of those that are spread along the prompt.
    pub is_named: bool,
}

impl Fork {
    /// One that another prompt is waiting for.
    pub fn awaited(position: usize) -> Self {
        Self { position, chance: NEXT_TURN_CHANCE, is_named: true }
    }
}

pub(crate) struct Demand {
    /// For each position that could have a snapshot: the chance that a prompt parts between it and the next.
    chances: BTreeMap<usize, f32>,
    /// The most useful first.
    required: Vec<usize>,
    parting: usize,
    cut_cost: CutCost,
}

impl Demand {
    /// `lost_end_chance` is that of a full pool taking pages from the prompt's end. `placed` moves a position back to one that
    /// can have a snapshot, given whether it is for the conversation's next turn.
    pub fn new(outline: Outline, step: Step, lost_end_chance: f32, placed: impl Fn(usize, bool) -> usize) -> Self {
        let tokens = outline.prompt.len();
        let mut chances = BTreeMap::new();
        let mut add = |position: usize, chance: f32| *chances.entry(position).or_default() += chance;

        let mut required = vec![placed(outline.next_turn(), true)];
        add(required[0], NEXT_TURN_CHANCE);
        for (rank, &fork) in outline.forks.iter().enumerate().take(NAMED_FORKS).skip(1) {
            let position = placed(fork, false);
            add(position, NAMED_CHANCE);
            if rank < REQUIRED_FORKS {
                required.push(position);
            }
        }

        let shared = outline.shared_tokens.min(tokens.saturating_sub(1));
        let parting = placed(shared, false);
        let parting_chance = match step {
            Step::GoesOn(_) => 0.0,
            Step::Edits { .. } => NAMED_CHANCE,
            Step::Parts => SAME_PARTING_CHANCE,
        };
        add(parting, parting_chance);
        add(placed(shared.saturating_sub(DRIFT_TOKENS), false), parting_chance / 2.0);

        for (position, chance) in outline.likely_edits(step) {
            let position = placed(position, false);
            // Two stops so close together pay only for a client that is known to edit.
            let is_crowded = required.iter().any(|&fork| (position + 1..position + NEAR_TOKENS).contains(&fork));
            if !is_crowded || matches!(step, Step::Edits { .. }) {
                add(position, chance);
            }
        }

        let stretch = CutCost::USUAL.chunk_tokens.next_multiple_of(outline.cut_cost.chunk_tokens);
        for start in (0..tokens).step_by(stretch) {
            let share = stretch.min(tokens - start) as f32 / tokens as f32;
            add(placed(start, false), (EDITED_TOKEN_CHANCE + lost_end_chance) * share);
        }
        Self { chances, required, parting, cut_cost: outline.cut_cost }
    }

    /// The positions, in order, that serve best with at most `most` snapshots. Each is one of those `taken`, or lies past
    /// the `held` tokens. Other conversations' snapshots have no say, so the load never moves a prompt's cuts.
    pub fn choose(&self, taken: &[usize], held: usize, most: usize) -> Vec<usize> {
        let ahead = self.chances.keys().filter(|&&position| position > held);
        let mut forks = self.shared_among(taken.iter().chain(ahead).copied().collect());

        let mut required = Vec::new();
        for &position in &self.required {
            let is_in_reach = position > held || taken.contains(&position);
            if is_in_reach && required.len() < most && !required.contains(&position) {
                required.push(position);
            }
        }
        loop {
            let worth = |index: usize| {
                let before = index.checked_sub(1).map_or(0, |before| forks[before].position);
                forks[index].chance * (forks[index].position - before) as f32
            };
            let is_over = forks.len() > most;
            let may_go = |&index: &usize| {
                let position = forks[index].position;
                let is_too_dear = position > held && worth(index) < self.tokens_to_cut_at(position);
                !required.contains(&position) && (is_over || is_too_dear)
            };
            let Some(least) = (0..forks.len()).filter(may_go).min_by(|&a, &b| worth(a).total_cmp(&worth(b))) else {
                return forks.iter().map(|fork| fork.position).collect();
            };
            let dropped = forks.remove(least);
            if least > 0 {
                forks[least - 1].chance += dropped.chance;
            }
        }
    }

    /// Where a pass ends anyway, only the copy is left to pay for.
    fn tokens_to_cut_at(&self, position: usize) -> f32 {
        let is_cut_anyway = position.is_multiple_of(self.cut_cost.chunk_tokens);
        (if is_cut_anyway { CutCost::USUAL.pass_tokens } else { self.cut_cost.pass_tokens }) as f32
    }

    /// The chance that each of these snapshots is resumed from, where the prompt has no others. They come back in order.
    pub fn shared_among(&self, mut positions: Vec<usize>) -> Vec<Fork> {
        positions.sort_unstable();
        positions.dedup();
        let fork = |(index, &position): (usize, &usize)| {
            let next = positions.get(index + 1).copied().unwrap_or(usize::MAX);
            let chance = self.chances.range(position..next).map(|(_, chance)| chance).sum();
            Fork { position, chance, is_named: position == self.parting || self.required.contains(&position) }
        };
        positions.iter().enumerate().map(fork).collect()
    }
}
