//! What pages cost one stream. The two sides take short turns, so that the machine's noise falls on both.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use tare_engine::{Engine, Error, Scheduler, Source, Spec, Task};

use tare_benches::median;

const DEPTHS: [usize; 2] = [16, 4096];
const TURNS: usize = 101;
const STEPS: usize = 4;
const TOKEN: u32 = 11;

struct Endless(Vec<u32>);

impl Task for Endless {
    fn prompt(&self) -> &[u32] {
        &self.0
    }

    fn draw(&mut self, _: &mut [f32]) -> Option<u32> {
        Some(TOKEN)
    }

    fn fail(&mut self, error: Arc<Error>) {
        panic!("{error}");
    }
}

pub fn measure(model: &str) -> Result<()> {
    let spec = Spec::read(&Source::parse(model)?.fetch(&mut |_, _, _| {})?)?;
    for depth in DEPTHS {
        let builder = Engine::builder(&spec).context_tokens(depth + TURNS * STEPS);
        let prompt: Vec<u32> = (0..depth as u32).map(|at| at * 7 % 251).collect();
        let mut engine = builder.load()?;
        engine.finish_packing()?;
        let mut sequence = engine.sequence()?;
        engine.feed(&mut sequence, &prompt)?;
        let mut pooled = builder.slots(1).cache_tokens(32_768).load()?;
        pooled.finish_packing()?;
        let mut scheduler = Scheduler::new(pooled)?;
        scheduler.submit(Endless(prompt));
        while scheduler.slots().any(|(sequence, _)| sequence.tokens().len() < depth) {
            scheduler.step();
        }

        let mut ratios = Vec::new();
        for _ in 0..TURNS {
            let started = Instant::now();
            (0..STEPS).try_for_each(|_| engine.feed(&mut sequence, &[TOKEN]).map(drop))?;
            let whole = started.elapsed();
            (0..STEPS).for_each(|_| _ = scheduler.step());
            ratios.push((started.elapsed() - whole).div_duration_f64(whole));
        }
        let ratio = median(ratios);
        println!("from depth {depth}: a step in the pool takes {ratio:.3} times as long, the median of {TURNS} turns");
        ensure!(ratio < 1.03, "pages cost 3% or more");
    }
    Ok(())
}
