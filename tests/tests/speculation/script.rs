//! A reply that draws given tokens whatever its logits are, so that any two runs of it can be compared row by row.

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_engine::{Engine, Error, Guesses, Scheduler, Task};

#[derive(Clone, Default)]
pub struct Script {
    pub tokens: Vec<u32>,
    pub prompt_tokens: usize,
    pub rows: Vec<f32>,
    pub drawn: usize,
    pub guesses: Guesses,
    /// It is not ready once it has drawn so many.
    pub pause_at: Option<usize>,
}

impl Script {
    pub fn new(tokens: &[u32], prompt_tokens: usize) -> Self {
        Self { tokens: tokens.into(), prompt_tokens, ..Self::default() }
    }

    pub fn bits(&self) -> Vec<u32> {
        self.rows.iter().map(|logit| logit.to_bits()).collect()
    }
}

impl Task for Script {
    fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_tokens]
    }

    fn draw(&mut self, logits: &mut [f32]) -> Option<u32> {
        assert!(self.is_ready());
        self.rows.extend(&*logits);
        logits.fill(f32::NAN);
        self.drawn += 1;
        self.tokens.get(self.prompt_tokens + self.drawn - 1).copied()
    }

    fn count_guesses(&mut self, guesses: Guesses) {
        self.guesses += guesses;
    }

    fn is_ready(&self) -> bool {
        self.pause_at != Some(self.drawn)
    }

    fn fail(&mut self, error: Arc<Error>) {
        panic!("{error}");
    }
}

/// Runs of up to 24 tokens that are copied from earlier, with a new token after each.
pub fn repetitive(seed: u64, count: usize) -> Vec<u32> {
    let mut random = StdRng::seed_from_u64(seed);
    let mut tokens: Vec<u32> = (0..24).map(|_| random.random_range(0..200)).collect();
    while tokens.len() < count {
        let start = random.random_range(0..tokens.len());
        tokens.extend_from_within(start..tokens.len().min(start + random.random_range(1..=24)));
        tokens.push(random.random_range(0..200));
    }
    tokens.truncate(count);
    tokens
}

/// One after another.
pub fn played(engine: Engine, scripts: &[Script]) -> Vec<Script> {
    let mut scheduler = Scheduler::new(engine).unwrap();
    let play = |script: &Script| {
        scheduler.submit(script.clone());
        while !scheduler.is_idle() {
            if scheduler.step().reply_tokens == 0 {
                scheduler.running().filter(|it| !it.is_ready()).for_each(|it| it.pause_at = Some(it.drawn + 7));
            }
        }
        scheduler.take_ended().unwrap()
    };
    scripts.iter().map(play).collect()
}
