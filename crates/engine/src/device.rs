//! The names of what a model runs on.

use std::fmt;

use tare_cpu::Isa;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernel {
    /// The fastest that this machine has.
    #[default]
    Auto,
    /// Each operation alone, by Candle, in f32.
    Reference,
    /// Our kernels on one instruction set, by its name.
    Cpu(&'static str),
    /// The same on a GPU, with weights in their stored types. On the CPU, Candle's CPU device stands in for one.
    Portable,
    /// Our CUDA kernels.
    Tuned,
}

impl Kernel {
    /// Whether it rounds the activations that meet bf16 weights to bf16 too, on the CPU.
    pub fn rounds_to_bf16(self) -> bool {
        match self {
            Self::Auto => Isa::best().has_bf16(),
            Self::Cpu(name) => Isa::available().any(|isa| isa.name() == name && isa.has_bf16()),
            _ => false,
        }
    }

    /// The fastest of the CPU's kernels that does not [round to bf16](Self::rounds_to_bf16).
    pub fn fastest_in_f32() -> Self {
        Self::Cpu(Isa::best_of(Isa::available().filter(|isa| !isa.has_bf16())).name())
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Reference => "reference",
            Self::Cpu(name) => name,
            Self::Portable => "portable",
            Self::Tuned => "tuned",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
