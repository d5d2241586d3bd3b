//! One pool of pages for all of a scheduler's sequences, so that a prefix is stored once.
//!
//! A sequence *holds* its pages from [`Pool::start`] to [`Pool::release`]. After that it still lists them, and can go on
//! from where it was unless one has been taken for other use. Snapshots of fixed states are the pool's too.

mod index;
mod interest;
mod lineage;
mod snapshot_policy;

use candle_core::{Device, Error, Result, bail};
use tare_models::Memory;
use tare_plan::{PoolPlan, Settings};
use tare_quant::pages::{PAGE_TOKENS, Spans};
use tare_quant::tiers::BLOCK_TOKENS;

use self::index::Anchor;
use self::index::Index;
use self::interest::Interest;
use crate::ledger::storage_bytes;
use crate::part::state_parts;
use crate::sequence::{Sequence, whole_blocks};
use crate::snapshots::copies::Copies;

pub struct Pool {
    index: Index,
    spans: Spans,
    /// A ring that no snapshot holds is in no page either, so only its own sequence can go on from it.
    has_unsaved_rings: bool,
    has_fixed_state: bool,
    snapshots: Copies<Anchor, Interest>,
    headers: Copies<Anchor>,
    page_bytes: u64,
    /// Those that snapshots have been planned for.
    prompts: u64,
}

/// A prompt's first tokens, which need not be read.
#[derive(Clone, Debug, Default)]
pub struct Prefix {
    pub tokens: usize,
    /// What the pool shares with the prompt, usable or not.
    pub shared_tokens: usize,
    path: Vec<u32>,
    /// The sequence that is to start with it still has its windows.
    is_own: bool,
}

/// Read from the pool's tensors and its index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolLedger {
    pub page_bytes: u64,
    /// Pages that a running task holds, pages that keep a prefix for later, and the rest.
    pub held_pages: usize,
    pub idle_pages: usize,
    pub free_pages: usize,
    /// Those that are full, each counted once. A tiered type's first pages hold no block, and are left out.
    pub full_pages: usize,
    pub header_bytes: u64,
    /// Of the snapshots that have been taken.
    pub snapshot_bytes: u64,
}

impl Pool {
    /// Allocates what the plan lists, and returns the pool with a sequence for each slot.
    pub fn new<'a>(
        states: impl Iterator<Item = (Memory, Option<&'a Device>)>,
        settings: &Settings,
        plan: &PoolPlan,
    ) -> Result<(Self, Vec<Sequence>)> {
        let pages = u32::try_from(plan.pages).map_err(Error::msg)?;
        let sequences = Sequence::in_pool(states, settings, plan.pages)?;
        let first = &sequences[0];
        let pool = Self {
            index: Index::new(pages),
            spans: first.spans(),
            has_unsaved_rings: first.has_unsaved_rings(),
            has_fixed_state: !first.fixed.is_empty(),
            snapshots: Copies::new(settings.snapshots * settings.slots, &state_parts(&first.fixed))?,
            headers: Copies::new(plan.headers, &first.header_parts())?,
            page_bytes: first.page_bytes(),
            prompts: 0,
        };
        Ok((pool, sequences))
    }

    pub fn has_fixed_state(&self) -> bool {
        self.has_fixed_state
    }

    /// Whether a shared prefix can end only at a snapshot or at the edge of a block, where a fresh run is cut too.
    pub fn has_own_cuts(&self) -> bool {
        self.has_fixed_state || self.spans.is_tiered
    }

    /// The most that any sequence can start `prompt` with. `wanted` says how much of what a branch shares is of use.
    pub fn find(&self, prompt: &[u32], salt: Option<&str>, wanted: impl Fn(usize) -> usize) -> Prefix {
        let mut best = Prefix::default();
        if self.has_unsaved_rings {
            return best;
        }
        for found in self.index.matches(prompt, salt) {
            let has_header = self.headers.keys().any(|anchor| anchor.page == found.path[0]);
            let by_pages = |length: usize| match self.spans.is_tiered {
                true if has_header => whole_blocks(length),
                true => 0,
                false => length,
            };
            let tokens = self.resumable(&found.path, wanted(found.shared), None, by_pages);
            best.shared_tokens = best.shared_tokens.max(found.shared);
            if tokens > best.tokens {
                best = Prefix { tokens, path: found.path, ..best };
            }
        }
        best
    }

    /// The most of its first `length` tokens that an idle sequence can itself go on from.
    pub fn own_prefix(&self, sequence: &Sequence, length: usize) -> Prefix {
        let live = sequence.can_resume().then_some(sequence.tokens().len());
        let tokens = self.resumable(&sequence.table, length, live, |length| sequence.reusable_by_caches(length));
        Prefix { tokens, shared_tokens: length, path: sequence.table.to_vec(), is_own: true }
    }

    /// `by_pages` gives the most of a length that the keys and values allow. `live` has its fixed state at hand.
    fn resumable(&self, path: &[u32], length: usize, live: Option<usize>, by_pages: impl Fn(usize) -> usize) -> usize {
        if !self.has_fixed_state {
            return by_pages(length);
        }
        let saved = self.snapshots.keys().filter(|&anchor| self.anchor(path, anchor.position) == Some(anchor));
        let known = saved.map(|anchor| anchor.position).chain(live);
        known.filter(|&position| position <= length && by_pages(position) == position).max().unwrap_or(0)
    }

    fn anchor(&self, path: &[u32], position: usize) -> Option<Anchor> {
        Some(Anchor { page: *path.get(self.spans.page_of(position.checked_sub(1)?))?, position })
    }

    /// Whether a sequence can start with `prefix` and grow to `tokens`, and leave some pages spare.
    pub fn has_room(&self, prefix: &Prefix, tokens: usize, spare_pages: usize) -> bool {
        let full = prefix.path.iter().take(self.spans.page_of(prefix.tokens));
        let shared = full.filter(|&&page| self.index.page(page).holders > 0).count();
        self.spans.pages(tokens) - shared + spare_pages <= self.index.spare_pages()
    }

    /// Makes an idle sequence hold `prefix`, with pages for all of `prompt`, for which there must be room. After an
    /// error it has to be discarded.
    pub fn start(
        &mut self,
        sequence: &mut Sequence,
        prefix: &Prefix,
        prompt: &[u32],
        salt: Option<&str>,
    ) -> Result<()> {
        let Prefix { tokens, ref path, is_own, .. } = *prefix;
        let full = self.spans.page_of(tokens);
        let kept = match path.get(full).map(|&page| self.index.page(page)) {
            _ if tokens == 0 => 0,
            // Pages that are not full are its own.
            _ if self.spans.is_tiered && is_own && sequence.full_pages_within(tokens) == sequence.full_pages() => {
                self.spans.pages(tokens)
            }
            Some(last) if !self.spans.is_tiered && last.holders == 0 && last.tokens.len() == tokens % PAGE_TOKENS => {
                self.spans.pages(tokens)
            }
            _ => full,
        };
        let is_live = is_own && tokens == sequence.tokens().len() && sequence.can_resume();
        let keeps_windows = is_own && tokens > 0 && sequence.full_pages_within(tokens) == sequence.full_pages();
        self.free_unwritten(sequence, if is_own { kept } else { 0 });
        let mut table = path[..kept].to_vec();
        table.iter().for_each(|&page| self.index.hold(page));
        sequence.set_table(&table)?;

        if tokens == 0 {
            sequence.clear()?;
        } else if self.has_fixed_state
            && !is_live
            && let Some(anchor) = self.anchor(path, tokens)
        {
            self.snapshots.restore(anchor, &state_parts(&sequence.fixed))?;
            sequence.restored_to(tokens);
        }
        if self.spans.is_tiered && !is_own && tokens > 0 {
            self.headers.restore(Anchor { page: path[0], position: 0 }, &sequence.header_parts())?;
        }
        if keeps_windows {
            sequence.replace_tokens(&prompt[..tokens])
        } else {
            sequence.assume(&prompt[..tokens])
        };

        if kept < self.spans.pages(tokens) {
            table.push(self.copy_start_of(sequence, path[kept], tokens, salt)?);
            sequence.set_table(&table)?;
        } else if let Some(&last) = table.last().filter(|&&last| self.index.page(last).tokens.is_empty()) {
            self.snapshots.forget(|anchor| anchor.page == last && anchor.position > tokens);
        }
        if !self.grow_with(sequence, prompt.len(), salt)? {
            bail!("the pool has no room for a prompt of {} tokens", prompt.len());
        }
        self.record(sequence)
    }

    /// A new page with the rows of `source` before position `end`. Their snapshots move to it.
    fn copy_start_of(&mut self, sequence: &Sequence, source: u32, end: usize, salt: Option<&str>) -> Result<u32> {
        // Taking a page leaves its rows as they are, so the source may itself be the one that is taken.
        let Some(page) = self.take_page(sequence.table.last().copied(), salt) else { bail!("the pool is full") };
        let is_moved = |anchor: Anchor| anchor.page == source && anchor.position <= end;
        self.forget_page(page, is_moved);
        let anchors = self.snapshots.saved.iter_mut().filter_map(|saved| saved.key.as_mut());
        anchors.filter(|anchor| is_moved(**anchor)).for_each(|anchor| anchor.page = page);
        let copied = if page == source { Ok(()) } else { sequence.copy_rows([source, page], end % PAGE_TOKENS) };
        if let Err(error) = copied {
            self.index.release(&[page]);
            return Err(error);
        }
        Ok(page)
    }

    fn take_page(&mut self, parent: Option<u32>, salt: Option<&str>) -> Option<u32> {
        // A branch's pages past its last snapshot are of use to no other slot. A tiered type's slot needs them to go on.
        let dear =
            if self.spans.is_tiered { Vec::new() } else { self.snapshots.keys().map(|anchor| anchor.page).collect() };
        if let Some(page) = self.index.next_to_evict(&dear) {
            self.pass_on_chances(page);
            self.index.free_leaf(page);
        }
        self.index.take(parent, salt)
    }

    fn forget_page(&mut self, page: u32, is_spared: impl Fn(Anchor) -> bool) {
        self.snapshots.forget(|anchor| anchor.page == page && !is_spared(anchor));
        self.headers.forget(|anchor| anchor.page == page);
    }

    /// Gives a sequence that holds pages enough of them for `tokens`. Returns whether there were enough.
    pub fn grow(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<bool> {
        self.grow_with(sequence, tokens, None)
    }

    /// The tokens that a sequence can still take in the pages that it holds.
    pub fn room_in_pages(&self, sequence: &Sequence) -> usize {
        self.spans.tokens(sequence.table.len()).saturating_sub(sequence.tokens().len())
    }

    fn grow_with(&mut self, sequence: &mut Sequence, tokens: usize, salt: Option<&str>) -> Result<bool> {
        let wanted = self.spans.pages(tokens);
        if wanted <= sequence.table.len() {
            return Ok(true);
        }
        let mut table = sequence.table.to_vec();
        while table.len() < wanted
            && let Some(page) = self.take_page(table.last().copied(), salt)
        {
            self.forget_page(page, |_| false);
            table.push(page);
        }
        sequence.set_table(&table).and(Ok(table.len() == wanted))
    }

    /// Lets others find what a sequence has read.
    pub fn record(&mut self, sequence: &Sequence) -> Result<()> {
        let length =
            if self.spans.is_tiered { self.spans.tokens(sequence.full_pages()) } else { sequence.tokens().len() };
        for (place, &page) in sequence.table[..self.spans.pages(length)].iter().enumerate().rev() {
            let span = self.spans.positions(place);
            let known = &mut self.index.page_mut(page).tokens;
            match &sequence.tokens()[span.start + known.len()..span.end.min(length)] {
                [] => break,
                more => known.extend(more),
            }
        }
        if let Some(&page) = sequence.table.first()
            && length > 0
            && !self.headers.saved.is_empty()
            && self.headers.touch(Anchor { page, position: 0 }).is_none()
        {
            self.headers.save(Anchor { page, position: 0 }, &sequence.header_parts(), |_| false)?;
        }
        Ok(())
    }

    /// The tokens that a sequence must have read before others can share its first `tokens`. `None` if they never can.
    pub fn shareable_after(&self, tokens: usize) -> Option<usize> {
        let is_possible = !(self.has_unsaved_rings || self.has_fixed_state && self.snapshots.saved.is_empty());
        is_possible.then_some(if self.spans.is_tiered { whole_blocks(tokens) + BLOCK_TOKENS + 1 } else { tokens })
    }

    /// Makes a sequence's pages idle, unless another holds them.
    pub fn release(&mut self, sequence: &mut Sequence) {
        sequence.released_at = self.index.release(&sequence.table);
        self.free_unwritten(sequence, self.spans.pages(sequence.tokens().len()));
    }

    /// The same after a failure, which may have left anything in what it has not recorded.
    pub fn discard(&mut self, sequence: &mut Sequence) {
        sequence.truncate(0);
        self.release(sequence);
        sequence.shorten_table(0);
    }

    /// Empties an idle sequence if any of its pages has gone.
    pub fn check(&mut self, sequence: &mut Sequence) {
        // A page goes only after those that follow it.
        if sequence.table.last().is_some_and(|&last| !self.index.is_unchanged(last, sequence.released_at)) {
            let intact = sequence.table.partition_point(|&page| self.index.is_unchanged(page, sequence.released_at));
            sequence.shorten_table(intact);
            sequence.truncate(0);
            self.free_unwritten(sequence, 0);
            sequence.shorten_table(0);
        }
    }

    /// Frees an idle sequence's last pages that the index has no tokens for, but leaves it `kept`.
    fn free_unwritten(&mut self, sequence: &mut Sequence, kept: usize) {
        let mut length = sequence.table.len();
        while length > kept && self.index.page(sequence.table[length - 1]).tokens.is_empty() {
            length -= 1;
            self.index.free_leaf(sequence.table[length]);
            self.forget_page(sequence.table[length], |_| false);
        }
        sequence.shorten_table(length);
    }

    pub fn ledger(&self) -> PoolLedger {
        let taken = self.snapshots.saved.iter().filter(|saved| saved.key.is_some());
        PoolLedger {
            page_bytes: self.page_bytes,
            held_pages: self.index.held_pages(),
            idle_pages: self.index.spare_pages() - self.index.free_pages(),
            free_pages: self.index.free_pages(),
            full_pages: self.index.pages.iter().filter(|page| page.tokens.len() == PAGE_TOKENS).count(),
            header_bytes: self.headers.saved.iter().flat_map(|saved| &saved.tensors).map(storage_bytes).sum(),
            snapshot_bytes: taken.flat_map(|saved| &saved.tensors).map(storage_bytes).sum(),
        }
    }
}
