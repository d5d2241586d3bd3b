//! What is said on stderr about a plan: the planner's choices, and settings that cost quality.

use std::sync::Once;

use tare_engine::{Budget, CacheType, Choice, ContextLimit, CpuExperts, Note, Plan, Settings, Spec, Split};
use tare_plan::Side;

use crate::output::table::{count, size};
use crate::output::{note, streaming};

/// Says what the planner has chosen, in the flags that would ask for it.
pub fn of_choice(Choice { budget, notes }: &Choice) {
    let names = Vec::from_iter(budget.plans.iter().map(|plan| &*plan.spec().name));
    let all_names = names.join(" and ");
    let total = size(budget.total_bytes());
    for &chosen in notes {
        match chosen {
            Note::Context { tokens, limit } => {
                let limit = match limit {
                    ContextLimit::Memory => ", for want of memory",
                    ContextLimit::Window => ", the model's whole window",
                    ContextLimit::Default => "",
                };
                note(format!("context: {} tokens{limit}; -c sets another", count(tokens as u64)));
            }
            Note::CacheType { index } => of_chosen_cache(budget, &budget.plans[index].settings),
            Note::NoCacheType => note("--kv auto: no cache type is small enough, so it stays f16"),
            Note::Split(split) => note(format!(
                "the GPU is too small for {all_names}; using {}, which fits and is estimated to be fastest",
                split_flags(split)
            )),
            Note::Streams { index } => note(format!(
                "{} does not fit in memory; using --stream-experts, with a cache of {} for {}",
                names[index],
                size(budget.plans[index].expert_cache_bytes()),
                streaming::contents(&budget.plans[index])
            )),
            Note::NothingToStream { index } => {
                note(format!("warning: {} has no experts in main memory, so none are streamed", names[index]));
            }
            Note::NoRoomForTower { index, bytes } => note(format!(
                "{} reads only text here, since images would take {} more; --max-image-tokens N asks for them",
                names[index],
                size(bytes)
            )),
            Note::Pages => note(format!(
                "warning: {all_names} needs {total} and {} is free, so its weights will page from disk, which is slow; \
                 `tare fit` shows what would fit",
                size(budget.limits.host_bytes)
            )),
            Note::OverFreeMemory => {
                note(format!(
                    "warning: the plan takes {total}, and only {} is free now",
                    size(budget.limits.free_bytes)
                ));
            }
        }
    }
}

fn of_chosen_cache(budget: &Budget, chosen: &Settings) {
    let bytes = budget.sum(|plan| {
        let on_gpu = plan.gpu.as_ref().map_or(0, |gpu| gpu.kv_bytes);
        if plan.settings.has_own_cache { 0 } else { plan.kv_bytes() + on_gpu }
    });
    note(format!(
        "--kv auto: {}, the best that fits ({} for {} tokens)",
        CacheType::pair_name(chosen.cache_types()),
        size(bytes),
        count(chosen.cache_tokens.unwrap_or(chosen.context_tokens) as u64)
    ));
    warn_of_harm(chosen.cache_types());
}

pub fn split_flags(split: Split) -> String {
    if split == Split::CPU_ONLY {
        return "--device cpu".into();
    }
    let experts = match split.cpu_experts {
        CpuExperts::None | CpuExperts::FirstLayers(0) => None,
        CpuExperts::FirstLayers(layers) => Some(format!("--n-cpu-moe {layers}")),
        CpuExperts::All => Some("--cpu-moe".into()),
    };
    let layers = split.gpu_layers.map(|layers| format!("--gpu-layers {layers}"));
    Vec::from_iter(experts.into_iter().chain(layers)).join(" ")
}

/// Warns, once a process, if the keys' or the values' type is known to hurt.
pub fn warn_of_harm([keys, values]: [CacheType; 2]) {
    static WARNED: Once = Once::new();
    for (kind, side) in [(keys, Side::Key), (values, Side::Value)] {
        let Some(harm) = kind.harm(side) else { continue };
        let better = kind.shaped().map_or(String::new(), |shaped| format!(", and {shaped} less so in the same bytes"));
        WARNED.call_once(|| {
            note(format!("warning: the {kind} cache {harm}{better}; `tare eval` measures this on your text"))
        });
    }
}

/// Warns if a plan's sliding windows do not get the type that was asked for.
pub fn warn_of_rings(plan: &Plan) {
    let asked = plan.settings.cache_types();
    if plan.cache.terms.iter().any(|term| term.window.is_some() && !asked.contains(&term.kind)) {
        let name = CacheType::pair_name(asked);
        note(format!("warning: {name} is not for sliding windows, which stay in f16; q8_0 halves them"));
    }
}

/// Warns of each setting that a loaded model cannot make full use of.
pub fn of_loaded(plan: &Plan) {
    warn_of_rings(plan);
    let capacity = plan.settings.context_tokens;
    let window = plan.spec().window_tokens().unwrap_or(capacity);
    if capacity > window.max(Settings::default().context_tokens) {
        let offer = yarn_offer(plan.spec(), capacity, None);
        let [capacity, window] = [capacity, window].map(|tokens| count(tokens as u64));
        note(format!("warning: the cache holds {capacity} tokens, but the model was made for {window}{offer}"));
    }
    if plan.settings.cache_dir.is_some() && plan.has_unsaved_rings() {
        let name = &plan.spec().name;
        note(format!(
            "warning: {name} has a sliding window that no snapshot holds, so --cache-dir keeps nothing of it"
        ));
    }
}

/// The smallest whole factor of YaRN that reaches `context`, where the window does not.
pub fn yarn_factor(spec: &Spec, context: usize) -> Option<usize> {
    if context <= spec.window_tokens()? || spec.embeds() {
        return None;
    }
    Some(context.div_ceil(spec.yarn_original_tokens()?))
}

/// The end of a sentence that says that `context` is past the window. `number` counts among several models.
pub fn yarn_offer(spec: &Spec, context: usize, number: Option<usize>) -> String {
    let Some((factor, original)) = yarn_factor(spec, context).zip(spec.yarn_original_tokens()) else {
        return String::new();
    };
    let flag = number.map_or(format!("--yarn {factor}"), |number| format!("--for {number}:yarn={factor}"));
    format!("; {flag} stretches it to {}, at some cost in quality", count((factor * original) as u64))
}

/// For a report of speeds, if they were timed while other work had much of the processor.
pub fn of_busyness(share: Option<f64>) -> Option<String> {
    let percent = 100.0 * share.filter(|&share| share >= tare_engine::Busyness::BUSY_SHARE)?;
    Some(format!(
        "The machine was busy: other work had {percent:.0}% of the processor, so the speeds are too low, and vary."
    ))
}
