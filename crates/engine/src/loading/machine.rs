//! The machine that models are planned for, and the one way from a plan to an engine.

use tare_backends::SharedThreads;
use tare_formats::{Arena, Spec, Weights};
use tare_plan::{Backing, Choice, DRIVER_BYTES, Draft, Limits, Pack, Plan, Settings, Split};
use tare_system::FreeMemory;

use crate::device::{Device, Kernel};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::loading::target::open_gpu;
use crate::options::Options;
use crate::system::{held_bytes, rss_bytes};

/// Where a figure of memory comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Given,
    /// What the system has free.
    Free,
    /// What a control group's limit leaves.
    FreeInCgroup,
    /// What is free on the card of this name.
    FreeOnCard(String),
    /// Main memory takes a GPU's place.
    StandIn,
    /// The system does not say.
    Unknown,
}

/// A device and its memory. It is for a program that runs several models, or that takes memory beside them; for one model,
/// [`Engine::builder`] is shorter.
#[derive(Clone, Debug)]
pub struct Machine {
    pub limits: Limits,
    pub host_origin: Origin,
    /// Present where plans use a GPU.
    pub gpu_origin: Option<Origin>,
    /// The planner may share a model with the CPU if the GPU is too small. Naming a device, a kernel or a split forbids it.
    pub may_split: bool,
    kernel: Kernel,
    device: Device,
    gpu: Option<Split>,
    driver_bytes: Option<u64>,
    is_here: bool,
    threads: SharedThreads,
}

impl Machine {
    /// This machine, with the device and the kernel of `options`. `memory_bytes` is a bound on the whole process, in place
    /// of what is free.
    pub fn here(options: &Options, memory_bytes: Option<u64>) -> Result<Self> {
        let mut machine = Self::with_host(&options.resolved()?, memory_bytes);
        machine.may_split = options.leave_split_open();
        if let Device::Cuda(ordinal) = machine.device {
            let card = tare_cuda::gpu::card_at_work(ordinal);
            let card = card.map_err(|cause| Error::NoCuda { device: machine.device, cause })?;
            // The driver counts every process together. Any of theirs that is taken for ours is added to the limit too.
            let driver_bytes = (card.total_bytes - card.free_bytes).min(DRIVER_BYTES);
            machine.driver_bytes = Some(driver_bytes);
            machine.limits.gpu_bytes = card.free_bytes + driver_bytes;
            machine.gpu_origin = Some(Origin::FreeOnCard(card.name));
        } else if machine.gpu.is_some() {
            machine.limits.gpu_bytes = machine.limits.free_bytes;
            machine.gpu_origin = Some(Origin::StandIn);
        }
        Ok(machine)
    }

    /// A machine with the sizes that are given, and otherwise like this one. A GPU's size needs no card.
    pub fn imagined(options: &Options, memory_bytes: Option<u64>, gpu_bytes: Option<u64>) -> Result<Self> {
        let mut machine = match gpu_bytes {
            None => Self::here(options, memory_bytes)?,
            Some(gpu_bytes) => {
                let mut machine = Self::with_host(&options.with_any_gpu()?, memory_bytes);
                machine.may_split = options.leave_split_open();
                machine.limits.gpu_bytes = gpu_bytes;
                machine.gpu_origin = Some(Origin::Given);
                machine
            }
        };
        machine.limits.free_bytes = machine.limits.host_bytes;
        machine.is_here = false;
        Ok(machine)
    }

    fn with_host(resolved: &Options, memory_bytes: Option<u64>) -> Self {
        let free = FreeMemory::now();
        let free_bytes = free.map_or(u64::MAX, |free| free.bytes);
        let mut limits = Limits::bound(memory_bytes.unwrap_or(free_bytes));
        limits.is_bound = memory_bytes.is_some();
        limits.may_page = memory_bytes.is_none();
        limits.free_bytes = free_bytes;
        limits.can_stream = resolved.kernel != Kernel::Reference;
        let host_origin = match free {
            _ if memory_bytes.is_some() => Origin::Given,
            Some(free) if free.by_cgroup => Origin::FreeInCgroup,
            Some(_) => Origin::Free,
            None => Origin::Unknown,
        };
        let Options { kernel, device, settings } = resolved;
        Self {
            limits,
            host_origin,
            gpu_origin: None,
            kernel: *kernel,
            device: *device,
            gpu: settings.gpu,
            driver_bytes: None,
            may_split: false,
            is_here: true,
            threads: SharedThreads::default(),
        }
    }

    /// This machine as of now, for a model that takes turns with others. What this process holds counts as free, since
    /// [`tare_plan::Budget::to_unload_for`] says what must go.
    pub fn for_swapping(&self) -> Self {
        let mut machine = self.clone();
        machine.limits.is_swapped = true;
        machine.limits.may_page = false;
        if let Some(free) = FreeMemory::now() {
            machine.limits.free_bytes = free.bytes.saturating_add(rss_bytes().unwrap_or(0));
        }
        if !machine.limits.is_bound {
            machine.limits.host_bytes = machine.limits.free_bytes;
        }
        machine
    }

    /// Never [`Device::Auto`] for a machine that is here.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Plans models that are to be loaded at once, whether or not they fit. It needs only their headers.
    pub fn plan<'a>(&self, models: impl IntoIterator<Item = (&'a Spec, &'a Settings)>) -> Result<Choice> {
        let mut plans = Vec::new();
        for (spec, settings) in models {
            plans.push(Plan::new(spec, &self.fitted(settings)?)?);
        }
        let mut limits = self.limits.clone();
        if !limits.is_swapped {
            // Free memory need not have room for what this process already holds of the plans.
            let held_bytes = held_bytes(plans.iter().map(Plan::runtime_bytes).sum());
            limits.free_bytes = limits.free_bytes.saturating_add(held_bytes);
        }
        if !limits.is_bound {
            limits.host_bytes = limits.free_bytes;
        }
        let mut choice = tare_plan::choose(plans, limits)?;
        for plan in &mut choice.budget.plans {
            if plan.stream().is_some() && !self.limits.can_stream {
                let cause = "the reference kernel does not stream experts";
                return Err(tare_formats::Error::unsupported(&plan.spec().name, cause).into());
            }
            if self.is_here && plan.settings.pack == Pack::Auto && !has_addresses_to_pack(plan) {
                *plan = plan.changed(|settings| settings.pack = Pack::Off)?;
            }
        }
        Ok(choice)
    }

    /// The settings with what this machine decides, and without what its kernel cannot do.
    fn fitted(&self, settings: &Settings) -> Result<Settings> {
        let mut settings = settings.clone();
        settings.program_bytes = tare_system::program_bytes()?;
        settings.gpu = self.gpu;
        settings.driver_bytes = self.driver_bytes;
        settings.auto.split &= self.may_split;
        if self.kernel == Kernel::Reference {
            settings.pack = Pack::Off;
            if settings.draft == Draft::Auto {
                settings.draft = Draft::Off;
            }
        }
        Ok(settings)
    }

    /// Loads one of the plans that [`Self::plan`] gave. Its caches are allocated as sequences are made. Models with
    /// pools share one set of threads.
    pub fn load(&self, plan: &Plan) -> Result<Engine> {
        let spec = plan.spec();
        spec.check_runs()?;
        let driver = match self.device {
            Device::Cuda(ordinal) if plan.gpu.is_some() => Some(open_gpu(ordinal)?),
            _ => None,
        };
        let has_files = plan.settings.backing == Backing::File;
        let weights = if has_files { Weights::map(spec)? } else { Weights::random(spec)? };
        let threads = if plan.settings.is_pooled { self.threads.clone() } else { SharedThreads::default() };
        let mut engine = Engine::on_threads(plan.clone(), &weights, self.kernel, driver, &threads)?;
        // Random weights have no files to key a prefix by, and a text that is embedded does not come again.
        if let Some(cache_dir) = &plan.settings.cache_dir
            && has_files
            && !spec.embeds()
        {
            engine.open_disk(cache_dir)?;
        }
        Ok(engine)
    }
}

/// A packed copy needs addresses beside the mapped files, which `ulimit -v` may not leave.
fn has_addresses_to_pack(plan: &Plan) -> bool {
    let both = [plan.weights_bytes(), plan.total_bytes()].map(|bytes| Arena::new(bytes as usize));
    both.iter().all(|arena| arena.is_ok())
}
