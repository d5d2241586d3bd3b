//! Text on its way into and out of a model: the tokenizer, the chat template and the streamed reply.

mod calls;
mod chat;
mod control;
mod dialect;
mod encoder;
mod error;
mod fallback;
mod forks;
mod fuel;
#[doc(hidden)]
pub mod harmony;
mod merges;
mod message;
mod pairing;
mod prompt;
mod python;
mod reply;
mod request;
mod spelling;
mod stops;
mod template;
mod tokenizer;
mod vocabulary;

pub use calls::{CALL_CLOSE, CALL_OPEN, CallStream, Flow, Piece, SchemaTypes, ToolTypes};
pub use chat::Chat;
pub use encoder::{Controls, LONGEST_RUN_BYTES, Overflow};
pub use error::{Error, Result};
pub use fuel::TEMPLATE_FUEL;
pub use message::{unshown_note, without_billing_line};
pub use prompt::Prompt;
pub use reply::{Delta, ReplyStream, Thinking};
pub use request::{ChatRequest, FieldError};
pub use template::{ChatTemplate, Rendered, TemplateSource};
pub use tokenizer::Tokenizer;
