//! Chooses the next token from a row of logits.

use std::collections::{HashMap, VecDeque};

use candle_core::Tensor;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_formats::SamplingDefaults;

use crate::error::{Error, Result};
use crate::grammar::constraint::Grammar;

/// The steps apply in the order of the fields, which is transformers' order. The default is greedy. It gains fields, so start
/// from the default or from a model's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Added to these tokens' logits. Minus infinity rules a token out.
    pub logit_bias: Vec<(u32, f32)>,
    /// No token that would end the reply is drawn before it has this many.
    pub min_tokens: usize,
    /// What the reply's content must match. Its thinking stays free.
    pub grammar: Option<Grammar>,
    /// With this, the three penalties count only so many last tokens, of prompt and reply alike, as llama.cpp's do.
    pub penalty_window: Option<usize>,
    /// Divides the positive logits of tokens in the prompt or the reply, and multiplies the negative. 1 is off.
    pub repetition_penalty: f32,
    /// Taken from the logit of each token that the reply has used.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that the reply has used it.
    pub frequency_penalty: f32,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// Keeps the fewest tokens that hold this share of the probability. 1 is off.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the likeliest. 0 is off.
    pub min_p: f32,
    /// Without one, each run differs.
    pub seed: Option<u64>,
    /// Keeps each token's log probability, with this many of the likeliest.
    pub top_logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            min_tokens: 0,
            grammar: None,
            penalty_window: None,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            top_logprobs: None,
        }
    }
}

impl From<&SamplingDefaults> for Sampling {
    /// As in transformers, a model that does not ask to be sampled is decoded greedily. A GGUF has no `do_sample`,
    /// and asks by giving any setting.
    fn from(model: &SamplingDefaults) -> Self {
        let gives_settings = model.temperature.or(model.top_p).or(model.min_p).is_some() || model.top_k.is_some();
        Self {
            repetition_penalty: model.repetition_penalty.unwrap_or(1.0),
            presence_penalty: model.presence_penalty.unwrap_or(0.0),
            frequency_penalty: model.frequency_penalty.unwrap_or(0.0),
            temperature: if model.do_sample.unwrap_or(gives_settings) { model.temperature.unwrap_or(1.0) } else { 0.0 },
            top_k: model.top_k.unwrap_or(0),
            top_p: model.top_p.unwrap_or(1.0),
            min_p: model.min_p.unwrap_or(0.0),
            seed: model.seed,
            penalty_window: model.penalty_window,
            ..Self::default()
        }
    }
}

impl Sampling {
    /// Refuses a setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let settings = [
            ("the repetition penalty", self.repetition_penalty, 0.01..=100.0),
            ("the presence penalty", self.presence_penalty, -100.0..=100.0),
            ("the frequency penalty", self.frequency_penalty, -100.0..=100.0),
            ("the temperature", self.temperature, 0.0..=100.0),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
        ];
        if let Some(&(_, value)) = self.logit_bias.iter().find(|(_, bias)| bias.is_nan() || *bias == f32::INFINITY) {
            return Err(Error::Sampling { name: "a logit bias", value, low: f32::NEG_INFINITY, high: f32::MAX });
        }
        match settings.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => Err(Error::Sampling { name, value, low: *range.start(), high: *range.end() }),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

/// One reply's sampling state. The least length, the grammar and log probabilities need a [`crate::Generation`].
pub struct Sampler {
    sampling: Sampling,
    /// How often the reply has used each token. A token that only the prompt has counts 0.
    uses: HashMap<u32, u32>,
    /// The tokens within the penalties' window, if they have one. The prompt's then count as the reply's do.
    recent: VecDeque<u32>,
    candidates: Vec<Candidate>,
    random: StdRng,
}

impl Sampler {
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Result<Self> {
        sampling.check()?;
        let seed = sampling.seed.unwrap_or_else(rand::random);
        let mut sampler = Self {
            sampling: sampling.clone(),
            uses: HashMap::new(),
            recent: VecDeque::new(),
            candidates: Vec::new(),
            random: StdRng::seed_from_u64(seed),
        };
        if let Some(window) = sampling.penalty_window {
            prompt[prompt.len().saturating_sub(window)..].iter().for_each(|&token| sampler.count(token));
        } else if sampling.repetition_penalty != 1.0 {
            sampler.uses.extend(prompt.iter().map(|&token| (token, 0)));
        }
        Ok(sampler)
    }

    /// Draws a token, leaving the biases and penalties in `logits`. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &mut [f32]) -> Result<u32> {
        self.add_biases(logits);
        self.sample_biased(logits)
    }

    pub(crate) fn add_biases(&self, logits: &mut [f32]) {
        for &(token, bias) in &self.sampling.logit_bias {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit += bias;
            }
        }
    }

    pub(crate) fn sample_biased(&mut self, logits: &mut [f32]) -> Result<u32> {
        self.penalise(logits);
        self.filter(logits);
        let token = match self.candidates[..] {
            [] => return Err(Error::NoCandidate),
            [only] => only.token,
            _ => {
                let kept = Tensor::from_iter(self.candidates.iter().map(|it| it.logit), &candle_core::Device::Cpu)?;
                let chances = candle_nn::ops::softmax_last_dim(&kept)?.to_vec1::<f32>()?;
                self.candidates[self.random.sample(WeightedIndex::new(chances).map_err(|_| Error::NoCandidate)?)].token
            }
        };
        self.count(token);
        Ok(token)
    }

    fn count(&mut self, token: u32) {
        *self.uses.entry(token).or_default() += 1;
        let Some(window) = self.sampling.penalty_window else { return };
        self.recent.push_back(token);
        if self.recent.len() > window
            && let Some(oldest) = self.recent.pop_front()
            && let Some(uses) = self.uses.remove(&oldest)
            && uses > 1
        {
            self.uses.insert(oldest, uses - 1);
        }
    }

    fn penalise(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        for (&token, &uses) in &self.uses {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit < 0.0 { *logit * repetition_penalty } else { *logit / repetition_penalty };
            if uses > 0 {
                *logit -= presence_penalty + frequency_penalty * uses as f32;
            }
        }
    }

    /// Leaves the tokens that may be drawn, their logits scaled by the temperature so that the largest is 0.
    fn filter(&mut self, logits: &[f32]) {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let kept = &mut self.candidates;
        if temperature == 0.0 {
            return keep_top_k(kept, logits, 1);
        }
        keep_top_k(kept, logits, if top_k == 0 { logits.len() } else { top_k });
        let largest = kept.iter().map(|it| it.logit).fold(f32::NEG_INFINITY, f32::max);
        kept.iter_mut().for_each(|it| it.logit = (it.logit - largest) / temperature);
        if top_p < 1.0 {
            keep_top_p(kept, top_p);
        }
        let floor = min_p.ln();
        kept.retain(|it| it.logit >= floor);
    }
}

/// Moves the likeliest `rank + 1` to the front, and returns the last of those. Of equals, the lower id comes first.
fn partition(candidates: &mut [Candidate], rank: usize) -> Candidate {
    *candidates.select_nth_unstable_by(rank, |a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))).1
}

/// One pass with a rising floor, so that for a small `k` nearly every logit costs one comparison.
fn keep_top_k(kept: &mut Vec<Candidate>, logits: &[f32], k: usize) {
    kept.clear();
    let mut floor = f32::NEG_INFINITY;
    for (token, &logit) in (0..).zip(logits) {
        if logit > floor {
            kept.push(Candidate { token, logit });
            if kept.len() / 2 == k {
                floor = partition(kept, k - 1).logit;
                kept.truncate(k);
            }
        }
    }
    if kept.len() > k {
        partition(kept, k - 1);
        kept.truncate(k);
    }
}

/// Halves the range that holds the last token to keep: linear time, where sorting a vocabulary is not.
fn keep_top_p(kept: &mut Vec<Candidate>, share: f32) {
    let mass = |part: &[Candidate]| part.iter().map(|it| f64::from(it.logit.exp())).sum::<f64>();
    let mut low = 0;
    let mut high = kept.len();
    let mut wanted = f64::from(share) * mass(kept);
    while high - low > 1 {
        let middle = (low + high) / 2;
        partition(&mut kept[low..high], middle - low);
        let found = mass(&kept[low..middle]);
        if found >= wanted {
            high = middle;
        } else {
            low = middle;
            wanted -= found;
        }
    }
    kept.truncate(high);
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn warm() -> Sampling {
        Sampling { temperature: 1.0, seed: Some(1), ..Sampling::default() }
    }

    fn draws(sampling: &Sampling, prompt: &[u32], logits: &[f32], count: usize) -> Vec<u32> {
        let mut sampler = Sampler::new(sampling, prompt).unwrap();
        (0..count).map(|_| sampler.sample(&mut logits.to_vec()).unwrap()).collect()
    }

    #[test]
    fn the_filters_keep_what_transformers_keeps() {
        let expected: Value = serde_json::from_str(include_str!("../../../../fixtures/dense/sampling.json")).unwrap();
        let (values, _) = include_bytes!("../../../../fixtures/dense/logits.f32").as_chunks();
        let logits: Vec<f32> = values[..320].iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        for case in expected.as_array().unwrap() {
            let setting = |name: &str| case[name].as_f64().unwrap() as f32;
            let (temperature, top_p, min_p) = (setting("temperature"), setting("top_p"), setting("min_p"));
            let sampling = Sampling { temperature, top_k: setting("top_k") as usize, top_p, min_p, ..warm() };
            let mut sampler = Sampler::new(&sampling, &[]).unwrap();
            sampler.filter(&logits);
            let mut kept: Vec<_> = sampler.candidates.iter().map(|it| it.token).collect();
            kept.sort_unstable();
            assert_eq!(Value::from(kept), case["kept"], "{sampling:?}");
        }
    }

    #[test]
    fn draws_follow_the_tempered_probabilities() {
        // At temperature 0.5 the probabilities are squared: 1, 16, 4 and 9, of which top-k drops the 1.
        let sampling = Sampling { temperature: 0.5, top_k: 3, ..warm() };
        let drawn = draws(&sampling, &[], &[0.1f32, 0.4, 0.2, 0.3].map(f32::ln), 20_000);
        for (token, weight) in [(0, 0.0), (1, 16.0), (2, 4.0), (3, 9.0)] {
            let share = drawn.iter().filter(|&&it| it == token).count() as f64 / 20_000.0;
            assert!((share - weight / 29.0).abs() < 0.015, "token {token}: {share}");
        }
    }

    #[test]
    fn a_seed_repeats_the_draws() {
        let with = |seed| draws(&Sampling { seed, ..warm() }, &[], &[0.0; 50], 30);
        assert_eq!(with(Some(7)), with(Some(7)));
        assert_ne!(with(Some(7)), with(Some(8)));
        assert_ne!(with(None), with(None));
    }

    #[test]
    fn presence_and_frequency_count_the_reply_and_not_the_prompt() {
        let (greedy, logits) = (Sampling::default(), [3.0, 1.5, 0.2]);
        assert_eq!(draws(&Sampling { presence_penalty: 2.0, ..greedy.clone() }, &[0], &logits, 4), [0, 1, 0, 0]);
        assert_eq!(draws(&Sampling { frequency_penalty: 1.0, ..greedy }, &[0], &logits, 6), [0, 0, 1, 0, 1, 2]);
    }

    #[test]
    fn a_window_counts_the_last_tokens_of_prompt_and_reply_alike() {
        let within = |tokens| Sampling { presence_penalty: 9.0, penalty_window: Some(tokens), ..Sampling::default() };
        let logits = [4.0, 3.0, 2.0, 1.0];
        assert_eq!(draws(&within(2), &[1, 0, 0], &logits, 5), [1, 2, 0, 1, 2]);
        assert_eq!(draws(&within(0), &[0], &logits, 2), [0, 0]);
    }

    #[test]
    fn biases_add_up_and_one_that_is_not_a_number_is_refused() {
        let biased = |logit_bias: &[_]| Sampling { logit_bias: logit_bias.into(), ..Sampling::default() };
        assert_eq!(
            draws(&biased(&[(0, f32::NEG_INFINITY), (2, 0.6), (2, 0.6), (99, 1.0)]), &[], &[9.0, 2.0, 1.0], 1),
            [2]
        );
        assert!(biased(&[(0, f32::NAN)]).check().is_err());
    }

    #[test]
    fn the_edges_of_each_range_give_the_likeliest_token() {
        let logits = [f32::NEG_INFINITY, 1.0, 30.0, 29.0];
        for sampling in [
            Sampling { temperature: 1e-40, ..warm() },
            Sampling { top_p: 0.0, top_k: usize::MAX, ..warm() },
            Sampling { min_p: 1.0, ..warm() },
            Sampling { top_k: 1, ..warm() },
        ] {
            assert_eq!(draws(&sampling, &[], &logits, 20), [2; 20], "{sampling:?}");
        }
        assert_eq!(draws(&Sampling::default(), &[], &[0.0, 1.0, 1.0, 1.0], 1), [1]);
        assert!(Sampler::new(&warm(), &[]).unwrap().sample(&mut [f32::NEG_INFINITY; 3]).is_err());
        assert!(Sampling { temperature: f32::NAN, ..warm() }.check().is_err());
    }

    #[test]
    fn the_models_own_defaults_come_first() {
        let silent = SamplingDefaults::default();
        let of = |model: SamplingDefaults| {
            let sampling = Sampling::from(&model);
            (sampling.temperature, sampling.top_k, sampling.top_p)
        };
        assert_eq!(of(SamplingDefaults { top_p: Some(0.8), ..silent }), (1.0, 0, 0.8));
        assert_eq!(of(SamplingDefaults { do_sample: Some(false), temperature: Some(0.7), ..silent }).0, 0.0);
        assert_eq!(of(SamplingDefaults { do_sample: Some(true), ..silent }), (1.0, 0, 1.0));
        assert_eq!(of(silent), (0.0, 0, 1.0));
    }
}
