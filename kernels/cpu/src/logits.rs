//! Passes over a row of logits, for sampling. They pass over any logit that is not a number.

use crate::Isa;
use crate::simd::{Scalar, Simd};

/// Logits in a *span*. A pass skips each span whose peak is under the floor that it is given.
pub const SPAN_LOGITS: usize = 256;

/// Gives a logit the weight `e^((logit − top) / temperature)`.
#[derive(Clone, Copy)]
pub struct Softmax {
    top: f32,
    /// From a difference of logits to a power of two.
    scale: f32,
}

impl Softmax {
    /// `top` is the largest logit, and `temperature` is positive.
    pub fn new(top: f32, temperature: f32) -> Self {
        Self { top, scale: (std::f32::consts::LOG2_E / temperature).min(f32::MAX) }
    }

    pub fn weight(self, logit: f32) -> f32 {
        self.weights(Scalar, logit)
    }

    #[inline(always)]
    fn weights<S: Simd>(self, s: S, logits: S::F) -> S::F {
        s.exp2(s.mul(s.sub(logits, s.splat(self.top)), s.splat(self.scale)))
    }
}

/// A row of logits, with the peak of each span.
pub struct Spans<'a> {
    isa: Isa,
    logits: &'a [f32],
    peaks: Vec<f32>,
}

impl<'a> Spans<'a> {
    pub fn new(isa: Isa, logits: &'a [f32]) -> Self {
        let mut peaks = vec![0.0; logits.len().div_ceil(SPAN_LOGITS)];
        vectorized!(isa, |s| {
            for (peak, span) in peaks.iter_mut().zip(logits.chunks(SPAN_LOGITS)) {
                *peak = largest(s, span);
            }
        });
        Self { isa, logits, peaks }
    }

    /// The largest logit.
    pub fn top(&self) -> f32 {
        self.peaks.iter().copied().fold(f32::NEG_INFINITY, f32::max)
    }

    /// The first token that has the largest logit. There is none if all are minus infinity.
    pub fn likeliest(&self) -> Option<u32> {
        self.from(self.top().max(f32::MIN)).next().map(|(token, _)| token)
    }

    /// The tokens whose logits are at least `floor`, in order, with those logits.
    pub fn from(&self, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let reaching = (0..self.peaks.len()).filter(move |&span| self.peaks[span] >= floor);
        reaching.flat_map(move |span| self.in_span(span, floor))
    }

    /// As [`Self::from`], for one span.
    pub fn in_span(&self, span: usize, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let first = span * SPAN_LOGITS;
        let own = self.logits[first..].iter().copied().take(SPAN_LOGITS);
        (first as u32..).zip(own).filter(move |&(_, logit)| logit >= floor)
    }

    /// For each span, the total weight of its logits that are at least `floor`.
    pub fn masses(&self, softmax: Softmax, floor: f32) -> Vec<f32> {
        let mut masses = vec![0.0; self.peaks.len()];
        vectorized!(self.isa, |s| {
            for ((mass, span), &peak) in masses.iter_mut().zip(self.logits.chunks(SPAN_LOGITS)).zip(&self.peaks) {
                if peak >= floor {
                    *mass = sum_from(s, span, floor, Some(softmax));
                }
            }
        });
        masses
    }

    fn count_from(&self, floor: f32) -> usize {
        vectorized!(self.isa, |s| {
            let mut count = 0;
            for (span, &peak) in self.logits.chunks(SPAN_LOGITS).zip(&self.peaks) {
                if peak >= floor {
                    count += sum_from(s, span, floor, None) as usize;
                }
            }
            count
        })
    }

    /// A floor that keeps the `count` largest logits and any that tie with the last. It keeps none of minus infinity.
    pub fn floor_of_largest(&self, count: usize) -> f32 {
        // Enough logits reach `low`, or all do. Too few reach `high`.
        let mut low = f32::MIN;
        let mut high = self.top().next_up();
        if let Some(rank) = count.checked_sub(1).filter(|&rank| rank < self.peaks.len()) {
            low = low.max(*self.peaks.clone().select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1);
        }
        let mut kept = self.count_from(low);
        let mut step = 1.0;
        while kept > count && low.next_up() < high {
            // Logits lie near their top, so until a floor is found that keeps enough, the search walks down from there.
            let middle = low.midpoint(high).max(high - step).clamp(low.next_up(), high.next_down());
            step *= 2.0;
            match self.count_from(middle) {
                found if found >= count => (low, kept) = (middle, found),
                _ => high = middle,
            }
        }
        low
    }
}

/// The sum of [`Spans::masses`].
pub fn total_mass(masses: &[f32]) -> f64 {
    masses.iter().copied().map(f64::from).sum()
}

#[inline(always)]
fn largest<S: Simd>(s: S, logits: &[f32]) -> f32 {
    let vectors = logits.chunks_exact(S::LANES);
    let mut largest = s.splat(vectors.remainder().iter().copied().fold(f32::NEG_INFINITY, f32::max));
    for vector in vectors {
        largest = s.max(s.load(vector), largest);
    }
    s.largest(largest)
}

/// Adds up the weights of the logits that are at least `floor`. With no softmax, each weighs 1.
#[inline(always)]
fn sum_from<S: Simd>(s: S, logits: &[f32], floor: f32, softmax: Option<Softmax>) -> f32 {
    let (whole, rest) = logits.split_at(logits.len() - logits.len() % S::LANES);
    sum_of_vectors(s, whole, floor, softmax) + sum_of_vectors(Scalar, rest, floor, softmax)
}

#[inline(always)]
fn sum_of_vectors<S: Simd>(s: S, logits: &[f32], floor: f32, softmax: Option<Softmax>) -> f32 {
    let mut total = s.zero();
    for vector in logits.chunks_exact(S::LANES) {
        let vector = s.load(vector);
        let weights = match softmax {
            Some(softmax) => softmax.weights(s, vector),
            None => s.splat(1.0),
        };
        total = s.add(total, s.where_at_least(vector, s.splat(floor), weights));
    }
    s.sum(total)
}
