//! What to change when models do not fit.

use tare_formats::{Format, Mix, Source, Spec};
use tare_plan::{Advice, Budget, CacheType, Parameters, Plan};

/// Requests in flight while the headers of a repository's files are read.
const READERS: usize = 4;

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
    /// A smaller file of the largest model, from its own repository or folder.
    pub file: Option<Source>,
    /// That file is of a type that tare cannot run.
    pub file_does_not_run: bool,
    /// A type in which the largest model would fit, where no such file is at hand, with that model's name.
    pub mix: Option<(Mix, String)>,
    /// On all devices together.
    pub total_bytes: u64,
}

impl From<Advice> for Remedy {
    fn from(Advice { context_tokens, cache_type, slots, total_bytes }: Advice) -> Self {
        Self { context_tokens, cache_type, slots, total_bytes, ..Self::default() }
    }
}

/// For several models at once. `sources` lists where each of the budget's plans came from.
#[doc(hidden)]
pub fn remedies(sources: &[Source], budget: &Budget) -> Vec<Remedy> {
    let smaller = (!budget.fits()).then(|| smaller_file(sources, budget)).flatten();
    let splits = budget.splits().into_iter().filter_map(|split| split_remedy(budget, &split));
    budget.advice().into_iter().map(Remedy::from).chain(fewer_snapshots(budget)).chain(splits).chain(smaller).collect()
}

fn fewer_snapshots(budget: &Budget) -> Option<Remedy> {
    let fewer = budget.with_fewer_snapshots()?;
    let snapshots = Some(fewer.plans.first()?.extras().snapshots);
    Some(Remedy { snapshots, total_bytes: fewer.total_bytes() + fewer.gpu_bytes(), ..Remedy::default() })
}

fn split_remedy(asked: &Budget, split: &Budget) -> Option<Remedy> {
    let before = asked.plans.first()?.settings.gpu?;
    let after = split.plans.first()?.settings.gpu?;
    let gpu_layers = after.layers.filter(|_| after.layers != before.layers);
    let total_bytes = split.total_bytes() + split.gpu_bytes();
    let cpu_moe_layers = split.plans.first()?.extras().cpu_moe_layers.filter(|_| gpu_layers.is_none());
    Some(Remedy {
        experts_on_cpu: gpu_layers.or(cpu_moe_layers).is_none(),
        cpu_moe_layers,
        gpu_layers,
        total_bytes,
        ..Remedy::default()
    })
}

/// The largest file that fits of the largest model, from its own repository or folder if there is one.
fn smaller_file(sources: &[Source], budget: &Budget) -> Option<Remedy> {
    let (source, plan) =
        sources.iter().zip(&budget.plans).max_by_key(|(_, plan)| plan.weights_bytes() + plan.moved_bytes())?;
    let others = budget.total_bytes() - plan.total_bytes();
    if others + plan.total_bytes() - plan.weights_bytes() >= budget.memory_bytes {
        return None;
    }
    let total_with = |spec: &Spec| {
        let smaller = Plan::new(spec, &plan.settings).and_then(|smaller| smaller.with_extras(plan.extras())).ok()?;
        let total = others.saturating_add(smaller.total_bytes());
        let on_gpu = (budget.gpu_bytes() - plan.gpu_bytes()).saturating_add(smaller.gpu_bytes());
        (total <= budget.memory_bytes && on_gpu <= budget.gpu_memory_bytes).then(|| total.saturating_add(on_gpu))
    };
    let runs = plan.spec().check_runs().is_ok();
    let parameters = Parameters::count(plan.spec()).non_embedding;
    // A neighbour that cannot be listed or read is only one piece of advice fewer.
    let neighbours =
        if plan.spec().format == Format::Gguf { source.neighbours().unwrap_or_default() } else { Vec::new() };
    let files = neighbours.iter().zip(read_all(&neighbours)).filter_map(|(neighbour, spec)| {
        let spec = spec.ok().filter(|spec| Parameters::count(spec).non_embedding == parameters)?;
        // Of the files that fit, prefer those that run.
        Some((spec.check_runs().is_ok() || !runs, total_with(&spec)?, neighbour))
    });
    if let Some((runs, total_bytes, neighbour)) = files.max_by_key(|&(runs, total, _)| (runs, total)) {
        return Some(Remedy {
            file: Some(neighbour.clone()),
            file_does_not_run: !runs,
            total_bytes,
            ..Remedy::default()
        });
    }
    Mix::ALL.into_iter().find_map(|mix| {
        let total_bytes = total_with(&plan.spec().with_mix(mix).ok()?)?;
        Some(Remedy { mix: Some((mix, plan.spec().name.clone())), total_bytes, ..Remedy::default() })
    })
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
