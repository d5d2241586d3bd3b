//! From what was asked for to where a model will run.

use std::time::Duration;

use candle_core::{DType, Tensor};
use tare_cuda::{Card, Driver, gpu};
use tare_plan::Settings;

use crate::device::{Device, Kernel};
use crate::error::{Error, Result};
use crate::options::Options;
use crate::system::PROBE_BYTES;

/// A GPU's name and memory as of now. The first call makes this process's context on it.
pub fn card(ordinal: usize) -> Result<Card> {
    gpu::card(ordinal).map_err(|cause| Error::NoCuda { device: Device::Cuda(ordinal), cause })
}

pub(crate) fn open_gpu(ordinal: usize) -> Result<Box<dyn Driver>> {
    gpu::open(ordinal).map_err(|cause| Error::NoCuda { device: Device::Cuda(ordinal), cause })
}

/// Bytes a second that a copy within a GPU's memory reads and writes. It holds `most_bytes` there, or 1 GiB if that is less.
pub fn measure_gpu_bandwidth(ordinal: usize, most_bytes: u64) -> Result<f64> {
    let driver = open_gpu(ordinal)?;
    let bytes = most_bytes.min(PROBE_BYTES as u64) as usize / 2;
    let source = Tensor::zeros(bytes, DType::U8, driver.device())?;
    let mut fastest = Duration::MAX;
    for _ in 0..12 {
        fastest = fastest.min(driver.time(&mut || source.copy().map(drop))?);
    }
    drop(source);
    driver.trim()?;
    Ok(2.0 * bytes as f64 / fastest.as_secs_f64())
}

impl Options {
    /// Whether they leave it to the planner how a model is shared with a GPU.
    pub(crate) fn leave_split_open(&self) -> bool {
        self.device == Device::Auto && self.kernel == Kernel::Auto && self.settings.gpu.is_none()
    }

    /// These options for a GPU that need not be here.
    pub(crate) fn with_any_gpu(&self) -> Result<Self> {
        let is_cpus = matches!(self.kernel, Kernel::Reference | Kernel::Cpu(_))
            || self.device == Device::Cpu && self.kernel != Kernel::Portable;
        let split = self.settings.gpu.unwrap_or_default();
        if is_cpus || split.gpu_layers == Some(0) {
            return Err(Error::GpuUnused);
        }
        Ok(Self { settings: Settings { gpu: Some(split), ..self.settings.clone() }, ..self.clone() })
    }

    /// These options with `auto` decided, and with `settings.gpu` present exactly when a GPU's path will run, so that
    /// a plan made from them is the engine's own. A device that was asked for and is missing is an error.
    pub(crate) fn resolved(&self) -> Result<Self> {
        let kernel = self.kernel;
        let asked = self.settings.gpu;
        let on = |device, gpu| Ok(Self { device, kernel, settings: Settings { gpu, ..self.settings.clone() } });
        let no_layers = asked.is_some_and(|split| split.gpu_layers == Some(0));
        let split = Some(asked.unwrap_or_default());
        match (self.device, kernel) {
            (Device::Cuda(ordinal), Kernel::Auto) if no_layers => card(ordinal).and(on(Device::Cpu, None)),
            (_, Kernel::Portable | Kernel::Tuned) if no_layers => Err(Error::NothingOnGpu(kernel)),
            (Device::Cuda(_), Kernel::Reference | Kernel::Cpu(_)) | (Device::Cpu, Kernel::Tuned) => {
                Err(Error::KernelElsewhere { kernel, device: self.device })
            }
            (Device::Cuda(ordinal), _) => card(ordinal).and(on(self.device, split)),
            (Device::Cpu, Kernel::Portable) => on(Device::Cpu, split),
            _ if no_layers => on(Device::Cpu, None),
            (Device::Auto, Kernel::Auto | Kernel::Portable | Kernel::Tuned) => match card(0) {
                Ok(_) => on(Device::Cuda(0), split),
                Err(_) if kernel == Kernel::Portable => on(Device::Cpu, split),
                Err(error) if kernel == Kernel::Tuned || asked.is_some() => Err(error),
                Err(error) => {
                    if matches!(&error, Error::NoCuda { cause, .. } if cause.is_a_fault()) {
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
