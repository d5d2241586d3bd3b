//! A task whose draws do not depend on its logits, so that any two runs of it can be compared row by row.

use std::ops::ControlFlow;
use std::sync::Arc;

use tare_engine::{Error, Reuse, Scheduler, Task};

#[derive(Clone, Default)]
pub struct Recorder {
    pub prompt: Vec<u32>,
    pub draws: usize,
    pub salt: Option<&'static str>,
    pub is_afresh: bool,
    pub forks: Vec<usize>,
    pub is_paused: bool,
    pub rows: Vec<Vec<f32>>,
    pub cached_tokens: usize,
    /// Times that it gave its pages up.
    pub losses: usize,
    pub failure: Option<Arc<Error>>,
}

impl Recorder {
    pub fn new(prompt: Vec<u32>, draws: usize) -> Self {
        Self { prompt, draws, ..Self::default() }
    }

    /// What it draws from its row of that number, counting from 1.
    pub fn token(&self, draw: usize) -> u32 {
        10 + (draw * draw + self.prompt.len()) as u32 % 281
    }
}

impl Task for Recorder {
    fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    fn draw(&mut self, logits: &mut [f32]) -> Option<u32> {
        self.rows.push(logits.into());
        (self.rows.len() < self.draws).then(|| self.token(self.rows.len()))
    }

    fn fail(&mut self, error: Arc<Error>) {
        self.failure = Some(error);
    }

    fn reuse(&self) -> Reuse<'_> {
        let mut reuse = Reuse::default();
        reuse.salt = self.salt;
        reuse.afresh = self.is_afresh;
        reuse.forks = &self.forks;
        reuse
    }

    fn begin(&mut self, cached_tokens: usize) -> ControlFlow<()> {
        self.cached_tokens = cached_tokens;
        ControlFlow::Continue(())
    }

    fn lose_pages(&mut self) {
        self.losses += 1;
    }

    fn is_ready(&self) -> bool {
        !self.is_paused
    }
}

/// Ordinary tokens, which differ from the first on for each `seed`.
pub fn ids(seed: u32, count: usize) -> Vec<u32> {
    (0..count as u32).map(|at| 10 + (at * at / 3 + at * seed + seed) % 283).collect()
}

pub fn finish<T: Task>(scheduler: &mut Scheduler<T>, tasks: impl IntoIterator<Item = T>) -> Vec<T> {
    tasks.into_iter().for_each(|task| scheduler.submit(task));
    for _ in 0..100_000 {
        if scheduler.is_idle() {
            return std::iter::from_fn(|| scheduler.take_ended()).collect();
        }
        scheduler.step();
    }
    panic!("a task is starving");
}
