//! The `--memory` flag, and what stands in for it.

use anyhow::{Context, Result, ensure};
use tare_engine::{Device, Kernel, Memory, Options, card};
use tare_plan::FreeMemory;

/// The memory to plan against, and where the figure comes from.
pub fn to_plan_against(given: Option<u64>) -> Result<(u64, &'static str)> {
    if let Some(bytes) = given {
        return Ok((bytes, "given"));
    }
    let free = FreeMemory::now().context("this system does not say how much memory is free; give --memory")?;
    Ok((free.bytes, if free.by_cgroup { "free in this cgroup" } else { "free on this machine" }))
}

/// The GPU's memory for resolved `options`, and where the figure comes from.
pub fn on_gpu(options: &Options) -> Result<(u64, String)> {
    let origin = match options.device {
        Device::Cuda(ordinal) => format!("free on the {}", card(ordinal)?.name),
        _ => "in main memory, which stands in".into(),
    };
    Ok((Memory::free(options)?.gpu_bytes, origin))
}

/// The options to plan with, and the GPU's memory with the origin of that figure. A size that is given needs no card.
pub fn gpu_target(mut options: Options, given: Option<u64>) -> Result<(Options, u64, String)> {
    let Some(bytes) = given else {
        let options = options.resolved()?;
        let (bytes, origin) = on_gpu(&options)?;
        return Ok((options, bytes, origin));
    };
    let on_cpu = matches!(options.kernel, Kernel::Reference | Kernel::Cpu(_))
        || options.device == Device::Cpu && options.kernel != Kernel::Portable;
    ensure!(!on_cpu, "--gpu-memory plans for a GPU, but the device or the kernel asked for is the CPU's");
    options.settings.gpu.get_or_insert_default();
    ensure!(options.settings.gpu.is_some_and(|gpu| gpu.layers != Some(0)), "--gpu-layers 0 puts nothing on the GPU");
    Ok((options, bytes, "given".into()))
}

/// The driver's own count of memory in use on a GPU, by every process.
pub fn used_on_gpu(device: Device) -> Result<Option<u64>> {
    let Device::Cuda(ordinal) = device else { return Ok(None) };
    Ok(card(ordinal).map(|card| Some(card.total_bytes - card.free_bytes))?)
}

/// An amount of memory. No model runs in a bare number this small, so its unit has been forgotten.
pub fn parse_memory(text: &str) -> Result<u64, String> {
    match text.trim() {
        bare if bare.parse().is_ok_and(|number: f64| (0.0..1e6).contains(&number)) => {
            Err(format!("give a unit, such as {bare}GB or {bare}MB; a bare number is bytes"))
        }
        _ => parse_size(text),
    }
}

/// `8GB` is 8×10⁹ and `8GiB` is 8×2³⁰, in any letter case. A bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || "expected a size, such as 8GB, 7.5GiB or 512MB".to_owned();
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start().strip_suffix('b').unwrap_or(unit.trim_start());
    let (prefix, base) = unit.strip_suffix('i').filter(|p| !p.is_empty()).map_or((unit, 1000u128), |p| (p, 1024));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or_else(wrong)?;
    // Whole numbers throughout, so that a size is exact to the byte.
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok().filter(|_| fraction.len() < 20).ok_or_else(wrong)?;
    let bytes = u128::from(digits) * base.pow(power as u32) / 10u128.pow(fraction.len() as u32);
    u64::try_from(bytes).ok().filter(|&bytes| bytes > 0).ok_or_else(wrong)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_exact_in_both_kinds_of_unit() {
        let sizes =
            [("8GB", 8_000_000_000), ("8GiB", 8 << 30), ("7.5 gib", 15 << 29), ("8.2G", 8_200_000_000), ("17", 17)];
        for (text, bytes) in sizes {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GB", "-1GB", "0", "8,5GB", "1.2.3", "8XB", "8iB", "99999999999TB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
