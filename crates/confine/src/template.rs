//! A chat template, rendered in the helper. The interpreter counts steps, but one step can compare, print or free a
//! list that is nested a million deep.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tare_text::{ChatRequest, ChatTemplate, Rendered, TEMPLATE_FUEL, TemplateSource};

use crate::helper::{Helper, Overrun};
use crate::task::{Limits, Task};

const TIME: Duration = Duration::from_secs(10);
/// Several times what any published template needs for itself.
const OWN_BYTES: usize = 4_000_000;

/// The heap in which a conversation of `text_bytes` and `values` JSON values is rendered.
pub const fn render_bytes(text_bytes: usize, values: usize) -> usize {
    OWN_BYTES + 16 * text_bytes + 400 * values
}

#[derive(Serialize, Deserialize)]
pub struct Render<'a> {
    template: Cow<'a, TemplateSource>,
    /// Without one, the template is only parsed.
    request: Option<Cow<'a, ChatRequest>>,
}

impl Task for Render<'_> {
    const NAME: &'static str = "render";
    const STACK_BYTES: usize = 1 << 20;
    type Output = Result<Option<Rendered>, String>;

    fn run(self) -> Self::Output {
        let template = ChatTemplate::from(self.template.into_owned());
        let outcome = match self.request {
            Some(request) => template.render_request(request.into_owned()).map(Some),
            None => template.check().map(|()| None),
        };
        outcome.map_err(|cause| cause.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RenderFailure {
    /// The template's own words, which may quote the conversation.
    #[error("{0}")]
    Refused(String),
    #[error("the chat template was stopped short of its {TEMPLATE_FUEL} steps: its work {0}")]
    Stopped(Overrun),
    /// No fault of the template's or the conversation's.
    #[error("the chat template {0}")]
    Helper(Overrun),
}

impl Helper {
    /// Fails on a template that does not parse.
    pub fn check_template(&self, template: &ChatTemplate) -> Result<(), RenderFailure> {
        self.run_template(template, None, OWN_BYTES).map(drop)
    }

    /// `heap_bytes` comes from [`render_bytes`].
    pub fn render(
        &self,
        template: &ChatTemplate,
        request: &ChatRequest,
        heap_bytes: usize,
    ) -> Result<Rendered, RenderFailure> {
        let rendered = self.run_template(template, Some(request), heap_bytes)?;
        Ok(rendered.ok_or(RenderFailure::Stopped(Overrun::Crash))?.with_images(&request.chat.images))
    }

    fn run_template(
        &self,
        template: &ChatTemplate,
        request: Option<&ChatRequest>,
        heap_bytes: usize,
    ) -> Result<Option<Rendered>, RenderFailure> {
        let task = Render { template: Cow::Borrowed(template.source()), request: request.map(Cow::Borrowed) };
        let outcome = self.run(&task, Limits { heap_bytes, time: TIME });
        match outcome {
            Ok(rendered) => rendered.map_err(RenderFailure::Refused),
            Err(fault @ Overrun::Process(_)) => Err(RenderFailure::Helper(fault)),
            Err(overrun) => Err(RenderFailure::Stopped(overrun)),
        }
    }
}
