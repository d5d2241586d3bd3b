//! What can go wrong, each with its cause.

use std::fmt;

use tare_plan::Budget;

use crate::device::{Device, Kernel};
use crate::grammar::error::GrammarError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    DoesNotFit(Box<Shortfall>),
    #[error(transparent)]
    Formats(#[from] tare_formats::Error),
    #[error(transparent)]
    Plan(#[from] tare_plan::Error),
    #[error(transparent)]
    Load(#[from] tare_backends::LoadError),
    #[error(transparent)]
    Text(#[from] tare_text::Error),
    #[error(transparent)]
    Grammar(#[from] GrammarError),
    #[error(transparent)]
    Image(#[from] tare_images::Error),
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("unknown kernel {name:?}; this machine has {available}")]
    UnknownKernel { name: String, available: String },
    #[error("this processor cannot run the {name} kernel; it has {available}")]
    MissingKernel { name: &'static str, available: String },
    #[error("unknown device {0:?}; choose from auto, cpu, cuda and cuda:N")]
    UnknownDevice(String),
    #[error("device {device} is not available: {cause}")]
    NoCuda { device: Device, cause: tare_cuda::Unavailable },
    #[error("the {kernel} kernel does not run on device {device}")]
    KernelElsewhere { kernel: Kernel, device: Device },
    #[error("the model is to be shared with a GPU, but the device or the kernel asked for is the CPU's")]
    SplitWithoutGpu,
    #[error("a GPU's memory is given, but the device, the kernel or the split asked for puts nothing on a GPU")]
    GpuUnused,
    #[error("with no layer on the GPU, the {0} kernel has nothing to run")]
    NothingOnGpu(Kernel),
    #[error(
        "the GPU ran out of memory. The plan for it is {} bytes: weights {}, cache {}, scratch {}, driver {}. \
         See what else is using it with `nvidia-smi`",
        .0.total_bytes(), .0.weights_bytes, .0.kv_bytes, .0.scratch_bytes(), .0.driver_bytes()
    )]
    GpuFull(Box<tare_plan::GpuPlan>),
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("the prompt has {tokens} tokens, but the context holds {capacity_tokens}")]
    PromptTooLong { tokens: usize, capacity_tokens: usize },
    #[error("token id {id} is outside the model's vocabulary of {vocab}")]
    Token { id: u32, vocab: usize },
    #[error(
        "a step of {tokens} tokens in {feeds} feeds is over the plan's {most_tokens} tokens and {most_feeds} feeds"
    )]
    StepTooLarge { tokens: usize, feeds: usize, most_tokens: usize, most_feeds: usize },
    #[error("the prompt has an image, but the plan has no image tower")]
    NoTower,
    #[error("an image of {tokens} tokens is over the plan's {most_tokens}")]
    ImageTooLarge { tokens: usize, most_tokens: usize },
    #[error("some of the tokens stand for an image that the sequence was not given")]
    ImageNotGiven,
    #[error("the sequence's cache was made for another model or device")]
    ForeignSequence,
    #[error("{model}: the logits are not finite: the weights are damaged, or a value overflowed the cache's type")]
    NotFinite { model: String },
    #[error("{name} is {value}, but must be from {low} to {high}")]
    Sampling { name: &'static str, value: f32, low: f32, high: f32 },
    #[error("a passage needs at least 2 tokens to be scored")]
    NothingToScore,
    #[error("{keys} pass keys need a passage of {least} tokens, and this one has {tokens}")]
    NoRoomForKeys { keys: usize, tokens: usize, least: usize },
    #[error("cancelled")]
    Cancelled,
    #[error("no token is left to sample")]
    NoCandidate,
}

/// A plan that does not fit, with the limits that it was held against.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub struct Shortfall {
    pub budget: Budget,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let budget = &self.budget;
        let (place, needed_bytes, limit_bytes) = if budget.overfills_gpu() {
            ("the GPU", budget.gpu_bytes(), budget.limits.gpu_bytes)
        } else {
            ("main memory", budget.total_bytes(), budget.limits.host_bytes)
        };
        write!(
            f,
            "{} does not fit {place}: it needs {needed_bytes} bytes of {limit_bytes}",
            budget.plans[0].spec().name
        )
    }
}

/// `main` prints an error this way, and a plan in full lists every tensor.
impl fmt::Debug for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
