//! One cache type's figures.

use serde::Serialize;
use tare_engine::Stretch;
use tare_plan::CacheType;

use super::interval::Interval;
use crate::output::streaming::Cost;

#[derive(Serialize)]
pub(super) struct Row {
    pub kv: String,
    #[serde(skip)]
    pub formats: [CacheType; 2],
    #[serde(skip)]
    pub stretches: Vec<Stretch>,
    pub bits_per_value: f64,
    pub cache_bytes: u64,
    pub perplexity: f64,
    pub kl_mean: f64,
    pub kl_p99: f64,
    pub top1_agreement: f64,
    #[serde(flatten)]
    pub intervals: Intervals,
    /// The rows whose mean KL this one's cannot be told from.
    pub too_close: Vec<Close>,
    pub decode_tokens_per_s: f64,
    pub pass_keys: Vec<Recalled>,
    #[serde(flatten)]
    pub run: Run,
}

/// Each of 95%, where the text is long enough for one.
#[derive(Serialize)]
pub(super) struct Intervals {
    pub perplexity_interval: Option<[f64; 2]>,
    /// As a share of f16's.
    pub perplexity_change: f64,
    pub perplexity_change_interval: Option<[f64; 2]>,
    /// Where that has zero within it.
    pub perplexity_passages_needed: Option<usize>,
    pub kl_mean_interval: Option<[f64; 2]>,
    pub top1_agreement_interval: Option<[f64; 2]>,
}

#[derive(Serialize)]
pub(super) struct Close {
    pub kv: String,
    pub passages_needed: usize,
}

#[derive(Serialize)]
pub(super) struct Recalled {
    pub position: usize,
    pub recalled: bool,
}

/// What every row shares.
#[derive(Clone, Serialize)]
pub(super) struct Run {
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
        let close = rows.iter().filter(|other| other.kl_mean > 0.0 && row.kl_mean > 0.0).filter_map(|other| {
            let difference = Interval::of_difference(&row.stretches, &other.stretches, |stretch| stretch.divergence);
            Some(Close { kv: other.kv.clone(), passages_needed: passages_needed(difference, row.run.passages)? })
        });
        rows[index].too_close = close.collect();
    }
}
