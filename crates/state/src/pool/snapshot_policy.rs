//! Which snapshots a pool keeps: those whose loss would cost the most reading.
//!
//! Each prompt gives the snapshots along it their chances, from its [`Demand`]. A chance then fades as other prompts come.
//! When the store is full, the snapshot that is worth least goes, and its chance passes to the one before it.

use candle_core::Result;
use tare_quant::tiers::{self, BLOCK_TOKENS, FIRST_TOKENS};

use super::Pool;
use super::index::Anchor;
use super::index::PromptEnd;
use super::interest::Interest;
use super::lineage::Lineage;
use crate::part::state_parts;
use crate::sequence::{Sequence, whole_blocks};
use crate::snapshots::copies::Saved;
use crate::snapshots::demand::{Demand, Echo, Fork, NEXT_TURN_CHANCE, Outline, Step};

/// A reply is mostly rewritten near its end, so each new page of it leaves this much of the earlier pages' chances.
const KEPT_PER_PAGE: f32 = 0.3;
/// What is left of the chances within and just before a reply, once there is a snapshot of it that is expected to serve.
const KEPT_IF_ECHOED: f32 = 0.1;

/// A reply comes back in another way than the last one did.
const OTHER_ECHO_CHANCE: f32 = 0.05;
/// It comes back whole, where no last one tells.
const UNKNOWN_ECHO_CHANCE: f32 = 0.4;

/// That a reply comes back in this way, after a prompt that took that step.
fn chance_of(echo: Echo, step: Step) -> f32 {
    match (step, echo) {
        (Step::GoesOn(last), _) if last == echo => NEXT_TURN_CHANCE,
        (Step::GoesOn(_), _) => OTHER_ECHO_CHANCE,
        (_, Echo::Start) => UNKNOWN_ECHO_CHANCE / 2.0,
        _ => UNKNOWN_ECHO_CHANCE,
    }
}

impl Pool {
    /// For a sequence that has just been started: decides where its prompt has snapshots. Those at or before the tokens that
    /// it holds are there already.
    pub fn plan_snapshots(&mut self, sequence: &Sequence, outline: Outline, salt: Option<&str>) -> Vec<Fork> {
        if self.snapshots.saved.is_empty() {
            return Vec::new();
        }
        self.prompts += 1;
        let Lineage { step, abandoned } = self.lineage(outline, salt);
        for index in self.find_snapshots(|anchor| abandoned.contains(&anchor)) {
            self.snapshots.saved[index].note.abandon();
        }
        if let Some(Anchor { page, position }) = self.anchor(&sequence.table, outline.next_turn()) {
            self.index.page_mut(page).prompt_end = Some(PromptEnd { position, step });
        }

        // The more of the pool a prompt takes, the sooner others push it out.
        let lost_end_chance = sequence.table.len() as f32 / self.index.pages.len() as f32;
        let demand = Demand::new(outline, step, lost_end_chance, |position, is_for_next_turn| {
            let read_tokens = if is_for_next_turn { None } else { Some(outline.prompt.len()) };
            self.place_fork(position, read_tokens).unwrap_or(position)
        });
        let held = sequence.tokens().len();
        let taken = self.adopt_snapshots(sequence);
        let chosen = demand.choose(&taken, held, self.snapshots.capacity());
        let forks = demand.shared_among([taken, chosen].concat());
        for fork in forks.iter().filter(|fork| fork.position <= held) {
            if let Some(anchor) = self.anchor(&sequence.table, fork.position) {
                self.set_chance(anchor, fork.chance);
            }
        }
        forks
    }

    /// Where a snapshot that is wanted at `fork` can be of use. One for other sequences has to be in pages that are full by
    /// the time `read_tokens` are. `None` if there are to be no snapshots.
    pub fn place_fork(&self, fork: usize, read_tokens: Option<usize>) -> Option<usize> {
        let retired = read_tokens.map_or(usize::MAX, |tokens| FIRST_TOKENS + tiers::blocks(tokens) * BLOCK_TOKENS);
        let edges = [whole_blocks(fork.min(retired)), whole_blocks(fork)];
        let placed = edges.into_iter().find(|&edge| self.spans.is_tiered && edge > 0).unwrap_or(fork);
        if self.snapshots.saved.is_empty() { None } else { Some(placed) }
    }

    /// Saves the state of a sequence that has reached `fork`, if that is worth a place.
    pub fn snapshot(&mut self, sequence: &Sequence, fork: Fork) -> Result<()> {
        self.offer(sequence, fork.chance)
    }

    /// The same after each token of a reply, where that fills a page.
    pub fn snapshot_in_reply(&mut self, sequence: &Sequence) -> Result<()> {
        let held = sequence.tokens().len();
        if held != self.spans.tokens(self.spans.page_of(held)) {
            return Ok(());
        }
        let Some(PromptEnd { position, step }) = self.index.last_prompt_end(&sequence.table) else { return Ok(()) };
        // Where this snapshot is expected to serve, it stands in for the one before the reply too.
        let first = if step == Step::GoesOn(Echo::Start) { position } else { position + 1 };
        self.scale_chances(sequence, first, KEPT_PER_PAGE);
        self.offer(sequence, chance_of(Echo::Start, step))
    }

    /// The same for a sequence whose task has ended. Its slot may go to another conversation before this one goes on.
    pub fn snapshot_at_end(&mut self, sequence: &Sequence) -> Result<()> {
        let held = sequence.tokens().len();
        let Some(PromptEnd { position, step }) = self.index.last_prompt_end(&sequence.table) else { return Ok(()) };
        if self.place_fork(held, None) != Some(held) {
            return Ok(());
        }
        if step == Step::GoesOn(Echo::Whole) && position < held {
            self.scale_chances(sequence, position, KEPT_IF_ECHOED);
        }
        self.offer(sequence, chance_of(Echo::Whole, step))
    }

    /// Those of a sequence's snapshots from position `first` on.
    fn scale_chances(&mut self, sequence: &Sequence, first: usize, factor: f32) {
        for index in self.find_snapshots(|anchor| anchor.position >= first && self.lies_on(anchor, &sequence.table)) {
            self.snapshots.saved[index].note.scale(factor);
        }
    }

    fn offer(&mut self, sequence: &Sequence, chance: f32) -> Result<()> {
        let Some(anchor) = self.anchor(&sequence.table, sequence.tokens().len()) else { return Ok(()) };
        if self.snapshots.saved.is_empty() || !sequence.can_resume() {
            return Ok(());
        }
        let known = self.snapshots.saved.iter().find(|saved| saved.key == Some(anchor));
        let chance = known.map_or(chance, |saved| chance.max(saved.note.chance_at(self.prompts)));
        if known.is_some() || self.make_room(anchor, chance) {
            if self.snapshots.touch(anchor).is_none() {
                self.snapshots.save(anchor, &state_parts(&sequence.fixed), |_| false)?;
            }
            self.set_chance(anchor, chance);
        }
        Ok(())
    }

    /// Empties a place for a new snapshot, unless all that are there are worth more. Returns whether it has one.
    fn make_room(&mut self, new: Anchor, new_chance: f32) -> bool {
        let mut anchors: Vec<Anchor> = self.snapshots.keys().collect();
        let capacity = self.snapshots.capacity();
        if anchors.len() < capacity {
            return true;
        }
        let mut chances: Vec<f32> = self.snapshots.saved.iter().map(|it| it.note.chance_at(self.prompts)).collect();
        anchors.push(new);
        chances.push(new_chance);
        let parents = Vec::from_iter(anchors.iter().map(|&anchor| self.parent_of(anchor, anchors.iter().copied())));
        let worth = |index: usize| {
            let before = parents[index].map_or(0, |parent| parent.position);
            chances[index] * (anchors[index].position - before) as f32
        };
        // One that the next turn is expected to resume from is always taken.
        let candidates = if new_chance >= NEXT_TURN_CHANCE { 0..capacity } else { 0..capacity + 1 };
        let least = candidates.min_by(|&a, &b| worth(a).total_cmp(&worth(b))).expect("the store is not empty");
        if let Some(parent) = parents[least] {
            self.add_chance(parent, chances[least]);
        }
        self.snapshots.forget(|anchor| anchor == anchors[least]);
        least < capacity
    }

    /// Of `anchors`, the last that comes before `child` in its conversation.
    fn parent_of(&self, child: Anchor, anchors: impl Iterator<Item = Anchor>) -> Option<Anchor> {
        let path = self.index.path_to(child.page);
        let earlier = anchors.filter(|&anchor| anchor.position < child.position && self.lies_on(anchor, &path));
        earlier.max_by_key(|anchor| anchor.position)
    }

    /// Whether `path` spells the tokens that a snapshot has read. Its last page may be a copy of the snapshot's.
    fn lies_on(&self, anchor: Anchor, path: &[u32]) -> bool {
        let place = self.spans.page_of(anchor.position - 1);
        let tokens = anchor.position - self.spans.tokens(place);
        path.get(place).is_some_and(|&page| self.index.start_alike(page, anchor.page, tokens))
    }

    /// Their places in the store.
    fn find_snapshots(&self, is_wanted: impl Fn(Anchor) -> bool) -> Vec<usize> {
        (0..self.snapshots.capacity())
            .filter(|&index| self.snapshots.saved[index].key.is_some_and(&is_wanted))
            .collect()
    }

    /// Ties the snapshots of a sequence's tokens to its own pages, which will outlast any copies of them. Returns their
    /// positions.
    fn adopt_snapshots(&mut self, sequence: &Sequence) -> Vec<usize> {
        let mut positions = Vec::new();
        let is_held =
            |anchor: Anchor| anchor.position <= sequence.tokens().len() && self.lies_on(anchor, &sequence.table);
        for index in self.find_snapshots(is_held) {
            let Some(Anchor { position, .. }) = self.snapshots.saved[index].key else { continue };
            let is_duplicate = positions.contains(&position);
            self.snapshots.saved[index].key = if is_duplicate { None } else { self.anchor(&sequence.table, position) };
            positions.push(position);
        }
        positions
    }

    /// For a page that is about to be evicted: the chances of its snapshots pass to the one before them.
    pub(super) fn pass_on_chances(&mut self, page: u32) {
        for index in self.find_snapshots(|anchor| anchor.page == page) {
            let Saved { key: anchor, note: interest, .. } = self.snapshots.saved[index];
            let others = self.snapshots.keys().filter(|other| other.page != page);
            if let Some(parent) = anchor.and_then(|anchor| self.parent_of(anchor, others)) {
                self.add_chance(parent, interest.chance_at(self.prompts));
            }
        }
    }

    fn set_chance(&mut self, anchor: Anchor, chance: f32) {
        if let Some(interest) = self.snapshots.note_mut(anchor) {
            *interest = Interest::new(chance, self.prompts);
        }
    }

    fn add_chance(&mut self, anchor: Anchor, chance: f32) {
        for index in self.find_snapshots(|other| other == anchor) {
            self.snapshots.saved[index].note.add(chance, self.prompts);
        }
    }
}
