//! Text on its way into and out of a model: the tokenizer, the chat template and the streamed reply.

mod calls;
mod chat;
mod error;
mod fuel;
mod python;
mod reply;
mod template;
mod tokenizer;
mod vocabulary;

pub use calls::{CALL_CLOSE, CALL_OPEN, CallStream, Piece};
pub use chat::Chat;
pub use error::{Error, Result};
pub use reply::{Delta, ReplyStream, Thinking};
pub use template::{ChatTemplate, TEMPLATE_FUEL};
pub use tokenizer::{LONGEST_RUN_BYTES, Prompt, Tokenizer};
