//! Checks of this machine's kernels, plan and speed, on random models that need no file.

mod cases;
mod full_size;
mod logits;
mod subject;

pub use self::cases::Case;
pub use self::full_size::FullSize;
pub use self::logits::Comparison;
pub use self::subject::Check;
