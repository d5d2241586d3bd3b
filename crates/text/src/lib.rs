//! Text on its way into and out of a model: the tokenizer, the chat template and the streamed reply.

mod calls;
mod conversation;
mod error;
#[doc(hidden)]
pub mod harmony;
mod prompt;
mod reply;
mod template;
mod tokenizer;

pub use calls::{CALL_CLOSE, CALL_OPEN, CallStream, Flow, Piece, SchemaTypes, ToolTypes};
pub use conversation::chat::Chat;
#[doc(hidden)]
pub use conversation::images::take_images;
pub use conversation::message::{unshown_note, without_billing_line};
pub use conversation::request::{ChatRequest, FieldError};
pub use error::{Error, Result};
pub use prompt::Prompt;
pub use reply::{Delta, ReplyStream, Thinking};
pub use template::fuel::TEMPLATE_FUEL;
pub use template::rendered::Rendered;
pub use template::{ChatTemplate, TemplateSource};
pub use tokenizer::Tokenizer;
pub use tokenizer::encoder::{Controls, LONGEST_RUN_BYTES, Overflow};
