//! From what was asked for to where a model will run.

use tare_cuda::{Card, candle_type, gpu};
use tare_formats::printable;
use tare_plan::steps::Step;
use tare_plan::{Plan, Settings};

use crate::device::{Device, Kernel};
use crate::error::{Error, Result};
use crate::options::Options;

/// A GPU's name and memory as of now. The first call makes this process's context on it.
pub fn card(ordinal: usize) -> Result<Card> {
    gpu::card(ordinal).map_err(|cause| Error::NoCuda { device: Device::Cuda(ordinal), cause })
}

impl Options {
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
                Err(_) => on(Device::Cpu, None),
            },
            _ if asked.is_some() => Err(Error::SplitWithoutGpu),
            _ => on(Device::Cpu, None),
        }
    }
}

/// Refuses a plan that puts a type on the GPU which only the CPU has kernels for.
pub fn check_gpu_types(plan: &Plan) -> Result<()> {
    let Some(gpu) = &plan.gpu else { return Ok(()) };
    let spec = plan.spec();
    let model = spec.runnable()?;
    let weights = plan.steps().offloaded_weights(gpu.offload).into_iter().map(|id| model.weight(id));
    let mut matrices = weights.filter(|weight| !weight.is_widened()).filter_map(|weight| spec.tensor_of(weight, 0));
    match matrices.find(|tensor| tensor.kind.block().and_then(candle_type).is_none()) {
        Some(tensor) => Err(Error::NotOnGpu { tensor: printable(&tensor.name), kind: tensor.kind }),
        None => Ok(()),
    }
}

/// Refuses a hybrid where the tuned kernels were asked for by name. Under `auto` it takes the portable path.
pub(crate) fn check_tuned(plan: &Plan, kernel: Kernel) -> Result<()> {
    if kernel != Kernel::Tuned || !plan.steps().list.iter().any(Step::has_recurrent_state) {
        return Ok(());
    }
    let spec = plan.spec();
    let cause = format!(
        "`{}` is a hybrid, and CUDA's tuned kernels have no Gated DeltaNet; the portable kernel and the CPU run it",
        spec.architecture
    );
    Err(tare_formats::Error::unsupported(&spec.origin, cause).into())
}
