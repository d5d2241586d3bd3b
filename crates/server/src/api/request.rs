//! From a request's body to work that the scheduler can do. Everything that can be refused is refused here.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tare_engine::Request;
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use super::fim::Fim;
use super::json_text::{self, Body};
use super::prompts::Prompts;
use super::tools::Tools;
use super::{App, Refusal, Result, chat, foreign, format, sampling, wire};
use crate::buffers::Lease;
use crate::job::{Input, Purpose, Rules};
use crate::limits;
use crate::model::Model;

/// The specification's default for `/v1/completions`.
const TEXT_TOKENS: usize = 16;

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
    /// Whether each chunk of a reply has the usage so far, as vLLM's has.
    pub continuous_usage: bool,
    /// Counts the above against the pool.
    pub lease: Lease,
    /// Its place among those that run or wait.
    pub _place: OwnedSemaphorePermit,
}

impl Work {
    pub fn read(app: &App, endpoint: Endpoint, body: &mut [u8]) -> Result<Self> {
        let Body { prompts, fields } = json_text::parse(app, body)?;
        Self::from_fields(app, endpoint, prompts, Fields::new(String::new(), fields))
    }

    /// For a request that a dialect has rewritten. Its response has room for one choice, and for no log probabilities.
    pub fn read_one(app: &App, endpoint: Endpoint, prompts: Option<Prompts>, mut fields: Fields) -> Result<Self> {
        lift_options(&mut fields);
        for key in ["n", "n_cmpl"] {
            fields.only(key, &[json!(1)])?;
        }
        fields.only("logprobs", &[json!(false)])?;
        fields.only("n_probs", &[json!(0)])?;
        // These dialects have no event for it.
        fields.left().shift_remove("return_progress");
        Self::from_fields(app, endpoint, prompts, fields)
    }

    /// For texts of which only an embedding or a score is wanted. Each is counted against the pool as it is tokenized.
    pub fn for_values(
        app: &App,
        model: usize,
        purpose: Purpose,
        param: &str,
        texts: impl ExactSizeIterator<Item = Result<Input>>,
    ) -> Result<Self> {
        if !(1..=limits::TEXTS).contains(&texts.len()) {
            return Err(Refusal::invalid(param, format!("must have from 1 to {} texts", limits::TEXTS)));
        }
        let mut lease = app.pool.lease(4 * app.models[model].hidden)?;
        let mut inputs = Vec::new();
        for input in texts {
            let input = input?;
            lease.grow(4 * input.prompt.tokens.capacity() + 2 * size_of::<Input>())?;
            inputs.push(Arc::new(input));
        }
        Ok(Self {
            endpoint: Endpoint::Text,
            model,
            inputs,
            n: 1,
            request: Request::default(),
            rules: Arc::new(Rules { purpose, ..Rules::default() }),
            echo: false,
            stream: false,
            stream_usage: false,
            continuous_usage: false,
            lease,
            _place: place(&app.models[model])?,
        })
    }

    fn from_fields(app: &App, endpoint: Endpoint, prompts: Option<Prompts>, mut fields: Fields) -> Result<Self> {
        lift_options(&mut fields);
        let index = app.chosen(&mut fields)?;
        let model = &app.models[index];

        let (stream, mut options) = (fields.flag("stream")?, fields.object("stream_options")?);
        let stream_usage = options.flag("include_usage")?;
        let continuous_usage = options.flag("continuous_usage_stats")? && stream_usage;
        options.finish(&app.journal);
        let choices = fields.spelling(&["n", "n_cmpl"]);
        let n = fields.count(choices, 1..=limits::CHOICES)?.unwrap_or(1);
        fields.only("best_of", &[json!(n)])?;
        foreign::check(&mut fields)?;
        let (mut request, mut rules) = sampling::read(&mut fields, model)?;
        rules.is_streamed = stream;
        rules.reports_reading = fields.flag("return_progress")? && stream;

        let (inputs, echo) = match endpoint {
            Endpoint::Chat => {
                // Stands for the prompt, so that the log names it among the fields that were ignored.
                fields.left().extend(prompts.map(|_| ("prompt".into(), Value::Null)));
                (vec![chat::read(&mut fields, app, model, &mut rules)?], false)
            }
            Endpoint::Text => {
                request.max_tokens.get_or_insert(TEXT_TOKENS);
                let echo = fields.flag("echo")?;
                (text(&mut fields, app, model, prompts, n, echo, &mut rules)?, echo)
            }
        };
        if rules.min_tokens > 0 && rules.grammar.is_some() {
            let key = if rules.min_tokens == usize::MAX { "ignore_eos" } else { "min_tokens" };
            return Err(Refusal::unsupported(key, " where a schema or a tool call is enforced"));
        }
        fields.finish(&app.journal);
        if !stream {
            let tokens = inputs.iter().map(|input| n * promised_tokens(model, input, &request, &rules)).sum::<usize>();
            app.pool.could_hold(tokens.saturating_mul(wire::least_bytes_per_token(endpoint, &rules)))?;
        }

        let _place = place(model)?;
        let longest = inputs.iter().map(|input| input.prompt.tokens.len()).max().unwrap_or(0);
        let held = inputs.iter().map(|input| 4 * input.prompt.tokens.capacity()).sum::<usize>()
            + rules.grammar.as_ref().map_or(0, String::capacity)
            + rules.tools.bytes()
            + 2 * (size_of_val(&rules.bias[..]) + size_of_val(&rules.stop_tokens[..]))
            + if rules.scores_prompt { longest * wire::least_bytes_per_token(endpoint, &rules) } else { 0 }
            + 2 * request.stop.iter().map(String::len).sum::<usize>();
        let (inputs, rules, lease) =
            (inputs.into_iter().map(Arc::new).collect(), Arc::new(rules), app.pool.lease(held)?);
        Ok(Self {
            endpoint,
            model: index,
            inputs,
            n,
            request,
            rules,
            echo,
            stream,
            stream_usage,
            continuous_usage,
            lease,
            _place,
        })
    }
}

fn place(model: &Model) -> Result<OwnedSemaphorePermit> {
    model.places.clone().try_acquire_owned().map_err(|_| Refusal::busy(format!("the queue for {} is full", model.id)))
}

/// Ollama's clients put the sampling fields in `options`. A field at the top level wins.
fn lift_options(fields: &mut Fields) {
    let Some(Value::Object(options)) = fields.left().get_mut("options").filter(|it| it.is_object()).map(Value::take)
    else {
        return;
    };
    fields.value("options");
    for (key, value) in options.into_iter().filter(|(_, value)| !value.is_null()) {
        fields.left().entry(key).or_insert(value);
    }
}

/// The length that a reply must have room for. A limit past the context is a client's way of setting none, and such a
/// reply may well be short.
fn promised_tokens(model: &Model, input: &Input, request: &Request, rules: &Rules) -> usize {
    let room = model.context_tokens - input.prompt.tokens.len() + 1;
    let echoed = if rules.scores_prompt { input.prompt.tokens.len() } else { 0 };
    echoed + request.max_tokens.filter(|&most| most <= room).unwrap_or(rules.min_tokens.min(room))
}

/// Reads what only `/v1/completions` has.
fn text(
    fields: &mut Fields,
    app: &App,
    model: &Model,
    prompts: Option<Prompts>,
    n: usize,
    echo: bool,
    rules: &mut Rules,
) -> Result<Vec<Input>> {
    let counted = fields.count("n_probs", 0..=limits::TOP_LOGPROBS)?.filter(|&count| count > 0);
    rules.top_logprobs = match fields.left().get("logprobs") {
        Some(Value::Bool(_)) => fields.flag("logprobs")?.then_some(0),
        _ => fields.count("logprobs", 0..=limits::TOP_LOGPROBS)?,
    }
    .max(counted);
    rules.scores_prompt = echo && rules.top_logprobs.is_some();
    let prompts = prompts.ok_or_else(|| Refusal::invalid("prompt", "is required"))?.each();
    if prompts.len() * n > limits::CHOICES {
        return Err(Refusal::invalid("prompt", format!("and `n` ask for more than {} choices", limits::CHOICES)));
    }
    let with_start = fields.take("add_special_tokens")?.unwrap_or(true);
    let suffix = suffix(fields, model, echo, rules)?;
    let read = |prompt: Prompts| match &suffix {
        Some(suffix) => Fim::around(prompt, suffix).read(model, with_start, "prompt"),
        None => prompt.read(model, with_start, "prompt"),
    };
    let inputs = prompts.into_iter().map(read).collect::<Result<_>>()?;
    rules.least_indent = fields.count("n_indent", 0..=u32::MAX as usize)?.unwrap_or(0);
    let milliseconds = fields.limit("t_max_predict_ms")?.filter(|&it| it != 0 && it != usize::MAX);
    rules.time_for_lines = milliseconds.map(|it| Duration::from_millis(it as u64));
    rules.grammar = format::grammar(app, model, &Tools::default(), format::answer(fields, &app.journal)?)?;
    Ok(inputs)
}

/// The text that the reply is to lead up to. An empty one asks for a plain completion, which any model can give.
fn suffix(fields: &mut Fields, model: &Model, echo: bool, rules: &mut Rules) -> Result<Option<String>> {
    let Some(suffix) = fields.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) else { return Ok(None) };
    rules.stop_tokens.extend(Fim::of(model, "suffix")?.stop_tokens);
    if echo {
        return Err(Refusal::unsupported("echo", " together with `suffix`"));
    }
    Ok(Some(suffix))
}
