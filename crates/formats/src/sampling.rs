//! How a model's publisher asks for it to be sampled, in whichever file says so.

use serde_json::{Value, json};
use tare_files::{Error, Fields, Result};

use crate::spec::unapplied;

/// The settings that the model's authors recommend.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// The penalties count only so many last tokens.
    pub penalty_window: Option<usize>,
    pub top_k: Option<usize>,
    pub do_sample: Option<bool>,
    /// Only Ollama's store or a GGUF gives one. A config's `seed` is about the weights.
    pub seed: Option<u64>,
}

/// Each setting's names in transformers, in a GGUF and in Ollama's store. A file may use any of them.
const TEMPERATURE: &[&str] = &["temperature", "temp"];
const REPETITION: &[&str] = &["repetition_penalty", "penalty_repeat", "repeat_penalty"];
const PRESENCE: &[&str] = &["presence_penalty", "penalty_present"];
const FREQUENCY: &[&str] = &["frequency_penalty", "penalty_freq"];
const PENALTY_WINDOW: &[&str] = &["penalty_last_n", "repeat_last_n"];
const STOP: &[&str] = &["stop_strings", "stop"];

/// Settings that tare's sampler lacks, each with the values that turn it off.
fn lacking() -> Value {
    json!({
        "bad_words_ids": [], "begin_suppress_tokens": [], "suppress_tokens": [], "sequence_bias": [],
        "epsilon_cutoff": [0], "eta_cutoff": [0], "typical_p": [1], "top_h": [], "penalty_alpha": [0], "num_beams": [1],
        "min_length": [0], "min_new_tokens": [0], "no_repeat_ngram_size": [0], "guidance_scale": [1],
        "mirostat": [0], "xtc_probability": [0],
    })
}

impl SamplingDefaults {
    /// Takes each setting from the first of `places` that has it. Refuses one that cannot be obeyed.
    pub(crate) fn read(places: &[Fields]) -> Result<Self> {
        let number = |names| match find(places, names) {
            Some((keys, name)) => keys.number(name),
            None => Ok(None),
        };
        let float = |names| number(names).map(|found| found.map(|value| value as f32));
        let mut settings = Self {
            temperature: float(TEMPERATURE)?,
            top_p: float(&["top_p"])?,
            min_p: float(&["min_p"])?,
            repetition_penalty: float(REPETITION)?,
            presence_penalty: float(PRESENCE)?,
            frequency_penalty: float(FREQUENCY)?,
            // Both 0 and -1 are written for "off".
            top_k: number(&["top_k"])?.map(|top_k| top_k.max(0.0) as usize),
            do_sample: find(places, &["do_sample"]).map_or(Ok(None), |(keys, name)| keys.flag(name))?,
            seed: None,
            penalty_window: None,
        };
        for &keys in places {
            refuse(keys, &unapplied::asking(keys, &lacking()))?;
        }
        // The penalties look back over so many tokens. A negative count means all, as no count does.
        if let Some((keys, name)) = find(places, PENALTY_WINDOW).filter(|_| settings.penalises()) {
            match keys.number(name)? {
                Some(0.0) => {
                    settings.repetition_penalty = Some(1.0);
                    settings.presence_penalty = Some(0.0);
                    settings.frequency_penalty = Some(0.0);
                }
                Some(tokens @ 1.0..) => settings.penalty_window = Some(tokens as usize),
                _ => {}
            }
        }
        Ok(settings)
    }

    fn penalises(&self) -> bool {
        self.repetition_penalty.unwrap_or(1.0) != 1.0
            || self.presence_penalty.unwrap_or(0.0) != 0.0
            || self.frequency_penalty.unwrap_or(0.0) != 0.0
    }
}

/// The stop strings of the first of `places` that has any: a list, or one alone.
pub(crate) fn stop_strings(places: &[Fields]) -> Result<Vec<String>> {
    let Some((keys, name)) = find(places, STOP) else { return Ok(Vec::new()) };
    let listed = match keys.get(name) {
        Some(Value::String(only)) => return Ok(vec![only.clone()]),
        _ => keys.list(name)?.unwrap_or_default(),
    };
    let texts: Option<Vec<String>> = listed.iter().map(|stop| stop.as_str().map(String::from)).collect();
    texts.ok_or_else(|| keys.wrong(name, "a list of strings"))
}

/// The first place that has a setting, and what it calls it.
fn find<'a>(places: &[Fields<'a>], names: &[&'static str]) -> Option<(Fields<'a>, &'static str)> {
    places.iter().find_map(|&keys| Some((keys, *names.iter().find(|name| keys.get(name).is_some())?)))
}

fn refuse(place: Fields, keys: &[String]) -> Result<()> {
    unapplied::refusal(keys).map_or(Ok(()), |cause| Err(Error::unsupported(place.file, cause)))
}
