//! What was run, and how fast it went.

use serde::{Deserialize, Serialize};

use crate::output::streaming::Cost;

#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    pub model: String,
    /// The medians of the samples.
    pub prefill_tokens_per_s: Option<f64>,
    pub decode_tokens_per_s: Option<f64>,
    pub samples: Vec<Sample>,
    pub quant: String,
    pub random_weights: bool,
    pub kv: String,
    pub depth: usize,
    /// Sequences in each decode step.
    pub batch: usize,
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    pub context: usize,
    pub chunk: usize,
    pub packed_bytes: u64,
    pub expert_cache_bytes: u64,
    /// Decode's, unless that was skipped.
    #[serde(flatten)]
    pub streaming: Cost,
    pub prefill_streaming: Option<Cost>,
    /// From opening the model to the end of its first one-token step.
    pub first_token_s: f64,
    /// What packing took after that.
    pub packing_s: f64,
    pub read_bytes_per_token: u64,
    /// Of weights and cache, in a decode step. The experts that a batch reads depend on its tokens, so that has none.
    pub read_bytes_per_step: Option<u64>,
    pub planned_bytes: u64,
    pub peak_rss_bytes: u64,
    pub gpu_planned_bytes: Option<u64>,
    /// The driver's count, for every process on the card.
    pub gpu_used_bytes: Option<u64>,
    pub total_parameters: u64,
    pub active_parameters: u64,
    pub device: String,
    pub kernel: String,
    pub threads: usize,
    pub processor: String,
    pub version: String,
    pub bandwidth_bytes_per_s: Option<f64>,
    /// The bytes of weights and cache that decode reads in a second, over the bandwidth.
    pub decode_bandwidth_share: Option<f64>,
    /// Of the processor, the share that other work had between the samples.
    pub busy_share: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<Spent>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub threading: Vec<Threading>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Sample {
    pub prefill_tokens_per_s: Option<f64>,
    pub decode_tokens_per_s: Option<f64>,
}

/// One operation's mean time a token, over all layers.
#[derive(Serialize, Deserialize)]
pub(super) struct Spent {
    pub phase: String,
    pub operation: String,
    pub seconds_per_token: f64,
}

/// How well the threads shared one phase.
#[derive(Serialize, Deserialize)]
pub(super) struct Threading {
    pub phase: String,
    /// Of the phase's time: that in which one thread worked alone, and that in which the mean thread waited at a barrier.
    pub serial_share: f64,
    pub barrier_share: f64,
    pub barriers_per_token: f64,
    /// The barriers whose job had fewer parts than there are threads.
    pub short_barriers_per_token: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Prefill,
    Decode,
}

/// Of a phase's samples, in tokens a second.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub slowest: f64,
    pub median: f64,
    pub fastest: f64,
}

impl Phase {
    pub fn name(self) -> &'static str {
        if self == Self::Prefill { "prefill" } else { "decode" }
    }
}

impl Row {
    /// `None` for a phase that was skipped.
    pub fn spread(&self, phase: Phase) -> Option<Spread> {
        let rate = |it: &Sample| if phase == Phase::Prefill { it.prefill_tokens_per_s } else { it.decode_tokens_per_s };
        let mut rates = Vec::from_iter(self.samples.iter().filter_map(rate));
        rates.sort_by(f64::total_cmp);
        let median = rates.get(rates.len() / 2)?.midpoint(rates[(rates.len() - 1) / 2]);
        Some(Spread { slowest: rates[0], median, fastest: rates[rates.len() - 1] })
    }

    /// Takes in the samples of an earlier process of the same row.
    pub fn after(mut self, earlier: Self) -> Self {
        let share = self.samples.len() as f64 / (self.samples.len() + earlier.samples.len()) as f64;
        for (spent, before) in self.profile.iter_mut().zip(&earlier.profile) {
            spent.seconds_per_token = share * spent.seconds_per_token + (1.0 - share) * before.seconds_per_token;
        }
        self.samples.splice(0..0, earlier.samples);
        let peak_rss_bytes = self.peak_rss_bytes.max(earlier.peak_rss_bytes);
        let bandwidth_bytes_per_s =
            self.bandwidth_bytes_per_s.into_iter().chain(earlier.bandwidth_bytes_per_s).reduce(f64::max);
        Self { peak_rss_bytes, bandwidth_bytes_per_s, first_token_s: earlier.first_token_s, ..self }.summed_up()
    }

    /// With the figures that follow from the samples.
    pub fn summed_up(mut self) -> Self {
        self.prefill_tokens_per_s = self.spread(Phase::Prefill).map(|spread| spread.median);
        self.decode_tokens_per_s = self.spread(Phase::Decode).map(|spread| spread.median);
        let steps_per_s = self.decode_tokens_per_s.map(|rate| rate / self.batch as f64);
        let bytes_per_s = steps_per_s.zip(self.read_bytes_per_step).map(|(steps, bytes)| steps * bytes as f64);
        self.decode_bandwidth_share = bytes_per_s.zip(self.bandwidth_bytes_per_s).map(|(read, most)| read / most);
        self
    }

    /// The settings that a list can vary, each with its name.
    pub fn settings(&self) -> [(&'static str, String); 4] {
        let [depth, threads, batch] = [self.depth, self.threads, self.batch].map(|number| number.to_string());
        [("cache", self.kv.clone()), ("depth", depth), ("threads", threads), ("batch", batch)]
    }
}

/// Gives all the rows that have a memory rate the best that any measured. Noise only ever lowers one.
pub(super) fn with_one_bandwidth(rows: Vec<Row>) -> Vec<Row> {
    let best = rows.iter().filter_map(|row| row.bandwidth_bytes_per_s).reduce(f64::max);
    rows.into_iter()
        .map(|row| Row { bandwidth_bytes_per_s: row.bandwidth_bytes_per_s.and(best), ..row }.summed_up())
        .collect()
}

/// For each of [`Row::settings`], whether the rows differ in it.
pub(super) fn varied(rows: &[Row]) -> [bool; 4] {
    std::array::from_fn(|at| rows.iter().any(|row| row.settings()[at] != rows[0].settings()[at]))
}
