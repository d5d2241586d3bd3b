//! From the MODEL argument to its description, its plan, its tokenizer and an engine.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tare_engine::{Budget, Engine, Machine, Options, Plan, Settings, Source, Spec, Tokenizer};
use tare_formats::{Format, HubSettings, Location, Mix, Progress};

use crate::args::flags::Flags;

use crate::output::advice::DoesNotFit;
use crate::output::plan::file_type;
use crate::output::progress::while_quantizing;
use crate::output::table::count;
use crate::output::{note, notes, printable};

/// A model's headers. Its weights need not be on this machine.
pub struct ModelArg {
    /// As the user gave it.
    pub name: String,
    pub source: Source,
    pub spec: Spec,
    /// What it is quantised to as it loads.
    pub quant: Option<Mix>,
}

/// A model whose plan fits.
pub struct Admitted {
    pub model: ModelArg,
    pub machine: Machine,
    pub plan: Plan,
}

impl ModelArg {
    /// Downloads the model if it is on the hub and not yet in the cache, and reads its headers.
    pub fn open(name: &str) -> Result<Self> {
        let source = Source::parse(name)?;
        let spec = Spec::read(&with_progress(|progress| source.fetch(progress))?)?;
        Ok(Self { name: name.into(), source, spec, quant: None })
    }

    /// With any YaRN, and as a GGUF of another type if that is given.
    pub fn read(name: &str, flags: &Flags, quant: Option<Mix>) -> Result<Self> {
        let source = Source::parse(name)?;
        let mut spec = flags.applied_to(Spec::read(&source)?)?;
        if let Some(mix) = quant {
            spec = spec.with_mix(mix)?;
        }
        Ok(Self { name: name.into(), source, spec, quant: None })
    }

    /// With any YaRN, and with real weights of the type that is given.
    pub fn to_load(name: &str, flags: &Flags, quant: Option<Mix>) -> Result<Self> {
        let read = Self::read(name, flags, None);
        let Some(mix) = quant else { return read };
        let is_checkpoint = read.as_ref().is_ok_and(|model| model.spec.format != Format::Gguf);
        if !is_checkpoint
            && let Source::Hub(model) = Source::parse(name)?
            && model.tag.is_none()
        {
            return Self::read(&format!("{model}:{mix}"), flags, None);
        }
        let model = read?.quantized(mix)?;
        if model.spec.rounds_again() {
            note(format!("warning: {name} is already quantised; a 16-bit source would give a better {mix}"));
        }
        Ok(model)
    }

    /// With real weights of this type. One that has them already stays as it is.
    pub fn quantized(mut self, mix: Mix) -> Result<Self> {
        // A GGUF that names no mix is not of one just because most of its tensors are.
        let is_known = self.spec.format == Format::Safetensors || self.spec.declared_mix.is_some();
        if !is_known || file_type(&self.spec) != mix.to_string() {
            self.spec = about(&self.name, self.spec.quantized(mix))?;
            self.quant = Some(mix);
        }
        Ok(self)
    }

    /// As [`Self::to_load`], for a model that is to write text. It refuses one that has no weights to fetch.
    pub fn to_generate(name: &str, flags: &Flags, quant: Option<Mix>) -> Result<Self> {
        let mut model = Self::to_load(name, flags, quant)?;
        if !matches!(model.source, Source::Hub(_)) {
            model.fetch()?;
        }
        about(name, model.spec.check_generates())?;
        Ok(model)
    }

    pub fn is_on_disk(&self) -> bool {
        is_on_disk(&self.spec)
    }

    /// Downloads what is not yet on this machine. If that is anything, it reads the headers again and returns true.
    pub fn fetch(&mut self) -> Result<bool> {
        let lacks_sidecars = matches!(&self.source, Source::Hub(model) if !model.has_sidecars());
        if self.is_on_disk() && !lacks_sidecars {
            return Ok(false);
        }
        let mut has_downloaded = false;
        let local = with_progress(|progress| {
            self.source.fetch(&mut |file, done, total| {
                has_downloaded = true;
                progress(file, done, total);
            })
        })?;
        let has_moved = has_downloaded || !self.is_on_disk();
        if has_moved {
            self.spec = Spec::read(&local)?;
        }
        Ok(has_moved)
    }

    /// For a model that has been fetched: where its files are, so that reading it again asks nothing of the hub.
    pub fn local_source(&self) -> Result<Source> {
        match &self.source {
            Source::Hub(_) => with_progress(|progress| self.source.fetch(progress)),
            local => Ok(local.clone()),
        }
    }

    /// Call this before [`Admitted::load`], so that the tokenizer's passing peak does not stack on the weights.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        about(&self.name, Tokenizer::load(&self.spec))
    }

    /// Plans the model for this machine, says what was chosen, and refuses it if it cannot run or does not fit.
    pub fn admit(self, options: &Options, memory_bytes: Option<u64>) -> Result<Admitted> {
        about(&self.name, self.spec.check_runs())?;
        let machine = about(&self.name, Machine::here(options, memory_bytes))?;
        let budget = about(&self.name, admit_all(&machine, [(&self, &options.settings)]))?;
        Ok(Admitted { plan: budget.plans[0].clone(), model: self, machine })
    }
}

/// As [`ModelArg::admit`], for models that are to be loaded at once.
pub fn admit_all<'a>(
    machine: &Machine,
    models: impl IntoIterator<Item = (&'a ModelArg, &'a Settings)>,
) -> Result<Budget> {
    let models = Vec::from_iter(models);
    let choice = machine.plan(models.iter().map(|(model, settings)| (&model.spec, *settings)))?;
    notes::of_choice(&choice);
    if !choice.budget.is_admitted() {
        let sources = Vec::from_iter(models.iter().map(|(model, _)| model.source.clone()));
        return Err(DoesNotFit::new(&choice.budget, machine, &sources).into());
    }
    Ok(choice.budget)
}

impl Admitted {
    /// With its files on this machine. Call it after admission, so that what cannot run or fit is not downloaded.
    pub fn fetched(mut self, flags: &Flags) -> Result<Self> {
        if self.model.fetch()? {
            self.model.spec = flags.applied_to(self.model.spec)?;
            if let Some(mix) = self.model.quant {
                self.model.spec = self.model.spec.quantized(mix)?;
            }
            self.plan = Plan::new(&self.model.spec, &self.plan.settings)?;
        }
        Ok(self)
    }

    pub fn load(&self) -> Result<Engine> {
        let engine = load(&self.model.name, &self.machine, &self.plan)?;
        notes::of_loaded(&self.plan);
        Ok(engine)
    }
}

/// A new engine, with a warning if it could not take the tuned path.
pub fn load(name: &str, machine: &Machine, plan: &Plan) -> Result<Engine> {
    let engine = about(name, while_quantizing(plan, || machine.load(plan)))?;
    if let Some(cause) = engine.fallback() {
        note(format!("warning: {cause}; using the portable path, which is slower"));
    }
    Ok(engine)
}

pub fn is_on_disk(spec: &Spec) -> bool {
    spec.files.first().is_some_and(|file| matches!(file.location, Location::Path(_)))
}

/// Puts the model's name before an error whose subject is not already the model or a file of it.
pub fn about<T>(name: &str, result: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
    result.map_err(Into::into).map_err(|error| {
        let last_part = name.trim_end_matches('/').rsplit('/').next().unwrap_or(name);
        let named = error.to_string().split(": ").next().is_some_and(|subject| subject.contains(last_part));
        if named { error } else { error.context(name.to_owned()) }
    })
}

/// Shows a bar for each file that `fetch` has to download.
pub fn with_progress<T>(fetch: impl FnOnce(&mut Progress) -> tare_formats::Result<T>) -> Result<T> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {eta}")?;
    let mut current: Option<(String, ProgressBar)> = None;
    let fetched = fetch(&mut |file, done, total| {
        current.take_if(|(shown, _)| shown != file);
        let (_, bar) = current.get_or_insert_with(|| {
            let bar = ProgressBar::new(total).with_style(style.clone()).with_finish(ProgressFinish::Abandon);
            if HubSettings::hides_progress() {
                bar.set_draw_target(ProgressDrawTarget::hidden());
            }
            if bar.is_hidden() {
                note(format!("downloading {file} ({} bytes)", count(total)));
            }
            (file.into(), bar.with_message(printable(file)))
        });
        bar.set_position(done);
    })?;
    Ok(fetched)
}
