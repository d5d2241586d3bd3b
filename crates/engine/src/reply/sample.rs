//! Chooses the next token from a row of logits.

use std::collections::{HashMap, VecDeque};

use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cpu::Isa;
use tare_cpu::logits::{Softmax, Spans, total_mass};
use tare_formats::SamplingDefaults;
use tare_models::image_ids::is_image;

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
    /// Keeps so many of the likeliest tokens, and any that tie with the last. 0 is off.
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

/// One reply's sampling state. The least length, the grammar and log probabilities need a [`crate::Generation`].
pub struct Sampler {
    sampling: Sampling,
    /// How often the reply has used each token. A token that only the prompt has counts 0.
    uses: HashMap<u32, u32>,
    /// The tokens within the penalties' window, if they have one. The prompt's then count as the reply's do.
    recent: VecDeque<u32>,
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
            random: StdRng::seed_from_u64(seed),
        };
        let text = || prompt.iter().copied().filter(|&id| !is_image(id));
        if let Some(window) = sampling.penalty_window {
            text().skip(text().count().saturating_sub(window)).for_each(|token| sampler.count(token));
        } else if sampling.repetition_penalty != 1.0 {
            sampler.uses.extend(text().map(|token| (token, 0)));
        }
        Ok(sampler)
    }

    /// Draws a token, leaving the biases and penalties in `logits`. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &mut [f32]) -> Result<u32> {
        self.add_biases(logits);
        self.sample_biased(logits)
    }

    /// The tokens whose logits the biases and the penalties change.
    pub(crate) fn changed_tokens(&self) -> impl Iterator<Item = u32> {
        self.sampling.logit_bias.iter().map(|&(token, _)| token).chain(self.uses.keys().copied())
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
        let token = self.draw(&Spans::new(Isa::best_vectors(), logits)).ok_or(Error::NoCandidate)?;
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

    /// Each filter is a floor under the logits, so nothing is sorted. Top-p's floor is never looked for: a token is drawn, and
    /// if the likelier ones already hold that share, another is drawn from among those.
    fn draw(&mut self, spans: &Spans) -> Option<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        if temperature == 0.0 || top_k == 1 || top_p == 0.0 {
            return spans.likeliest();
        }
        let top = spans.top().max(f32::MIN);
        let softmax = Softmax::new(top, temperature);
        let top_k_floor = if top_k == 0 { f32::MIN } else { spans.floor_of_largest(top_k) };
        let mut floor = top_k_floor.max(top + temperature * min_p.ln());
        let mut masses = spans.masses(softmax, floor);
        let mut whole_mass = total_mass(&masses);
        if top_p < 1.0 && floor > top_k_floor {
            // Top-p comes before min-p, so its share is of the tokens that min-p drops as well.
            whole_mass = total_mass(&spans.masses(softmax, top_k_floor));
        }
        loop {
            let span = self.pick(masses.iter().copied())?;
            let candidates = Vec::from_iter(spans.in_span(span, floor));
            let (token, logit) = candidates[self.pick(candidates.iter().map(|&(_, logit)| softmax.weight(logit)))?];
            if top_p == 1.0 {
                return Some(token);
            }
            floor = logit.next_up();
            masses = spans.masses(softmax, floor);
            if total_mass(&masses) < f64::from(top_p) * whole_mass {
                return Some(token);
            }
        }
    }

    /// An index, by its weight.
    fn pick(&mut self, weights: impl Iterator<Item = f32>) -> Option<usize> {
        Some(self.random.sample(WeightedIndex::new(weights.map(f64::from)).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
            let kept = Vec::from_iter(BTreeSet::from_iter(draws(&sampling, &[], &logits, 3000)));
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
    fn top_p_keeps_the_proportions_of_tokens_that_lie_far_apart() {
        // Top-p drops the 0.05 and the 0.1, which leaves 0.85.
        let chances = [(3, 0.1), (300, 0.4), (301, 0.05), (700, 0.2), (1002, 0.25)];
        let mut logits = [f32::NEG_INFINITY; 1003];
        for (token, chance) in chances {
            logits[token] = f32::ln(chance);
        }
        logits[5] = f32::NAN;
        let drawn = draws(&Sampling { top_p: 0.8, ..warm() }, &[], &logits, 20_000);
        for (token, chance) in chances {
            let share = drawn.iter().filter(|&&it| it as usize == token).count() as f32 / 20_000.0;
            assert!(
                if chance < 0.2 { share == 0.0 } else { (share - chance / 0.85).abs() < 0.015 },
                "{token}: {share}"
            );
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
