//! `tare check`: whether this machine's kernels are right, its plans hold, and how fast it decodes.

use std::env::consts::{ARCH, OS};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use serde::Serialize;
use tare_engine::{Check, Comparison, Device, FullSize, card, processor_name};

use crate::args::flags::Flags;
use crate::output;
use crate::output::table::{count, size, table};

/// Test this machine's kernels against the reference, a plan against the real memory, and decode against the bandwidth
#[derive(clap::Args)]
#[command(after_help = "\
It needs no model and no network, and exits 1 on a mismatch. Without --kernel it takes every kernel that the device has.

Examples:
  tare check
  tare check --device cpu --markdown")]
pub struct Args {}

#[derive(Serialize)]
struct Report {
    passed: bool,
    version: &'static str,
    system: String,
    processor: String,
    threads: usize,
    device: String,
    gpu: Option<String>,
    comparisons: Vec<Comparison>,
    /// Absent if that model did not run, and then there is a failure in its place.
    full_size: Option<FullSize>,
    full_size_failure: Option<String>,
    seconds: f64,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let started = Instant::now();
        let check = Check::new(&flags.options())?;
        let style = ProgressStyle::with_template("checking {wide_bar} {pos}/{len}")?;
        let cases = check.cases()?;
        let bar = ProgressBar::new(cases.len() as u64).with_style(style);
        bar.tick();
        let (full_size, full_size_failure) = match check.at_full_size() {
            Ok(full_size) => (Some(full_size.clone()), full_size.fallback),
            Err(error) => (None, Some(error.to_string())),
        };
        let mut comparisons = Vec::new();
        for case in bar.wrap_iter(cases.iter()) {
            comparisons.extend(check.compare(case)?);
        }
        bar.finish_and_clear();
        let is_within_plan = full_size.as_ref().is_some_and(|it| it.within_plan);
        let report = Report {
            passed: is_within_plan && full_size_failure.is_none() && comparisons.iter().all(|it| it.failure.is_none()),
            version: env!("CARGO_PKG_VERSION"),
            system: format!("{OS} {ARCH}"),
            processor: processor_name(),
            threads: check.threads(),
            device: check.device().to_string(),
            gpu: match check.device() {
                Device::Cuda(ordinal) => {
                    card(ordinal).map(|it| Some(format!("{}, {}", it.name, size(it.total_bytes))))?
                }
                _ => None,
            },
            comparisons,
            full_size,
            full_size_failure,
            seconds: started.elapsed().as_secs_f64(),
        };
        if flags.json {
            output::json(&report)?;
        } else {
            output::line(report.text())?;
        }
        Ok(ExitCode::from(u8::from(!report.passed)))
    }
}

fn described(comparison: &Comparison) -> String {
    let Comparison { case, passes, error, limit, .. } = comparison;
    match error {
        Some(error) => format!("{case}, {passes}: {error:.1e} of {limit:.1e}"),
        None => case.clone(),
    }
}

impl Report {
    fn text(&self) -> String {
        let Self { version, system, processor, threads, seconds, .. } = self;
        let gpu = self.gpu.as_ref().map_or(String::new(), |gpu| format!("; {} is {gpu}", self.device));
        let mut lines = vec![format!("tare {version} on {system}; {processor}, {threads} threads{gpu}"), String::new()];
        lines.extend([self.kernels(), String::new()]);
        for comparison in &self.comparisons {
            if let Some(failure) = &comparison.failure {
                lines.push(format!("MISMATCH on {}, {}: {failure}", comparison.kernel, described(comparison)));
            }
        }
        lines.extend(self.full_size.iter().flat_map(full_size_lines));
        lines.extend(self.full_size_failure.iter().map(|failure| format!("MISMATCH at full size: {failure}")));
        lines.push(format!("{}, in {seconds:.0} s.", if self.passed { "All is in order" } else { "The check FAILED" }));
        lines.join("\n")
    }

    fn kernels(&self) -> String {
        let rows = self.comparisons.iter().map(|it| &it.kernel).unique().map(|kernel| {
            let own = Vec::from_iter(self.comparisons.iter().filter(|it| it.kernel == *kernel));
            let matching = own.iter().filter(|it| it.failure.is_none()).count();
            let nearest = own.iter().max_by(|a, b| a.nearness().total_cmp(&b.nearness()));
            [kernel.clone(), format!("{matching} of {}", own.len()), nearest.map_or(String::new(), |it| described(it))]
        });
        table(&["kernel", ">match the reference", "error nearest to its limit, measured"], rows)
    }
}

fn full_size_lines(measured: &FullSize) -> Vec<String> {
    let beside_plan = |place: &str, used: u64, planned: u64| {
        let side = if used <= planned { "under" } else { "OVER" };
        let share = 100.0 * used.abs_diff(planned) as f64 / planned as f64;
        format!("  {place}: {} bytes measured, {share:.1}% {side} the plan's {}", count(used), count(planned))
    };
    let mut lines = vec![format!("{}, with random weights, on {}:", measured.model, measured.kernel)];
    lines.push(beside_plan("main memory", measured.peak_rss_bytes, measured.planned_bytes));
    if let (Some(used), Some(planned)) = (measured.gpu_used_bytes, measured.gpu_planned_bytes) {
        lines.push(beside_plan("GPU's memory", used, planned));
    }
    lines.push(format!(
        "  decode: {:.1} tokens a second measured, which reads at {:.0}% of the memory's {:.1} GB/s",
        measured.decode_tokens_per_s,
        100.0 * measured.decode_bandwidth_share,
        measured.bandwidth_bytes_per_s / 1e9
    ));
    lines
}
