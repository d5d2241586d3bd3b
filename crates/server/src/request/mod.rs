//! From a body to work for the scheduler: what the dialects share in reading, the typed request, and its checks.

pub mod answer;
pub mod asked;
pub mod body;
pub mod chosen;
pub mod conversation;
pub mod fields;
pub mod fim;
pub mod grammar;
pub mod history;
pub mod json_text;
pub mod media;
pub mod prompts;
pub mod sampling;
pub mod tools;
pub mod unsupported;
pub mod work;
