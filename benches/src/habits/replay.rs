//! Sends prompts one after another through a scheduler that is sized as `tare serve` sizes its own.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tare_engine::{Device, Engine, Error, Options, Reuse, Scheduler, Spec, Task, Tokenizer};

use super::Habit;
use super::client::{Client, Exchange, Sizes};

/// What the server takes with no flags, where memory is ample.
const SLOTS: usize = 4;
const POOL_TOKENS: usize = 32_768;

pub struct Replayer {
    spec: Spec,
    tokenizer: Tokenizer,
}

pub struct Replayed {
    /// Of all the prompts together.
    pub read_tokens: usize,
    pub passes: usize,
}

/// Draws its exchange's reply, whatever the logits.
struct Scripted<'a> {
    exchange: &'a Exchange,
    forks: Vec<usize>,
    drawn: usize,
    failure: Option<Arc<Error>>,
    cached_tokens: usize,
}

impl Task for Scripted<'_> {
    fn prompt(&self) -> &[u32] {
        &self.exchange.prompt
    }

    fn draw(&mut self, _logits: &mut [f32]) -> Option<u32> {
        self.drawn += 1;
        self.exchange.reply.get(self.drawn - 1).copied()
    }

    fn fail(&mut self, error: Arc<Error>) {
        self.failure = Some(error);
    }

    fn reuse(&self) -> Reuse<'_> {
        let mut reuse = Reuse::default();
        reuse.forks = &self.forks;
        reuse
    }

    fn begin(&mut self, cached_tokens: usize) -> ControlFlow<()> {
        self.cached_tokens = cached_tokens;
        ControlFlow::Continue(())
    }
}

impl Replayer {
    /// For one of the tiny models in `fixtures/`.
    pub fn of_fixture(name: &str) -> Result<Self> {
        let spec = Spec::open(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("fixtures").join(name))?;
        Ok(Self { tokenizer: Tokenizer::load(&spec)?, spec })
    }

    /// What a client with that habit sends, in this model's markup.
    pub fn exchanges(&self, habit: &Habit, sizes: Sizes, seed: u64) -> Result<Vec<Exchange>> {
        let mut client = Client::new(&self.tokenizer, sizes, seed)?;
        (habit.act)(&mut client);
        Ok(client.exchanges)
    }

    /// Fails if the snapshots ever take more than the plan has for them.
    pub fn replay(&self, exchanges: &[Exchange]) -> Result<Replayed> {
        let mut options = Options { device: Device::Cpu, ..Options::default() };
        options.settings.threads = 1;
        let builder = Engine::builder(&self.spec).options(options).slots(SLOTS);
        let engine = builder.context_tokens(POOL_TOKENS).cache_tokens(POOL_TOKENS).load()?;
        let planned_bytes = engine.plan().snapshot_bytes();
        let mut scheduler = Scheduler::new(engine)?;
        let mut replayed = Replayed { read_tokens: 0, passes: 0 };
        for exchange in exchanges {
            let forks = self.tokenizer.forks(&exchange.prompt);
            scheduler.submit(Scripted { exchange, forks, drawn: 0, failure: None, cached_tokens: 0 });
            while !scheduler.is_idle() {
                scheduler.step();
                replayed.passes += 1;
            }
            let task = scheduler.take_ended().context("the task has gone")?;
            if let Some(error) = task.failure {
                return Err(error.into());
            }
            replayed.read_tokens += exchange.prompt.len() - task.cached_tokens;
            ensure!(scheduler.pool_ledger().snapshot_bytes <= planned_bytes, "the snapshots are over their plan");
        }
        Ok(replayed)
    }
}
