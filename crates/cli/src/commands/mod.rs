//! One file a command.

mod batch;
mod bench;
mod chat;
mod check;
mod choose;
mod completions;
mod eval;
mod fit;
mod inspect;
mod kv;
mod list;
mod logits;
mod ps;
mod pull;
mod quantize;
mod rm;
mod run;
mod serve;
mod tokenize;

use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::args::flags::Flags;
use crate::output::notes;

#[derive(clap::Subcommand)]
pub enum Command {
    Run(run::Args),
    Serve(serve::Args),
    Ps(ps::Args),
    Batch(batch::Args),
    Choose(choose::Args),
    Pull(pull::Args),
    List(list::Args),
    Rm(rm::Args),
    Fit(fit::Args),
    Inspect(inspect::Args),
    Kv(kv::Args),
    Eval(eval::Args),
    Bench(bench::Args),
    Check(check::Args),
    Logits(logits::Args),
    Tokenize(tokenize::Args),
    Quantize(quantize::Args),
    Completions(completions::Args),
}

impl Command {
    /// Whether it runs a model, or plans one for this machine.
    #[cfg(target_os = "linux")]
    pub fn may_use_gpu(&self) -> bool {
        !matches!(
            self,
            Self::List(_)
                | Self::Ps(_)
                | Self::Rm(_)
                | Self::Inspect(_)
                | Self::Tokenize(_)
                | Self::Quantize(_)
                | Self::Completions(_)
        )
    }

    pub fn run(self, flags: &Flags, command_line: fn() -> clap::Command) -> Result<ExitCode> {
        let is_list = flags.kv.as_ref().is_some_and(|choices| choices.0.len() > 1);
        let is_bench = matches!(self, Self::Bench(_));
        ensure!(
            !is_list || is_bench || matches!(self, Self::Eval(_)),
            "--kv takes one type here; only `tare eval` and `tare bench` take a list"
        );
        ensure!(
            flags.threads.len() <= 1 || is_bench,
            "--threads takes one number here; only `tare bench` takes a list"
        );
        ensure!(
            flags.yarn.is_none() || !matches!(self, Self::Quantize(_)),
            "--yarn is not written to a file; give it to `run`"
        );
        match &self {
            Self::Eval(_) | Self::Bench(_) | Self::Inspect(_) | Self::Tokenize(_) | Self::Quantize(_) => {}
            _ => notes::warn_of_harm(flags.cache_types()),
        }
        match self {
            Self::Run(args) => args.run(flags),
            Self::Serve(args) => args.run(flags),
            Self::Ps(args) => args.run(flags),
            Self::Batch(args) => args.run(flags),
            Self::Choose(args) => args.run(flags),
            Self::Pull(args) => args.run(flags),
            Self::List(args) => args.run(flags),
            Self::Rm(args) => args.run(flags),
            Self::Fit(args) => args.run(flags),
            Self::Inspect(args) => args.run(flags),
            Self::Kv(args) => args.run(flags),
            Self::Eval(args) => args.run(flags),
            Self::Bench(args) => args.run(flags),
            Self::Check(args) => args.run(flags),
            Self::Logits(args) => args.run(flags),
            Self::Tokenize(args) => args.run(flags),
            Self::Quantize(args) => args.run(flags),
            Self::Completions(args) => args.run(command_line()),
        }
    }
}
