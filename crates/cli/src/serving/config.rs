//! `serve --config`: a TOML file that names models, each with settings of its own.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tare_engine::{Machine, Sampling, Settings};
use tare_formats::Mix;
use tare_server::{Defaults, KeepAlive};
use toml::Spanned;

use crate::args::cache::Kv;
use crate::args::each_model::{Apart, Setting};
use crate::args::flags::Flags;
use crate::args::sampling::SamplingArgs;
use crate::args::serving::ServingArgs;
use crate::args::{home, numbers};
use crate::serving::wanted::Wanted;

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<u32>,
    #[serde(default)]
    models: BTreeMap<Spanned<String>, Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    model: String,
    #[serde(default, deserialize_with = "context")]
    ctx: Option<usize>,
    #[serde(default, deserialize_with = "parsed")]
    kv: Option<Kv>,
    #[serde(default, deserialize_with = "parsed")]
    quant: Option<Mix>,
    #[serde(default, deserialize_with = "yarn")]
    yarn: Option<f64>,
    slots: Option<NonZeroUsize>,
    #[serde(default, deserialize_with = "parsed")]
    keep_alive: Option<KeepAlive>,
    system: Option<String>,
    think: Option<bool>,
    #[serde(default, deserialize_with = "tokens", alias = "reasoning_budget")]
    thinking_budget: Option<usize>,
    #[serde(default, deserialize_with = "tokens")]
    max_tokens: Option<usize>,
    #[serde(default)]
    stop: Vec<String>,
    #[serde(alias = "temp")]
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    #[serde(alias = "repetition_penalty")]
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<u64>,
}

/// A string or a number, read as its flag would read it.
fn as_flag<'de, D: Deserializer<'de>, T, E: ToString>(
    from: D,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        _ => return Err(D::Error::custom("expected a string or a number")),
    };
    parse(&text).map(Some).map_err(|cause| D::Error::custom(cause.to_string()))
}

fn parsed<'de, D: Deserializer<'de>, T: std::str::FromStr<Err: ToString>>(from: D) -> Result<Option<T>, D::Error> {
    as_flag(from, str::parse)
}

fn context<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    as_flag(from, numbers::positive_tokens)
}

fn tokens<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    as_flag(from, numbers::tokens)
}

fn yarn<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    as_flag(from, numbers::yarn_factor)
}

/// What a model has where its entry says nothing.
pub struct Base<'a> {
    pub flags: &'a Flags,
    pub serving: &'a ServingArgs,
    pub machine: &'a Machine,
    pub settings: &'a Settings,
    pub defaults: &'a Defaults,
}

/// The file's models, in its order, with their headers read.
pub fn read(path: &Path, base: &Base) -> Result<Vec<Wanted>> {
    // Some editors' line ends would otherwise be part of a system prompt.
    let text = tare_formats::read_text(path)?.replace("\r\n", "\n");
    let place = |offset: usize| format!("{}, line {}", path.display(), text[..offset].matches('\n').count() + 1);
    let file: File = toml::from_str(&text)
        .map_err(|fault| anyhow!("{}: {}", place(fault.span().map_or(0, |span| span.start)), fault.message()))?;
    let version = file.version.unwrap_or(VERSION);
    ensure!(version == VERSION, "{} is of version {version}, and this tare reads version {VERSION}", path.display());
    let mut entries = Vec::from_iter(file.models);
    entries.sort_by_key(|(id, _)| id.span().start);
    let wanted = |(id, entry): (Spanned<String>, Entry)| {
        entry.wanted(id.get_ref(), path, base).with_context(|| format!("{}: {id}", place(id.span().start)))
    };
    entries.into_iter().map(wanted).collect()
}

impl Entry {
    fn wanted(self, id: &str, config: &Path, base: &Base) -> Result<Wanted> {
        ensure!(!id.trim().is_empty(), "a model's name cannot be empty");
        let mut apart = Apart { quant: None, flags: base.flags.clone() };
        let mut settings = base.settings.clone();
        let own = [
            self.ctx.map(Setting::Context),
            self.kv.map(Setting::Cache),
            self.quant.map(Setting::Quant),
            self.yarn.map(Setting::Yarn),
        ];
        own.into_iter().flatten().try_for_each(|setting| setting.apply(&mut apart, &mut settings))?;
        base.serving.size.apply(base.flags, self.slots.or(base.serving.slots), base.machine, &mut settings)?;

        let sampling = SamplingArgs {
            temp: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        };
        sampling.over(Sampling::default()).check()?;
        let defaults = Defaults {
            keep_alive: self.keep_alive.unwrap_or(base.defaults.keep_alive),
            system: self.system,
            thinks: self.think,
            thinking_tokens: self.thinking_budget.or(base.defaults.thinking_tokens),
            max_tokens: self.max_tokens,
            stop: self.stop,
            sampling: Arc::new(move |own| sampling.over(own)),
        };
        let beside = config.with_file_name("").join(home::expanded(&self.model));
        let name = if beside.exists() { beside.display().to_string() } else { self.model };
        Ok(Wanted { id: id.into(), ..Wanted::read(&name, apart, base.serving.quant.mix, settings, defaults)? })
    }
}
