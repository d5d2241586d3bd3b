//! Scores cache types, or another model, against a baseline on the same tokens.
//!
//! The caches advance side by side, a few tokens at a time, so only that many rows of logits are ever held.

use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::time::Instant;

use tare_backends::Feed;
use tare_cpu::Isa;
use tare_cpu::logits::Spans;
use tare_state::Sequence;

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::reply::generate::Pace;

/// The most bytes of the baseline's logits that are held, unless one row is more.
const HELD_BYTES: usize = 16 << 20;
/// A passage's last tokens go singly and are timed. A tiered type retires one block in as many.
const TIMED_TOKENS: usize = 64;

/// How one cache did, over the second half of every passage. Divergences are in nats.
#[derive(Clone, Debug)]
pub struct Score {
    pub tokens: usize,
    pub perplexity: f64,
    pub kl_mean: f64,
    pub kl_p99: f64,
    /// The share of positions whose likeliest token is the baseline's.
    pub top1_agreement: f64,
    pub decode: Pace,
}

/// The sums over a run of scored tokens. Neighbours' errors go together, so it takes such runs to tell how sure a mean is.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stretch {
    pub tokens: usize,
    /// In nats, of the token that came next.
    pub surprise: f64,
    pub divergence: f64,
    pub agreements: usize,
}

#[derive(Clone)]
struct Tally {
    /// That will be scored in all.
    tokens: usize,
    stretches: Vec<Stretch>,
    divergences: Vec<f64>,
    decode: Pace,
}

impl Tally {
    fn add(&mut self, baseline: &[f32], logits: &[f32], next: u32) {
        let tops = [likeliest(baseline), likeliest(logits)];
        let mut sums = [0f64; 2];
        let mut gap = 0.0;
        let peaks = [baseline[tops[0]], logits[tops[1]]];
        for (wanted, found) in baseline.iter().zip(logits) {
            let wanted = wanted - peaks[0];
            let found = found - peaks[1];
            let weight = f64::from(wanted.exp());
            sums = [sums[0] + weight, sums[1] + f64::from(found.exp())];
            gap += weight * (f64::from(wanted) - f64::from(found));
        }
        let divergence = (gap / sums[0] + (sums[1] / sums[0]).ln()).max(0.0);
        let place = self.divergences.len() * self.stretches.len() / self.tokens;
        let stretch = &mut self.stretches[place];
        stretch.tokens += 1;
        stretch.surprise += sums[1].ln() - f64::from(logits[next as usize] - peaks[1]);
        stretch.divergence += divergence;
        stretch.agreements += usize::from(tops[0] == tops[1]);
        self.divergences.push(divergence);
    }

    fn score(mut self) -> (Score, Vec<Stretch>) {
        self.divergences.sort_by(f64::total_cmp);
        let tokens = self.tokens;
        let mean = |of: fn(&Stretch) -> f64| self.stretches.iter().map(of).sum::<f64>() / tokens as f64;
        let score = Score {
            tokens,
            perplexity: mean(|stretch| stretch.surprise).exp(),
            kl_mean: self.divergences.iter().sum::<f64>() / tokens as f64,
            kl_p99: self.divergences[(tokens * 99).div_ceil(100) - 1],
            top1_agreement: mean(|stretch| stretch.agreements as f64),
            decode: self.decode,
        };
        (score, self.stretches)
    }
}

/// The first of the largest logits.
pub(crate) fn likeliest(logits: &[f32]) -> usize {
    Spans::new(Isa::best_vectors(), logits).likeliest().unwrap_or(0) as usize
}

fn held_rows(vocab: usize) -> usize {
    (HELD_BYTES / (4 * vocab)).max(1)
}

/// The bytes that [`Engine::compare`] holds beside the plan and the caches, apart from 8 a score.
pub fn comparison_bytes(vocab: usize) -> u64 {
    (4 * vocab * held_rows(vocab)) as u64
}

/// Where the logits come from that a comparison is against. On disk they are a row of f32s for each scored token.
pub enum Baseline<'a> {
    FirstCache,
    /// The same, and they are written here.
    Recording(&'a mut dyn Write),
    /// What another engine, with the same vocabulary, recorded for the same passages.
    Recorded(&'a mut dyn Read),
}

impl Baseline<'_> {
    /// Leaves in `held` the next so many logits, if they were recorded, and otherwise none.
    fn start(&mut self, held: &mut Vec<f32>, logits: usize) -> Result<()> {
        held.clear();
        if let Self::Recorded(file) = self {
            held.resize(logits, 0.0);
            file.read_exact(bytemuck::cast_slice_mut(held))?;
        }
        Ok(())
    }

    /// Takes a row of the first cache's.
    fn add(&mut self, held: &mut Vec<f32>, logits: &[f32]) -> std::io::Result<()> {
        match self {
            Self::Recorded(_) => return Ok(()),
            Self::Recording(file) => file.write_all(bytemuck::cast_slice(logits))?,
            Self::FirstCache => {}
        }
        held.extend_from_slice(logits);
        Ok(())
    }
}

/// Told of each run of tokens that a cache has read. A break ends the work with [`Error::Cancelled`].
pub type Progress<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

pub(crate) fn advance(progress: Progress, tokens: usize) -> Result<()> {
    progress(tokens).continue_value().ok_or(Error::Cancelled)
}

impl Engine {
    /// Reads each passage afresh into every cache, and scores what its second half predicts. The first cache is the
    /// baseline. A passage's last token is only predicted, so it may be one longer than the caches.
    ///
    /// A token attends only to what its cache has stored, whatever the chunk. With a chunk of 1 every token takes the
    /// decode path, and the caches share each pass over the weights if the plan has a slot for each.
    pub fn compare(
        &mut self,
        caches: &mut [Sequence],
        passages: &[Vec<u32>],
        progress: Progress,
    ) -> Result<Vec<Score>> {
        Ok(self.compare_in_stretches(caches, passages, 1, progress)?.into_iter().map(|(score, _)| score).collect())
    }

    /// The same, and each cache's sums over so many equal runs of the scored tokens, or over each token if they are fewer.
    pub fn compare_in_stretches(
        &mut self,
        caches: &mut [Sequence],
        passages: &[Vec<u32>],
        stretches: usize,
        progress: Progress,
    ) -> Result<Vec<(Score, Vec<Stretch>)>> {
        self.compare_with(Baseline::FirstCache, caches, passages, stretches, progress)
    }

    /// The same against any baseline, so that models can be compared without being loaded together.
    pub fn compare_with(
        &mut self,
        mut baseline: Baseline,
        caches: &mut [Sequence],
        passages: &[Vec<u32>],
        stretches: usize,
        progress: Progress,
    ) -> Result<Vec<(Score, Vec<Stretch>)>> {
        let vocab = self.vocab();
        let chunk = self.plan().pass_tokens();
        if passages.is_empty() || passages.iter().any(|passage| passage.len() < 2) {
            return Err(Error::NothingToScore);
        } else if let Some(&id) = passages.iter().flatten().find(|&&id| id as usize >= vocab) {
            return Err(Error::Token { id, vocab });
        }
        caches.iter_mut().try_for_each(|cache| self.claim(cache))?;
        let batched = chunk == 1 && caches.len() <= self.plan().scratch.logit_rows;
        let tokens = passages.iter().map(|passage| passage.len() / 2).sum();
        let stretches = vec![Stretch::default(); stretches.clamp(1, tokens)];
        let mut tallies =
            vec![Tally { tokens, stretches, divergences: Vec::new(), decode: Pace::default() }; caches.len()];
        let mut held = Vec::with_capacity(held_rows(vocab) * vocab);
        for passage in passages {
            caches.iter_mut().for_each(|cache| cache.truncate(0));
            let end = passage.len() - 1;
            let first_scored = end / 2;
            let mut at = 0;
            let first_timed = end.saturating_sub(TIMED_TOKENS).max(first_scored);
            while at < end {
                let scored = at >= first_scored;
                let timed = at >= first_timed;
                let stop = match (scored, timed) {
                    (false, _) => first_scored.min(at + chunk),
                    (true, false) => first_timed.min(at + chunk.min(held_rows(vocab))),
                    (true, true) => at + 1,
                };
                let tokens = &passage[at..stop];
                let nexts = &passage[at + 1..=stop];
                at = stop;
                baseline.start(&mut held, if scored { tokens.len() * vocab } else { 0 })?;
                if batched && !timed {
                    let mut feeds: Vec<_> = caches.iter_mut().map(|sequence| Feed { sequence, tokens }).collect();
                    let rows = self.step(&mut feeds)?;
                    if scored {
                        baseline.add(&mut held, &rows[..vocab])?;
                        for (tally, logits) in tallies.iter_mut().zip(rows.chunks_exact(vocab)) {
                            tally.add(&held, logits, nexts[0]);
                        }
                    }
                    advance(progress, caches.len())?;
                    continue;
                }
                for (index, (cache, tally)) in caches.iter_mut().zip(&mut tallies).enumerate() {
                    let started = Instant::now();
                    let mut row = 0;
                    let mut score = |logits: &[f32]| {
                        if timed {
                            tally.decode.time += started.elapsed();
                            tally.decode.tokens += 1;
                        }
                        if index == 0 {
                            baseline.add(&mut held, logits)?;
                        }
                        tally.add(&held[row * vocab..][..vocab], logits, nexts[row]);
                        row += 1;
                        Ok(())
                    };
                    if scored { self.feed_all(cache, tokens, &mut score) } else { self.feed(cache, tokens).map(drop) }?;
                    advance(progress, tokens.len())?;
                }
            }
        }
        Ok(tallies.into_iter().map(Tally::score).collect())
    }
}
