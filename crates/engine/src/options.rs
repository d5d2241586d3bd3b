//! Where and how a model runs, and what this machine offers.

use std::str::FromStr;

use tare_cpu::Isa;
use tare_plan::Settings;

use crate::device::{Device, Kernel};
use crate::error::{Error, Result};
use crate::system::physical_cores;

#[derive(Clone, Debug)]
pub struct Options {
    pub settings: Settings,
    pub kernel: Kernel,
    pub device: Device,
}

impl Default for Options {
    /// The fastest kernel, on the physical cores that this process may use.
    fn default() -> Self {
        let settings = Settings { threads: physical_cores(), ..Settings::default() };
        Self { settings, kernel: Kernel::Auto, device: Device::Auto }
    }
}

impl Kernel {
    /// Every kernel that this machine's CPU can run by itself, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Reference].into_iter().chain(Isa::available().map(|isa| Self::Cpu(isa.name())))
    }

    fn choices() -> String {
        Self::available()
            .chain([Self::Portable, Self::Tuned])
            .fold(Self::Auto.to_string(), |list, kernel| format!("{list}, {kernel}"))
    }

    /// The instruction set for the CPU's part, or `None` for the reference.
    pub(crate) fn isa(self) -> Result<Option<Isa>> {
        match self {
            Self::Auto | Self::Portable | Self::Tuned => Ok(Some(Isa::best())),
            Self::Reference => Ok(None),
            Self::Cpu(name) => match Isa::available().find(|isa| isa.name() == name) {
                None => Err(Error::MissingKernel { name, available: Self::choices() }),
                found => Ok(found),
            },
        }
    }
}

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all =
            [Self::Auto, Self::Reference, Self::Portable, Self::Tuned].into_iter().chain(Isa::NAMES.map(Self::Cpu));
        let found = all.find(|kernel| kernel.to_string().eq_ignore_ascii_case(text));
        let kernel = found.ok_or_else(|| Error::UnknownKernel { name: text.into(), available: Self::choices() })?;
        kernel.isa().and(Ok(kernel))
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::UnknownDevice(text.into()))
    }
}
