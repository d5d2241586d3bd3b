//! A model's chat template, which came with the model and so is run in the helper process.

use std::fmt;

use anyhow::Result;
use tare_confine::{Helper, Overrun, Render, RenderFailure, render_bytes};
use tare_engine::Settings;
use tare_text::{ChatRequest, Rendered, Tokenizer};

use crate::output::note;

/// The heap that rendering gets for each token of context, beside the template's own. A token of prose is 4 bytes, and the
/// helper holds a conversation about ten times over.
const HEAP_BYTES_PER_TOKEN: usize = 48;
/// No template renders a conversation in fewer copies of it than this.
const LEAST_COPIES: usize = 4;

/// A conversation that is far too long for its context, and so was not rendered.
#[derive(Debug)]
pub struct TooLong {
    text_bytes: usize,
    context_tokens: usize,
}

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { text_bytes, context_tokens } = self;
        write!(
            f,
            "the prompt has {text_bytes} bytes, but the context holds {context_tokens} tokens; raise it with --ctx"
        )
    }
}

impl std::error::Error for TooLong {}

fn heap_bytes(context_tokens: usize) -> usize {
    render_bytes(0, 0) + HEAP_BYTES_PER_TOKEN * context_tokens
}

/// Has the plan count the helper.
pub fn count_helper(settings: &mut Settings) {
    settings.helper_bytes = tare_confine::helper_bytes::<Render>(heap_bytes(0)) as u64;
    settings.helper_bytes_per_token = HEAP_BYTES_PER_TOKEN as u64;
}

/// What the helper takes at its fullest, where the system says.
pub fn measure_helper(context_tokens: usize) -> Result<Option<u64>> {
    Helper::default().measure(heap_bytes(context_tokens)).map_err(|fault| anyhow::anyhow!("the helper {fault}"))
}

/// Fails on a template that is missing or does not parse.
pub fn check(tokenizer: &Tokenizer) -> Result<()> {
    Ok(Helper::default().check_template(tokenizer.template()?)?)
}

/// With a context, the helper stays within what the plan counts.
pub fn render(tokenizer: &Tokenizer, request: &ChatRequest, context_tokens: Option<usize>) -> Result<Rendered> {
    let (text_bytes, values) = request.size();
    let mut given_bytes = render_bytes(text_bytes, values);
    let mut too_long = None;
    if let Some(context_tokens) = context_tokens
        && heap_bytes(context_tokens) < given_bytes
    {
        given_bytes = heap_bytes(context_tokens);
        let error = TooLong { text_bytes, context_tokens };
        if text_bytes > given_bytes / LEAST_COPIES {
            // The helper would read all of it before its cap applies.
            return Err(error.into());
        }
        too_long = Some(error);
    }
    // What sampling has freed is not to stay beside the helper.
    tare_heap::give_back();
    let mut rendered = match (Helper::default().render(tokenizer.template()?, request, given_bytes), too_long) {
        (Err(RenderFailure::Stopped(Overrun::Memory(_))), Some(error)) => return Err(error.into()),
        (outcome, _) => outcome?,
    };
    tokenizer.frame_images(&mut rendered)?;
    if rendered.drops_reasoning {
        note("warning: the chat template has no place for past reasoning, so that is left out");
    }
    Ok(rendered)
}
