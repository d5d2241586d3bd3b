//! `--for`: settings that one of several models has to itself.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use tare_engine::Settings;
use tare_formats::Mix;

use crate::args::cache::Kv;
use crate::args::flags::Flags;
use crate::args::numbers;
use crate::output::{note, notes};

#[derive(clap::Args)]
pub struct EachModel {
    /// Settings for the Nth model alone, counting from 1, such as 2:ctx=512,kv=t8,quant=Q8_0,yarn=4. May be repeated
    #[arg(long = "for", value_name = "N:KEY=VALUE,...")]
    given: Vec<For>,
}

#[derive(Clone)]
struct For {
    number: usize,
    settings: Vec<Setting>,
}

#[derive(Clone, Copy)]
pub enum Setting {
    Context(usize),
    Cache(Kv),
    Quant(Mix),
    Yarn(f64),
}

/// How one model is to be read.
#[derive(Clone)]
pub struct Apart {
    pub quant: Option<Mix>,
    /// The common ones, with its own YaRN.
    pub flags: Flags,
}

impl EachModel {
    /// For each of so many models: how it is read, and the `common` settings with what it has to itself.
    pub fn resolve(&self, flags: &Flags, common: &Settings, models: usize) -> Result<(Vec<Apart>, Vec<Settings>)> {
        flags.repeated().for_each(|flag| note_repeated(flag, models));
        let mut aparts = vec![Apart { quant: None, flags: flags.clone() }; models];
        let mut each = vec![common.clone(); models];
        for For { number, settings } in &self.given {
            ensure!(*number <= models, "--for {number} is past the last model, which is number {models}");
            let apart = &mut aparts[number - 1];
            let own = &mut each[number - 1];
            for &setting in settings {
                setting.apply(apart, own).with_context(|| format!("--for {number}"))?;
            }
        }
        Ok((aparts, each))
    }
}

impl Setting {
    pub fn apply(self, apart: &mut Apart, own: &mut Settings) -> Result<()> {
        match self {
            Setting::Context(tokens) => {
                own.context_tokens = tokens;
                own.has_own_context = true;
            }
            Setting::Cache(Kv::Auto) => bail!("only --kv takes `auto`; name a type"),
            Setting::Cache(Kv::Types(pair)) => {
                [own.key_type, own.value_type] = pair;
                own.auto.key_type = false;
                own.auto.value_type = false;
                own.has_own_cache = true;
                notes::warn_of_harm(pair);
            }
            Setting::Quant(mix) => apart.quant = Some(mix),
            Setting::Yarn(factor) => apart.flags.yarn = Some(factor),
        }
        Ok(())
    }
}

/// For a flag that was given with several values.
pub fn note_repeated((flag, key): (&str, &str), models: usize) {
    if models > 1 {
        note(format!("warning: only the last {flag} counts, for every model; --for N:{key}=… gives one model its own"));
    }
}

impl FromStr for For {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || "expected a model's number from 1 and its settings, such as 2:ctx=512,kv=t8".to_owned();
        let (number, settings) = text.split_once(':').ok_or_else(wrong)?;
        let number = number.trim().parse().ok().filter(|&number| number > 0).ok_or_else(wrong)?;
        let setting = |setting: &str| {
            let (key, value) = setting.split_once('=').ok_or_else(wrong)?;
            let parsed = match key.trim().to_ascii_lowercase().as_str() {
                "ctx" => numbers::positive_tokens(value.trim()).map(Setting::Context),
                "kv" => value.parse::<Kv>().map(Setting::Cache).map_err(|error| error.to_string()),
                "quant" => value.parse().map(Setting::Quant).map_err(|error| error.to_string()),
                "yarn" => numbers::yarn_factor(value.trim()).map(Setting::Yarn),
                _ => Err("the keys are ctx, kv, quant and yarn".into()),
            };
            parsed.map_err(|cause| format!("{key}: {cause}"))
        };
        Ok(Self { number, settings: settings.split(',').map(setting).collect::<Result<_, _>>()? })
    }
}
