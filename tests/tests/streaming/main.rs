//! Experts from disk change no bit, their cache takes what the plan says, and a failed read is an error.

mod bits;
mod faults;
mod plan;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tare_engine::{Builder, Device, Engine, Options, Spec, Streaming};

fn options() -> Options {
    let mut options = Options { device: Device::Cpu, ..Options::default() };
    options.settings.chunk_tokens = 16;
    options.settings.context_tokens = 400;
    options.settings.threads = 2;
    options
}

fn builder(spec: &Spec) -> Builder<'_> {
    Engine::builder(spec).options(options())
}

/// Within a bound that leaves the experts this share of what they lack in the least cache.
fn streamed<'a>(builder: &Builder<'a>, share: f64) -> Builder<'a> {
    let streaming = builder.clone().stream_experts(Streaming::On);
    let whole = streaming.clone().memory_bytes(1 << 40).admit().unwrap().plan().total_bytes();
    let least = match streaming.clone().memory_bytes(1).admit() {
        Err(tare_engine::Error::DoesNotFit(shortfall)) => shortfall.budget.total_bytes(),
        _ => panic!("nothing fits a byte"),
    };
    streaming.memory_bytes(least + ((whole - least) as f64 * share) as u64)
}

fn tokens(count: usize) -> Vec<u32> {
    let mut random = SmallRng::seed_from_u64(count as u64);
    (0..count).map(|_| random.random_range(0..300)).collect()
}

/// Of every token of a prompt, of the end of another, and of some single steps.
fn bits(engine: &mut Engine, prompt_tokens: usize) -> Vec<u32> {
    let mut bits = Vec::new();
    let mut keep = |row: &[f32]| {
        bits.extend(row.iter().map(|logit| logit.to_bits()));
        Ok(())
    };
    let mut sequence = engine.sequence().unwrap();
    engine.feed_all(&mut sequence, &tokens(prompt_tokens), &mut keep).unwrap();
    keep(engine.feed(&mut sequence, &tokens(34)).unwrap()).unwrap();
    for token in tokens(12) {
        keep(engine.feed(&mut sequence, &[token]).unwrap()).unwrap();
    }
    bits
}
