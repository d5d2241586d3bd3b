//! Tells a small difference in speed between two commands, on cores whose own speed wanders.
//!
//!     versus [--turns 60] [--key KEY]... 'old/tare bench m.gguf -r 1 --json' 'new/tare bench m.gguf -r 1 --json'
//!
//! Each turn runs both commands, one straight after the other and each first in turn, so that they meet the same machine.
//! For each key of their JSON, and for the wall time, it prints the second's figure over the first's with a 95% interval.
//! Keep the commands short: many short turns narrow the interval more than a few long ones do.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tare_benches::{FEWEST_TURNS, Ratio, median};

const USUAL_KEYS: [&str; 2] = ["prefill_tokens_per_s", "decode_tokens_per_s"];
const WALL: &str = "wall_s";

fn main() -> Result<()> {
    let mut turns = 60;
    let mut keys = Vec::new();
    let mut commands = Vec::new();
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--turns" => turns = arguments.next().and_then(|it| it.parse().ok()).context("--turns needs a count")?,
            "--key" => keys.push(arguments.next().context("--key needs a name")?),
            _ => commands.push(argument),
        }
    }
    let [first, second] = &commands[..] else { bail!("usage: versus [--turns N] [--key KEY]... 'FIRST' 'SECOND'") };
    ensure!(turns >= FEWEST_TURNS, "an interval needs at least {FEWEST_TURNS} turns");

    // Once each, uncounted, to fill the file cache and to see what they report.
    let trials = [run(first)?, run(second)?];
    let is_reported = |key: &str| trials.iter().all(|report| report[key].is_number());
    if let Some(key) = keys.iter().find(|key| !is_reported(key)) {
        bail!("the commands do not both print JSON with a number `{key}`");
    } else if keys.is_empty() {
        keys.extend(USUAL_KEYS.into_iter().filter(|key| is_reported(key)).map(String::from));
    }
    keys.push(WALL.into());

    let mut reports = Vec::new();
    for turn in 0..turns {
        let mut pair = if turn % 2 == 0 { [run(first)?, run(second)?] } else { [run(second)?, run(first)?] };
        pair.rotate_left(turn % 2);
        reports.push(pair);
    }
    println!("{:<24}{:>10}{:>10}{:>8}  95% interval, {turns} turns", "median", "first", "second", "ratio");
    for key in keys {
        let figure = |report: &Value| report[&key].as_f64().filter(|&figure| figure > 0.0);
        let pairs: Option<Vec<_>> = reports.iter().map(|[a, b]| Some([figure(a)?, figure(b)?])).collect();
        let pairs = pairs.with_context(|| format!("`{key}` was not above 0 in every turn"))?;
        let [of_first, of_second] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side]).collect()));
        let Ratio { estimate, low, high } = Ratio::of(&pairs);
        println!("{key:<24}{of_first:>10.3}{of_second:>10.3}{estimate:>8.3}  {low:.3} to {high:.3}");
    }
    Ok(())
}

/// The command's JSON object, or the first of its array, with the wall time added.
fn run(command: &str) -> Result<Value> {
    let started = Instant::now();
    let output = Command::new("sh").args(["-c", command]).stderr(Stdio::inherit()).output()?;
    let seconds = started.elapsed().as_secs_f64();
    ensure!(output.status.success(), "`{command}` failed: {}", output.status);
    let printed: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let mut report = printed.get(0).unwrap_or(&printed).as_object().cloned().unwrap_or_default();
    report.insert(WALL.into(), seconds.into());
    Ok(report.into())
}
