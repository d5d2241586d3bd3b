mod plot;
mod profile;
mod row;
mod run;
mod text;
mod turns;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use tare_formats::Mix;

use self::run::Case;
use crate::args::bound::BoundArgs;
use crate::args::cache::Kv;
use crate::args::flags::Flags;
use crate::args::numbers;
use crate::output;
use crate::output::notes;
use crate::output::saving::{Inputs, Saving};

const MOST_ROWS: usize = 256;
const EXAMPLES: &str = "\
Examples:
  tare bench Qwen3-4B-Q4_K_M.gguf Qwen3-30B-A3B-Q4_K_M.gguf
  tare bench m.gguf -p 0 -n 32 -d 0,4k,16k --kv f16,t4 --plot depth.svg      decode only, deep in a conversation
  tare bench Qwen/Qwen3-4B Qwen/Qwen3-30B-A3B --random-weights --quant Q4_K_M      with no download
  tare bench m.gguf --kernel avx2 -t 1,2,4 --markdown";

/// Time prefill and decode, for one model or several side by side
///
/// Feeds random token ids and reports the median, with the slowest and the fastest sample. -d, --kv, -t and --batch take
/// lists, and there is a row for each combination. The rows take turns, each in a process of its own, so its peak memory
/// is its own. The cache holds -d plus the larger of -p and -n, unless --ctx is given.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUF files, checkpoint folders or hub names
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// Tokens to feed at once. 0 skips prefill
    #[arg(short, long, value_name = "N", default_value = "512", value_parser = numbers::tokens)]
    prompt_tokens: usize,
    /// Tokens to feed singly. 0 skips decode
    #[arg(short = 'n', long, value_name = "N", default_value = "64", value_parser = numbers::tokens)]
    decode_tokens: usize,
    /// Tokens already in the cache when timing starts
    #[arg(short, long, value_name = "N,...", default_value = "0", value_parser = numbers::tokens)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set)]
    depth: Vec<usize>,
    /// Sequences in each decode step. The rate counts all their tokens
    #[arg(long, value_name = "N,...", default_value = "1", value_delimiter = ',', action = clap::ArgAction::Set)]
    batch: Vec<NonZeroUsize>,
    /// Times to repeat each phase
    #[arg(short, long, value_name = "N", default_value = "3")]
    repeats: NonZeroUsize,
    /// Build the model's shapes and types in memory, from a config or a remote header, instead of fetching weights
    #[arg(long)]
    random_weights: bool,
    /// Use the types of this kind of GGUF, such as Q4_K_M. Real weights are quantised as they load
    #[arg(long, value_name = "TYPE")]
    quant: Option<Mix>,
    /// Also show where a token's time goes, operation by operation
    #[arg(long)]
    profile: bool,
    /// Draw the rates against the first of -d, -t and --batch that is a list
    #[arg(long, value_name = "F.svg")]
    plot: Option<PathBuf>,
    /// Measure only the row at this place, when the `bench` that started this one says so
    #[arg(long, hide = true)]
    only: Option<usize>,
    #[command(flatten)]
    bound: BoundArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let cases = self.cases(flags)?;
        if let Some(index) = self.only {
            turns::obey(cases.get(index).context("--only is past the last row")?)?;
            return Ok(ExitCode::SUCCESS);
        }
        cases.iter().for_each(|case| notes::warn_of_harm(case.flags.cache_types()));
        let models = Vec::from_iter(self.models.iter().map(String::as_str));
        let plot = self.plot.as_deref().map(|path| Saving::svg(path, &Inputs { models: &models, files: &[] }));
        let plot = plot.transpose()?;
        ensure!(
            plot.is_none() || self.prompt_tokens + self.decode_tokens > 0,
            "with -p 0 -n 0 there is nothing to plot"
        );

        let rows = turns::take(&cases, self.repeats.get())?;
        // If either output fails, the other still holds the result.
        let printed = if flags.json { output::json(&rows) } else { output::line(text::report(&rows)) };
        if let Some(file) = plot {
            file.finish(plot::draw(&rows)?.as_bytes())?;
        }
        printed.and(Ok(ExitCode::SUCCESS))
    }

    fn cases(&self, flags: &Flags) -> Result<Vec<Case<'_>>> {
        let choices = flags.kv.clone().map_or(vec![Kv::Types(Default::default())], |choices| choices.0);
        let threads = flags.thread_counts();
        let lengths = [self.models.len(), choices.len(), threads.len(), self.batch.len(), self.depth.len()];
        let rows = lengths.into_iter().fold(1, usize::saturating_mul);
        ensure!(rows <= MOST_ROWS, "the lists make {rows} rows, and the limit is {MOST_ROWS}");
        let all = itertools::iproduct!(&self.models, choices, threads, &self.batch, &self.depth);
        let case = |(model, choice, threads, batch, depth): (_, _, _, &NonZeroUsize, &usize)| Case {
            model: String::as_str(model),
            flags: flags.with_one_of_each(choice, threads),
            bound: &self.bound,
            batch: batch.get(),
            depth: *depth,
            prompt_tokens: self.prompt_tokens,
            decode_tokens: self.decode_tokens,
            random_weights: self.random_weights,
            quant: self.quant,
            profile: self.profile,
        };
        Ok(all.map(case).collect())
    }
}
