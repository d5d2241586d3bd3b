//! One file a command.

mod bench;
mod chat;
mod fit;
mod inspect;
mod kv;
mod logits;
mod run;
mod tokenize;

use std::process::ExitCode;

use anyhow::Result;

use crate::flags::Flags;

#[derive(clap::Subcommand)]
pub enum Command {
    Run(run::Args),
    Fit(fit::Args),
    Inspect(inspect::Args),
    Kv(kv::Args),
    Bench(bench::Args),
    Logits(logits::Args),
    Tokenize(tokenize::Args),
}

impl Command {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        match self {
            Self::Run(args) => args.run(flags),
            Self::Fit(args) => args.run(flags),
            Self::Inspect(args) => args.run(flags),
            Self::Kv(args) => args.run(flags),
            Self::Bench(args) => args.run(flags),
            Self::Logits(args) => args.run(flags),
            Self::Tokenize(args) => args.run(flags),
        }
    }
}
