//! What to change when models do not fit: the planner's settings, and smaller files, whose headers have to be read.

use tare_formats::{Format, Mix, Source, Spec};
use tare_plan::{Budget, Parameters, Plan, Remedy};

/// Requests in flight while the headers of a repository's files are read.
const READERS: usize = 4;

/// For several models at once. `sources` lists where each of the budget's plans came from.
pub fn remedies(sources: &[Source], budget: &Budget) -> Vec<Remedy> {
    if budget.fits() {
        return Vec::new();
    }
    let mut remedies = budget.remedies();
    remedies.extend(smaller_files(sources, budget, &remedies));
    remedies.extend(budget.streaming_remedies());
    remedies
}

/// The best file of the largest model that fits. If no mild remedy has been `found`, also a better file that fits with one
/// more change.
fn smaller_files(sources: &[Source], budget: &Budget, found: &[Remedy]) -> Vec<Remedy> {
    let Some((index, plan)) = budget.plans.iter().enumerate().max_by_key(|(_, plan)| plan.all_weights_bytes()) else {
        return Vec::new();
    };
    let has_mild = found.iter().any(Remedy::is_mild);
    if has_mild && budget.total_bytes() - plan.weights_bytes() >= budget.limits.host_bytes {
        return Vec::new();
    }
    let files = other_files(&sources[index], budget, index);
    let fitting = files.iter().position(|(_, changed)| changed.fits());
    let mut remedies = Vec::new();
    for file in &files[..fitting.unwrap_or(files.len())] {
        if has_mild || !remedies.is_empty() {
            break;
        }
        remedies.extend(with_one_more(file).into_iter().filter(Remedy::is_mild));
    }
    if let Some(at) = fitting {
        remedies.push(files[at].0.clone());
    }
    if remedies.is_empty() && found.is_empty() {
        return files.iter().min_by_key(|(file, _)| file.total_bytes).map(with_one_more).unwrap_or_default();
    }
    remedies
}

/// Another file, with each change of one setting that makes it fit.
fn with_one_more((file, changed): &(Remedy, Budget)) -> Vec<Remedy> {
    let mut remedies = changed.single_remedies();
    for remedy in &mut remedies {
        remedy.file = file.file.clone();
        remedy.file_does_not_run = file.file_does_not_run;
        remedy.mix = file.mix.clone();
        remedy.can_quantize = file.can_quantize;
        remedy.mix_model = file.mix_model;
    }
    remedies
}

/// The budget with each smaller file of one model, best first: those of its own repository or folder, then the usual types.
fn other_files(source: &Source, budget: &Budget, index: usize) -> Vec<(Remedy, Budget)> {
    let plan = &budget.plans[index];
    let with = |spec: &Spec| {
        let smaller = Plan::new(spec, &plan.settings).ok()?;
        if smaller.all_weights_bytes() >= plan.all_weights_bytes() {
            return None;
        }
        let mut changed = budget.clone();
        changed.plans[index] = smaller;
        changed.with_fitting_drafts().ok()
    };
    let runs = plan.spec().check_runs().is_ok();
    let parameters = Parameters::count(plan.spec()).non_embedding;
    // A neighbour that cannot be listed or read is only one piece of advice fewer.
    let neighbours =
        if plan.spec().format == Format::Gguf { source.neighbours().unwrap_or_default() } else { Vec::new() };
    let at_hand = neighbours.iter().zip(read_all(&neighbours)).filter_map(|(neighbour, spec)| {
        let spec = spec.ok().filter(|spec| Parameters::count(spec).non_embedding == parameters)?;
        let changed = with(&spec)?;
        let mut remedy = Remedy::taking(&changed);
        remedy.file = Some(neighbour.clone());
        remedy.file_does_not_run = runs && spec.check_runs().is_err();
        Some((remedy, changed))
    });
    let mut files = Vec::from_iter(at_hand);
    files.sort_by_key(|(file, _)| (file.file_does_not_run, std::cmp::Reverse(file.total_bytes)));
    let stored = plan.spec().as_stored();
    files.extend(Mix::usual().filter_map(|mix| {
        // Weights that have been rounded once would lose more than a publisher's file does.
        let quantized = stored.quantized(mix).ok().filter(|spec| !spec.rounds_again());
        let changed = quantized.as_ref().and_then(with).map(|changed| (changed, true));
        let (changed, can_quantize) = changed.or_else(|| Some((with(&plan.spec().with_mix(mix).ok()?)?, false)))?;
        let mut remedy = Remedy::taking(&changed);
        remedy.mix = Some((mix, stored.name.clone()));
        remedy.can_quantize = can_quantize;
        remedy.mix_model = (budget.plans.len() > 1).then_some(index);
        Some((remedy, changed))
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
