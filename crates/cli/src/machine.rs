//! The machine that a command plans for.

use anyhow::{Result, ensure};
use tare_engine::{Choice, Device, Machine, Options, Origin, Plan, Settings, Spec, Streaming, card};

/// For a command that only plans, with the sizes that its flags give.
pub fn imagined(options: &Options, memory_bytes: Option<u64>, gpu_bytes: Option<u64>) -> Result<Machine> {
    let mut machine = Machine::imagined(options, memory_bytes, gpu_bytes)?;
    ensure!(machine.host_origin != Origin::Unknown, "this system does not say how much memory is free; give --memory");
    machine.limits.may_page = false;
    Ok(machine)
}

/// The plan in which `run` would fit a model by leaving its experts on disk, if there is one.
pub fn streamed(machine: &Machine, spec: &Spec, settings: &Settings) -> Result<Option<Plan>> {
    let settings = Settings { streaming: Streaming::Auto, ..settings.clone() };
    let Choice { mut budget, .. } = machine.plan([(spec, &settings)])?;
    Ok((budget.fits() && budget.streams()).then(|| budget.plans.remove(0)))
}

/// The driver's own count of memory in use on a GPU, by every process.
pub fn used_on_gpu(device: Device) -> Result<Option<u64>> {
    let Device::Cuda(ordinal) = device else { return Ok(None) };
    Ok(card(ordinal).map(|card| Some(card.total_bytes - card.free_bytes))?)
}
