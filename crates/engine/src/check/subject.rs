//! What is checked: a device, its kernels and its threads.

use tare_cuda::Driver;

use super::cases::{self, Case};
use crate::device::{Device, Kernel};
use crate::error::Result;
use crate::loading::target::open_gpu;
use crate::options::Options;

type Opener = Box<dyn Fn() -> Result<Box<dyn Driver>>>;

pub struct Check {
    pub(super) device: Device,
    /// As it was asked for.
    pub(super) kernel: Kernel,
    pub(super) threads: usize,
    /// Present where a GPU is checked.
    pub(super) open_gpu: Option<Opener>,
}

impl Check {
    /// Of the device, the kernel and the threads in `options`.
    pub fn new(options: &Options) -> Result<Self> {
        let Options { device, kernel, settings } = options.resolved()?;
        let open_gpu: Option<Opener> = match device {
            Device::Cuda(ordinal) => Some(Box::new(move || open_gpu(ordinal))),
            _ => None,
        };
        Ok(Self { device, kernel, threads: settings.threads, open_gpu })
    }

    /// Of the tuned kernels on whatever `open` gives, such as the shim.
    pub fn of_driver(open: impl Fn() -> Box<dyn Driver> + 'static) -> Self {
        Self { device: Device::Cpu, kernel: Kernel::Tuned, threads: 1, open_gpu: Some(Box::new(move || Ok(open()))) }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The one that was named, or else all that the device has.
    pub fn kernels(&self) -> Vec<Kernel> {
        match self.kernel {
            Kernel::Auto if self.open_gpu.is_some() => vec![Kernel::Tuned, Kernel::Portable],
            Kernel::Auto => Kernel::available().filter(|&kernel| kernel != Kernel::Reference).collect(),
            named => vec![named],
        }
    }

    pub fn cases(&self) -> Result<Vec<Case>> {
        cases::all(self.open_gpu.is_some())
    }
}
