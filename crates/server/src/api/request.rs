//! From a request's body to work that the scheduler can do. Everything that can be refused is refused here.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tare_engine::{Request, Sampling};
use tare_text::{Chat, Prompt, Thinking};
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use super::tools::Tools;
use super::{App, Refusal, Result, body, format};
use crate::buffers::Lease;
use crate::job::{Input, Rules};
use crate::limits;
use crate::model::Model;

/// The specification's default for `/v1/completions`.
const TEXT_TOKENS: usize = 16;
/// The most tokens that an empty think block takes.
const THINK_BLOCK_TOKENS: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
}

pub struct Work {
    pub endpoint: Endpoint,
    pub model: usize,
    pub inputs: Vec<Arc<Input>>,
    /// Replies to each input.
    pub n: usize,
    pub request: Request,
    pub rules: Arc<Rules>,
    pub echo: bool,
    pub stream: bool,
    pub stream_usage: bool,
    /// Counts the above against the pool.
    pub lease: Lease,
    /// Its place among those that run or wait.
    pub _place: OwnedSemaphorePermit,
}

impl Work {
    pub fn read(app: &App, endpoint: Endpoint, body: &[u8]) -> Result<Self> {
        let mut fields = Fields::new(String::new(), body::parse(body, app.plan.longest_context())?);
        let index = app.find(fields.take::<String>("model")?.as_deref())?;
        let model = &app.models[index];

        let (stream, mut options) = (fields.flag("stream")?, fields.object("stream_options")?);
        let stream_usage = options.flag("include_usage")?;
        options.only("include_obfuscation", &[json!(false)])?;
        options.finish()?;
        let n = fields.within("n", 1..=limits::CHOICES)?.unwrap_or(1);
        let (sampling, stop) = (sampling(&mut fields, model)?, stops(&mut fields)?);
        let mut request = Request { sampling, max_tokens: None, stop };
        let mut rules = Rules {
            bias: bias(&mut fields, model)?,
            endless: fields.flag("ignore_eos")?,
            afresh: fields.take("cache_prompt")? == Some(false),
            ..Rules::default()
        };
        // Labels for the provider's records, which ask nothing of the reply.
        for label in ["user", "safety_identifier", "prompt_cache_key"] {
            fields.take::<String>(label)?;
        }
        fields.take::<Map<String, Value>>("metadata")?;

        let (inputs, echo) = match endpoint {
            Endpoint::Chat => (vec![chat(fields, model, &mut request, &mut rules)?], false),
            Endpoint::Text => text(fields, model, n, &mut request, &mut rules)?,
        };
        let place = model.places.clone().try_acquire_owned();
        let _place = place.map_err(|_| Refusal::busy(format!("the queue for {} is full", model.id)))?;
        let held = inputs.iter().map(|input| 4 * input.prompt.tokens.capacity()).sum::<usize>()
            + rules.grammar.as_ref().map_or(0, String::capacity)
            + size_of_val(&rules.bias[..])
            + 2 * request.stop.iter().map(String::len).sum::<usize>();
        let (inputs, rules, lease) =
            (inputs.into_iter().map(Arc::new).collect(), Arc::new(rules), app.pool.lease(held)?);
        Ok(Self { endpoint, model: index, inputs, n, request, rules, echo, stream, stream_usage, lease, _place })
    }
}

fn sampling(fields: &mut Fields, model: &Model) -> Result<Sampling> {
    let usual = Sampling::from(model.tokenizer.sampling_defaults());
    // Other servers spell "off" as -1.
    let top_k = fields.within("top_k", -1..=i32::MAX)?.map(|count| count.max(0) as usize);
    let (top_p, min_p) = (fields.within("top_p", 0.0..=1.0)?, fields.within("min_p", 0.0..=1.0)?);
    let seed = match fields.take::<serde_json::Number>("seed")? {
        Some(seed) if seed.is_f64() => return Err(Refusal::invalid("seed", "must be a 64-bit integer")),
        seed => seed.and_then(|seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned))),
    };
    // These would do nothing for a model that is greedy by default, so they bring the API's own temperature.
    let wants_chance = usual.temperature == 0.0 && (top_k.is_some() || top_p.or(min_p).is_some());
    let repetition = fields.within("repetition_penalty", 0.01..=100.0)?;
    Ok(Sampling {
        repetition_penalty: repetition.unwrap_or(usual.repetition_penalty),
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        temperature: fields
            .within("temperature", 0.0..=2.0)?
            .or(wants_chance.then_some(1.0))
            .unwrap_or(usual.temperature),
        top_k: top_k.unwrap_or(usual.top_k),
        top_p: top_p.unwrap_or(usual.top_p),
        min_p: min_p.unwrap_or(usual.min_p),
        seed,
    })
}

fn stops(fields: &mut Fields) -> Result<Vec<String>> {
    let stops = match fields.value("stop") {
        None => Some(Vec::new()),
        Some(Value::String(stop)) => Some(vec![stop]),
        Some(other) => serde_json::from_value(other).ok(),
    };
    let (count, bytes) = (limits::STOPS, limits::STOP_BYTES);
    let within = stops.filter(|stops| stops.len() <= count && stops.iter().all(|stop| stop.len() <= bytes));
    within.ok_or_else(|| Refusal::invalid("stop", format!("must be up to {count} strings of up to {bytes} bytes")))
}

fn bias(fields: &mut Fields, model: &Model) -> Result<Vec<(u32, f32)>> {
    let entry = |(key, bias): (String, f32)| {
        let token = key.parse().ok().filter(|&id: &u32| (id as usize) < model.vocab && bias.abs() <= 100.0);
        token.map(|token| (token, bias)).ok_or_else(|| {
            let fault = format!("must map token ids below {} to biases from -100 to 100; see {key:?}", model.vocab);
            Refusal::invalid("logit_bias", fault)
        })
    };
    fields.take::<BTreeMap<_, _>>("logit_bias")?.unwrap_or_default().into_iter().map(entry).collect()
}

fn chat(mut fields: Fields, model: &Model, request: &mut Request, rules: &mut Rules) -> Result<Input> {
    let [older, newer] = ["max_tokens", "max_completion_tokens"].map(|key| fields.within(key, 1..=usize::MAX));
    request.max_tokens = older?.into_iter().chain(newer?).min();
    rules.top_logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=limits::TOP_LOGPROBS)?) {
        (false, Some(1..)) => return Err(Refusal::invalid("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => wanted.then_some(count.unwrap_or(0)),
    };
    fields.only("store", &[json!(false)])?;
    fields.only("modalities", &[json!(["text"])])?;
    fields.only("service_tier", &[json!("auto"), json!("default")])?;
    fields.only("verbosity", &[json!("medium")])?;
    fields.only("prompt_cache_retention", &[json!("in_memory")])?;

    let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if variables.get("enable_thinking").is_some_and(|value| !value.is_boolean() && !value.is_null()) {
        return Err(Refusal::invalid("chat_template_kwargs.enable_thinking", "must be true or false"));
    }
    match fields.take::<String>("reasoning_effort")?.as_deref() {
        None | Some("medium") => {}
        Some("none") => _ = variables.entry("enable_thinking").or_insert(false.into()),
        Some(_) => return Err(Refusal::unsupported("reasoning_effort", ", except as \"none\" or \"medium\"")),
    }
    let messages: Vec<Map<_, _>> = fields.need("messages")?;
    for (index, message) in messages.iter().enumerate() {
        if let Some(key) =
            ["audio", "function_call"].iter().find(|key| message.get(**key).is_some_and(|it| !it.is_null()))
        {
            return Err(Refusal::unsupported(&format!("messages[{index}].{key}"), ""));
        }
    }
    let unfit = |cause| Refusal::bad("invalid_value", cause).about("messages");
    let template = model.tokenizer.template().map_err(|_| {
        let message = format!("{} has no chat template; use /v1/completions", model.id);
        Refusal::bad("no_chat_template", message).about("model")
    })?;
    let (tools, schema) = (Tools::read(&mut fields, template)?, format::schema(&mut fields)?);
    fields.finish()?;
    (rules.calls, rules.grammar) = (tools.calls, format::grammar(model, &tools, schema)?);
    if rules.endless && rules.grammar.is_some() {
        return Err(Refusal::unsupported("ignore_eos", " where a schema or a tool call is enforced"));
    }

    let text = template.render(&Chat::new(messages, tools.shown, variables).map_err(unfit)?).map_err(unfit)?;
    let tokens = model.tokenizer.encode_in_pieces(&text).map_err(unfit)?;
    let think = tokens.iter().rev().take(THINK_BLOCK_TOKENS).position(|&it| Some(it) == model.tokenizer.think_token());
    input(model, Prompt { tokens, thinking: Thinking::after(&text) }, think.map_or(0, |back| back + 1), "messages")
}

/// The prompts, and whether to echo them.
fn text(
    mut fields: Fields,
    model: &Model,
    n: usize,
    request: &mut Request,
    rules: &mut Rules,
) -> Result<(Vec<Input>, bool)> {
    request.max_tokens = fields.take("max_tokens")?.or(Some(TEXT_TOKENS));
    rules.top_logprobs = fields.within("logprobs", 0..=limits::TOP_LOGPROBS)?;
    let echo = fields.flag("echo")?;
    if echo && rules.top_logprobs.is_some() {
        return Err(Refusal::unsupported("echo", " together with `logprobs`"));
    }
    fields.only("best_of", &[json!(n)])?;
    fields.only("suffix", &[json!("")])?;
    let prompts = match fields.value("prompt").ok_or_else(|| Refusal::invalid("prompt", "is required"))? {
        Value::Array(prompts) if prompts.first().is_some_and(|first| !first.is_number()) => prompts,
        only => vec![only],
    };
    fields.finish()?;
    if prompts.len() * n > limits::CHOICES {
        return Err(Refusal::invalid("prompt", format!("and `n` ask for more than {} choices", limits::CHOICES)));
    }
    let read = |prompt| {
        let tokenizer = &model.tokenizer;
        let prompt = match prompt {
            Value::String(text) => tokenizer
                .with_start(tokenizer.encode_in_pieces(&text).map_err(|cause| Refusal::invalid("prompt", cause))?),
            ids => {
                let ids = serde_json::from_value::<Vec<u32>>(ids);
                ids.map_err(|_| Refusal::invalid("prompt", "must be a text, token ids, or a list of either"))?.into()
            }
        };
        input(model, prompt, 0, "prompt")
    };
    Ok((prompts.into_iter().map(read).collect::<Result<_>>()?, echo))
}

/// The last `passing_tokens` will not be in the conversation's next prompt.
fn input(model: &Model, mut prompt: Prompt, passing_tokens: usize, param: &str) -> Result<Input> {
    let tokens = prompt.tokens.len();
    if tokens == 0 {
        Err(Refusal::invalid(param, "is empty"))
    } else if tokens > model.context_tokens {
        Err(Refusal::too_long(tokens, model.context_tokens).about(param))
    } else if let Some(id) = prompt.tokens.iter().find(|&&id| id as usize >= model.vocab) {
        Err(Refusal::invalid(param, format!("has token {id}, outside the vocabulary of {}", model.vocab)))
    } else {
        prompt.tokens.shrink_to_fit();
        Ok(Input { prompt, lasting_tokens: tokens - passing_tokens })
    }
}
