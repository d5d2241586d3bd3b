//! Holds `tare fit`'s total against the operating system's peak with the cache full, and fails if the bound breaks.
//!
//!     cargo build --release -p tare -p tare-benches
//!     target/release/memory [--contexts 1024,8192,32768] MODEL...
//!
//! Filling a long cache takes time that grows with the square of its length, so give it models cut to a few layers.

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const CONTEXTS: &str = "1024,8192,32768";
const CACHE_TYPES: [&str; 3] = ["f16", "q8_0", "t4"];
/// A plan may be above its peak by this share, or by [`SLACK_BYTES`] if that is more.
const SLACK_SHARE: f64 = 0.01;
const SLACK_BYTES: f64 = 8e6;
/// What is neither weights nor cache, for a model as wide as Qwen3-0.6B or narrower.
const RESIDUE_BYTES: f64 = 128e6;
const SMALL_PARAMETERS: f64 = 600e6;
const RESIDUE_GROWTH_BYTES: f64 = 8e6;
const HEADER_TIME: Duration = Duration::from_millis(200);

fn main() -> Result<ExitCode> {
    let mut models: Vec<String> = std::env::args().skip(1).collect();
    let contexts = match models.iter().position(|argument| argument == "--contexts") {
        Some(at) if at + 1 < models.len() => models.drain(at..at + 2).next_back().unwrap_or_default(),
        _ => CONTEXTS.into(),
    };
    ensure!(!models.is_empty(), "usage: memory [--contexts {CONTEXTS}] MODEL...");

    let mut faults = Vec::new();
    println!("| Model | Cache | Context | Plan, MB | Peak, MB | Plan − peak, MB | Neither weights nor cache, MB |");
    println!("|---|---|---:|---:|---:|---:|---:|");
    for model in &models {
        faults.extend(measure(model, &contexts)?.into_iter().map(|fault| format!("{model}: {fault}")));
    }
    println!();
    for (model, command) in models.iter().flat_map(|model| [(model, "inspect"), (model, "fit")]) {
        let timed = |_| {
            let started = Instant::now();
            tare(&[command, model]).map(|_| started.elapsed())
        };
        let mut times = (0..5).map(timed).collect::<Result<Vec<_>>>()?;
        times.sort();
        println!("{command} {model}: {:.3} s", times[2].as_secs_f64());
        faults.extend((times[2] >= HEADER_TIME).then(|| format!("{model}: {command} takes {:?}", times[2])));
    }
    faults.iter().for_each(|fault| eprintln!("FAILED {fault}"));
    Ok(if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints a row for each cache type and context, and returns what is out of bounds.
fn measure(model: &str, contexts: &str) -> Result<Vec<String>> {
    let report = tare(&["inspect", model])?;
    let (name, parameters) = (report["model"].as_str().unwrap_or(model), number(&report, "/parameters/total")?);
    let mut faults = Vec::new();
    for cache in CACHE_TYPES {
        let mut first_residue = None;
        for context in contexts.split(',') {
            let fit = tare(&["fit", model, "--measure", "--kv", cache, "--ctx", context])?;
            let (plan, peak) = (number(&fit, "/total_bytes")?, number(&fit, "/peak_rss_bytes")?);
            let cache_bytes = number(&fit, "/models/0/kv_bytes")? + number(&fit, "/snapshot_bytes")?;
            let residue = peak - number(&fit, "/models/0/weights_bytes")? - cache_bytes;
            let figures = [plan, peak, plan - peak, residue].map(|bytes| format!("{:.1}", bytes / 1e6));
            println!("| {name} | {cache} | {context} | {} |", figures.join(" | "));
            let checks = [
                (peak <= plan, "the peak is above the plan"),
                (plan - peak <= SLACK_BYTES.max(SLACK_SHARE * peak), "the plan is too far above the peak"),
                (parameters > SMALL_PARAMETERS || residue < RESIDUE_BYTES, "too much is neither weights nor cache"),
                (residue - *first_residue.get_or_insert(residue) < RESIDUE_GROWTH_BYTES, "the rest grows with context"),
            ];
            faults.extend(
                checks.iter().filter(|(holds, _)| !holds).map(|(_, fault)| format!("{cache}, {context}: {fault}")),
            );
        }
    }
    Ok(faults)
}

/// Runs the `tare` that lies beside this program.
fn tare(arguments: &[&str]) -> Result<Value> {
    let binary = std::env::current_exe()?.with_file_name(format!("tare{}", std::env::consts::EXE_SUFFIX));
    let output = Command::new(&binary).args(arguments).arg("--json").stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {}; build it first", binary.display()))?;
    serde_json::from_slice(&output.stdout).with_context(|| format!("`tare {}` failed", arguments.join(" ")))
}

fn number(report: &Value, pointer: &str) -> Result<f64> {
    report.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("the report has no {pointer}"))
}
