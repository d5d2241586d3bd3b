//! Runs work whose cost a stranger controls in a helper process, where going past a limit is an error rather than the
//! program's end. Internal to tare.
//!
//! The helper is this same program. Its `main` must use [`tare_heap::Metered`] and call [`serve_if_helper`] first. Each
//! task goes to it as a line of JSON, and each result comes back as one.

mod child;
mod helper;
mod template;

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::child::{Handler, serve_if_helper};
pub use self::helper::{Helper, Overrun};
pub use self::template::{Render, RenderFailure, render_bytes};

/// The argument that makes the program a helper.
const ARGUMENT: &str = "--confined-helper";
/// The helper could not read a task or finish it, as when its JSON is nested past the parser's limit.
const FAILED_STATUS: i32 = 1;
const OUT_OF_TIME_STATUS: i32 = 72;
/// The helper's own data. Its code is the same pages as its parent's.
const DATA_BYTES: usize = 2_000_000;

/// The most memory that the helper takes for a task of this type, under a limit of `heap_bytes`.
pub const fn helper_bytes<T: Task>(heap_bytes: usize) -> usize {
    DATA_BYTES + T::STACK_BYTES + heap_bytes
}

pub trait Task: Serialize + DeserializeOwned {
    const NAME: &str;
    /// Whoever repeats the task's work outside the helper needs a larger stack than this.
    const STACK_BYTES: usize;
    type Output: Serialize + DeserializeOwned;

    fn run(self) -> Self::Output;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub heap_bytes: usize,
    pub time: Duration,
}

/// The line that comes before each task's.
#[derive(Serialize, Deserialize)]
struct Heading {
    task: String,
    limits: Limits,
}
