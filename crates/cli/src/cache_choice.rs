//! The `--kv` flag: its values, what `auto` takes, and the warning for a type that hurts.

use std::str::FromStr;
use std::sync::Once;

use anyhow::Result;
use tare_engine::Options;
use tare_formats::{Source, Spec};
use tare_plan::{Budget, CacheFormat, Plan, Side};

use crate::flags::Flags;
use crate::memory;
use crate::model::about;
use crate::output::note;
use crate::table::{count, size};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Auto,
    /// The keys' type and the values'.
    Types([CacheFormat; 2]),
}

/// Choices split by commas. Only `eval` and `bench` take more than one.
#[derive(Clone, PartialEq, Eq)]
pub struct Choices(pub Vec<Choice>);

impl FromStr for Choices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let choice = |text: &str| {
            if text.trim().eq_ignore_ascii_case("auto") {
                return Ok(Choice::Auto);
            }
            let (keys, values) = text.split_once('/').unwrap_or((text, text));
            Ok(Choice::Types([keys.parse()?, values.parse()?]))
        };
        text.split(',').map(choice).collect::<Result<_, _>>().map(Self)
    }
}

/// As `--kv` spells it.
pub fn name(formats: [CacheFormat; 2]) -> String {
    CacheFormat::pair_name(formats)
}

/// Warns, once a process, if either type is known to hurt.
pub fn warn([keys, values]: [CacheFormat; 2]) {
    static WARNED: Once = Once::new();
    let sides = [(keys, Side::Key), (values, Side::Value)];
    let Some((format, harm)) = sides.into_iter().find_map(|(it, side)| Some((it, it.kind().harm(side)?))) else {
        return;
    };
    let shaped = CacheFormat::new(format.kind(), true);
    let better = if shaped == format { String::new() } else { format!(", and {shaped} less so in the same bytes") };
    WARNED.call_once(|| {
        note(format!("warning: the {format} cache {harm}{better}; `tare eval` measures this on your text"))
    });
}

/// Says so if a plan's sliding windows do not get the type that was asked for.
pub fn note_rings(plan: &Plan) {
    let asked = [plan.settings.key_type, plan.settings.value_type];
    if plan.cache.terms.iter().any(|term| term.window.is_some() && !asked.contains(&term.kind)) {
        note(format!(
            "warning: {} is not for sliding windows, which stay in f16; q8_0 halves them",
            name(plan.cache_formats())
        ));
    }
}

/// Under `--kv auto`, gives `options` the best type in which the models of `budget` fit, and says which. Where none
/// fits they keep f16, so that what is reported next is about the default.
pub fn choose(flags: &Flags, options: &mut Options, budget: &Budget) -> Result<()> {
    let follows = |plan: &&Plan| plan.own().cache.is_none();
    if !flags.kv_is_auto() || !budget.plans.iter().any(|plan| follows(&plan)) {
        return Ok(());
    }
    let Some(best) = best(flags, budget) else {
        note("--kv auto: no cache type is small enough, so it stays f16");
        return Ok(());
    };
    if let Some(plan) = best.plans.iter().find(follows) {
        let formats = plan.cache_formats();
        options.settings = options.settings.clone().with_cache(formats);
        let bytes =
            best.plans.iter().filter(follows).map(|plan| plan.sequence_bytes() * plan.settings.slots as u64).sum();
        let tokens = count(plan.settings.context_tokens as u64);
        note(format!("--kv auto: {}, the best that fits ({} for {tokens} tokens)", name(formats), size(bytes)));
        warn(formats);
    }
    Ok(())
}

/// The models in the best type that fits. A side that has a flag of its own keeps its type.
pub fn best(flags: &Flags, budget: &Budget) -> Option<Budget> {
    budget.best_cache(flags.cache_type_k.map(CacheFormat::kind), flags.cache_type_v.map(CacheFormat::kind))
}

/// `options` after [`choose`], for one model in the memory that is given or free.
pub fn for_spec(flags: &Flags, mut options: Options, spec: impl FnOnce() -> Result<Spec>) -> Result<Options> {
    if flags.kv_is_auto() {
        let resolved = options.resolved()?;
        let plans = vec![flags.plan(&spec()?, &resolved.settings)?];
        let (memory_bytes, gpu_memory_bytes) = (memory::to_plan_against(flags.memory)?.0, memory::on_gpu(&resolved)?.0);
        choose(flags, &mut options, &Budget { plans, memory_bytes, gpu_memory_bytes })?;
    }
    Ok(options)
}

/// The same, by the model's name. Only its headers are read.
pub fn for_model(flags: &Flags, options: Options, model: &str) -> Result<Options> {
    for_spec(flags, options, || about(model, flags.read(&Source::parse(model)?, None)))
}
