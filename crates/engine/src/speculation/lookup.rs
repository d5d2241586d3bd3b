//! Guessing by n-grams: finds the conversation's last tokens earlier in it, and copies what followed.

use tare_models::image_ids::is_image;

use super::acceptance::AcceptanceRate;

/// A longer match is no surer.
const LONGEST_MATCH: usize = 32;
/// The shortest match of each class, and the share of its guesses that is assumed right until some have been seen.
#[rustfmt::skip]
const CLASSES: [(usize, f32); 9] =
    [(1, 0.1), (2, 0.2), (3, 0.35), (4, 0.5), (6, 0.7), (8, 0.85), (12, 0.92), (20, 0.95), (LONGEST_MATCH, 0.97)];
/// A match this long is a copy. An edit breaks it off, and it is likely to go on within so many tokens, on both sides.
const COPY: usize = 8;
const EDIT_TOKENS: usize = 8;

pub(super) struct Lookup {
    acceptance_rates: [AcceptanceRate; CLASSES.len()],
    /// The latest search's match: its length, and the position after it.
    found: Option<(usize, usize)>,
    broken: Option<Break>,
}

/// Where the latest copy broke off.
#[derive(Clone, Copy)]
struct Break {
    /// The position of the token that it wrongly guessed, and of the one that came instead.
    source: usize,
    copy: usize,
}

impl Break {
    /// Whether the copy goes on if the token at `copy` repeats the one at `source`.
    fn is_resumed(self, source: usize, copy: usize) -> bool {
        let is_near = |from: usize, at: usize| (from..from + EDIT_TOKENS).contains(&at);
        is_near(self.source, source) && is_near(self.copy, copy)
    }
}

impl Lookup {
    pub fn new() -> Self {
        Self { acceptance_rates: CLASSES.map(|(_, share)| AcceptanceRate::new(share)), found: None, broken: None }
    }

    /// Finds the longest earlier run of `held` that ends as `held` and then `next` do, and of those the latest. One that
    /// resumes a copy counts as longer, and of those the earliest is taken.
    pub fn search(&mut self, held: &[u32], next: u32) {
        let mut best = (0, 0);
        for end in (0..held.len()).rev().filter(|&end| held[end] == next) {
            let pairs = held[..end].iter().rev().zip(held.iter().rev()).take(LONGEST_MATCH - 1);
            let length = 1 + pairs.take_while(|(earlier, later)| earlier == later).count();
            let is_resumed = self.broken.is_some_and(|broken| broken.is_resumed(end, held.len()));
            let length = if is_resumed { length + COPY } else { length };
            if length > best.0 || is_resumed && length == best.0 {
                best = (length, end + 1);
            }
            if length >= LONGEST_MATCH {
                break;
            }
        }
        self.found = Some(best).filter(|&(length, _)| length > 0);
    }

    /// The match's guesses, up to any image, each with its chance if those before it are right.
    pub fn guesses(&self, held: &[u32], next: u32) -> impl Iterator<Item = (u32, f32)> {
        self.found.into_iter().flat_map(move |(length, start)| {
            let tokens = held[start..].iter().copied().chain([next]).cycle().take_while(|&id| !is_image(id));
            tokens.zip(length..).map(|(token, length)| (token, self.acceptance_rates[class(length)].chance()))
        })
    }

    /// Learns from the tokens that came after `next`, whether or not a guess was checked.
    pub fn learn(&mut self, held: &[u32], next: u32, drawn: impl Iterator<Item = u32>) {
        let Some((length, start)) = self.found.take() else { return };
        let guesses = held[start..].iter().copied().chain([next]).cycle();
        for (right, (guess, token)) in guesses.zip(drawn).enumerate() {
            self.acceptance_rates[class(length + right)].note(guess == token);
            if guess != token {
                if length + right > COPY + 1 {
                    self.broken = Some(Break { source: start + right, copy: held.len() + 1 + right });
                }
                break;
            }
        }
    }
}

fn class(length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= length) - 1
}

#[cfg(test)]
mod tests {
    use super::Lookup;

    fn guesses(held: &[u32], next: u32) -> Vec<u32> {
        let mut lookup = Lookup::new();
        lookup.search(held, next);
        lookup.guesses(held, next).map(|(token, _)| token).take(4).collect()
    }

    #[test]
    fn it_copies_from_the_longest_match_and_then_the_latest() {
        assert_eq!(guesses(&[1, 2, 3, 4, 9, 2, 7, 1], 2), [3, 4, 9, 2]);
        assert_eq!(guesses(&[5, 1, 5, 2, 3, 4, 6], 5), [2, 3, 4, 6]);
        assert_eq!(guesses(&[7, 8], 7), [8, 7, 8, 7]);
        assert_eq!(guesses(&[7], 7), [7; 4]);
        assert_eq!(guesses(&[1, 2], 3), [0; 0]);
    }

    #[test]
    fn a_copy_goes_on_after_an_edit() {
        // The source has 12 again further on, and the copy has 99 in place of 11.
        let held: Vec<u32> = (0..16).chain([50, 12, 51]).chain(0..10).collect();
        let edited = [&held[..], &[10, 99]].concat();
        assert_eq!(guesses(&edited, 12)[0], 51);

        let mut lookup = Lookup::new();
        lookup.search(&held, 10);
        lookup.learn(&held, 10, [99].into_iter());
        lookup.search(&edited, 12);
        assert_eq!(lookup.guesses(&edited, 12).next().map(|(token, _)| token), Some(13));
    }
}
