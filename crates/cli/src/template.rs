//! A model's chat template, which came with the model and so is run in the helper process.

use anyhow::Result;
use tare_confine::{Helper, render_bytes};
use tare_text::{ChatRequest, Rendered, Tokenizer};

use crate::output::note;

/// Fails on a template that is missing or does not parse.
pub fn check(tokenizer: &Tokenizer) -> Result<()> {
    Ok(Helper::default().check_template(tokenizer.template()?)?)
}

pub fn render(tokenizer: &Tokenizer, request: &ChatRequest) -> Result<Rendered> {
    let (text_bytes, values) = request.size();
    let rendered = Helper::default().render(tokenizer.template()?, request, render_bytes(text_bytes, values))?;
    if rendered.drops_reasoning {
        note("warning: the chat template has no place for past reasoning, so that is left out");
    }
    Ok(rendered)
}
