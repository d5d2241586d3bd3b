//! Pass keys: the prompts that hide them, and the rates at which a cache finds them.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use tare_engine::{PassKeyTest, Tokenizer};

use super::interval;
use crate::args::numbers;
use crate::output::note;

#[derive(clap::Args)]
#[command(next_help_heading = "Pass keys")]
pub(super) struct RecallArgs {
    /// Hide this many numbers at even depths of a passage, and ask each cache for them. 0 skips the test
    #[arg(long, value_name = "N", default_value = "4")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=PassKeyTest::MOST_KEYS as i64))]
    pass_keys: u8,
    /// Do that so many times, with other numbers, and in the next passage each time
    #[arg(long = "pass-key-trials", value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1000))]
    trials: u16,
    /// And for each of these lengths [default: a whole passage]
    #[arg(long = "pass-key-lengths", value_name = "N,...", value_delimiter = ',', value_parser = numbers::positive_tokens)]
    lengths: Vec<usize>,
    /// Draw each row's rate by depth and length
    #[arg(long = "pass-key-plot", id = "pass_key_plot", value_name = "F.svg")]
    pub plot: Option<PathBuf>,
}

pub(super) struct Trial {
    pub length: usize,
    pub test: PassKeyTest,
}

impl RecallArgs {
    pub fn trials(&self, tokenizer: &Tokenizer, passages: &[Vec<u32>]) -> Result<Vec<Trial>> {
        ensure!(self.pass_keys > 0 || self.plot.is_none(), "with --pass-keys 0 there is nothing for --pass-key-plot");
        let context = passages[0].len() - 1;
        let lengths = if self.lengths.is_empty() {
            vec![context]
        } else {
            self.lengths.iter().copied().sorted().dedup().collect()
        };
        let mut trials = Vec::new();
        for length in lengths.into_iter().filter(|_| self.pass_keys > 0) {
            ensure!(
                length <= context,
                "--pass-key-lengths has {length}, but a passage has {context} tokens; raise --ctx"
            );
            for (number, passage) in (0..self.trials.into()).zip(passages.iter().cycle()) {
                match PassKeyTest::trial(tokenizer, &passage[..length], self.pass_keys.into(), number) {
                    Ok(test) => trials.push(Trial { length, test }),
                    // Nobody asked for it.
                    Err(cause) if self.lengths.is_empty() && self.plot.is_none() => {
                        note(format!("no pass-key test: {cause}"));
                        return Ok(Vec::new());
                    }
                    Err(cause) => return Err(cause.into()),
                }
            }
        }
        Ok(trials)
    }
}

/// One row's.
#[derive(Serialize)]
pub(super) struct Recall {
    /// Those of every trial, in order.
    pub pass_keys: Vec<Recalled>,
    pub pass_key_rate: Option<Rate>,
    pub pass_key_rates: Vec<Cell>,
}

#[derive(Serialize)]
pub(super) struct Recalled {
    pub position: usize,
    pub length: usize,
    pub recalled: bool,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Rate {
    pub asked: usize,
    pub recalled: usize,
    pub rate: f64,
    pub interval: [f64; 2],
}

#[derive(Serialize)]
pub(super) struct Cell {
    pub length: usize,
    /// How far through the prompt the key is stated, from 0 to 1.
    pub depth: f64,
    #[serde(flatten)]
    pub rate: Rate,
}

impl Rate {
    fn of(answers: impl Iterator<Item = bool>) -> Option<Self> {
        let (asked, recalled) =
            answers.fold((0, 0), |(asked, recalled), is_right| (asked + 1, recalled + usize::from(is_right)));
        (asked > 0).then(|| Self {
            asked,
            recalled,
            rate: recalled as f64 / asked as f64,
            interval: interval::wilson(recalled, asked),
        })
    }
}

impl Recall {
    /// `found` has an answer for each key of each trial.
    pub fn of(trials: &[Trial], found: &[Vec<bool>]) -> Self {
        let each = trials.iter().zip(found).flat_map(|(trial, found)| {
            let keys = trial.test.keys.iter().zip(found);
            keys.map(|(key, &recalled)| Recalled { position: key.position, length: trial.length, recalled })
        });
        let keys = found.first().map_or(0, Vec::len);
        let cells =
            trials.iter().map(|trial| trial.length).dedup().cartesian_product(0..keys).filter_map(|(length, key)| {
                let answers =
                    trials.iter().zip(found).filter(|(trial, _)| trial.length == length).map(|(_, found)| found[key]);
                Some(Cell { length, depth: (key + 1) as f64 / (keys + 1) as f64, rate: Rate::of(answers)? })
            });
        Self {
            pass_keys: each.collect(),
            pass_key_rate: Rate::of(found.iter().flatten().copied()),
            pass_key_rates: cells.collect(),
        }
    }
}
