//! From the MODEL arguments to the files that there are, or could be, of each.

use anyhow::Result;
use tare_formats::{Format, Mix, Source, Spec};

use super::current;
use crate::args::flags::Flags;
use crate::model::{ModelArg, about};
use crate::output::note;
use crate::output::plan::file_type;

/// For a model that has no GGUF at hand.
const TYPES: [&str; 7] = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ2_M"];

pub(super) struct File {
    pub model: String,
    pub quant: String,
    pub spec: Spec,
    pub way: Way,
}

/// How the file is come by.
pub(super) enum Way {
    /// It exists, and this is its name.
    Named(String),
    /// Its sizes are computed, and this name should lead to a file much like it.
    Published(String),
    /// `tare quantize` makes it from this model.
    Made(String),
    Unknown,
}

/// `asked` narrows the GGUFs at hand, and stands for the usual types where there are none.
pub(super) fn of(names: &[String], asked: &[Mix], flags: &Flags) -> Result<Vec<File>> {
    let mixes = if asked.is_empty() {
        TYPES.iter().map(|name| name.parse()).collect::<Result<_, _>>()?
    } else {
        asked.to_vec()
    };
    let mut files = Vec::new();
    if names.is_empty() {
        for (spec, repository) in current::models()? {
            files.extend(computed(&flags.applied_to(spec)?, &mixes, |mix| {
                Way::Published(format!("{repository}:{mix}"))
            }));
        }
        for (spec, repository) in current::gpt_oss()? {
            files.extend(computed(&spec, &["MXFP4_MOE".parse()?], |_| Way::Published(format!("{repository}:MXFP4"))));
        }
    }
    for name in names {
        let source = Source::parse(name)?;
        let found = match ggufs(&source)? {
            Some(sources) => at_hand(&sources, flags)?,
            None => single(name, about(name, ModelArg::read(name, flags, None))?.spec, &mixes),
        };
        files.extend(found);
    }
    // Publishers put their own marks around a type's name, as in `UD-Q4_K_M`.
    files.retain(|file| asked.is_empty() || asked.iter().any(|mix| file.quant.ends_with(&mix.to_string())));
    anyhow::ensure!(!files.is_empty(), "no file is of a type that --quant names");
    Ok(files)
}

/// Those of a repository or a folder that has several.
fn ggufs(source: &Source) -> Result<Option<Vec<Source>>> {
    let is_collection = match source {
        Source::Hub(model) => model.tag.is_none(),
        Source::Local { path, .. } => {
            path.is_dir() && !Spec::read(source).is_ok_and(|it| it.format == Format::Safetensors)
        }
        _ => false,
    };
    let sources = if is_collection { source.neighbours()? } else { Vec::new() };
    Ok(if sources.len() > 1 { Some(sources) } else { None })
}

fn at_hand(sources: &[Source], flags: &Flags) -> Result<Vec<File>> {
    let mut files = Vec::new();
    let mut errors = Vec::new();
    for (source, spec) in sources.iter().zip(tare_engine::read_all(sources)) {
        let name = match source {
            Source::Local { path, .. } => path.display().to_string(),
            other => other.name(),
        };
        match spec {
            Ok(spec) => files.push(existing(&name, flags.applied_to(spec)?)),
            Err(error) => errors.push(error),
        }
    }
    if files.is_empty() {
        return Err(errors.remove(0).into());
    }
    errors.iter().for_each(|error| note(format!("warning: left out: {error}")));
    files.sort_by_key(|file| std::cmp::Reverse(file.spec.tensors.iter().map(|tensor| tensor.bytes).sum::<u64>()));
    Ok(files)
}

fn existing(name: &str, spec: Spec) -> File {
    File { model: spec.name.clone(), quant: file_type(&spec), spec, way: Way::Named(name.into()) }
}

/// A GGUF stands for itself. A checkpoint or a config stands for its GGUFs too.
fn single(name: &str, spec: Spec, mixes: &[Mix]) -> Vec<File> {
    let has_weights = spec.format == Format::Safetensors && spec.check_runs().is_ok();
    let way = |mix: Mix| if has_weights && mix.check_writes().is_ok() { Way::Made(name.into()) } else { Way::Unknown };
    let others = if spec.format == Format::Gguf { Vec::new() } else { computed(&spec, mixes, way) };
    let mut own = existing(name, spec);
    if own.spec.format == Format::Config {
        own.way = Way::Unknown;
    }
    let own_type = own.quant.clone();
    [own].into_iter().chain(others.into_iter().filter(|file| file.quant != own_type)).collect()
}

/// None for an architecture whose tensors are not known.
fn computed(spec: &Spec, mixes: &[Mix], way: impl Fn(Mix) -> Way) -> Vec<File> {
    let file = |&mix| {
        Some(File {
            model: spec.name.clone(),
            quant: Mix::to_string(&mix),
            spec: spec.with_mix(mix).ok()?,
            way: way(mix),
        })
    };
    mixes.iter().filter_map(file).collect()
}
