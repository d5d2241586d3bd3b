//! The model's own probabilities at one position, before any bias, penalty or grammar.

use tare_cpu::Isa;
use tare_cpu::logits::{Softmax, Spans, total_mass};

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
        Unchanged::of(logits, count, []).with_drawn(logits, drawn)
    }
}

/// What [`Logprobs`] need of a row that sampling is about to change. It is far smaller than a copy of the row.
pub(crate) struct Unchanged {
    top: f32,
    log_total: f32,
    /// Tokens with their logits.
    likeliest: Vec<(u32, f32)>,
    changing: Vec<(u32, f32)>,
}

impl Unchanged {
    /// `changing` has every token whose logit may change and that can still be drawn afterwards.
    pub fn of(logits: &[f32], count: usize, changing: impl IntoIterator<Item = u32>) -> Self {
        let spans = Spans::new(Isa::best_vectors(), logits);
        let top = spans.top();
        let log_total = total_mass(&spans.masses(Softmax::new(top, 1.0), f32::MIN)).ln() as f32;
        let mut likeliest = Vec::new();
        if count > 0 {
            likeliest.extend(spans.from(spans.floor_of_largest(count)));
            likeliest.sort_by(|(_, a), (_, b)| b.total_cmp(a));
            likeliest.truncate(count);
        }
        let changing = changing.into_iter().filter_map(|token| Some((token, *logits.get(token as usize)?))).collect();
        Self { top, log_total, likeliest, changing }
    }

    /// `logits` is the row as sampling has left it.
    pub fn with_drawn(&self, logits: &[f32], drawn: u32) -> Logprobs {
        let logprob = |(token, logit): (u32, f32)| (token, logit - self.top - self.log_total);
        let saved = self.changing.iter().copied().find(|&(token, _)| token == drawn);
        Logprobs {
            drawn: logprob(saved.unwrap_or((drawn, logits[drawn as usize]))),
            likeliest: self.likeliest.iter().copied().map(logprob).collect(),
        }
    }
}
