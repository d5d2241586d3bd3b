//! The figures of one model with one cache type.

use serde::Serialize;
use tare_engine::Stretch;
use tare_plan::CacheType;

use super::interval::Interval;
use super::passages::Named;
use super::recall::Recall;
use crate::output::plot::short_name;
use crate::output::streaming::Cost;

#[derive(Serialize)]
pub(super) struct Row {
    pub kv: String,
    #[serde(skip)]
    pub formats: [CacheType; 2],
    #[serde(skip)]
    pub stretches: Vec<Stretch>,
    pub bits_per_value: f64,
    /// The same at a long context.
    #[serde(skip)]
    pub long_bits_per_value: f64,
    pub cache_bytes: u64,
    /// With the weights.
    pub total_bytes: u64,
    pub perplexity: f64,
    pub kl_mean: f64,
    pub kl_p99: f64,
    pub top1_agreement: f64,
    #[serde(flatten)]
    pub intervals: Intervals,
    /// The rows whose mean KL this one's cannot be told from.
    pub too_close: Vec<Close>,
    pub passage_scores: Vec<PassageScore>,
    pub decode_tokens_per_s: f64,
    #[serde(flatten)]
    pub recall: Recall,
    #[serde(flatten)]
    pub run: Run,
}

/// Each of 95%, where the text is long enough for one.
#[derive(Serialize)]
pub(super) struct Intervals {
    pub perplexity_interval: Option<[f64; 2]>,
    /// As a share of the baseline's.
    pub perplexity_change: f64,
    pub perplexity_change_interval: Option<[f64; 2]>,
    /// Where that has zero within it.
    pub perplexity_passages_needed: Option<usize>,
    pub kl_mean_interval: Option<[f64; 2]>,
    pub top1_agreement_interval: Option<[f64; 2]>,
}

#[derive(Serialize)]
pub(super) struct Close {
    /// Its place among the rows.
    pub row: usize,
    pub kv: String,
    pub passages_needed: usize,
}

#[derive(Serialize)]
pub(super) struct PassageScore {
    pub perplexity: f64,
    pub kl_mean: f64,
    pub top1_agreement: f64,
}

/// What one model's rows share.
#[derive(Clone, Serialize)]
pub(super) struct Run {
    pub model: String,
    pub revision: Option<String>,
    pub quant: String,
    pub file_bytes: u64,
    pub weights_bytes: u64,
    #[serde(flatten)]
    pub text: Named,
    pub context: usize,
    pub passages: usize,
    pub scored_tokens: usize,
    pub kl_floor: Option<f64>,
    pub device: String,
    pub kernel: String,
    pub planned_bytes: u64,
    pub peak_rss_bytes: u64,
    pub packed_bytes: u64,
    pub expert_cache_bytes: u64,
    #[serde(flatten)]
    pub streaming: Cost,
    pub version: &'static str,
}

/// The most that is ever said to be needed.
pub(super) const MOST_PASSAGES: usize = 10_000;

fn passages_needed(difference: Option<Interval>, passages: usize) -> Option<usize> {
    Some(((difference?.text_needed()? * passages as f64).ceil() as usize).min(MOST_PASSAGES))
}

impl Row {
    /// Whether the two are of one model in one type.
    pub fn has_weights_of(&self, other: &Self) -> bool {
        (&self.run.model, &self.run.quant) == (&other.run.model, &other.run.quant)
    }

    pub fn model<'a>(&'a self, all: &'a [Self]) -> &'a str {
        short_name(&self.run.model, all.iter().map(|row| &*row.run.model))
    }

    /// What tells its weights from the others'.
    pub fn weights_label(&self, all: &[Self]) -> String {
        let is_ambiguous = all.iter().any(|other| other.run.quant == self.run.quant && !other.has_weights_of(self));
        if is_ambiguous { format!("{} {}", self.model(all), self.run.quant) } else { self.run.quant.clone() }
    }

    /// What tells it from the others.
    pub fn label(&self, all: &[Self]) -> String {
        if has_several_models(all) { format!("{} with {}", self.weights_label(all), self.kv) } else { self.kv.clone() }
    }
}

pub(super) fn has_several_models(rows: &[Row]) -> bool {
    !rows.iter().all(|row| row.has_weights_of(&rows[0]))
}

impl PassageScore {
    pub fn of(stretches: &[Stretch]) -> Self {
        let sum = |of: fn(&Stretch) -> f64| stretches.iter().map(of).sum::<f64>();
        let tokens = sum(|it| it.tokens as f64);
        Self {
            perplexity: (sum(|it| it.surprise) / tokens).exp(),
            kl_mean: sum(|it| it.divergence) / tokens,
            top1_agreement: sum(|it| it.agreements as f64) / tokens,
        }
    }
}

impl Intervals {
    pub fn of(stretches: &[Stretch], baseline: &[Stretch], passages: usize) -> Self {
        let surprise = |stretch: &Stretch| stretch.surprise;
        let change = Interval::of_difference(stretches, baseline, surprise);
        let gap: f64 = stretches.iter().zip(baseline).map(|(own, other)| own.surprise - other.surprise).sum();
        let within = |sum, most: f64| Interval::of(stretches, sum).map(|it| it.ends().map(|end| end.clamp(0.0, most)));
        Self {
            perplexity_interval: Interval::of(stretches, surprise).map(|it| it.ends().map(f64::exp)),
            perplexity_change: (gap / stretches.iter().map(|it| it.tokens as f64).sum::<f64>()).exp_m1(),
            perplexity_change_interval: change.map(|it| it.ends().map(f64::exp_m1)),
            perplexity_passages_needed: passages_needed(change, passages),
            kl_mean_interval: within(|stretch| stretch.divergence, f64::MAX),
            top1_agreement_interval: within(|stretch| stretch.agreements as f64, 1.0),
        }
    }
}

/// Fills in each row's [`Row::too_close`]. The baseline's divergence is zero by definition, so no row is close to that.
pub(super) fn compare(rows: &mut [Row]) {
    for index in 0..rows.len() {
        let row = &rows[index];
        let others = rows.iter().enumerate().filter(|(_, other)| other.kl_mean > 0.0 && row.kl_mean > 0.0);
        let close = others.filter_map(|(place, other)| {
            let difference = Interval::of_difference(&row.stretches, &other.stretches, |stretch| stretch.divergence);
            Some(Close {
                row: place,
                kv: other.kv.clone(),
                passages_needed: passages_needed(difference, row.run.passages)?,
            })
        });
        rows[index].too_close = close.collect();
    }
}
