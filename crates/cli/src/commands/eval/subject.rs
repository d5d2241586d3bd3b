//! One model to be scored, planned with all of its caches.

use std::path::Path;

use anyhow::{Result, bail};
use itertools::Itertools;
use tare_engine::{CacheType, Machine, Options, Spec};

use crate::model::{Admitted, ModelArg, about};
use crate::output::advice::{self, DoesNotFit};
use crate::output::notes;
use crate::output::table::size;

pub(super) const BASELINE: [CacheType; 2] = [CacheType::F16; 2];
/// It holds more than the baseline does, so its divergence is the noise of the arithmetic.
pub(super) const CONTROL: [CacheType; 2] = [CacheType::F32; 2];

pub(super) struct Subject {
    pub admitted: Admitted,
    /// One cache of each.
    pub types: Vec<[CacheType; 2]>,
    /// With the text and the scores.
    pub planned_bytes: u64,
}

/// The first model's caches: the baseline, those asked for, and if it rounds activations, the control.
pub(super) fn base_types(asked: &[[CacheType; 2]], rounds: bool) -> Vec<[CacheType; 2]> {
    let all = [BASELINE].into_iter().chain(asked.iter().copied()).chain(rounds.then_some(CONTROL));
    all.unique_by(|&pair| CacheType::pair_name(pair)).collect()
}

impl Subject {
    pub fn admit(
        model: ModelArg,
        types: Vec<[CacheType; 2]>,
        options: &Options,
        memory_bytes: Option<u64>,
        own_bytes: u64,
    ) -> Result<Self> {
        let mut settings = options.settings.clone().with_cache(types[0]);
        settings.slots = types.len();
        settings.other_caches = types[1..].to_vec();
        let mut machine = Machine::here(options, memory_bytes)?;
        machine.limits.add(move |_| own_bytes);
        let choice = about(&model.name, machine.plan([(&model.spec, &settings)]))?;
        notes::of_choice(&choice);
        let budget = choice.budget;
        let plan = budget.plans[0].clone();
        if !budget.is_admitted() {
            let (needed, caches, limit) = match &plan.gpu {
                Some(gpu) if budget.overfills_gpu() => (gpu.total_bytes(), gpu.kv_bytes, budget.limits.gpu_bytes),
                _ => (budget.total_bytes(), plan.kv_bytes(), budget.limits.host_bytes),
            };
            let [needed, caches, limit] = [needed, caches, limit].map(size);
            // The cache types and their count are what is being tested, and here `--quant` only adds rows.
            let mut remedies = tare_engine::remedies(&[model.source], &budget);
            remedies.retain(|remedy| remedy.cache_type.is_none() && remedy.slots.is_none());
            remedies.iter_mut().for_each(|remedy| remedy.can_quantize = false);
            let advice = if remedies.is_empty() { String::new() } else { format!("\n{}", advice::describe(&remedies)) };
            bail!(DoesNotFit(format!(
                "{} does not fit{}: it needs {needed}, {caches} of it for {} caches side by side, and {limit} is {}; \
                 give fewer types or a smaller --ctx{advice}",
                model.spec.name,
                if budget.overfills_gpu() { " the GPU" } else { "" },
                plan.settings.slots,
                if budget.limits.is_bound && !budget.overfills_gpu() { "given" } else { "free" }
            )));
        }
        let planned_bytes = plan.total_bytes() + own_bytes;
        Ok(Self { admitted: Admitted { model, machine, plan }, types, planned_bytes })
    }
}

/// Of its files, or where it is quantised as it loads, of the tensors that a file would hold.
pub(super) fn file_bytes(spec: &Spec) -> u64 {
    if spec.is_quantized_on_load() {
        return spec.tensors.iter().map(|tensor| tensor.bytes).sum();
    }
    spec.files.iter().filter_map(|file| file.bytes).sum()
}

/// The commit of a model in the hub's cache, whose files lie under `snapshots/COMMIT`.
pub(super) fn revision(spec: &Spec) -> Option<String> {
    let path: &Path = spec.files.first()?.location.local().ok()?;
    let (_, commit) = path.iter().tuple_windows().filter(|&(folder, _)| folder == "snapshots").last()?;
    let commit = commit.to_str()?;
    (commit.len() == 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| commit.into())
}
