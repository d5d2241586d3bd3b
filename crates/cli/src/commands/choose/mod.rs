mod current;
mod files;
mod row;
mod text;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use tare_engine::Speeds;
use tare_formats::Mix;

use self::row::{Row, Setup};
use crate::args::flags::Flags;
use crate::args::numbers;
use crate::machine;
use crate::output;

const EXAMPLES: &str = "\
Examples:
  tare choose -c 32k                                        current models, in the memory that is free
  tare choose unsloth/Qwen3-8B-GGUF Qwen/Qwen3-30B-A3B --memory 16GB -c 32k
  tare choose ~/models --gpu-memory 12GB --kv auto --markdown

No weight is fetched. Exits 1 if no row both runs and fits.";

/// Set models and file types side by side, and say which to run
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Hub repositories, folders, GGUFs or configs [default: a short list of current Qwen models, and gpt-oss]
    #[arg(value_name = "MODEL")]
    models: Vec<String>,
    /// A machine's whole memory, of which the best row leaves the system some. 8GB is 8×10⁹ bytes and 8GiB is 8×2³⁰ [default: what is free, within any cgroup limit]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    memory: Option<u64>,
    /// Plan for a GPU of this size, whether or not there is one here [default: what is free on the device]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    gpu_memory: Option<u64>,
    /// What main memory reads in a second, such as 100GB, to plan for another machine [default: time this one]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    bandwidth: Option<u64>,
    /// What the GPU is taken to read in a second
    #[arg(long, value_name = "SIZE", default_value = "300GB", value_parser = numbers::parse_memory)]
    gpu_bandwidth: u64,
    /// Only these file types
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    quant: Vec<Mix>,
    /// The best row is no slower than this many tokens a second, if it can be helped
    #[arg(long, value_name = "N", default_value = "5")]
    least_speed: NonZeroUsize,
    /// Show every row, and not only those near the best. --json always does
    #[arg(long)]
    all: bool,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let options = flags.options();
        let mut machine = machine::imagined(&options, self.memory, self.gpu_memory)?;
        // A row's command names its split, so one may be chosen for a named device too.
        machine.may_split = options.settings.gpu.is_none();
        let speeds = Speeds::new(&options, self.bandwidth.map(|bytes| bytes as f64), self.gpu_bandwidth as f64);
        let mut setup = Setup {
            gpu_obstacle: self.gpu_memory.and_then(|_| tare_engine::card(0).err()).map(|error| error.to_string()),
            system_bytes: self.memory.map_or(0, row::system_bytes),
            machine,
            settings: options.settings,
            speeds,
            host_bytes_per_s: self.bandwidth,
            gpu_bytes_per_s: self.gpu_bandwidth,
        };
        let mut rows = Vec::new();
        let mut errors = Vec::new();
        for file in files::of(&self.models, &self.quant, flags)? {
            match Row::of(file, flags, &mut setup) {
                Ok(row) => rows.push(row),
                Err(error) => errors.push(error),
            }
        }
        ensure!(!rows.is_empty(), errors.remove(0));
        errors.iter().for_each(|error| output::note(format!("warning: left out: {error:#}")));

        rows.iter_mut().for_each(|row| row.busy_share = setup.speeds.busy_share());
        let least_speed = self.least_speed.get() as f64;
        row::mark_best(&mut rows, least_speed);
        if flags.json {
            output::json(&rows)
        } else {
            output::line(text::report(&rows, &setup, least_speed, self.all))
        }?;
        Ok(if rows.iter().any(|row| row.best) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
