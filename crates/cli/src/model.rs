//! From the MODEL argument to its description, its tokenizer and an engine.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tare_engine::{Admission, Backing, Builder, Engine, Options, Split, Stream};
use tare_formats::{HubSettings, Progress, Source, Spec};
use tare_plan::Audit;
use tare_text::Tokenizer;

use crate::flags::Flags;
use crate::output::{note, printable};
use crate::table::count;
use crate::{admission, cache_choice, window};

pub struct Model {
    /// As the user gave it.
    pub name: String,
    pub spec: Spec,
    /// How it is to be shared with the GPU, where the flags left that open.
    pub split: Option<Split>,
    /// How its experts are to be streamed, if any are.
    pub stream: Option<Stream>,
}

impl Model {
    /// Downloads the model if it is on the hub and not yet in the cache, and reads its headers.
    pub fn open(name: &str) -> Result<Self> {
        Ok(Self { name: name.into(), spec: Spec::read(&download(&Source::parse(name)?)?)?, split: None, stream: None })
    }

    /// As [`Self::open`], for a model that is to be loaded with `options`.
    pub fn open_to_run(name: &str, flags: &Flags, options: &Options) -> Result<Self> {
        let (source, admission) = admitted(name, flags, options)?;
        Self::read(name, &source, flags, &admission)
    }

    pub fn read(name: &str, source: &Source, flags: &Flags, admission: &Admission) -> Result<Self> {
        Ok(Self::as_admitted(name, flags.read(source, None)?, admission))
    }

    pub fn as_admitted(name: &str, spec: Spec, admission: &Admission) -> Self {
        Self { name: name.into(), spec, split: admission.chosen_split(), stream: admission.chosen_stream() }
    }

    /// Call this before [`Self::engine`], so that the tokenizer's passing peak does not stack on the weights.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        about(&self.name, Tokenizer::load(&self.spec))
    }

    pub fn builder(&self, flags: &Flags, options: &Options) -> Builder<'_> {
        let builder = self.split.into_iter().fold(flags.builder(&self.spec, options), Builder::split);
        self.stream.into_iter().fold(builder, Builder::stream)
    }

    pub fn engine(&self, flags: &Flags, options: &Options) -> Result<Engine> {
        self.load(&self.builder(flags, options))
    }

    pub fn load(&self, builder: &Builder) -> Result<Engine> {
        let engine = loaded(&self.name, builder.load_unadmitted())?;
        cache_choice::note_rings(engine.plan());
        let capacity = engine.plan().settings.context_tokens;
        let window = self.spec.window_tokens().unwrap_or(capacity);
        if capacity > window.max(Options::default().settings.context_tokens) {
            let offer = window::offer(&self.spec, capacity, None);
            let [capacity, window] = [capacity, window].map(|tokens| count(tokens as u64));
            note(format!("warning: the cache holds {capacity} tokens, but the model was made for {window}{offer}"));
        }
        Ok(engine)
    }
}

/// The mix that a file declares, or else the type that holds the most of its values.
pub fn file_type(spec: &Spec) -> String {
    let commonest =
        || Audit::of(spec).by_type.into_iter().max_by_key(|(_, tally)| tally.values).map(|(kind, _)| kind.to_string());
    spec.declared_mix.clone().or(spec.quantization.clone()).or_else(commonest).unwrap_or_else(|| "unknown".into())
}

/// A new engine, with a warning if it could not take the tuned path.
pub fn loaded(name: &str, engine: tare_engine::Result<Engine>) -> Result<Engine> {
    let engine = about(name, engine)?;
    if let Some(cause) = engine.fallback() {
        note(format!("warning: {cause}; using the portable path, which is slower"));
    }
    Ok(engine)
}

/// Puts the model's name before an error whose subject is not already the model or a file of it.
pub fn about<T>(name: &str, result: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
    result.map_err(Into::into).map_err(|error| {
        let last_part = name.trim_end_matches('/').rsplit('/').next().unwrap_or(name);
        let named = error.to_string().split(": ").next().is_some_and(|subject| subject.contains(last_part));
        if named { error } else { error.context(name.to_owned()) }
    })
}

/// The model's files on this machine. Its headers come first, so that what cannot run or fit is not downloaded.
pub fn admitted(name: &str, flags: &Flags, options: &Options) -> Result<(Source, Admission)> {
    let source = Source::parse(name)?;
    let source = if let Source::Hub(_) = source { source } else { download(&source)? };
    let spec = flags.read(&source, None)?;
    if spec.embeds() {
        about(name, spec.check_generates())?;
    }
    let admission = about(name, admission::admit(&source, &spec, flags, options, Backing::File))?;
    Ok((if let Source::Hub(_) = source { download(&source)? } else { source }, admission))
}

/// The model's files on this machine.
fn download(source: &Source) -> Result<Source> {
    with_progress(|progress| source.fetch(progress))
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
