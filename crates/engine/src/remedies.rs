//! What to change when models do not fit.

use tare_formats::{Format, Mix, Source, Spec};
use tare_plan::{Advice, Budget, CacheType, Own, Parameters, Plan, Side};

/// Requests in flight while the headers of a repository's files are read.
const READERS: usize = 4;
/// A shorter context than this is offered beside a smaller file only where nothing else fits.
const USEFUL_TOKENS: usize = 4096;

/// A change that makes a plan fit. What is `None` or false stays as it was.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Remedy {
    pub context_tokens: Option<usize>,
    pub cache_type: Option<CacheType>,
    pub slots: Option<usize>,
    /// A smaller pool.
    pub cache_tokens: Option<usize>,
    pub snapshots: Option<usize>,
    pub experts_on_cpu: bool,
    /// The experts of only so many first layers on the CPU.
    pub cpu_moe_layers: Option<usize>,
    pub gpu_layers: Option<usize>,
    /// Experts streamed from disk, with what a token then reads if none is in the cache. The bytes below are the least bound.
    pub streamed_bytes_per_token: Option<u64>,
    /// A smaller file of the largest model, from its own repository or folder.
    pub file: Option<Source>,
    /// That file is of a type that tare cannot run.
    pub file_does_not_run: bool,
    /// A type in which the largest model would fit, where no such file is at hand, with that model's name.
    pub mix: Option<(Mix, String)>,
    /// The context and the cache type are for this one of several models, counting from 0.
    pub only_model: Option<usize>,
    /// On all devices together.
    pub total_bytes: u64,
    /// Of those, on the GPU.
    pub gpu_bytes: u64,
}

impl From<Advice> for Remedy {
    fn from(Advice { context_tokens, cache_type, slots, total_bytes, gpu_bytes }: Advice) -> Self {
        Self { context_tokens, cache_type, slots, total_bytes, gpu_bytes, ..Self::default() }
    }
}

impl Remedy {
    /// With the bytes of the changed models, and as yet no word of the change.
    fn taking(changed: &Budget) -> Self {
        let gpu_bytes = changed.gpu_bytes();
        Self { total_bytes: changed.total_bytes().saturating_add(gpu_bytes), gpu_bytes, ..Self::default() }
    }
}

/// For several models at once. `sources` lists where each of the budget's plans came from.
#[doc(hidden)]
pub fn remedies(sources: &[Source], budget: &Budget) -> Vec<Remedy> {
    if budget.fits() {
        return Vec::new();
    }
    let mut remedies = Vec::from_iter(budget.advice().into_iter().map(Remedy::from));
    remedies.extend((0..budget.plans.len()).flat_map(|index| own_settings(budget, index)));
    remedies.extend(fewer_snapshots(budget));
    remedies.extend(budget.splits().iter().filter_map(|split| split_remedy(budget, split)));
    remedies.extend(smaller_files(sources, budget, &remedies));
    remedies.extend(streamed(budget));
    remedies
}

/// With a GPU that is too small, it also takes the fastest split. Where streaming is not enough, one more change comes with it.
fn streamed(budget: &Budget) -> Vec<Remedy> {
    let is_open = budget.plans.iter().all(|plan| plan.stream().is_none());
    let Some(least) = budget.streaming(false).filter(|_| is_open) else { return Vec::new() };
    let split = least.fastest_split().filter(|split| split.plans.iter().all(|plan| plan.gpu.is_some()));
    let changed = split.as_ref().unwrap_or(&least);
    let Some(most_read) = changed.disk_bytes_per_token() else { return Vec::new() };
    let mut remedies =
        if changed.fits() { vec![Remedy::taking(changed)] } else { single_changes(&least).filter(is_mild).collect() };
    for remedy in &mut remedies {
        remedy.streamed_bytes_per_token = Some(most_read);
        if let Some(split) = split.as_ref().and_then(|split| split.plans.first()).map(Plan::split) {
            remedy.gpu_layers = split.offload.and_then(|offload| offload.layers);
            remedy.cpu_moe_layers = split.cpu_moe_layers;
            remedy.experts_on_cpu = split.offload.is_some_and(|it| it.cpu_moe) && split.cpu_moe_layers.is_none();
        }
    }
    remedies
}

/// For a model that does not follow the others' settings.
fn own_settings(budget: &Budget, index: usize) -> Vec<Remedy> {
    let Some(alone) = budget.alone(index).filter(|_| budget.plans[index].own() != Own::default()) else {
        return Vec::new();
    };
    let others_on_gpu = budget.gpu_memory_bytes - alone.gpu_memory_bytes;
    let others = budget.memory_bytes - alone.memory_bytes + others_on_gpu;
    let beside_others = |advice: Advice| Remedy {
        only_model: Some(index),
        total_bytes: advice.total_bytes + others,
        gpu_bytes: advice.gpu_bytes + others_on_gpu,
        ..advice.into()
    };
    alone.advice().into_iter().filter(|advice| advice.slots.is_none()).map(beside_others).collect()
}

fn fewer_snapshots(budget: &Budget) -> Option<Remedy> {
    let fewer = budget.with_fewer_snapshots()?;
    Some(Remedy { snapshots: Some(fewer.plans.first()?.extras().snapshots), ..Remedy::taking(&fewer) })
}

fn split_remedy(asked: &Budget, split: &Budget) -> Option<Remedy> {
    let before = asked.plans.first()?.settings.gpu?;
    let after = split.plans.first()?.settings.gpu?;
    let gpu_layers = after.layers.filter(|_| after.layers != before.layers);
    let cpu_moe_layers = split.plans.first()?.extras().cpu_moe_layers.filter(|_| gpu_layers.is_none());
    let experts_on_cpu = gpu_layers.or(cpu_moe_layers).is_none();
    Some(Remedy { experts_on_cpu, cpu_moe_layers, gpu_layers, ..Remedy::taking(split) })
}

/// The advice that changes only one setting, and so can go with another change.
fn single_changes(budget: &Budget) -> impl Iterator<Item = Remedy> {
    budget.advice().into_iter().filter(|it| it.context_tokens.is_none() || it.cache_type.is_none()).map(Remedy::from)
}

/// Whether a change leaves a model of much use.
fn is_mild(remedy: &Remedy) -> bool {
    remedy.context_tokens.is_none_or(|tokens| tokens >= USEFUL_TOKENS)
        && remedy.cache_type.is_none_or(|kind| kind.harm(Side::Key).is_none())
}

/// The best file of the largest model that fits. If no mild remedy has been `found`, also a better file that fits with one
/// more change.
fn smaller_files(sources: &[Source], budget: &Budget, found: &[Remedy]) -> Vec<Remedy> {
    let Some((index, plan)) = budget.plans.iter().enumerate().max_by_key(|(_, plan)| all_weights_bytes(plan)) else {
        return Vec::new();
    };
    let has_mild = found.iter().any(is_mild);
    if has_mild && budget.total_bytes() - plan.weights_bytes() >= budget.memory_bytes {
        return Vec::new();
    }
    let files = other_files(&sources[index], budget, index);
    let fitting = files.iter().position(|(_, changed)| changed.fits());
    let with_one_more = |(file, changed): &(Remedy, Budget)| {
        let Remedy { file, file_does_not_run, mix, .. } = file.clone();
        Vec::from_iter(single_changes(changed).map(|it| Remedy {
            file: file.clone(),
            file_does_not_run,
            mix: mix.clone(),
            ..it
        }))
    };
    let better = &files[..if has_mild { 0 } else { fitting.unwrap_or(files.len()) }];
    let mut pairs = better.iter().map(|file| Vec::from_iter(with_one_more(file).into_iter().filter(is_mild)));
    let mut remedies = pairs.find(|pairs| !pairs.is_empty()).unwrap_or_default();
    remedies.extend(fitting.map(|at| files[at].0.clone()));
    if remedies.is_empty() && found.is_empty() {
        return files.iter().min_by_key(|(file, _)| file.total_bytes).map(with_one_more).unwrap_or_default();
    }
    remedies
}

fn all_weights_bytes(plan: &Plan) -> u64 {
    plan.weights_bytes() + plan.moved_bytes()
}

/// The budget with each smaller file of one model, best first: those of its own repository or folder, then the usual types.
fn other_files(source: &Source, budget: &Budget, index: usize) -> Vec<(Remedy, Budget)> {
    let plan = &budget.plans[index];
    let with = |spec: &Spec| {
        let smaller =
            Plan::new(spec, &plan.settings).ok()?.with_extras(plan.extras()).ok()?.with_own(plan.own()).ok()?;
        let mut changed = budget.clone();
        changed.plans[index] = Some(smaller).filter(|smaller| all_weights_bytes(smaller) < all_weights_bytes(plan))?;
        Some(changed)
    };
    let runs = plan.spec().check_runs().is_ok();
    let parameters = Parameters::count(plan.spec()).non_embedding;
    // A neighbour that cannot be listed or read is only one piece of advice fewer.
    let neighbours =
        if plan.spec().format == Format::Gguf { source.neighbours().unwrap_or_default() } else { Vec::new() };
    let at_hand = neighbours.iter().zip(read_all(&neighbours)).filter_map(|(neighbour, spec)| {
        let spec = spec.ok().filter(|spec| Parameters::count(spec).non_embedding == parameters)?;
        let changed = with(&spec)?;
        let file_does_not_run = runs && spec.check_runs().is_err();
        Some((Remedy { file: Some(neighbour.clone()), file_does_not_run, ..Remedy::taking(&changed) }, changed))
    });
    let mut files = Vec::from_iter(at_hand);
    files.sort_by_key(|(file, _)| (file.file_does_not_run, std::cmp::Reverse(file.total_bytes)));
    // One that stands for a GGUF has that in its name.
    let as_now = plan.spec().declared_mix.as_ref().map_or(String::new(), |mix| format!(" as {mix}"));
    let name = plan.spec().name.strip_suffix(&as_now).unwrap_or(&plan.spec().name);
    files.extend(Mix::usual().filter_map(|mix| {
        let changed = with(&plan.spec().with_mix(mix).ok()?)?;
        Some((Remedy { mix: Some((mix, name.into())), ..Remedy::taking(&changed) }, changed))
    }));
    files
}

/// Each source's headers, in order, a few at a time.
#[doc(hidden)]
pub fn read_all(sources: &[Source]) -> Vec<tare_formats::Result<Spec>> {
    std::thread::scope(|scope| {
        let shares = sources.chunks(sources.len().div_ceil(READERS).max(1));
        let readers: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter().map(Spec::read).collect::<Vec<_>>())).collect();
        readers
            .into_iter()
            .flat_map(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
