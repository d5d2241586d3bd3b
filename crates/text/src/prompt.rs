//! What a model is to continue.

use tare_models::image_ids::ImageSpan;

use crate::reply::Thinking;

#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Where `tokens` has ids that stand for images, which are outside the vocabulary.
    pub images: Vec<ImageSpan>,
    pub thinking: Thinking,
    /// The reply's thinking is closed after this many tokens. Thinking that repeats itself without end is closed anyway.
    pub thinking_tokens: Option<usize>,
    /// The reply is a message, whose text is all that the model writes, special tokens too.
    pub is_chat: bool,
}

impl Prompt {
    /// How many of its tokens stand for images.
    pub fn image_tokens(&self) -> usize {
        self.images.iter().map(|span| span.places().len()).sum()
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, images: Vec::new(), thinking: Thinking::Off, thinking_tokens: None, is_chat: false }
    }
}
