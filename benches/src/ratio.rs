//! The ratio of two speeds that were timed by turns, with its 95% interval.

/// With fewer, no interval has 95%.
pub const FEWEST_TURNS: usize = 6;

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub struct Ratio {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

impl Ratio {
    /// The Hodges-Lehmann estimate over each turn's log ratio, with the interval of Wilcoxon's signed-rank test. It takes
    /// only that noise favours neither command, so a turn that a neighbour spoiled moves it little.
    pub fn of(pairs: &[[f64; 2]]) -> Self {
        let logs: Vec<f64> = pairs.iter().map(|[first, second]| (second / first).ln()).collect();
        let with_later =
            |index: usize| logs[index..].iter().map(|later| (logs[index] + later) / 2.0).collect::<Vec<_>>();
        let mut means: Vec<f64> = (0..logs.len()).flat_map(with_later).collect();
        means.sort_by(f64::total_cmp);
        let turns = logs.len() as f64;
        let spread = (turns * (turns + 1.0) * (2.0 * turns + 1.0) / 24.0).sqrt();
        let outside = (means.len() as f64 / 2.0 - 1.96 * spread - 0.5) as usize;
        let low = means[outside].exp();
        let high = means[means.len() - 1 - outside].exp();
        Self { estimate: median(means).exp(), low, high }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::Ratio;

    /// Turns on a machine whose speed moves by 20% between them and by 5% within one, and which stalls now and then.
    fn turns(ratio: f64, random: &mut StdRng) -> Vec<[f64; 2]> {
        let turn = |_| {
            let machine = random.random_range(0.8..1.2);
            [1.0, ratio].map(|speed| {
                let stall = if random.random_bool(0.03) { 0.5 } else { 1.0 };
                speed * machine * stall * random.random_range(0.95..1.05)
            })
        };
        (0..60).map(turn).collect()
    }

    #[test]
    fn three_percent_is_told_from_none_and_the_interval_holds_the_truth() {
        let mut random = StdRng::seed_from_u64(1);
        for truth in [0.97, 1.0, 1.03] {
            let ratios: Vec<Ratio> = (0..200).map(|_| Ratio::of(&turns(truth, &mut random))).collect();
            let holding = |value: f64| ratios.iter().filter(|ratio| (ratio.low..=ratio.high).contains(&value)).count();
            assert!((182..200).contains(&holding(truth)), "{truth}: {}", holding(truth));
            assert!(truth == 1.0 || holding(1.0) < 10, "{truth}: {}", holding(1.0));
        }
    }
}
