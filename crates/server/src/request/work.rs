//! From a typed request to work that the scheduler can do, and that the server's buffers have room for.

use std::sync::Arc;

use tare_engine::{ImageSpan, Request};
use tokio::sync::OwnedSemaphorePermit;

use crate::app::App;
use crate::buffers::Lease;
use crate::job::{Endpoint, Input, Purpose, Rules};
use crate::limits;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::asked::{Asked, Manner, Subject};
use crate::request::chosen::Chosen;
use crate::request::grammar;
use crate::request::tools::Tools;
use crate::response::wire;

pub struct Work {
    pub endpoint: Endpoint,
    pub model: Chosen,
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
    pub fn new(app: &App, Asked { manner, subject, answer }: Asked) -> Result<Self> {
        let Manner { model: chosen, n, mut request, mut rules, echo, stream_usage, continuous_usage } = manner;
        let model = &chosen;
        let (endpoint, inputs) = match subject {
            Subject::Conversation(conversation) => {
                let tools = &conversation.tools;
                rules.calls = tools.calls;
                rules.tools = Arc::new(tools.types());
                rules.grammar_is_of_calls = answer.is_none() && !tools.required;
                request.sampling.grammar = grammar::of(app, model, tools, answer)?;
                (Endpoint::Chat, vec![conversation.into_input(app, model, request.sampling.grammar.is_some())?])
            }
            Subject::Texts(inputs) => {
                request.sampling.grammar = grammar::of(app, model, &Tools::default(), answer)?;
                (Endpoint::Text, inputs)
            }
        };
        let longest = inputs.iter().map(|input| input.prompt.tokens.len()).max().unwrap_or(0);
        check_length(model, longest)?;
        rules.context_tokens = model.most_tokens;
        let sampling = &request.sampling;
        if sampling.min_tokens > 0 && sampling.grammar.is_some() {
            let key = if sampling.min_tokens == usize::MAX { "ignore_eos" } else { "min_tokens" };
            return Err(Refusal::unsupported(key, " where a schema or a tool call is enforced"));
        }
        let token_bytes = wire::least_bytes_per_token(endpoint, sampling.top_logprobs);
        if !rules.is_streamed {
            let tokens = inputs.iter().map(|input| n * promised_tokens(model, input, &request, &rules)).sum::<usize>();
            app.buffers.could_hold(tokens.saturating_mul(token_bytes))?;
        }

        let _place = place(model)?;
        // The biases are copied for the job, and again for its sampler.
        let held_bytes = inputs.iter().map(|input| 4 * input.prompt.tokens.capacity()).sum::<usize>()
            + sampling.grammar.as_ref().map_or(0, |grammar| grammar.as_lark().len())
            + inputs.iter().flat_map(|input| &input.prompt.images).map(image_bytes).sum::<usize>()
            + rules.tools.bytes()
            + 4 * size_of_val(&sampling.logit_bias[..])
            + 2 * size_of_val(&rules.stop_tokens[..])
            + if rules.scores_prompt { longest * token_bytes } else { 0 }
            + 2 * request.stop.iter().map(String::len).sum::<usize>();
        Ok(Self {
            endpoint,
            model: chosen,
            inputs: inputs.into_iter().map(Arc::new).collect(),
            n,
            request,
            stream: rules.is_streamed,
            rules: Arc::new(rules),
            echo,
            stream_usage,
            continuous_usage,
            lease: app.buffers.lease(held_bytes)?,
            _place,
        })
    }

    /// For texts of which only an embedding or a score is wanted. Each is counted against the pool as it is tokenized.
    pub fn for_values(
        app: &App,
        model: &Chosen,
        purpose: Purpose,
        param: &str,
        texts: impl ExactSizeIterator<Item = Result<Input>>,
    ) -> Result<Self> {
        if !(1..=limits::TEXTS).contains(&texts.len()) {
            return Err(Refusal::invalid(param, format!("must have from 1 to {} texts", limits::TEXTS)));
        }
        let mut lease = app.buffers.lease(4 * model.hidden)?;
        let mut inputs = Vec::new();
        for input in texts {
            let input = input?;
            check_length(model, input.prompt.tokens.len())?;
            lease.grow(4 * input.prompt.tokens.capacity() + 2 * size_of::<Input>())?;
            inputs.push(Arc::new(input));
        }
        Ok(Self {
            endpoint: Endpoint::Text,
            model: model.clone(),
            inputs,
            n: 1,
            request: Request::default(),
            rules: Arc::new(Rules { purpose, ..Rules::default() }),
            echo: false,
            stream: false,
            stream_usage: false,
            continuous_usage: false,
            lease,
            _place: place(model)?,
        })
    }
}

/// The views of an image share its file.
fn image_bytes(span: &ImageSpan) -> usize {
    2 * size_of::<ImageSpan>() + if span.view == 0 { span.image.file_bytes() } else { 0 }
}

/// Against a `num_ctx` that is under the model's context.
fn check_length(model: &Chosen, tokens: usize) -> Result<()> {
    if tokens > model.most_tokens {
        Err(Refusal::too_long(tokens, 0, model.most_tokens).about("num_ctx"))
    } else {
        Ok(())
    }
}

fn place(model: &ServedModel) -> Result<OwnedSemaphorePermit> {
    model.places.clone().try_acquire_owned().map_err(|_| Refusal::queue_is_full(&model.id))
}

/// The length that a reply must have room for. A limit past the context is a client's way of setting none, and such a
/// reply may well be short.
fn promised_tokens(model: &Chosen, input: &Input, request: &Request, rules: &Rules) -> usize {
    let room = model.most_tokens - input.prompt.tokens.len() + 1;
    let echoed = if rules.scores_prompt { input.prompt.tokens.len() } else { 0 };
    echoed + request.max_tokens.filter(|&most| most <= room).unwrap_or(request.sampling.min_tokens.min(room))
}
