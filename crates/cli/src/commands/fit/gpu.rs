//! The GPU's side of `fit`.

use serde_json::{Value, json};
use tare_plan::{Basis, Budget, GpuPlan, Plan};

use crate::table::{count, size, table};

const PARTS: [&str; 5] = ["weights", "cache", "scratch", "driver", "snapshots"];

fn parts(plan: &Plan, gpu: &GpuPlan) -> [(u64, Basis); 5] {
    [
        (gpu.weights_bytes, plan.weights_basis),
        (gpu.kv_bytes, plan.kv_basis),
        (gpu.scratch_bytes(), Basis::Estimated),
        (gpu.driver_bytes(), Basis::Estimated),
        (gpu.snapshot_bytes, plan.kv_basis),
    ]
}

pub(super) fn json(plan: &Plan) -> Option<Value> {
    let gpu = plan.gpu.as_ref()?;
    let [weights, kv, scratch, driver, snapshots] = parts(plan, gpu);
    Some(json!({
        "layers": gpu.layers,
        "cpu_moe": gpu.offload.cpu_moe,
        "n_cpu_moe": plan.extras().cpu_moe_layers,
        "weights_bytes": weights.0,
        "kv_bytes": kv.0,
        "snapshot_bytes": snapshots.0,
        "scratch_bytes": scratch.0,
        "driver_bytes": driver.0,
        "total_bytes": gpu.total_bytes(),
        "basis": { "weights": weights.1, "kv": kv.1, "scratch": scratch.1, "driver": driver.1 },
    }))
}

pub(super) fn text(plan: &Plan) -> Option<String> {
    let gpu = plan.gpu.as_ref()?;
    let experts = match plan.extras().cpu_moe_layers {
        _ if !gpu.offload.cpu_moe => String::new(),
        Some(layers) => format!(", without the experts of the first {layers}"),
        None => ", without experts".into(),
    };
    let layers = format!("{} layers and the head{experts}", gpu.layers);
    let remarks = [&layers, "", "buffers, and passing tensors", "context, cuBLAS, allocator", ""];
    let shown = PARTS.len() - usize::from(gpu.snapshot_bytes == 0);
    let rows =
        PARTS.into_iter().zip(parts(plan, gpu)).zip(remarks).take(shown).map(|((name, (bytes, basis)), remark)| {
            [format!("  {name}"), count(bytes), size(bytes), basis.to_string(), remark.into()]
        });
    let total = ["  total".into(), count(gpu.total_bytes()), size(gpu.total_bytes()), String::new(), String::new()];
    Some(format!("{} on the GPU\n{}", plan.spec().name, table(&["", ">bytes", ">", "", ""], rows.chain([total]))))
}

/// A device's line under a verdict.
pub(super) fn line(device: &str, total: u64, memory: u64, origin: &str) -> String {
    let margin = format!("{} {}", size(total.abs_diff(memory)), if total <= memory { "to spare" } else { "over" });
    format!("\n  {device}: {} of {} {origin}, {margin}.", size(total), size(memory))
}

pub(super) fn verdict(budget: &Budget, host_origin: &str, gpu_origin: &str) -> String {
    format!(
        "{}:{}{}",
        if budget.fits() { "Fits" } else { "Does not fit" },
        line("host", budget.total_bytes(), budget.memory_bytes, host_origin),
        line("GPU", budget.gpu_bytes(), budget.gpu_memory_bytes, gpu_origin),
    )
}
