//! Rows take a sample each in turn, so that noise hits all alike. Each has a process of its own, since a process has only
//! one peak: this same command line, which takes a sample for each line that it reads and prints its row at the end.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use tare_engine::{Budget, Busyness, Machine};

use super::row::{Row, with_one_bandwidth};
use super::run::{Case, Run};
use crate::output;
use crate::output::advice::DoesNotFit;

/// The most that a row takes to measure the bandwidth.
const PROBE_BYTES: u64 = 1 << 30;

pub(super) fn take(cases: &[Case], repeats: usize) -> Result<Vec<Row>> {
    let mut busyness = Busyness::default();
    busyness.look();
    let rows = if let [case] = cases {
        let mut run = Run::load(case)?;
        (0..repeats).try_for_each(|_| run.sample())?;
        vec![run.finish()?]
    } else {
        by_turns(cases, repeats, &mut busyness)?
    };
    busyness.look();
    Ok(with_one_bandwidth(rows).into_iter().map(|row| Row { busy_share: busyness.share(), ..row }).collect())
}

fn by_turns(cases: &[Case], repeats: usize, busyness: &mut Busyness) -> Result<Vec<Row>> {
    let stay_loaded = fit_together(cases)?;
    if !stay_loaded && repeats > 1 {
        output::note("the rows do not fit in memory together, so each is loaded again for each turn");
    }
    let mut processes = Vec::from_iter(cases.iter().map(|_| None));
    let mut rows = Vec::from_iter(cases.iter().map(|_| None));
    for turn in 1..=repeats {
        if turn > 1 {
            busyness.look();
        }
        for (index, case) in cases.iter().enumerate() {
            output::aside(&format!("turn {turn} of {repeats}, row {} of {}: {}\n", index + 1, cases.len(), case.model));
            let mut process = processes[index].take().map_or_else(|| Process::start(index, case.model), Ok)?;
            process.sample()?;
            if stay_loaded && turn < repeats {
                processes[index] = Some(process);
            } else {
                let row = process.finish()?;
                rows[index] = Some(match rows[index].take() {
                    Some(earlier) => row.after(earlier),
                    None => row,
                });
            }
        }
    }
    Ok(rows.into_iter().flatten().collect())
}

/// It fails, before anything is timed, if some row cannot run.
fn fit_together(cases: &[Case]) -> Result<bool> {
    let plans = cases.iter().map(|case| Ok(case.admit()?.plan)).collect::<Result<Vec<_>>>()?;
    let mut limits = Machine::here(&cases[0].flags.options(), None)?.limits;
    limits.add(|_| PROBE_BYTES);
    // Rows on one GPU would each be told that the others' memory is in use.
    Ok(plans.iter().all(|plan| plan.gpu.is_none()) && Budget { plans, limits }.fits())
}

/// The other end of a [`Process`].
pub(super) fn obey(case: &Case) -> Result<()> {
    let mut run = Run::load(case)?;
    for line in io::stdin().lines() {
        line?;
        run.sample()?;
        output::line("")?;
    }
    output::json(&run.finish()?)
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
