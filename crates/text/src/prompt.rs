//! What a model is to continue.

use crate::reply::Thinking;

#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub thinking: Thinking,
    /// The reply's thinking is closed after this many tokens. Thinking that repeats itself without end is closed anyway.
    pub thinking_tokens: Option<usize>,
    /// The reply is a message, whose text is all that the model writes, special tokens too.
    pub is_chat: bool,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, thinking: Thinking::Off, thinking_tokens: None, is_chat: false }
    }
}
