//! How sure a mean is, by Student's t over stretches of the text, and how sure a rate is.

use tare_engine::Stretch;

/// With fewer passages than this, each is cut into several stretches.
const FEWEST_STRETCHES: usize = 8;

/// For so many passages.
pub(super) fn stretches(passages: usize) -> usize {
    passages * FEWEST_STRETCHES.div_ceil(passages)
}

/// A mean, and how far its 95% interval reaches to each side.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub mean: f64,
    pub reach: f64,
}

impl Interval {
    /// Of `sum`'s mean a token. `None` where the text is too short to tell.
    pub fn of(stretches: &[Stretch], sum: fn(&Stretch) -> f64) -> Option<Self> {
        Self::weighted(&Vec::from_iter(stretches.iter().map(|it| (sum(it), it.tokens as f64))))
    }

    /// Of how far that mean is above another's on the same tokens, which is much surer than either.
    pub fn of_difference(stretches: &[Stretch], others: &[Stretch], sum: fn(&Stretch) -> f64) -> Option<Self> {
        let differences = stretches.iter().zip(others).map(|(it, other)| (sum(it) - sum(other), it.tokens as f64));
        Self::weighted(&Vec::from_iter(differences))
    }

    /// From each stretch's sum and tokens.
    fn weighted(stretches: &[(f64, f64)]) -> Option<Self> {
        let count = stretches.len() as f64;
        let tokens: f64 = stretches.iter().map(|(_, tokens)| tokens).sum();
        let mean = stretches.iter().map(|(sum, _)| sum).sum::<f64>() / tokens;
        let squares: f64 = stretches.iter().map(|(sum, tokens)| (sum - mean * tokens).powi(2)).sum();
        let error = (squares * count / (count - 1.0)).sqrt() / tokens;
        (stretches.len() >= FEWEST_STRETCHES).then(|| Self { mean, reach: student(count - 1.0) * error })
    }

    pub fn ends(self) -> [f64; 2] {
        [self.mean - self.reach, self.mean + self.reach]
    }

    /// Where it has zero within it: how many times as much text would leave zero out, if the mean held.
    pub fn text_needed(self) -> Option<f64> {
        (self.reach > self.mean.abs()).then(|| (self.reach / self.mean).powi(2))
    }
}

/// The 97.5th percentile of Student's t, by Fisher's expansion. It is right to four figures from 7 degrees of freedom on.
fn student(freedom: f64) -> f64 {
    1.959_964 + (2.372_271 + (2.822_499 + (2.555_850 + 1.589_534 / freedom) / freedom) / freedom) / freedom
}

/// Wilson's 95% interval, which stays between 0 and 1 and holds for few trials.
pub(super) fn wilson(successes: usize, trials: usize) -> [f64; 2] {
    let z = student(f64::INFINITY);
    let (successes, trials) = (successes as f64, trials as f64);
    let reach = z * (successes * (trials - successes) / trials + z * z / 4.0).sqrt();
    [-reach, reach].map(|reach| ((successes + z * z / 2.0 + reach) / (trials + z * z)).clamp(0.0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::{Interval, student, wilson};

    /// The examples in Newcombe's "Two-sided confidence intervals for the single proportion" (1998).
    #[test]
    fn a_rates_interval_is_wilsons() {
        for (successes, trials, ends) in
            [(81, 263, [0.2553, 0.3662]), (0, 20, [0.0, 0.1611]), (1, 29, [0.0061, 0.1718])]
        {
            let found = wilson(successes, trials);
            assert!((found[0] - ends[0]).abs() < 1e-4 && (found[1] - ends[1]).abs() < 1e-4, "{found:?}");
        }
    }

    #[test]
    fn the_percentiles_are_those_of_the_published_tables() {
        for (freedom, percentile) in [(7.0, 2.3646), (10.0, 2.2281), (30.0, 2.0423), (120.0, 1.9799)] {
            assert!((student(freedom) - percentile).abs() < 1e-4, "{freedom}");
        }
    }

    /// Student's own data on sleep, for which R's paired `t.test` gives this interval.
    #[test]
    fn the_interval_is_a_t_tests() {
        let gains = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4].map(|gain| (3.0 * gain, 3.0));
        let interval = Interval::weighted(&gains).unwrap();
        let [low, high] = interval.ends();
        assert!((low - 0.700_114).abs() < 1e-4 && (high - 2.459_886).abs() < 1e-4, "{low} {high}");
        assert!(interval.text_needed().is_none() && Interval::weighted(&gains[..7]).is_none());
        assert_eq!(Interval { mean: -1.0, reach: 3.0 }.text_needed(), Some(9.0));
    }
}
