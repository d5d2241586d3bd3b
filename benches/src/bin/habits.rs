//! Counts the prompt tokens that a model with snapshots reads under agents' habits, against those that a dense model reads.
//! It fails if any ratio is over the target.
//!
//!     target/release/habits [FIXTURE] [SEED] [SYSTEM,MESSAGE,TURNS]...
//!
//! Nothing is timed, so the counts are the same on every machine.

use anyhow::{Context, Result, bail, ensure};
use tare_benches::habits::{HABITS, MOST_RATIO, Replayer, Sizes};

const USUAL_SIZES: [Sizes; 4] = [
    Sizes { system_tokens: 300, message_tokens: 60, turns: 10 },
    Sizes { system_tokens: 1000, message_tokens: 150, turns: 10 },
    Sizes { system_tokens: 3000, message_tokens: 500, turns: 8 },
    Sizes { system_tokens: 15_000, message_tokens: 250, turns: 10 },
];

fn parse_sizes(text: &str) -> Result<Sizes> {
    let counts: Vec<usize> = text.split(',').map(str::parse).collect::<Result<_, _>>().unwrap_or_default();
    let [system_tokens @ (64..), message_tokens @ (16..), turns @ (1..)] = counts[..] else {
        bail!("{text:?} is not SYSTEM,MESSAGE,TURNS, of at least 64 tokens, 16 tokens and 1 turn");
    };
    Ok(Sizes { system_tokens, message_tokens, turns })
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let model = Replayer::of_fixture(&arguments.next().unwrap_or("hybrid".into()))?;
    let dense = Replayer::of_fixture("dense")?;
    let seed = arguments.next().map_or(Ok(1), |seed| seed.parse()).context("SEED is a whole number")?;
    let mut all_sizes = arguments.map(|text| parse_sizes(&text)).collect::<Result<Vec<_>>>()?;
    if all_sizes.is_empty() {
        all_sizes.extend(USUAL_SIZES);
    }

    let mut worst: f64 = 0.0;
    for sizes in all_sizes {
        println!("\n{sizes:?}");
        println!("{:<32}{:>8}{:>8}{:>8}{:>24}", "", "dense", "read", "ratio", "more passes a prompt");
        for habit in &HABITS {
            let exchanges = model.exchanges(habit, sizes, seed)?;
            let least = dense.replay(&exchanges)?;
            let found = model.replay(&exchanges)?;
            let ratio = found.read_tokens as f64 / least.read_tokens as f64;
            let more_passes = (found.passes as f64 - least.passes as f64) / exchanges.len() as f64;
            println!(
                "{:<32}{:>8}{:>8}{ratio:>8.2}{more_passes:>24.1}",
                habit.name, least.read_tokens, found.read_tokens
            );
            worst = worst.max(ratio);
        }
    }
    ensure!(worst <= MOST_RATIO, "the worst ratio is {worst:.2}, and the target is {MOST_RATIO}");
    Ok(())
}
