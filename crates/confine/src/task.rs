//! What a program and its helper agree on.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The argument that makes the program a helper.
pub(crate) const ARGUMENT: &str = "--confined-helper";
/// The helper could not read a task or finish it, as when its JSON is nested past the parser's limit.
pub(crate) const FAILED_STATUS: i32 = 1;
pub(crate) const OUT_OF_TIME_STATUS: i32 = 72;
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
pub(crate) struct Heading {
    pub task: String,
    pub limits: Limits,
}
