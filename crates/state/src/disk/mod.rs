//! Prefixes on disk: a file for each full page, and one for each saved fixed state.
//!
//! A page's key is a hash of the key before it and of its tokens, and the chain starts from the model, the cache types and
//! the salt. So conversations share the files of a common prefix. Under a tiered type the first page's file also has the
//! prefix header, whose hash is its note and joins the chain, since later pages are rounded against it.

mod folder;
mod quota;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use candle_core::{Result, Tensor};
use ring::digest::{Context, SHA256};
use tare_models::image_ids::proven_prefix;
use tare_quant::tiers;

use self::folder::{Digest, Folder, Name};
use crate::part::Part;
use crate::part::state_parts;
use crate::sequence::{Sequence, whole_blocks};

/// A model's files are summed in stretches of this size.
const STRETCH_BYTES: u64 = 16 << 20;

pub struct Disk {
    folder: Folder,
    identity: Digest,
}

/// How far one sequence's pages are known to be on disk.
pub struct Trail {
    seed: Digest,
    pages: usize,
    began: SystemTime,
    /// The folder is full of what is newer.
    is_cut_off: bool,
}

fn hash(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    finished(context)
}

fn finished(context: Context) -> Digest {
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn hash_tokens(before: &Digest, tokens: &[u32]) -> Digest {
    hash(&[before, &Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes()))])
}

impl Trail {
    /// Whether the sequence has full pages that are still to be written.
    pub fn is_behind(&self, sequence: &Sequence) -> bool {
        !self.is_cut_off && sequence.full_pages() > self.pages
    }

    /// Each page counts as older than the one before it, so that a prefix is removed from its end.
    fn time_of(&self, page: usize) -> SystemTime {
        self.began - Duration::from_micros(page as u64)
    }

    /// The names of the pages that `tokens` fill.
    fn names(&self, sequence: &Sequence, tokens: &[u32], header: &Digest) -> Vec<Name> {
        let spans = sequence.spans();
        let next = |before: &mut Digest, page| {
            let key = hash_tokens(before, &tokens[spans.positions(page)]);
            *before = if page == 0 { hash(&[&key, header]) } else { key };
            Some(Name { key, position: None })
        };
        (0..spans.page_of(tokens.len())).scan(self.seed, next).collect()
    }

    /// `pages` has at least those that `tokens` fill.
    fn state_name(&self, sequence: &Sequence, pages: &[Name], tokens: &[u32]) -> Name {
        let full = sequence.spans().page_of(tokens.len());
        let before = pages[..full].last().map_or(&self.seed, |page| &page.key);
        Name { key: hash_tokens(before, &tokens[sequence.spans().tokens(full)..]), position: Some(tokens.len()) }
    }
}

fn header_hash(sequence: &Sequence) -> Result<Digest> {
    let mut context = Context::new(&SHA256);
    sequence.header_parts().iter().try_for_each(|part| part.with_bytes(|bytes| context.update(bytes)))?;
    Ok(finished(context))
}

fn page_parts(sequence: &Sequence, page: usize) -> Vec<Part<'_>> {
    let header = if page == 0 { sequence.header_parts() } else { Vec::new() };
    header.into_iter().chain(sequence.page_parts(page, usize::MAX)).collect()
}

/// A state comes with the rows of the page that it is in the middle of.
fn parts_with_state<'a>(sequence: &'a Sequence, state: &'a [Tensor], position: usize) -> Vec<Part<'a>> {
    let page = sequence.spans().page_of(position);
    let rows = (sequence.spans().tokens(page) < position).then(|| sequence.page_parts(page, position));
    state_parts(state).into_iter().chain(rows.into_iter().flatten()).collect()
}

impl Disk {
    /// Reads every byte of the model's `files`, which have just been opened. `layout` names whatever else decides what a cache's bytes mean.
    pub fn open<'a>(
        path: &Path,
        limit_bytes: u64,
        files: impl Iterator<Item = &'a File>,
        layout: &str,
    ) -> io::Result<Self> {
        let folder = Folder::open(path, limit_bytes)?;
        let mut context = Context::new(&SHA256);
        for file in files {
            let length = file.metadata()?.len();
            context.update(&length.to_le_bytes());
            for _ in 0..length.div_ceil(STRETCH_BYTES) {
                context.update(&folder::checksum_of(file.take(STRETCH_BYTES))?.to_le_bytes());
            }
        }
        context.update(layout.as_bytes());
        Ok(Self { folder, identity: finished(context) })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// For a sequence that is about to read a prompt. `None` if it has a ring that no snapshot holds.
    pub fn trail(&self, sequence: &Sequence, salt: Option<&str>) -> Option<Trail> {
        let seed = hash(&[&self.identity, &[salt.is_some().into()], salt.unwrap_or_default().as_bytes()]);
        (!sequence.has_unsaved_rings()).then(|| Trail { seed, pages: 0, began: SystemTime::now(), is_cut_off: false })
    }

    /// Takes a sequence that holds a start of `tokens`, and has room for them all, as far along them as the files go.
    pub fn restore(&mut self, trail: &Trail, sequence: &mut Sequence, tokens: &[u32]) -> Result<()> {
        let spans = sequence.spans();
        // The newest tokens of a full context never leave a tiered type's window, so there are no rows for them.
        let most = if spans.is_tiered { spans.tokens(1 + tiers::blocks(sequence.capacity())) } else { usize::MAX };
        let tokens = &tokens[..tokens.len().min(most)];
        let first = sequence.full_pages();
        let mut header = header_hash(sequence)?;
        if spans.is_tiered && first == 0 {
            let Some(&root) = trail.names(sequence, tokens, &header).first() else { return Ok(()) };
            let Some((_, note)) = self.folder.verified(root, &page_parts(sequence, 0)) else { return Ok(()) };
            header = note;
        }
        let names = trail.names(sequence, tokens, &header);
        let mut reach = first + names.iter().skip(first).take_while(|&&name| self.folder.has(name)).count();
        let mut loaded = first;
        let mut latest_state = tokens.len();
        loop {
            let state_name = |position: usize| trail.state_name(sequence, &names, &tokens[..position]);
            latest_state = latest_state.min(spans.tokens(reach + 1) - 1);
            // Trying a name costs far less than reading the token that it could save, however large the folder is.
            let mut positions = (sequence.tokens().len() + 1..=latest_state).rev();
            let position = match sequence.fixed.is_empty() {
                true if spans.is_tiered => whole_blocks(spans.tokens(reach)),
                true => spans.tokens(reach),
                false => positions.find(|&it| self.folder.has(state_name(it))).unwrap_or(0),
            };
            if position <= sequence.tokens().len() {
                return Ok(());
            } else if proven_prefix(tokens, position) < position {
                latest_state = position - 1;
                reach -= usize::from(sequence.fixed.is_empty());
                continue;
            }
            let state_name = state_name(position);
            if spans.is_tiered && loaded == 0 {
                // What its window holds goes with another prefix header.
                sequence.clear()?;
            }
            while loaded < spans.page_of(position) {
                let parts = page_parts(sequence, loaded);
                match self.folder.verified(names[loaded], &parts) {
                    Some((file, note)) if note == header => folder::load(file, &parts)?,
                    _ => break,
                }
                loaded += 1;
            }
            if loaded < spans.page_of(position) {
                reach = loaded;
            } else if sequence.fixed.is_empty() || self.load_state(sequence, state_name, position)? {
                sequence.assume(&tokens[..position]);
                sequence.restored_to(position);
                return Ok(());
            } else {
                latest_state = position - 1;
            }
        }
    }

    fn load_state(&self, sequence: &Sequence, name: Name, position: usize) -> Result<bool> {
        let parts = parts_with_state(sequence, &sequence.fixed, position);
        let Some((file, _)) = self.folder.verified(name, &parts) else { return Ok(false) };
        self.folder.touch(name, SystemTime::now());
        folder::load(file, &parts).and(Ok(true))
    }

    /// Writes the sequence's full pages that are not there yet.
    pub fn keep_pages(&mut self, trail: &mut Trail, sequence: &Sequence) -> Result<()> {
        let full = sequence.full_pages();
        if !trail.is_behind(sequence) {
            return Ok(());
        }
        let header = header_hash(sequence)?;
        let names = trail.names(sequence, sequence.tokens(), &header);
        for (page, &name) in names.iter().enumerate().take(full).skip(trail.pages) {
            // The file that is there may have another prefix header.
            let is_there = !(page == 0 && sequence.spans().is_tiered) && self.folder.touch(name, trail.time_of(page));
            trail.is_cut_off = true;
            if !is_there && !self.folder.write(name, &header, &page_parts(sequence, page), trail.time_of(page))? {
                return Ok(());
            }
            trail.is_cut_off = false;
        }
        trail.pages = full;
        Ok(())
    }

    /// Marks the file of the state at a position as in use. If there is none and the sequence is just there, writes it.
    pub fn keep_state(&mut self, trail: &Trail, sequence: &Sequence, position: usize) -> Result<()> {
        let state = if position == sequence.tokens().len() { Some(&sequence.fixed[..]) } else { None };
        self.keep_saved(trail, sequence, state, position)
    }

    /// Writes each snapshot that the sequence has of its own.
    pub fn keep_snapshots(&mut self, trail: &Trail, sequence: &Sequence) -> Result<()> {
        sequence
            .snapshots
            .each()
            .try_for_each(|(position, state)| self.keep_saved(trail, sequence, Some(state), position))
    }

    fn keep_saved(
        &mut self,
        trail: &Trail,
        sequence: &Sequence,
        state: Option<&[Tensor]>,
        position: usize,
    ) -> Result<()> {
        let has_header = !sequence.spans().is_tiered || sequence.full_pages() > 0 && position == whole_blocks(position);
        if trail.is_cut_off || !has_header || position == 0 {
            return Ok(());
        }
        let tokens = &sequence.tokens()[..position];
        let header = header_hash(sequence)?;
        let name = trail.state_name(sequence, &trail.names(sequence, tokens, &header), tokens);
        let time = trail.time_of(sequence.spans().page_of(position));
        if !self.folder.touch(name, time)
            && let Some(state) = state
        {
            self.folder.write(name, &header, &parts_with_state(sequence, state, position), time)?;
        }
        Ok(())
    }
}
