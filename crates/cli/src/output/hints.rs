//! The flag that cures an error of the engine's, which itself names none.

use tare_engine::Error;

/// The whole error, with its cure if it has one.
pub fn explain(error: &anyhow::Error) -> String {
    let hint = error.chain().find_map(|cause| match cause.downcast_ref()? {
        Error::NoCuda { .. } => Some("; or use --device cpu"),
        Error::SplitWithoutGpu => Some("; leave out --cpu-moe, --n-cpu-moe and --gpu-layers"),
        Error::GpuUnused => Some("; leave out --gpu-memory"),
        Error::NothingOnGpu(_) => Some("; raise --gpu-layers"),
        Error::GpuFull(_) => Some(", and what would fit with `tare fit`"),
        Error::PromptTooLong { .. } => Some("; raise it with --ctx"),
        _ => None,
    });
    format!("{error:#}{}", hint.unwrap_or_default())
}
