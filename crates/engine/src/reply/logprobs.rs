//! The model's own probabilities at one position, before any bias, penalty or grammar.

use tare_cpu::Isa;
use tare_cpu::logits::{Softmax, Spans};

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
        let spans = Spans::new(Isa::best_vectors(), logits);
        let top = spans.top();
        let total: f64 = spans.masses(Softmax::new(top, 1.0), f32::MIN).into_iter().map(f64::from).sum();
        let logprob = |logit: f32| logit - top - total.ln() as f32;
        let mut likeliest = Vec::new();
        if count > 0 {
            likeliest.extend(spans.from(spans.floor_of_largest(count)).map(|(token, logit)| (token, logprob(logit))));
            likeliest.sort_by(|(_, a), (_, b)| b.total_cmp(a));
            likeliest.truncate(count);
        }
        Self { drawn: (drawn, logprob(logits[drawn as usize])), likeliest: likeliest.into() }
    }
}
