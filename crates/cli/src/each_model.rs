//! `--for`: settings that one of several models has to itself.

use std::str::FromStr;

use anyhow::{Result, ensure};
use tare_formats::Mix;
use tare_plan::Own;

use crate::cache_choice::{self, Choice, Choices};
use crate::flags::{self, Flags};
use crate::output::note;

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
enum Setting {
    Context(usize),
    Cache(Choice),
    Quant(Mix),
    Yarn(f64),
}

/// One model's settings.
#[derive(Clone)]
pub struct Apart {
    pub own: Own,
    pub quant: Option<Mix>,
    /// The common ones, with its own YaRN.
    pub flags: Flags,
}

impl EachModel {
    pub fn resolve(&self, flags: &Flags, models: usize) -> Result<Vec<Apart>> {
        flags.repeated().for_each(|flag| note_repeated(flag, models));
        let mut all = vec![Apart { own: Own::default(), quant: None, flags: flags.clone() }; models];
        for For { number, settings } in &self.given {
            ensure!(*number <= models, "--for {number} is past the last model, which is number {models}");
            let apart = &mut all[number - 1];
            for &setting in settings {
                match setting {
                    Setting::Context(tokens) => apart.own.context_tokens = Some(tokens),
                    Setting::Cache(Choice::Auto) => {
                        anyhow::bail!("--for {number}: only --kv takes `auto`; name a type")
                    }
                    Setting::Cache(Choice::Types(pair)) => apart.own.cache = Some(pair),
                    Setting::Quant(mix) => apart.quant = Some(mix),
                    Setting::Yarn(factor) => apart.flags.yarn = Some(factor),
                }
            }
            apart.own.cache.into_iter().for_each(cache_choice::warn);
        }
        Ok(all)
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
                "ctx" => flags::positive_tokens(value.trim()).map(Setting::Context),
                "kv" => value.parse().map(|Choices(choices)| Setting::Cache(choices[0])),
                "quant" => value.parse().map(Setting::Quant).map_err(|error| error.to_string()),
                "yarn" => flags::yarn_factor(value.trim()).map(Setting::Yarn),
                _ => Err("the keys are ctx, kv, quant and yarn".into()),
            };
            parsed.map_err(|cause| format!("{key}: {cause}"))
        };
        Ok(Self { number, settings: settings.split(',').map(setting).collect::<Result<_, _>>()? })
    }
}
