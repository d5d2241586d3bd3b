//! The prefix index: a tree of pages, in which a path from a root spells the tokens that its pages hold.
//!
//! A page only grows, and one sequence at a time writes it. A page that no sequence holds is *idle*: it keeps its place in
//! the tree until its room is needed. Two sequences that read the same tokens apart each have their own branch.

use std::collections::BTreeSet;

use tare_models::image_ids::proven_prefix;

use crate::snapshots::demand::Step;

/// A place in the index: a sequence that had read `position` tokens, the last of them in `page`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Anchor {
    pub page: u32,
    pub position: usize,
}

#[derive(Default)]
pub(super) struct Page {
    /// Those whose rows can be shared.
    pub tokens: Vec<u32>,
    pub holders: usize,
    /// That of the last prompt to end in it.
    pub prompt_end: Option<PromptEnd>,
    parent: Option<u32>,
    children: Vec<u32>,
    /// A root's. Only a prompt with the same salt finds it.
    salt: Option<Box<str>>,
    /// By the index's clock. `None` while it is free.
    taken_at: Option<u64>,
    released_at: u64,
}

#[derive(Clone, Copy)]
pub(super) struct PromptEnd {
    /// Where its reply starts.
    pub position: usize,
    pub step: Step,
}

pub(super) struct Index {
    pub pages: Vec<Page>,
    roots: Vec<u32>,
    /// The lowest goes first, so that a sequence's pages tend to lie together and untouched memory stays so.
    free: BTreeSet<u32>,
    held_pages: usize,
    clock: u64,
}

/// A branch, and how many of a prompt's tokens it spells.
pub(super) struct Match {
    pub path: Vec<u32>,
    pub shared: usize,
}

impl Index {
    pub fn new(pages: u32) -> Self {
        let all = (0..pages).map(|_| Page::default()).collect();
        Self { pages: all, roots: Vec::new(), free: (0..pages).collect(), held_pages: 0, clock: 0 }
    }

    pub fn page(&self, page: u32) -> &Page {
        &self.pages[page as usize]
    }

    pub fn page_mut(&mut self, page: u32) -> &mut Page {
        &mut self.pages[page as usize]
    }

    pub fn held_pages(&self) -> usize {
        self.held_pages
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// Free or idle.
    pub fn spare_pages(&self) -> usize {
        self.pages.len() - self.held_pages
    }

    /// Every branch that shares any of `prompt`, as far as it does.
    pub fn matches(&self, prompt: &[u32], salt: Option<&str>) -> impl Iterator<Item = Match> {
        let common = |page: u32, start: usize| {
            self.page(page).tokens.iter().zip(&prompt[start..]).take_while(|(held, wanted)| held == wanted).count()
        };
        let roots = self.roots.iter().filter(|&&root| self.page(root).salt.as_deref() == salt && common(root, 0) > 0);
        let mut open: Vec<(u32, usize)> = roots.map(|&root| (root, 0)).collect();
        std::iter::from_fn(move || {
            loop {
                let (page, start) = open.pop()?;
                let shared = start + common(page, start);
                let before = open.len();
                if shared == start + self.page(page).tokens.len() {
                    let onward = self.page(page).children.iter().filter(|&&child| common(child, shared) > 0);
                    open.extend(onward.map(|&child| (child, shared)));
                }
                if open.len() == before {
                    return Some(Match { path: self.path_to(page), shared: proven_prefix(prompt, shared) });
                }
            }
        })
    }

    /// From its root.
    pub fn path_to(&self, page: u32) -> Vec<u32> {
        let mut path = Vec::from_iter(std::iter::successors(Some(page), |&it| self.page(it).parent));
        path.reverse();
        path
    }

    pub fn last_prompt_end(&self, path: &[u32]) -> Option<PromptEnd> {
        path.iter().rev().find_map(|&page| self.page(page).prompt_end)
    }

    pub fn with_descendants(&self, mut pages: Vec<u32>) -> BTreeSet<u32> {
        let mut all = BTreeSet::new();
        while let Some(page) = pages.pop() {
            all.insert(page);
            pages.extend(&self.page(page).children);
        }
        all
    }

    /// Whether the paths to two pages spell the same, under the same salt, as far as so many tokens of those pages.
    pub fn start_alike(&self, one: u32, other: u32, tokens: usize) -> bool {
        if one == other {
            return true;
        }
        let [one, other] = [one, other].map(|page| self.page(page));
        let are_siblings = one.parent == other.parent && one.salt == other.salt;
        are_siblings && one.tokens.len() >= tokens && other.tokens.starts_with(&one.tokens[..tokens])
    }

    pub fn hold(&mut self, page: u32) {
        self.held_pages += usize::from(self.page(page).holders == 0);
        self.page_mut(page).holders += 1;
    }

    /// Lets go of a branch, and returns the time.
    pub fn release(&mut self, path: &[u32]) -> u64 {
        self.clock += 1;
        for &page in path {
            let page = &mut self.pages[page as usize];
            page.holders -= 1;
            page.released_at = self.clock;
            self.held_pages -= usize::from(page.holders == 0);
        }
        self.clock
    }

    /// Whether a page is still what it was at that time.
    pub fn is_unchanged(&self, page: u32, since: u64) -> bool {
        self.page(page).taken_at.is_some_and(|taken| taken <= since)
    }

    /// Where no page is free: the last of the branch that has been idle longest. Those that are `dear` go after all others.
    pub fn next_to_evict(&self, dear: &[u32]) -> Option<u32> {
        if !self.free.is_empty() {
            return None;
        }
        let leaves = (0..).zip(&self.pages).filter(|(_, page)| page.holders == 0 && page.children.is_empty());
        Some(leaves.min_by_key(|(number, page)| (dear.contains(number), page.released_at))?.0)
    }

    /// A free page, which is then held.
    pub fn take(&mut self, parent: Option<u32>, salt: Option<&str>) -> Option<u32> {
        let page = self.free.pop_first()?;
        self.clock += 1;
        let salt = salt.filter(|_| parent.is_none()).map(Box::from);
        *self.page_mut(page) = Page { parent, salt, taken_at: Some(self.clock), ..Page::default() };
        self.children_of(parent).push(page);
        self.hold(page);
        Some(page)
    }

    /// For an idle page with no children.
    pub fn free_leaf(&mut self, page: u32) {
        let parent = std::mem::take(self.page_mut(page)).parent;
        self.children_of(parent).retain(|&child| child != page);
        self.free.insert(page);
    }

    fn children_of(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        match parent {
            Some(parent) => &mut self.page_mut(parent).children,
            None => &mut self.roots,
        }
    }
}
