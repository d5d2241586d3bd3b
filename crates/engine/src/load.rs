//! Putting a model and its back end where the plan says.

use crate::target::is_split;
use crate::{Error, Kernel, Result};
use candle_core::Device;
use tare_cpu::Isa;
use tare_cuda::Driver;
use tare_formats::{DecoderShape, Weights};
use tare_models::Model;
use tare_ops::{Backend, Cpu, Handover, Products, Split, Stock, Tuned};
use tare_plan::{GpuPlan, Plan};

pub(crate) struct Loaded {
    pub model: Model,
    pub backend: Box<dyn Backend>,
    pub kernel: Kernel,
    /// The device of the plan's GPU part.
    pub gpu: Option<Device>,
    /// Why the portable path runs where the tuned one would have.
    pub fallback: Option<String>,
}

pub(crate) fn on_host(shape: &DecoderShape, plan: &Plan, weights: &Weights, kernel: Kernel) -> Result<Loaded> {
    let (kernel, backend): (_, Box<dyn Backend>) = match kernel.isa()? {
        Some(isa) => (Kernel::Cpu(isa.name()), Box::new(Cpu::new(isa, shape, &plan.scratch)?)),
        None => (Kernel::Reference, Box::new(Stock::new(shape, &Device::Cpu, Products::Exact)?)),
    };
    weights.populate();
    Ok(Loaded { model: Model::new(shape, weights)?, backend, kernel, gpu: None, fallback: None })
}

/// Without a driver, Candle's CPU device takes the GPU's place, on the portable path.
pub(crate) fn on_gpu(
    shape: &DecoderShape,
    (plan, gpu): (&Plan, &GpuPlan),
    weights: &Weights,
    kernel: Kernel,
    driver: Option<Box<dyn Driver>>,
) -> Result<Loaded> {
    let device = driver.as_ref().map_or(Device::Cpu, |driver| driver.device().clone());
    let model = Model::placed(shape, weights, &|slot| gpu.offload.holds(shape, slot).then_some(&device))?;
    let (mut tuned, mut fallback) = (None, None);
    if let Some(driver) = driver.filter(|_| kernel != Kernel::Portable) {
        fallback = Tuned::lacks(shape).map(|need| format!("the tuned kernels need {need}"));
        if fallback.is_none() {
            let mut candidate = Tuned::new(driver, shape, &gpu.scratch)?;
            match candidate.check(&model.parts(), &plan.settings) {
                Ok(()) => tuned = Some(candidate),
                Err(mismatch) => fallback = Some(mismatch.to_string()),
            }
        }
    }
    let (kernel, backend): (_, Box<dyn Handover>) = match tuned {
        Some(tuned) => (Kernel::Tuned, Box::new(tuned)),
        None => (Kernel::Portable, Box::new(Stock::new(shape, &device, Products::Stored)?)),
    };
    let backend: Box<dyn Backend> = match is_split(gpu.offload, shape.layers.len()) {
        true => Box::new(Split::new(Box::new(Cpu::new(Isa::best(), shape, &plan.scratch)?), backend)),
        false => backend,
    };
    Ok(Loaded { model, backend, kernel, gpu: Some(device), fallback })
}

/// Puts the plan beside an error that says that the GPU is full. Candle passes on only the libraries' own words.
pub(crate) fn explained(plan: &Plan, error: impl Into<Error>) -> Error {
    let error = error.into();
    let full = |text: String| text.contains("CUDA_ERROR_OUT_OF_MEMORY") || text.contains("CUBLAS_STATUS_ALLOC_FAILED");
    match &plan.gpu {
        Some(gpu) if full(error.to_string()) => Error::GpuFull(Box::new(gpu.clone())),
        _ => error,
    }
}
