//! Rows take a sample each in turn, so that noise hits all alike. Each has a process of its own, since a process has only
//! one peak: this same command line, which takes a sample for each line that it reads and prints its row at the end.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use tare_engine::Memory;

use super::rig::{Case, Rig};
use super::row::Row;
use crate::admission::DoesNotFit;
use crate::output;

pub(super) fn take(cases: &[Case], repeats: usize) -> Result<Vec<Row>> {
    if let [case] = cases {
        let mut rig = Rig::load(case)?;
        (0..repeats).try_for_each(|_| rig.sample())?;
        return Ok(vec![rig.finish()?]);
    }
    let stay_loaded = fit_together(cases)?;
    if !stay_loaded && repeats > 1 {
        output::note("the rows do not fit in memory together, so each is loaded again for each turn");
    }
    let mut processes = Vec::from_iter(cases.iter().map(|_| None));
    let mut rows = Vec::from_iter(cases.iter().map(|_| None));
    for turn in 1..=repeats {
        for (index, case) in cases.iter().enumerate() {
            output::aside(&format!("turn {turn} of {repeats}, row {} of {}: {}\n", index + 1, cases.len(), case.model));
            let mut process = processes[index].take().map_or_else(|| Process::start(index, case.model), Ok)?;
            process.sample()?;
            if stay_loaded && turn < repeats {
                processes[index] = Some(process);
            } else {
                rows[index] = Some(rows[index].take().into_iter().fold(process.finish()?, Row::after));
            }
        }
    }
    Ok(rows.into_iter().flatten().collect())
}

/// It fails, before anything is timed, if some row cannot run.
fn fit_together(cases: &[Case]) -> Result<bool> {
    let mut mapped = HashSet::new();
    let mut bytes = 0u64;
    let mut uses_gpu = false;
    for case in cases {
        let (.., admission) = case.admit()?;
        let plan = admission.plan();
        // Rows of one file share its pages, until one puts its probe of the bandwidth in their place.
        let is_shared = !case.random_weights && plan.stream().is_none() && !mapped.insert(case.model);
        bytes = bytes.saturating_add(plan.total_bytes() - if is_shared { plan.weights_bytes() } else { 0 });
        uses_gpu |= plan.gpu.is_some();
    }
    let probe_bytes = 1 << 30;
    Ok(!uses_gpu && bytes.saturating_add(probe_bytes) <= Memory::free(&cases[0].flags.options())?.host_bytes)
}

/// The other end of a [`Process`].
pub(super) fn obey(case: &Case) -> Result<()> {
    let mut rig = Rig::load(case)?;
    for line in io::stdin().lines() {
        line?;
        rig.sample()?;
        output::line("")?;
    }
    output::json(&rig.finish()?)
}

struct Process<'a> {
    model: &'a str,
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl<'a> Process<'a> {
    fn start(index: usize, model: &'a str) -> Result<Self> {
        let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
        let end_of_flags = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
        arguments.insert(end_of_flags, format!("--only={index}").into());
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("it has a pipe")?);
        Ok(Self { model, child, answers })
    }

    fn sample(&mut self) -> Result<()> {
        // One that has ended takes no line, and gives no answer either.
        let _ = self.child.stdin.as_mut().map(|stdin| stdin.write_all(b"\n"));
        self.answer().map(drop)
    }

    fn finish(mut self) -> Result<Row> {
        drop(self.child.stdin.take());
        let row = serde_json::from_str(&self.answer()?)?;
        self.child.wait()?;
        Ok(row)
    }

    fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? > 0 {
            return Ok(line);
        }
        Err(match self.child.wait()? {
            status if status.code() == Some(1) => DoesNotFit(format!("{} was not timed", self.model)).into(),
            status => anyhow!("{} could not be timed ({status})", self.model),
        })
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
