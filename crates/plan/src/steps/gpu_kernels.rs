//! Which steps the GPU's tuned kernels take. Each other step goes by the portable path, and leaves its neighbours as they are.

use std::fmt;

use tare_models::{Activation, Op};

use super::list::Steps;
use super::step::{Step, Work};

/// The kernels' limits. The back end holds each against the kernels' own.
pub struct GpuLimits;

impl GpuLimits {
    pub const HEAD_SIZES: [usize; 4] = [32, 64, 128, 256];
    /// A matrix's columns are a multiple of this.
    pub const UNIT: usize = 8;
    pub const MOST_EXPERTS: usize = 1024;
    /// Of a delta rule.
    pub const MOST_KEY_CHANNELS: usize = 128;
    pub const MOST_TAPS: usize = 8;
}

/// Why no kernel takes a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoKernel {
    /// None was written: it is one of the light operations of an index or of a table of n-grams.
    Operation,
    HeadSize(usize),
    Width(usize),
    Experts(usize),
    DeltaRule,
}

impl fmt::Display for NoKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operation => write!(f, "some operations"),
            Self::HeadSize(size) => write!(f, "attention with a head size of {size}"),
            Self::Width(columns) => write!(f, "a matrix of {columns} columns"),
            Self::Experts(count) => write!(f, "a layer of {count} experts"),
            Self::DeltaRule => write!(f, "a delta rule of these sizes"),
        }
    }
}

impl Steps {
    pub fn gpu_kernel_for(&self, step: &Step) -> Result<(), NoKernel> {
        let model = &*self.model;
        for product in step.products(model) {
            check_width(model.weight(product.weights[0]).columns())?;
        }
        if let Some((count, _)) = step.routing(model).filter(|&(count, _)| count > GpuLimits::MOST_EXPERTS) {
            return Err(NoKernel::Experts(count));
        }
        match step.work {
            Work::Attend(attention, _) if !GpuLimits::HEAD_SIZES.contains(&attention.heads.key_dim) => {
                Err(NoKernel::HeadSize(attention.heads.key_dim))
            }
            Work::Delta { convolution, rule, .. } => {
                let has_taps = (2..=GpuLimits::MOST_TAPS).contains(&model.weight(convolution.weight).columns());
                let suits = has_taps && convolution.dilation == 1 && rule.heads.key_dim <= GpuLimits::MOST_KEY_CHANNELS;
                if suits { Ok(()) } else { Err(NoKernel::DeltaRule) }
            }
            Work::Single(
                Op::Lookup(..)
                | Op::Rotate(..)
                | Op::Attend(_)
                | Op::Index(_)
                | Op::Convolve(..)
                | Op::Average(..)
                | Op::Delta(_)
                | Op::Activate(_, Activation::SignedRoot | Activation::TanhGelu | Activation::ErfGelu)
                | Op::Stretch(_)
                | Op::LayerNorm(..)
                | Op::AttendAll(..)
                | Op::Fold(_)
                | Op::Total(_),
            ) => Err(NoKernel::Operation),
            _ => Ok(()),
        }
    }

    pub fn gpu_kernel_for_head(&self) -> Result<(), NoKernel> {
        check_width(self.model.weight(self.program().head().weight).columns())
    }
}

fn check_width(columns: usize) -> Result<(), NoKernel> {
    if columns.is_multiple_of(GpuLimits::UNIT) { Ok(()) } else { Err(NoKernel::Width(columns)) }
}
