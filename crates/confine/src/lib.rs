//! Runs work whose cost a stranger controls in a helper process, where going past a limit is an error rather than the
//! program's end. Internal to tare.
//!
//! The helper is this same program. Its `main` must use [`tare_heap::Metered`] and call [`serve_if_helper`] first. Each
//! task goes to it as a line of JSON, and each result comes back as one.

mod child;
mod fill;
mod grammar;
mod helper;
mod task;
mod template;

pub use child::{Handler, serve_if_helper};
pub use fill::Fill;
pub use grammar::{GrammarFailure, TryGrammar};
pub use helper::{Helper, Overrun};
pub use task::{Limits, Task, helper_bytes};
pub use template::{Render, RenderFailure, render_bytes};
