//! What a pass with guesses costs on this machine, and so how many guesses are worth checking. A cost is in plain steps.

use std::time::Duration;

/// What each guess is hoped to add, until it has been timed.
const HOPED_COST: f32 = 0.15;
/// With so many verifications in a row, a plain step is timed again.
const VERIFICATIONS_A_TIMING: usize = 48;
/// Each plain step in a row takes this share off what guesses are thought to add, so that they are tried again.
const FORGETTING: f32 = 0.001;
/// A verification has to promise this much more than plain steps give.
const MARGIN: f32 = 1.03;

pub(super) struct Costs {
    /// 0 until one has been timed.
    step_seconds: f32,
    /// By the count of guesses. `None` until it has been timed.
    verifications: Vec<Option<f32>>,
    verifications_since_step: usize,
    /// How far the verifications' timings are still believed.
    belief: f32,
}

impl Costs {
    pub fn new(most_guesses: usize) -> Self {
        Self {
            step_seconds: 0.0,
            verifications: vec![None; most_guesses + 1],
            verifications_since_step: VERIFICATIONS_A_TIMING,
            belief: 1.0,
        }
    }

    pub fn needs_plain_step(&self) -> bool {
        self.verifications_since_step >= VERIFICATIONS_A_TIMING
    }

    pub fn in_steps(&self, time: Duration) -> f32 {
        time.as_secs_f32() / self.step_seconds.max(f32::MIN_POSITIVE)
    }

    /// One that has not been timed is on the line from a plain step to the nearest that has.
    pub fn of(&self, guesses: usize) -> f32 {
        let timed = self.verifications.iter().enumerate().filter_map(|(count, cost)| Some((count, (*cost)?)));
        let nearest = timed.min_by_key(|&(count, _)| count.abs_diff(guesses));
        1.0 + guesses as f32 * nearest.map_or(HOPED_COST, |(count, cost)| self.belief * (cost - 1.0) / count as f32)
    }

    /// The count of guesses that yields the most tokens for its cost, and that rate. `spent` has gone into them already.
    pub fn best(&self, chances: impl Iterator<Item = f32>, spent: f32) -> (usize, f32) {
        let mut best = (0, MARGIN / (1.0 + spent));
        let mut tokens = 1.0;
        let mut all_right = 1.0;
        for (count, chance) in (1..).zip(chances) {
            all_right *= chance;
            tokens += all_right;
            let rate = tokens / (self.of(count) + spent);
            if rate > best.1 {
                best = (count, rate);
            }
        }
        best
    }

    pub fn note(&mut self, guesses: usize, time: Duration) {
        if guesses > 0 {
            let cost = self.in_steps(time).max(1.0);
            self.verifications[guesses] = Some(self.verifications[guesses].map_or(cost, |known| blend(known, cost)));
            self.verifications_since_step += 1;
            self.belief = 1.0;
            return;
        }
        let seconds = time.as_secs_f32();
        self.step_seconds = if self.needs_plain_step() { seconds } else { blend(self.step_seconds, seconds) };
        self.verifications_since_step = 0;
        self.belief *= 1.0 - FORGETTING;
    }
}

/// Noise only ever adds time, so a slow sample counts for less than a quick one.
fn blend(known: f32, sample: f32) -> f32 {
    known + 0.3 * (sample.min(1.3 * known) - known)
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;
    use std::time::Duration;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::Costs;

    /// Tokens for each plain step's time, where a guess is right with `chance` and adds `extra` steps to a pass.
    fn pace(chance: f32, extra: f32) -> f32 {
        let mut random = StdRng::seed_from_u64(1);
        let mut costs = Costs::new(16);
        let (mut tokens, mut steps) = (0, 0.0);
        while tokens < 5000 {
            let guesses = if costs.needs_plain_step() { 0 } else { costs.best(repeat_n(chance, 16), 0.0).0 };
            let cost = 1.0 + extra * guesses as f32;
            costs.note(guesses, Duration::from_secs_f32(0.03 * cost * random.random_range(0.9..1.1)));
            tokens += 1 + (0..guesses).take_while(|_| random.random::<f32>() < chance).count();
            steps += cost;
        }
        tokens as f32 / steps
    }

    #[test]
    fn it_comes_near_the_best_fixed_count_and_backs_off_where_none_gains() {
        for (chance, extra) in [(0.97f32, 0.2), (0.8, 0.3), (0.6, 0.1), (0.5, 0.9), (0.3, 0.5), (0.9, 1.5)] {
            let fixed =
                |guesses: i32| (1.0 - chance.powi(guesses + 1)) / (1.0 - chance) / (1.0 + extra * guesses as f32);
            let best = (0..=16).map(fixed).fold(0.0, f32::max);
            let found = pace(chance, extra);
            assert!(found > 0.9 * best && found > 0.97, "{chance} {extra}: {found} of {best}");
        }
    }
}
