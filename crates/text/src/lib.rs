//! Text on its way into and out of a model: the tokenizer, the chat template and the streamed reply.

mod calls;
mod chat;
mod dialect;
mod error;
mod forks;
mod fuel;
#[doc(hidden)]
pub mod harmony;
mod merges;
mod message;
mod python;
mod reply;
mod request;
mod stops;
mod template;
mod tokenizer;
mod vocabulary;

pub use calls::{CALL_CLOSE, CALL_OPEN, CallStream, Piece, SchemaTypes, ToolTypes};
pub use chat::Chat;
pub use error::{Error, Result};
pub use fuel::TEMPLATE_FUEL;
pub use reply::{Delta, ReplyStream, Thinking};
pub use request::{ChatRequest, FieldError};
pub use template::{ChatTemplate, Rendered, TemplateSource};
pub use tokenizer::{LONGEST_RUN_BYTES, Overflow, Prompt, Tokenizer};
