mod json;
mod repository;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use tare_engine::{Device, Kernel, Options};
use tare_formats::{Format, Mix, Source, Spec};
use tare_plan::{Audit, Basis, CacheFormula, CacheType, Parameters, Settings};

use crate::args::flags::Flags;
use crate::args::numbers;
use crate::machine;
use crate::model::about;
use crate::output;
use crate::output::notes;

const EXAMPLES: &str = "\
Examples:
  tare inspect Qwen/Qwen3-30B-A3B             a few hundred kB of headers; no weight is fetched
  tare inspect unsloth/Qwen3-8B-GGUF          every GGUF of the repository in one table
  tare inspect ollama:qwen2.5:7b --tensors
  tare inspect config.json --quant Q4_K_M --json

Exits 1 if a file holds bytes that its header does not account for.";

/// Count parameters, price the cache and audit the files, from headers alone
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF, a checkpoint, a config, a hub name, a URL or ollama:NAME
    model: String,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    /// Describe the model as a GGUF of this type would hold it, such as Q4_K_M
    #[arg(long, value_name = "TYPE")]
    quant: Option<Mix>,
    /// For a repository's table and --kv auto: the memory to plan against, such as 8GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    memory: Option<u64>,
}

/// Everything that is shown of one model.
struct Findings {
    spec: Spec,
    /// `None` where there are neither tensors nor rules to count by.
    parameters: Option<Parameters>,
    parameters_basis: Basis,
    audit: Audit,
    /// In the cache types that the flags ask for.
    cache: Option<CacheFormula>,
    cache_basis: Basis,
    /// Why the model would be refused.
    refusal: Option<String>,
    /// What the headers do not tell.
    unknowns: Vec<String>,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let source = Source::parse(&self.model)?;
        let spec = Spec::read(&source);
        let names_a_collection = match &source {
            Source::Hub(model) => model.tag.is_none(),
            Source::Local { path, .. } => path.is_dir(),
            _ => false,
        };
        if names_a_collection
            && !spec.as_ref().is_ok_and(|spec| spec.format == Format::Safetensors)
            && let Some(models) = source.neighbours().ok().filter(|models| models.len() > 1)
        {
            let fetched_bytes = spec.map_or(0, |spec| spec.fetched_bytes);
            return repository::show(&self.model, &models, fetched_bytes, self.memory, flags, &on_cpu(flags));
        }
        let spec = match self.quant {
            Some(mix) => flags.applied_to(spec?)?.with_mix(mix)?,
            None => flags.applied_to(spec?)?,
        };
        let options = on_cpu(flags);
        let mut settings = options.settings.clone();
        if flags.kv_is_auto() {
            let choice = machine::imagined(&options, self.memory, None)?.plan([(&spec, &settings)])?;
            notes::of_choice(&choice);
            settings = settings.with_cache(choice.budget.plans[0].settings.cache_types());
        }
        let findings = Findings::of(spec, &settings);
        let report = if flags.json {
            json::report(&findings, self.tensors).map(|report| output::json(&report))
        } else {
            text::report(&findings, self.tensors).map(output::line)
        };
        about(&self.model, report)??;
        Ok(if findings.audit.adds_up() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// What is shown does not depend on a GPU.
fn on_cpu(flags: &Flags) -> Options {
    let settings = Settings { gpu: None, ..flags.options().settings };
    Options { settings, device: Device::Cpu, kernel: Kernel::Auto }
}

/// The cause, where a model on this machine has a setting for its text that tare cannot obey.
fn refused_setting(spec: &Spec) -> Option<String> {
    match spec.text() {
        Err(tare_formats::Error::Unsupported { cause, .. }) => Some(cause),
        _ => None,
    }
}

impl Findings {
    fn of(spec: Spec, settings: &Settings) -> Self {
        let model = spec.description();
        let is_known = model.as_ref().is_some_and(|model| model.family.is_known());
        let parameters = Some(Parameters::count(&spec)).filter(|parameters| parameters.total > 0);
        let audit = Audit::of(&spec);

        let mut unknowns = Vec::new();
        match (&spec.incomplete, is_known) {
            (Some(cause), _) => unknowns.push(format!("The cache cannot be priced: {cause}.")),
            (None, false) => unknowns.push(format!(
                "Architecture `{}` is unknown, so its cache is estimated from the usual keys.",
                spec.architecture
            )),
            (None, true) => {}
        }
        match &parameters {
            None => unknowns.push("Parameters cannot be counted without tensors; inspect the weights instead.".into()),
            Some(_) if !is_known => {
                unknowns.push("Parameters are the values that the tensors hold, sorted into parts by name.".into());
            }
            Some(_) => {}
        }
        if parameters.as_ref().is_some_and(|parameters| !parameters.active_is_known) {
            unknowns
                .push("The headers do not say how many experts a token takes, so the active count is unknown.".into());
        }
        if let Some(method) = spec.quantization.as_ref()
            && spec.tensors.is_empty()
        {
            unknowns.push(format!("The size of weights packed by {method} is unknown; inspect the weights instead."));
        }
        if audit.by_type.keys().any(|kind| matches!(kind, tare_formats::TensorType::Unknown(_))) {
            unknowns.push("Bytes of a type that ggml lacks are estimated from the gap to the next tensor.".into());
        }
        let refusal = crate::output::advice::obstacle(&spec).or_else(|| refused_setting(&spec));
        Self {
            parameters_basis: if is_known && spec.format != Format::Gguf { Basis::Computed } else { Basis::Read },
            cache: model.map(|model| CacheFormula::new(&model.states[..], settings.key_type, settings.value_type)),
            cache_basis: if is_known { Basis::Computed } else { Basis::Estimated },
            parameters,
            audit,
            refusal,
            unknowns,
            spec,
        }
    }

    /// The formula in each cache type that the model's head size allows.
    fn every_cache(&self) -> impl Iterator<Item = (CacheType, CacheFormula)> {
        let formulas = CacheType::ALL
            .iter()
            .filter_map(|&kind| Some((kind, CacheFormula::new(&self.spec.description()?.states[..], kind, kind))));
        formulas.filter(|(_, formula)| formula.per_token().is_ok())
    }

    /// What the model is for, as the JSON says it, and the command that does that.
    fn task(&self) -> (&'static str, &'static str) {
        if self.spec.ranks() {
            ("reranking", "serve")
        } else if self.spec.embeds() {
            ("embeddings", "serve")
        } else {
            ("text", "run")
        }
    }

    fn window_tokens(&self) -> Option<usize> {
        self.spec.window_tokens()
    }
}
