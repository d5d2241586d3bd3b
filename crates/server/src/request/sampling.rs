//! Reads the fields that decide which token is drawn and where a reply ends. A value means what it means in llama.cpp,
//! vLLM or Ollama, whichever takes the most.

use serde_json::Value;
use tare_engine::{Request, Sampling};

use crate::job::Rules;
use crate::limits;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::fields::Fields;

const SALT_BYTES: usize = 1024;

/// The fields that an API has names of its own for.
#[derive(Clone, Copy, Default)]
pub struct OwnNames {
    pub stop: Option<&'static str>,
    pub max_tokens: Option<&'static str>,
}

/// A limit of `usize::MAX` tokens means that the client asked for none.
pub fn read(fields: &mut Fields, model: &ServedModel, names: OwnNames) -> Result<(Request, Rules)> {
    let mut sampling = sampling(fields, model)?;
    if let Some(tokens) = fields.limit("repeat_last_n")? {
        sampling.penalty_window = (tokens != usize::MAX).then_some(tokens);
    }
    let mut max_tokens = None;
    for key in ["max_tokens", "max_completion_tokens", "n_predict", "num_predict"].into_iter().chain(names.max_tokens) {
        max_tokens = fields.limit(key)?.into_iter().chain(max_tokens).min();
    }
    let stop_key = fields.spelling(&[names.stop.unwrap_or("stop"), "stop"]);
    let mut stop = stops(fields, stop_key)?;
    let min_tokens = fields.count("min_tokens", 0..=usize::MAX)?.unwrap_or(0);
    if min_tokens > 0 && !stop.is_empty() {
        return Err(Refusal::unsupported("min_tokens", " together with `stop`"));
    }
    let cache_salt = fields.take::<String>("cache_salt")?;
    if cache_salt.as_ref().is_some_and(|salt| salt.len() > SALT_BYTES) {
        return Err(Refusal::invalid("cache_salt", format!("must be at most {SALT_BYTES} bytes")));
    }
    sampling.logit_bias = bias(fields, model)?;
    sampling.min_tokens = if fields.flag("ignore_eos")? { usize::MAX } else { min_tokens };
    let rules = Rules {
        stop_tokens: fields.take("stop_token_ids")?.unwrap_or_default(),
        keeps_stop_string: fields.flag("include_stop_str_in_output")?,
        shows_special_tokens: fields.take("skip_special_tokens")?.map(|skips: bool| !skips),
        afresh: fields.take("cache_prompt")? == Some(false),
        cache_salt,
        ..Rules::default()
    };
    let defaults = &model.offer.defaults;
    // A client that asks for a least length is not to be cut short by the model's own stop strings.
    if stop.is_empty() && sampling.min_tokens == 0 {
        stop = if defaults.stop.is_empty() { model.tokenizer.stop_strings() } else { &defaults.stop }.to_vec();
    }
    let max_tokens = max_tokens.or(defaults.max_tokens);
    Ok((Request { sampling, max_tokens, stop }, rules))
}

fn sampling(fields: &mut Fields, model: &ServedModel) -> Result<Sampling> {
    let usual = model.sampling.clone();
    let top_k = fields.limit("top_k")?.map(|count| if count == usize::MAX { 0 } else { count });
    let mut clamped = |key, most: f64| Ok::<_, Refusal>(fields.number(key)?.map(|value| value.clamp(0.0, most) as f32));
    let top_p = clamped("top_p", 1.0)?;
    let min_p = clamped("min_p", 1.0)?;
    let temperature = clamped("temperature", 100.0)?;
    // These would do nothing for a model that is greedy by default, so they bring the API's own temperature.
    let wants_chance = usual.temperature == 0.0 && (top_k.is_some() || top_p.or(min_p).is_some());
    let repetition = fields.spelling(&["repetition_penalty", "repeat_penalty"]);
    let mut within = |key, range| Ok::<_, Refusal>(fields.within(key, range)?.map(|value| value as f32));
    Ok(Sampling {
        repetition_penalty: within(repetition, 0.01..=100.0)?.unwrap_or(usual.repetition_penalty),
        presence_penalty: within("presence_penalty", -100.0..=100.0)?.unwrap_or(usual.presence_penalty),
        frequency_penalty: within("frequency_penalty", -100.0..=100.0)?.unwrap_or(usual.frequency_penalty),
        temperature: temperature.or(wants_chance.then_some(1.0)).unwrap_or(usual.temperature),
        top_k: top_k.unwrap_or(usual.top_k),
        top_p: top_p.unwrap_or(usual.top_p),
        min_p: min_p.unwrap_or(usual.min_p),
        seed: seed(fields, usual.seed)?,
        ..usual
    })
}

/// -1 asks for a random one.
fn seed(fields: &mut Fields, usual: Option<u64>) -> Result<Option<u64>> {
    let Some(value) = fields.value("seed") else { return Ok(usual) };
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let digits = text.strip_suffix(".0").unwrap_or(&text);
    match (digits.parse::<u64>(), digits.parse::<i64>()) {
        (Ok(seed), _) => Ok(Some(seed)),
        (_, Ok(seed)) => Ok((seed != -1).then_some(seed.cast_unsigned())),
        _ => Err(Refusal::invalid("seed", "must be a 64-bit integer")),
    }
}

fn stops(fields: &mut Fields, key: &str) -> Result<Vec<String>> {
    let stops = match fields.value(key) {
        None => Some(Vec::new()),
        Some(Value::String(stop)) => Some(vec![stop]),
        Some(list) => {
            serde_json::from_value::<Vec<Option<_>>>(list).ok().map(|list| list.into_iter().flatten().collect())
        }
    };
    let count = limits::STOPS;
    let bytes = limits::STOP_BYTES;
    let within = stops.filter(|stops| stops.len() <= count && stops.iter().all(|stop| stop.len() <= bytes));
    within.ok_or_else(|| Refusal::invalid(key, format!("must be up to {count} strings of up to {bytes} bytes")))
}

/// An object or a list of pairs. A token is its id, or a text whose every token is meant; a bias of `false` bans it.
fn bias(fields: &mut Fields, model: &ServedModel) -> Result<Vec<(u32, f32)>> {
    let malformed = || Refusal::invalid("logit_bias", format!("must give token ids below {} numbers", model.vocab));
    let pairs: Vec<(Value, Value)> = match fields.value("logit_bias") {
        None => Vec::new(),
        Some(Value::Object(entries)) => {
            let token = |key: String| key.parse::<i64>().map_or(key.into(), Value::from);
            entries.into_iter().map(|(key, bias)| (token(key), bias)).collect()
        }
        Some(list) => serde_json::from_value(list).map_err(|_| malformed())?,
    };
    let mut biases = Vec::new();
    for (token, bias) in pairs {
        // Past this a bias changes nothing, and a sum of them could overflow.
        let number = bias.as_f64().map(|bias| bias.clamp(-1e6, 1e6) as f32);
        let bias = number.or((bias == false).then_some(f32::NEG_INFINITY)).ok_or_else(malformed)?;
        let tokens = match token {
            Value::String(text) if text.len() <= limits::STOP_BYTES => model.tokenizer.encode(&text).ok(),
            id => serde_json::from_value(id).ok().map(|id| vec![id]),
        };
        let tokens =
            tokens.filter(|tokens| tokens.iter().all(|&id| (id as usize) < model.vocab)).ok_or_else(malformed)?;
        biases.extend(tokens.into_iter().map(|token| (token, bias)));
        if biases.len() > limits::BIASES {
            return Err(Refusal::invalid("logit_bias", format!("names more than {} tokens", limits::BIASES)));
        }
    }
    Ok(biases)
}
