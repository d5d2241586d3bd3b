use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tare_engine::{Choice, Machine, Origin};
use tare_formats::{Collection, HubModel, HubSettings, Spec};

use crate::args::flags::Flags;
use crate::args::numbers;
use crate::machine;
use crate::model::with_progress;
use crate::output::advice;
use crate::output::plan::{file_type, origin};
use crate::output::table::{count, size};
use crate::output::{self, note};

const EXAMPLES: &str = "\
Examples:
  tare pull Qwen/Qwen3-0.6B
  tare pull unsloth/Qwen3-8B-GGUF:Q4_K_M -c 32k      says first whether it fits at that context

On a terminal it asks before it fetches a model that does not run or fit, and exits 1 if the answer is no.";

/// Fetch a model into the hub's cache, or check it and bring it up to date
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name, with :TYPE for one GGUF of a repository
    model: String,
    /// The memory to hold it against, such as 8GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    memory: Option<u64>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

/// What a model's headers say of it.
struct Verdict {
    bytes: u64,
    runs: bool,
    /// `None` for one that does not run, and where the system does not say what is free.
    fits: Option<bool>,
    words: String,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let name = &Collection::whole_name(&self.model)?.unwrap_or_else(|| self.model.clone());
        let model = HubModel::parse(name, HubSettings::from_env())
            .with_context(|| format!("{name} is not a hub name, such as Qwen/Qwen3-0.6B"))?;
        ensure!(!model.settings.offline, "{name}: `tare pull` needs the hub, and HF_HUB_OFFLINE is set");
        let latest = model.latest()?;
        let mut verdict = self.verdict(&latest.spec, flags)?;
        note(format!("{name}: {}", verdict.words));
        let is_doubtful = !latest.is_cached && (!verdict.runs || verdict.fits == Some(false));
        if is_doubtful && !self.yes && output::can_ask() && !output::ask("Fetch it all the same?")? {
            return Ok(ExitCode::FAILURE);
        }

        if latest.is_cached {
            note("checking the cached files against the hub's checksums");
        }
        let mut fetched_any = false;
        let path = with_progress(|progress| {
            latest.fetch(&mut |file, done, total| {
                fetched_any = true;
                progress(file, done, total);
            })
        })?;
        if latest.is_cached && fetched_any {
            // The headers were read from files that have since been replaced.
            verdict = self.verdict(&Spec::open(&path)?, flags)?;
        }
        if let Some(commit) = latest.earlier_commit.as_ref()
            && fetched_any
        {
            note(format!(
                "the earlier revision stays; `tare list` shows what it holds as {}@{commit}",
                model.repository
            ));
        }
        if flags.json {
            let Verdict { bytes, runs, fits, .. } = verdict;
            output::json(
                &json!({"model": name, "bytes": bytes, "path": path.to_string_lossy(), "runs": runs, "fits": fits, "fetched": fetched_any}),
            )?;
        } else {
            output::line(format!(
                "{name} {} at {}",
                if fetched_any { "is now" } else { "was up to date" },
                path.display()
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn verdict(&self, spec: &Spec, flags: &Flags) -> Result<Verdict> {
        let mmproj = spec.tower().into_iter().flat_map(|tower| &tower.files).filter(|file| !spec.files.contains(file));
        let bytes = spec.files.iter().chain(mmproj).filter_map(|file| file.bytes).sum();
        let words = format!("{} of {}", size(bytes), file_type(spec));
        if let Some(cause) = advice::obstacle(spec) {
            return Ok(Verdict {
                bytes,
                runs: false,
                fits: None,
                words: format!("{words}; tare cannot run it: {cause}"),
            });
        }
        Ok(match self.fit(spec, flags)? {
            Some((fits, fit)) => Verdict { bytes, runs: true, fits: Some(fits), words: format!("{words}; {fit}") },
            None => Verdict { bytes, runs: true, fits: None, words },
        })
    }

    /// Whether it fits, and that in words. `None` where the system does not say what is free.
    fn fit(&self, spec: &Spec, flags: &Flags) -> Result<Option<(bool, String)>> {
        let options = flags.options();
        let machine = Machine::here(&options, self.memory)?;
        if machine.host_origin == Origin::Unknown {
            return Ok(None);
        }
        let spec = flags.applied_to(spec.clone())?;
        let Choice { budget, .. } = machine.plan([(&spec, &options.settings)])?;
        let on_gpu = if budget.gpu_bytes() > 0 {
            format!(", and {} on the GPU", size(budget.gpu_bytes()))
        } else {
            String::new()
        };
        let words = format!(
            "it {}: with {} tokens it needs {} of {} {}{on_gpu}{}",
            if budget.fits() { "fits" } else { "does not fit" },
            count(options.settings.context_tokens as u64),
            size(budget.total_bytes()),
            size(budget.limits.host_bytes),
            origin(&machine.host_origin),
            if !budget.fits() && machine::streamed(&machine, &spec, &options.settings)?.is_some() {
                "; `run` would stream its experts from disk"
            } else {
                ""
            },
        );
        Ok(Some((budget.fits(), words)))
    }
}
