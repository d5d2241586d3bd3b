//! Putting a model and its back end where the plan says.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::Device;
use tare_backends::{
    Backend, Cpu, Cuda, Mismatch, Model, Products, Reference, SharedThreads, SplitBackend, Threads, check_products,
};
use tare_cpu::Isa;
use tare_cuda::Driver;
use tare_formats::Weights;
use tare_plan::steps::NoKernel;
use tare_plan::{GpuPlan, Pack, Plan, Residency};

use crate::device::Kernel;
use crate::error::{Error, Result};
use crate::packing::Arrival;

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

/// When it is dropped, a GPU gets back all that has been freed there.
pub(crate) struct TrimOnDrop(pub Option<Arc<dyn Driver>>);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        if let Some(driver) = &self.0 {
            // The memory then stays with this process, for its next model.
            let _ = driver.trim();
        }
    }
}

/// How the weights reach the residency that the plan gives them.
pub(crate) fn arrival(plan: &Plan, weights: &Weights, kernel: Kernel) -> Arrival {
    let is_reference = kernel == Kernel::Reference && plan.gpu.is_none();
    let must_be_read = !plan.can_map() || !weights.is_mapped();
    Arrival::of(must_be_read, plan.host_residency() == Residency::Packed && !is_reference)
}

pub(crate) fn on_host(
    plan: &Plan,
    weights: &Weights,
    arrival: Arrival,
    kernel: Kernel,
    shared: &SharedThreads,
) -> Result<Loaded> {
    let isa = kernel.isa()?;
    let model = Arc::new(arrival.model(plan.steps(), weights)?);
    let threads = isa.map(|_| shared.get(plan.settings.threads)).transpose()?;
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
    driver: Option<Arc<dyn Driver>>,
    shared: &SharedThreads,
) -> Result<Loaded> {
    let steps = plan.steps();
    let device = driver.as_ref().map_or(Device::Cpu, |driver| driver.device().clone());
    let model = Arc::new(Model::offloaded(steps.clone(), weights, gpu.placement, driver.as_ref(), arrival.maps())?);
    if driver.is_some() {
        check_products(&model)?;
    }
    let threads = if plan.is_split() { Some(shared.get(plan.settings.threads)?) } else { None };
    let on_threads = |threads| Cpu::new(model.clone(), Isa::best(), &plan.scratch, threads)?.with_stream(plan);
    let mut host = threads.clone().map(on_threads).transpose()?;
    let tuned = match &driver {
        Some(driver) if kernel != Kernel::Portable => Some(tuned(plan, gpu, &model, driver, host.as_mut())?),
        _ => None,
    };
    let (kernel, mut backend, fallback): (_, Box<dyn Backend>, _) = match tuned {
        Some(Ok(tuned)) => (Kernel::Tuned, Box::new(tuned), None),
        unfit => {
            let portable = Reference::new(model.clone(), &device, Products::Stored);
            (Kernel::Portable, Box::new(portable), unfit.and_then(Result::err).map(|mismatch| mismatch.to_string()))
        }
    };
    if let Some(driver) = driver {
        driver.trim()?;
    }
    if let Some(host) = host {
        backend = Box::new(SplitBackend::new(steps.clone(), gpu.placement, Box::new(host), backend));
    }
    Ok(Loaded { model, backend, kernel, gpu: Some(device), fallback, threads })
}

/// The inner error says how the kernels ran this model wrongly. `host` runs the steps of a split model that stay in main memory.
fn tuned(
    plan: &Plan,
    gpu: &GpuPlan,
    model: &Arc<Model>,
    driver: &Arc<dyn Driver>,
    host: Option<&mut Cpu>,
) -> Result<Result<Cuda, Mismatch>> {
    let mut backend = Cuda::new(model.clone(), driver.clone(), &gpu.scratch)?;
    if let Err(mismatch) = backend.check(&plan.settings, gpu.placement) {
        return Ok(Err(mismatch));
    }
    if let Some(host) = host
        && plan.stream().is_none()
    {
        // The room for a loan takes the place of the check's tensors.
        driver.trim()?;
        // The planner turns packing off where weights have to page, and locked pages could not.
        backend.borrow_experts(gpu.placement, plan.settings.pack != Pack::Off)?;
        if let Err(mismatch) = backend.time_borrowing(host, &plan.settings) {
            return Ok(Err(mismatch));
        }
    }
    warn_of_slow_steps(plan, gpu);
    Ok(Ok(backend))
}

fn warn_of_slow_steps(plan: &Plan, gpu: &GpuPlan) {
    let steps = plan.steps();
    let on_gpu = steps.list.iter().filter(|step| steps.is_offloaded(step, gpu.placement));
    let outcomes = on_gpu.map(|step| steps.gpu_kernel_for(step)).chain([steps.gpu_kernel_for_head()]);
    let lacks = BTreeSet::from_iter(outcomes.filter_map(Result::err).filter(|&lack| lack != NoKernel::Operation));
    let mut lacks = Vec::from_iter(lacks.iter().map(NoKernel::to_string));
    if plan.settings.cache_types().iter().any(|kind| kind.is_shaped()) {
        lacks.push("attention over an s4, s3 or s2 cache, unlike t4, t3 and t2".into());
    }
    if !lacks.is_empty() {
        log::warn!("these steps have no tuned kernel, and take the slower portable path: {}", lacks.join("; "));
    }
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
