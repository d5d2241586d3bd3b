//! A conversation as a template has written it.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tare_images::{Image, Layout};
use tare_models::image_ids::ImageSpan;

use crate::conversation::images;
use crate::prompt::Prompt;
use crate::reply::Thinking;
use crate::tokenizer::encoder::Controls;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rendered {
    pub text: String,
    /// Where in `text` the template wrote a control token. Any other spelling of one is someone's text.
    pub(crate) control_tokens: Vec<Range<usize>>,
    pub thinking: Thinking,
    /// The conversation has past thinking, and the template has no place for any.
    pub drops_reasoning: bool,
    /// Of the images that the template was given, in order.
    pub(crate) image_keys: Vec<String>,
    #[serde(skip)]
    pub(crate) images: Vec<Image>,
    #[serde(skip)]
    pub(crate) framed: Option<Framed>,
}

/// How the images are seen, once the text has a marker for each view.
#[derive(Clone, Debug)]
pub(crate) struct Framed {
    pub marker: u32,
    pub tower: u64,
    pub layouts: Vec<Layout>,
}

impl Rendered {
    pub fn controls(&self) -> Controls<'_> {
        Controls::At(&self.control_tokens)
    }

    /// Gives it the images that its template was shown, from among its chat's.
    #[doc(hidden)]
    pub fn with_images(self, given: &[Image]) -> Self {
        Self { images: self.image_keys.iter().filter_map(|key| images::find(given, key)).cloned().collect(), ..self }
    }

    /// The tokens that its images add to those of the text.
    pub fn added_tokens(&self) -> usize {
        self.framed.iter().flat_map(|framed| &framed.layouts).map(|layout| layout.tokens() - layout.views()).sum()
    }

    /// `tokens` are those of the text.
    pub fn prompt(&self, tokens: Vec<u32>) -> Prompt {
        let mut prompt = Prompt { thinking: self.thinking, is_chat: true, ..tokens.into() };
        let Some(Framed { marker, tower, layouts }) = &self.framed else { return prompt };
        let all = self.images.iter().zip(layouts);
        let mut views = all.flat_map(|(image, &layout)| (0..layout.views()).map(move |view| (image, layout, view)));
        for token in std::mem::take(&mut prompt.tokens) {
            if token == *marker
                && let Some((image, layout, view)) = views.next()
            {
                let span = ImageSpan::new(prompt.tokens.len(), image.clone(), layout, view, *tower);
                prompt.tokens.extend(span.ids());
                prompt.images.push(span);
            } else {
                prompt.tokens.push(token);
            }
        }
        prompt
    }
}
