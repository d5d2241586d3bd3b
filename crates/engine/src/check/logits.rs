//! A case's logits on each kernel, beside those of the reference on the CPU.

use std::sync::Arc;

use serde::Serialize;
use tare_formats::Weights;
use tare_plan::{Backing, CacheType, GpuScratch, Plan, Settings};
use tare_quant::BlockType;

use super::cases::Case;
use super::subject::Check;
use crate::device::Kernel;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::ledger::CacheCheck;
use crate::scheduler::{Reuse, Scheduler, Task};

/// The relative error of a row of logits where all is in f32, where some is in f16, and where some is in bf16 or 8 bits.
const IN_F32: f32 = 1e-4;
const IN_F16: f32 = 0.005;
const IN_FEWER_BITS: f32 = 0.06;
/// Of what a cache type changes in the reference. A value near one of its steps falls on either side.
const SHARE_OF_CACHE_COST: f32 = 0.5;
/// The tokens that each sequence of a batch is fed after its prompt.
const BATCH_REPLIES: [usize; 3] = [4, 7, 9];

/// How one kernel did in one case: in the way of reading the tokens that came nearest to its limit.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub case: String,
    pub kernel: String,
    pub passes: String,
    /// Relative to the size of the reference's logits. Absent if the model did not run.
    pub error: Option<f32>,
    pub limit: f32,
    /// Present for a mismatch.
    pub failure: Option<String>,
}

impl Comparison {
    /// The error as a share of its limit.
    pub fn nearness(&self) -> f32 {
        self.error.map_or(f32::INFINITY, |error| error / self.limit)
    }
}

/// What the reference made of a case's tokens.
struct Expected {
    tokens: Vec<u32>,
    rows: Vec<Vec<f32>>,
    /// The largest error that the case's cache type makes there.
    cache_cost: f32,
}

impl Check {
    /// A kernel's failure to run is a mismatch. Only the reference's is an error.
    pub fn compare(&self, case: &Case) -> Result<Vec<Comparison>> {
        let weights = Weights::sensitive(&case.spec)?;
        let tokens = Vec::from_iter((0..case.tokens).map(|at| ((at * at + 7 * at + 1) % 157) as u32));
        let by_reference = |cache| {
            let mut engine = self.load(case, &weights, Kernel::Reference, cache)?;
            read(&mut engine, &tokens, tokens.len()).map(|(rows, _)| rows)
        };
        let rows = by_reference(case.cache)?;
        let mut cache_cost = 0.0;
        if case.cache.is_quantized() {
            cache_cost = rows
                .iter()
                .zip(by_reference(CacheType::F32)?)
                .map(|(own, exact)| error(own, &exact))
                .fold(0.0, f32::max);
        }
        let expected = Expected { tokens, rows, cache_cost };
        let compare = |kernel: Kernel| {
            self.compare_kernel(case, &weights, kernel, &expected).unwrap_or_else(|error| Comparison {
                case: case.name.clone(),
                kernel: kernel.to_string(),
                passes: "any pass".into(),
                error: None,
                limit: IN_FEWER_BITS,
                failure: Some(error.to_string()),
            })
        };
        Ok(self.kernels().into_iter().map(compare).collect())
    }

    fn load(&self, case: &Case, weights: &Weights, kernel: Kernel, cache: CacheType) -> Result<Engine> {
        let is_on_gpu = matches!(kernel, Kernel::Tuned | Kernel::Portable);
        let settings = Settings {
            context_tokens: case.tokens,
            chunk_tokens: case.passes.iter().copied().max().unwrap_or(1),
            threads: self.threads,
            slots: BATCH_REPLIES.len(),
            backing: Backing::Random,
            gpu: is_on_gpu.then_some(case.split),
            ..Settings::default()
        };
        let driver = match &self.open_gpu {
            Some(open) if is_on_gpu => Some(open()?),
            _ => None,
        };
        Engine::from_plan(Plan::new(&case.spec, &settings.with_cache([cache; 2]))?, weights, kernel, driver)
    }

    fn compare_kernel(
        &self,
        case: &Case,
        weights: &Weights,
        kernel: Kernel,
        expected: &Expected,
    ) -> Result<Comparison> {
        let mut engine = self.load(case, weights, kernel, case.cache)?;
        let mut failure = engine.fallback().map(String::from);
        let steps = engine.plan().steps().clone();
        let chooses = steps.list.iter().any(|step| {
            step.routing(&steps.model).is_some_and(|(count, active)| active < count)
                || step.attention().is_some_and(|attention| attention.focus.chosen.is_some())
        });
        let comparison = |passes: String, most_tokens: usize, found: Vec<(usize, Vec<f32>)>| {
            let errors = Vec::from_iter(found.iter().map(|(position, row)| error(row, &expected.rows[*position])));
            let limit = limit(case, kernel, most_tokens);
            Comparison {
                case: case.name.clone(),
                kernel: kernel.to_string(),
                passes,
                error: Some(overall(errors, limit, chooses)),
                limit: limit + SHARE_OF_CACHE_COST * expected.cache_cost,
                failure: None,
            }
        };
        let mut all = Vec::new();
        for &tokens in &case.passes {
            let (rows, cache) = read(&mut engine, &expected.tokens, tokens)?;
            if !cache.matches() {
                failure =
                    Some(format!("the cache has {} bytes, and its formula {}", cache.used_bytes, cache.formula_bytes));
            }
            all.push(comparison(
                format!("passes of {}", tokens.min(case.tokens)),
                tokens,
                rows.into_iter().enumerate().collect(),
            ));
        }
        all.push(comparison("a batch in a pool".into(), case.tokens, read_in_a_batch(engine, &expected.tokens)?));

        let mut worst = all.into_iter().max_by(|a, b| a.nearness().total_cmp(&b.nearness())).expect("there is a batch");
        if worst.nearness() > 1.0 && failure.is_none() {
            failure = Some("its logits differ from the reference's".into());
        }
        worst.failure = failure;
        Ok(worst)
    }
}

/// By the fewest bits that anything is rounded to, in passes of up to so many tokens.
fn limit(case: &Case, kernel: Kernel, tokens: usize) -> f32 {
    let is_bf16 = case.weights == BlockType::BF16;
    let of_products = match kernel {
        Kernel::Tuned if tokens <= GpuScratch::FEW_TOKENS => IN_F32,
        Kernel::Tuned | Kernel::Portable if is_bf16 => IN_FEWER_BITS,
        Kernel::Tuned => IN_F16,
        Kernel::Cpu(_) if case.weights.block_values() > 1 || is_bf16 && kernel.rounds_to_bf16() => IN_FEWER_BITS,
        _ => IN_F32,
    };
    let of_attention = match case.cache {
        CacheType::F32 => IN_F32,
        CacheType::F16 => IN_F16,
        kind if kind.is_tiered() => IN_F16,
        _ => IN_FEWER_BITS / 4.0,
    };
    of_products.max(of_attention)
}

/// One figure for the errors of all positions. It is the largest, unless rounding leaves the largest to chance.
fn overall(mut errors: Vec<f32>, limit: f32, chooses: bool) -> f32 {
    errors.sort_by(f32::total_cmp);
    if chooses && limit > IN_F32 {
        // Rounding may swap two experts or groups that nearly tie, and later positions feel that too.
        errors[errors.len() / 2]
    } else if limit >= IN_FEWER_BITS {
        (errors.iter().map(|error| error * error).sum::<f32>() / errors.len() as f32).sqrt()
    } else {
        errors[errors.len() - 1]
    }
}

/// The engine has refused logits that are not finite, so this is a number.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    let size = expected.iter().map(|value| value * value).sum::<f32>();
    (found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / size).sqrt()
}

/// Every token's logits, and the cache that holds them all.
fn read(engine: &mut Engine, tokens: &[u32], pass_tokens: usize) -> Result<(Vec<Vec<f32>>, CacheCheck)> {
    let mut sequence = engine.sequence()?;
    let mut rows = Vec::new();
    for pass in tokens.chunks(pass_tokens) {
        engine.feed_all(&mut sequence, pass, &mut |row| {
            rows.push(row.to_vec());
            Ok(())
        })?;
    }
    Ok((rows, CacheCheck::new(engine.plan(), &sequence)))
}

/// A task whose reply is the rest of the tokens.
struct Dictated<'a> {
    tokens: &'a [u32],
    prompt_tokens: usize,
    /// Each with its token's position.
    rows: Vec<(usize, Vec<f32>)>,
    failure: Option<Arc<Error>>,
}

impl Task for Dictated<'_> {
    fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_tokens]
    }

    fn draw(&mut self, logits: &mut [f32]) -> Option<u32> {
        let position = self.prompt_tokens - 1 + self.rows.len();
        self.rows.push((position, logits.to_vec()));
        self.tokens.get(position + 1).copied()
    }

    fn fail(&mut self, error: Arc<Error>) {
        self.failure = Some(error);
    }

    fn reuse(&self) -> Reuse<'_> {
        Reuse { afresh: true, ..Reuse::default() }
    }
}

/// The last tokens' logits, as a server would get them: in pages, from passes that several sequences share.
fn read_in_a_batch(engine: Engine, tokens: &[u32]) -> Result<Vec<(usize, Vec<f32>)>> {
    let mut scheduler = Scheduler::new(engine)?;
    for reply_tokens in BATCH_REPLIES {
        scheduler.submit(Dictated {
            tokens,
            prompt_tokens: tokens.len() - reply_tokens,
            rows: Vec::new(),
            failure: None,
        });
    }
    while !scheduler.is_idle() {
        scheduler.step();
    }
    let mut rows = Vec::new();
    while let Some(task) = scheduler.take_ended() {
        if let Some(failure) = task.failure {
            return Err(candle_core::Error::msg(failure).into());
        }
        rows.extend(task.rows);
    }
    Ok(rows)
}
