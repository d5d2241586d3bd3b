//! From what was asked for to where a model will run.

use tare_cuda::{Card, gpu};
use tare_plan::{Settings, Split};

use crate::device::{Device, Kernel};
use crate::error::{Error, Result};
use crate::options::Options;

/// A GPU's name and memory as of now. The first call makes this process's context on it.
pub fn card(ordinal: usize) -> Result<Card> {
    gpu::card(ordinal).map_err(|cause| Error::NoCuda { device: Device::Cuda(ordinal), cause })
}

impl Options {
    /// Whether they leave it to the plan how a model is shared with a GPU.
    #[doc(hidden)]
    pub fn leave_split_open(&self) -> bool {
        self.device == Device::Auto && self.kernel == Kernel::Auto && self.settings.gpu.is_none()
    }

    /// These options with their part of a split.
    #[doc(hidden)]
    pub fn with_split(mut self, split: Split) -> Self {
        self.settings.gpu = split.offload;
        Self { device: if split.offload.is_some() { self.device } else { Device::Cpu }, ..self }
    }

    /// These options with `auto` decided, and with `settings.gpu` present exactly when a GPU's path will run, so that
    /// a plan made from them is the engine's own. A device that was asked for and is missing is an error.
    pub fn resolved(&self) -> Result<Self> {
        let (kernel, asked) = (self.kernel, self.settings.gpu);
        let on = |device, gpu| Ok(Self { device, kernel, settings: Settings { gpu, ..self.settings.clone() } });
        let no_layers = asked.is_some_and(|offload| offload.layers == Some(0));
        let offload = Some(asked.unwrap_or_default());
        match (self.device, kernel) {
            (Device::Cuda(ordinal), Kernel::Auto) if no_layers => card(ordinal).and(on(Device::Cpu, None)),
            (_, Kernel::Portable | Kernel::Tuned) if no_layers => Err(Error::NothingOnGpu(kernel)),
            (Device::Cuda(_), Kernel::Reference | Kernel::Cpu(_)) | (Device::Cpu, Kernel::Tuned) => {
                Err(Error::KernelElsewhere { kernel, device: self.device })
            }
            (Device::Cuda(ordinal), _) => card(ordinal).and(on(self.device, offload)),
            (Device::Cpu, Kernel::Portable) => on(Device::Cpu, offload),
            _ if no_layers => on(Device::Cpu, None),
            (Device::Auto, Kernel::Auto | Kernel::Portable | Kernel::Tuned) => match card(0) {
                Ok(_) => on(Device::Cuda(0), offload),
                Err(_) if kernel == Kernel::Portable => on(Device::Cpu, offload),
                Err(error) if kernel == Kernel::Tuned || asked.is_some() => Err(error),
                Err(error) => {
                    if matches!(&error, Error::NoCuda { cause, .. } if cause.is_outdated()) {
                        log::warn!("{error}; using the CPU");
                    }
                    on(Device::Cpu, None)
                }
            },
            _ if asked.is_some() => Err(Error::SplitWithoutGpu),
            _ => on(Device::Cpu, None),
        }
    }
}
