//! Putting a model and its back end where the plan says.

use std::sync::Arc;

use candle_core::Device;
use tare_backends::{Backend, Cpu, Cuda, Model, Products, Reference, SplitBackend, Threads, check_products};
use tare_cpu::Isa;
use tare_cuda::Driver;
use tare_formats::Weights;
use tare_plan::{GpuPlan, Plan, Residency};

use crate::device::Kernel;
use crate::error::{Error, Result};
use crate::packing::Arrival;

pub(crate) const NO_SHAPING: &str = "the tuned kernels have no s4, s3 or s2 cache, but have t4, t3 and t2";

pub(crate) struct Loaded {
    pub model: Arc<Model>,
    pub backend: Box<dyn Backend>,
    pub kernel: Kernel,
    /// The device of the plan's GPU part.
    pub gpu: Option<Device>,
    /// Why the portable path runs where the tuned one would have.
    pub fallback: Option<String>,
    /// The threads of the CPU kernels, where any step runs on them.
    pub threads: Option<Threads>,
}

/// How the weights reach the residency that the plan gives them.
pub(crate) fn arrival(plan: &Plan, weights: &Weights, kernel: Kernel) -> Arrival {
    let is_reference = kernel == Kernel::Reference && plan.gpu.is_none();
    let must_be_read = !plan.can_map() || !weights.is_mapped();
    Arrival::of(must_be_read, plan.host_residency() == Residency::Packed && !is_reference)
}

pub(crate) fn on_host(plan: &Plan, weights: &Weights, arrival: Arrival, kernel: Kernel) -> Result<Loaded> {
    let isa = kernel.isa()?;
    let model = Arc::new(arrival.model(plan.steps(), weights)?);
    let threads = isa.map(|_| Threads::start(plan.settings.threads)).transpose()?;
    let (kernel, backend): (_, Box<dyn Backend>) = match isa.zip(threads.clone()) {
        Some((isa, threads)) => {
            let backend = Cpu::new(model.clone(), isa, &plan.scratch, threads)?.with_stream(plan)?;
            (Kernel::Cpu(isa.name()), Box::new(backend.with_journal(plan.draft().journal_words)?))
        }
        None => (Kernel::Reference, Box::new(Reference::new(model.clone(), &Device::Cpu, Products::Exact))),
    };
    Ok(Loaded { model, backend, kernel, gpu: None, fallback: None, threads })
}

/// Without a driver, Candle's CPU device takes the GPU's place, on the portable path.
pub(crate) fn on_gpu(
    plan: &Plan,
    gpu: &GpuPlan,
    weights: &Weights,
    arrival: Arrival,
    kernel: Kernel,
    driver: Option<Box<dyn Driver>>,
) -> Result<Loaded> {
    let steps = plan.steps();
    let driver: Option<Arc<dyn Driver>> = driver.map(Arc::from);
    let device = driver.as_ref().map_or(Device::Cpu, |driver| driver.device().clone());
    let model = Arc::new(Model::offloaded(steps.clone(), weights, gpu.placement, driver.as_ref(), arrival.maps())?);
    if driver.is_some() {
        check_products(&model)?;
    }
    let tuned = match &driver {
        Some(driver) if kernel != Kernel::Portable => Some(tuned(plan, gpu, &model, driver.clone())?),
        _ => None,
    };
    let (kernel, mut backend, fallback): (_, Box<dyn Backend>, _) = match tuned {
        Some(Ok(tuned)) => (Kernel::Tuned, Box::new(tuned), None),
        unfit => {
            let portable = Reference::new(model.clone(), &device, Products::Stored);
            (Kernel::Portable, Box::new(portable), unfit.and_then(Result::err))
        }
    };
    if let Some(driver) = driver {
        driver.trim()?;
    }
    let is_split = !steps.list.iter().all(|step| steps.is_offloaded(step, gpu.placement));
    let threads = if is_split { Some(Threads::start(plan.settings.threads)?) } else { None };
    if let Some(threads) = threads.clone() {
        let host = Box::new(Cpu::new(model.clone(), Isa::best(), &plan.scratch, threads)?.with_stream(plan)?);
        backend = Box::new(SplitBackend::new(steps.clone(), gpu.placement, host, backend));
    }
    Ok(Loaded { model, backend, kernel, gpu: Some(device), fallback, threads })
}

/// The inner error says why the kernels cannot run this model, or ran it wrongly.
fn tuned(plan: &Plan, gpu: &GpuPlan, model: &Arc<Model>, driver: Arc<dyn Driver>) -> Result<Result<Cuda, String>> {
    if let Some(need) = Cuda::lacks(plan.steps()) {
        return Ok(Err(format!("the tuned kernels need {need}")));
    } else if plan.settings.cache_types().iter().any(|kind| kind.is_shaped()) {
        return Ok(Err(NO_SHAPING.into()));
    }
    let mut backend = Cuda::new(model.clone(), driver, &gpu.scratch)?;
    Ok(backend.check(&plan.settings, gpu.placement).map(|()| backend).map_err(|mismatch| mismatch.to_string()))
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
