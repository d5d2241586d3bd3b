//! A plan as a table and as JSON.

use serde_json::{Value, json};
use tare_engine::{Budget, CacheType, CpuExperts, LayerKind, Origin, Part, PartName, Plan, PoolPlan, Spec};
use tare_plan::Audit;

use crate::output::table::{count, size, table};
use crate::output::{notes, streaming};

/// As the end of "8 GB is …".
pub fn origin(origin: &Origin) -> String {
    match origin {
        Origin::Given => "given".into(),
        Origin::Free | Origin::Unknown => "free on this machine".into(),
        Origin::FreeInCgroup => "free in this cgroup".into(),
        Origin::FreeOnCard(name) => format!("free on the {name}"),
        Origin::StandIn => "in main memory, which stands in".into(),
    }
}

/// The mix that a file declares, or else the type that holds the most of its values.
pub fn file_type(spec: &Spec) -> String {
    let commonest =
        || Audit::of(spec).by_type.into_iter().max_by_key(|(_, tally)| tally.values).map(|(kind, _)| kind.to_string());
    spec.declared_mix.clone().or(spec.quantization.clone()).or_else(commonest).unwrap_or_else(|| "unknown".into())
}

/// Those that are worth a line.
pub fn shown(parts: Vec<Part>) -> impl Iterator<Item = Part> {
    parts.into_iter().filter(|part| part.bytes > 0 || !part.name.is_rare())
}

/// One for main memory, and one for a GPU if the plan uses it.
pub fn tables(plan: &Plan) -> Vec<String> {
    let name = &plan.spec().name;
    let on_host = parts_table(plan.host_parts(), |part| host_remark(plan, part));
    if plan.gpu.is_none() {
        return vec![format!("{name}\n{on_host}")];
    }
    let on_gpu = parts_table(plan.gpu_parts(), |part| gpu_remark(plan, part));
    vec![format!("{name} on the host\n{on_host}"), format!("{name} on the GPU\n{on_gpu}")]
}

fn parts_table(parts: Vec<Part>, remark: impl Fn(PartName) -> String) -> String {
    let total = parts.iter().map(|part| part.bytes).fold(0, u64::saturating_add);
    let rows = shown(parts).map(|Part { name, bytes, basis }| {
        [format!("  {name}"), count(bytes), size(bytes), basis.to_string(), remark(name)]
    });
    let total = ["  total".into(), count(total), size(total), String::new(), String::new()];
    table(&["", ">bytes", ">", "", ""], rows.chain([total]))
}

fn host_remark(plan: &Plan, part: PartName) -> String {
    match part {
        PartName::Weights | PartName::Driver => String::new(),
        PartName::Cache => cache_remark(plan),
        PartName::Scratch if plan.runs() => format!("steps of {} tokens", plan.scratch.rows),
        PartName::Scratch => "`tare run` does not take this model".into(),
        PartName::Runtime => "program, tokenizer, threads, helper".into(),
        PartName::Snapshots => format!("{} × {} saved states", plan.settings.slots, plan.settings.snapshots),
        PartName::Vision => format!("images of up to {} tokens, from the first one on", plan.image_tokens()),
        PartName::Draft => format!("up to {} tokens by {}", plan.draft().tokens, plan.draft().drafters().join(" and ")),
        PartName::Experts => streaming::contents(plan),
    }
}

fn cache_remark(plan: &Plan) -> String {
    if plan.sequence_bytes() == 0 {
        return "an embedding model keeps none".into();
    }
    let [keys, values] = plan.settings.cache_types();
    let kinds = if keys == values { keys.to_string() } else { format!("{keys} keys, {values} values") };
    let state = match plan.state_bytes() {
        0 => String::new(),
        bytes => format!(", each with {} of recurrent state", size(bytes)),
    };
    let slots = plan.settings.slots;
    let context = count(plan.settings.context_tokens as u64);
    match plan.pool() {
        None => format!("{slots} × {context} tokens, {kinds}{state}"),
        Some(pool) => {
            format!("{} tokens of {kinds} for {slots} slots of up to {context}{state}", count(pool.tokens() as u64))
        }
    }
}

fn gpu_remark(plan: &Plan, part: PartName) -> String {
    let experts = match plan.split().cpu_experts {
        CpuExperts::None | CpuExperts::FirstLayers(0) => String::new(),
        CpuExperts::FirstLayers(layers) => format!(", without the experts of the first {layers}"),
        CpuExperts::All => ", without experts".into(),
    };
    match (part, &plan.gpu) {
        (PartName::Weights, Some(gpu)) => format!("{} layers and the head{experts}", gpu.layers),
        (PartName::Scratch, _) => "buffers, and passing tensors".into(),
        (PartName::Driver, _) if let Some(bytes) = plan.settings.driver_bytes => {
            format!("{} measured for the context and cuBLAS; allocator, graphs", size(bytes))
        }
        (PartName::Driver, _) => "context, cuBLAS, allocator".into(),
        _ => String::new(),
    }
}

/// What all of a model's conversations can hold together.
pub fn cache_tokens(plan: &Plan) -> usize {
    plan.pool().map_or(plan.settings.slots.saturating_mul(plan.settings.context_tokens), PoolPlan::tokens)
}

/// One of the budget's plans.
pub fn json(budget: &Budget, index: usize) -> Value {
    let plan = &budget.plans[index];
    let settings = &plan.settings;
    let states = plan.spec().description().map(|model| model.states.clone()).unwrap_or_default();
    let kinds = Vec::from_iter(states.iter().map(|state| LayerKind::of(state.memory)));
    let numbered = kinds.iter().zip(LayerKind::layer_numbers(&kinds));
    let layers = numbered.map(|(kind, layer)| json!({ "layer": layer, "kind": kind.name() }));
    let mut draft: Value =
        plan.draft().parts().into_iter().map(|(name, bytes)| (format!("{name}_bytes"), bytes)).collect();
    draft["guessers"] = json!(plan.draft().drafters());
    draft["tokens"] = plan.draft().tokens.into();
    let mut json = json!({
        "model": plan.spec().name,
        "packed_bytes": plan.packed_bytes(),
        "state_bytes": plan.state_bytes(),
        "snapshots": settings.snapshots,
        "draft": draft,
        "disk_bytes_per_token": plan.stream().map(|stream| stream.disk_bytes_per_token()),
        "chunk": plan.pass_tokens(),
        "gpu": gpu_json(plan),
        "kv": CacheType::pair_name(settings.cache_types()),
        "quant": file_type(plan.spec()),
        "window_tokens": plan.spec().window_tokens(),
        "yarn_factor": notes::yarn_factor(plan.spec(), settings.context_tokens),
        "slot_parts": plan.cache.parts(settings.context_tokens as u64).ok(),
        "kv_bits_per_value": plan.cache.bits_per_value(settings.context_tokens as u64).ok(),
        "slots": settings.slots,
        "context": settings.context_tokens,
        "cache_tokens": cache_tokens(plan),
        "slot_bytes": plan.sequence_bytes(),
        "spare_slots": budget.spare_slots_of(index),
        "runs": plan.runs(),
        "layers": layers.collect::<Vec<_>>(),
    });
    add_parts(&mut json, &plan.host_parts());
    json
}

fn gpu_json(plan: &Plan) -> Option<Value> {
    let (cpu_moe, n_cpu_moe) = match plan.split().cpu_experts {
        CpuExperts::None => (false, None),
        CpuExperts::FirstLayers(layers) => (layers > 0, Some(layers)),
        CpuExperts::All => (true, None),
    };
    let mut json = json!({ "layers": plan.gpu.as_ref()?.layers, "cpu_moe": cpu_moe, "n_cpu_moe": n_cpu_moe });
    add_parts(&mut json, &plan.gpu_parts());
    Some(json)
}

fn add_parts(json: &mut Value, parts: &[Part]) {
    for part in parts {
        let key = match part.name {
            PartName::Cache => "kv".into(),
            PartName::Snapshots => "snapshot".into(),
            PartName::Experts => "expert_cache".into(),
            other => other.to_string(),
        };
        json[format!("{key}_bytes")] = part.bytes.into();
        if !part.name.is_rare() {
            json["basis"][key] = json!(part.basis);
        }
    }
    json["total_bytes"] = parts.iter().map(|part| part.bytes).fold(0, u64::saturating_add).into();
}
