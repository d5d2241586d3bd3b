//! The `--kv` flag: its values, what `auto` takes, and the warning for a type that hurts.

use std::str::FromStr;
use std::sync::Once;

use anyhow::Result;
use tare_engine::Options;
use tare_formats::{Source, Spec};
use tare_plan::{Budget, CacheType, CacheTypeError, Plan, Side};

use crate::flags::Flags;
use crate::memory;
use crate::model::about;
use crate::output::note;
use crate::table::{count, size};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Auto,
    /// The keys' type and the values'.
    Types([CacheType; 2]),
}

/// Choices split by commas. Only `eval` takes more than one.
#[derive(Clone)]
pub struct Choices(pub Vec<Choice>);

impl FromStr for Choices {
    type Err = CacheTypeError;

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
pub fn name([keys, values]: [CacheType; 2]) -> String {
    if keys == values { keys.to_string() } else { format!("{keys}/{values}") }
}

/// Warns, once a process, if either type is known to hurt.
pub fn warn([keys, values]: [CacheType; 2]) {
    static WARNED: Once = Once::new();
    let sides = [(keys, Side::Key), (values, Side::Value)];
    if let Some((kind, harm)) = sides.into_iter().find_map(|(kind, side)| Some((kind, kind.harm(side)?))) {
        WARNED.call_once(|| note(format!("warning: the {kind} cache {harm}; `tare eval` measures this on your text")));
    }
}

/// Says so if a plan's sliding windows do not get the type that was asked for.
pub fn note_rings(plan: &Plan) {
    let asked = [plan.settings.key_type, plan.settings.value_type];
    if plan.cache.terms.iter().any(|term| term.window.is_some() && !asked.contains(&term.kind)) {
        note(format!("warning: {} is not for sliding windows, which stay in f16; q8_0 halves them", name(asked)));
    }
}

/// Under `--kv auto`, gives `options` the best type in which the models of `budget` fit, and says which. Where none
/// fits they keep f16, so that what is reported next is about the default.
pub fn choose(flags: &Flags, options: &mut Options, budget: &Budget) -> Result<()> {
    if !flags.kv_is_auto() {
        return Ok(());
    }
    let Some(best) = budget.best_cache(flags.cache_type_k, flags.cache_type_v) else {
        note("--kv auto: no cache type is small enough, so it stays f16");
        return Ok(());
    };
    if let Some(settings) = best.plans.first().map(|plan| &plan.settings) {
        (options.settings.key_type, options.settings.value_type) = (settings.key_type, settings.value_type);
        let all_slots = |plan: &Plan| plan.sequence_bytes() * plan.settings.slots as u64;
        let (types, bytes) = ([settings.key_type, settings.value_type], best.plans.iter().map(all_slots).sum());
        let tokens = count(settings.context_tokens as u64);
        note(format!("--kv auto: {}, the best that fits ({} for {tokens} tokens)", name(types), size(bytes)));
        warn(types);
    }
    Ok(())
}

/// `options` after [`choose`], for one model in the memory that is free now.
pub fn for_spec(flags: &Flags, mut options: Options, spec: impl FnOnce() -> Result<Spec>) -> Result<Options> {
    if flags.kv_is_auto() {
        let resolved = options.resolved()?;
        let plans = vec![flags.plan(&spec()?, &resolved.settings)?];
        let (memory_bytes, gpu_memory_bytes) = (memory::to_plan_against(None)?.0, memory::on_gpu(&resolved)?.0);
        choose(flags, &mut options, &Budget { plans, memory_bytes, gpu_memory_bytes })?;
    }
    Ok(options)
}

/// The same, by the model's name. Only its headers are read.
pub fn for_model(flags: &Flags, options: Options, model: &str) -> Result<Options> {
    for_spec(flags, options, || about(model, Spec::read(&Source::parse(model)?)))
}
