//! The model's own probabilities at one position, before any bias, penalty or grammar.

/// Tokens, each with the natural logarithm of its probability.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub drawn: (u32, f32),
    /// The likeliest first.
    pub likeliest: Box<[(u32, f32)]>,
}

impl Logprobs {
    /// Those of `drawn` and of the `count` likeliest tokens.
    pub fn of(logits: &[f32], drawn: u32, count: usize) -> Self {
        let count = count.min(logits.len());
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln() as f32;
        let mut likeliest: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
        let logprob = |logit: f32| logit - largest - log_total;
        for (token, value) in (0..).zip(logits.iter().copied().map(logprob)) {
            if likeliest.len() < count || likeliest.last().is_some_and(|&(_, least)| value > least) {
                likeliest.insert(likeliest.partition_point(|&(_, kept)| kept >= value), (token, value));
                likeliest.truncate(count);
            }
        }
        Self { drawn: (drawn, logprob(logits[drawn as usize])), likeliest: likeliest.into() }
    }
}
