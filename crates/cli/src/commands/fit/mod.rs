mod findings;
mod job;
mod measure;
mod plot;
mod server;
mod text;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use itertools::Itertools;
use tare_engine::{Machine, Options, Settings};
use tare_formats::Mix;

use self::findings::{Details, Findings};
use self::job::{Job, Rates};
use crate::args::bound::StreamArgs;
use crate::args::disk::DiskArgs;
use crate::args::draft::DraftArgs;
use crate::args::each_model::{self, Apart, EachModel};
use crate::args::flags::Flags;
use crate::args::images::ImageArgs;
use crate::args::numbers;
use crate::args::server_size::{ServerSize, with_server};
use crate::model::ModelArg;
use crate::output::notes;
use crate::output::saving::{Inputs, Saving};
use crate::{machine, output};

const EXAMPLES: &str = "\
Examples:
  tare fit Qwen/Qwen3-8B -c 32k                       against what is free now; no weight is fetched
  tare fit chat.gguf embed.gguf --memory 8GB --slots 4 -c 32k --for 2:ctx=512
  tare fit config.json --quant Q4_K_M --kv q8_0 --plot memory.svg
  tare fit Qwen/Qwen3-30B-A3B --quant Q4_K_M --gpu-memory 12GB --cpu-moe
  tare fit m.gguf --serve --cache-tokens 64k          what `tare serve` takes with the same flags
  tare fit m.gguf --measure --job 120+27

Exits 1 if the models do not fit, or if --measure finds a peak above the plan.";

/// Plan memory for one model or several together: weights + cache + scratch + runtime
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUFs, checkpoints, configs, hub names, URLs or ollama:NAME
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// 8GB is 8×10⁹ bytes and 8GiB is 8×2³⁰ [default: what is free, within any cgroup limit]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    memory: Option<u64>,
    /// Plan for a GPU of this size, whether or not there is one here [default: what is free on the device]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    gpu_memory: Option<u64>,
    /// Conversations that each model holds at once [default: 1, or as `serve` chooses]
    #[arg(long, value_name = "N")]
    slots: Option<NonZeroUsize>,
    /// Plan what `tare serve` takes with the same flags, its own buffers included. Any flag of its size implies this
    #[arg(long)]
    serve: bool,
    /// Plan for a GGUF of this type, such as Q4_K_M, whatever the model is stored in
    #[arg(long, value_name = "TYPE")]
    quant: Vec<Mix>,
    /// Load the models, fill their caches, and set the operating system's peak beside the plan. A model that is not
    /// on this machine gets random weights
    #[arg(long)]
    measure: bool,
    /// Time a job of so many prompt and reply tokens, such as 120+27
    #[arg(long, value_name = "IN+OUT")]
    job: Option<Job>,
    /// Tokens a second for --job, in place of measuring: one rate for all tokens, or PREFILL,DECODE
    #[arg(long, value_name = "R", requires = "job")]
    rate: Option<Rates>,
    /// Draw main memory against context
    #[arg(long, value_name = "F.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    stream: StreamArgs,
    #[command(flatten)]
    each: EachModel,
    #[command(flatten)]
    size: ServerSize,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    disk: DiskArgs,
    #[command(flatten)]
    images: ImageArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let flags = &flags.with_mmproj(&self.images, self.models.len())?;
        let mut options = flags.options();
        self.stream.apply(&mut options.settings);
        self.disk.apply(&mut options.settings);
        self.images.apply(&mut options.settings);
        self.draft.apply(&mut options.settings)?;
        let is_yes = if self.serve || self.size.is_given() {
            self.of_server(flags, options)
        } else {
            self.of_models(flags, options)
        }?;
        Ok(if is_yes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn of_server(&self, flags: &Flags, options: Options) -> Result<bool> {
        let is_plain = !self.measure && self.job.is_none() && self.plot.is_none();
        ensure!(is_plain, "--measure, --job and --plot do not take a server's plan; /v1/memory measures a server");
        let machine = with_server(&machine::imagined(&options, self.memory, self.gpu_memory)?, self.size.intake());
        let (aparts, mut each) = self.each.resolve(flags, &options.settings, self.models.len())?;
        each.iter_mut().try_for_each(|settings| self.size.apply(flags, self.slots, &machine, settings))?;
        let findings = find(&machine, &self.read(&aparts)?, &each)?;
        let needs = self.size.intake().needs(&findings.budget.plans);
        if flags.json {
            output::json(&server::json(&findings, &needs))?;
        } else {
            output::line(server::report(&findings, &needs))?;
        }
        Ok(findings.budget.fits())
    }

    fn of_models(&self, flags: &Flags, mut options: Options) -> Result<bool> {
        options.settings.slots = self.slots.map_or(1, NonZeroUsize::get);
        // A split is given as advice, beside the others that would fit.
        options.settings.auto.split = false;
        let machine = machine::imagined(&options, self.memory, self.gpu_memory)?;
        let (aparts, each) = self.each.resolve(flags, &options.settings, self.models.len())?;
        let models = self.read(&aparts)?;
        let findings = find(&machine, &models, &each)?;
        let budget = &findings.budget;
        budget.plans.iter().for_each(notes::warn_of_rings);
        let mut details = Details::new(budget)?;
        if let Some(path) = &self.plot {
            let names = Vec::from_iter(self.models.iter().map(String::as_str));
            plot::write(Saving::svg(path, &Inputs { models: &names, files: &[] })?, &details.least, &details.ladder)?;
        }
        if self.measure {
            details.measurement = measure::peak(budget, &options)?;
        }
        for (model, plan) in models.into_iter().zip(&budget.plans) {
            if let Some(job) = self.job
                && plan.sequence_bytes() > 0
            {
                details.jobs.push(job.time(model, plan, self.rate, &options)?);
            }
        }
        if flags.json {
            output::json(&details.json(&findings))?;
        } else {
            output::line(text::report(&findings, &details))?;
        }
        Ok(budget.fits() && details.measurement.is_none_or(|measurement| measurement.within_plan))
    }

    fn read(&self, aparts: &[Apart]) -> Result<Vec<ModelArg>> {
        if !self.quant.iter().all_equal() {
            each_model::note_repeated(("--quant", "quant"), self.models.len());
        }
        let common = self.quant.last().copied();
        let named = self.models.iter().zip(aparts);
        named.map(|(name, apart)| ModelArg::read(name, &apart.flags, apart.quant.or(common))).collect()
    }
}

fn find(machine: &Machine, models: &[ModelArg], each: &[Settings]) -> Result<Findings> {
    let choice = machine.plan(models.iter().map(|model| &model.spec).zip(each))?;
    notes::of_choice(&choice);
    let sources = Vec::from_iter(models.iter().map(|model| model.source.clone()));
    Ok(Findings::new(choice.budget, machine, &sources))
}
