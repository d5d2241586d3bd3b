//! Choosing the evenly spaced levels that round a group of values with the least error.

use std::ops::RangeInclusive;

/// The value furthest from zero, with its sign.
pub(crate) fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, &value| if value.abs() > peak.abs() { value } else { peak })
}

/// The largest magnitude, or a NaN if there is one. Sizes are in the order of their bits, and a maximum of integers vectorises.
#[inline]
pub fn largest_size(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
}

/// Zero for zero, so that an empty block takes level 0 throughout.
#[inline(always)]
pub(crate) fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Level `l` stands for `step × l + base`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ladder {
    pub step: f32,
    pub base: f32,
}

/// Values with how much the error in each counts. Large weights count for more: they steer a model's output most.
pub(crate) struct Group<const N: usize> {
    values: [f32; N],
    importance: [f32; N],
    levels: RangeInclusive<f32>,
    /// Sums of the importance, and of it times the value.
    total: f32,
    moment: f32,
}

/// Sums of the importance times a level, its square, and its product with its value.
struct Moments {
    level: f32,
    square: f32,
    product: f32,
}

impl<const N: usize> Group<N> {
    pub fn new(values: &[f32], levels: RangeInclusive<f32>) -> Self {
        let values: [f32; N] = std::array::from_fn(|i| values[i]);
        let typical = (values.iter().map(|value| value * value).sum::<f32>() / N as f32).sqrt();
        let importance = values.map(|value| 1.0 + value.abs() * inverse(typical));
        let (total, moment) = (importance.iter().sum(), importance.iter().zip(values).map(|(a, b)| a * b).sum());
        Self { values, importance, levels, total, moment }
    }

    /// Each value's nearest level.
    #[inline(always)]
    pub fn levels(&self, ladder: Ladder) -> [f32; N] {
        // Adding this pushes the fraction out of an f32, and unlike `round` needs no newer instruction to vectorise.
        const WHOLE: f32 = 12_582_912.0;
        let (per_step, low, high) = (inverse(ladder.step), *self.levels.start(), *self.levels.end());
        self.values.map(|value| ((value - ladder.base) * per_step).clamp(low, high) + WHOLE - WHOLE)
    }

    fn moments(&self, ladder: Ladder) -> Moments {
        let (levels, mut sums) = (self.levels(ladder), [[0.0; 4]; 3]);
        for i in 0..N {
            let weighted = self.importance[i] * levels[i];
            sums[0][i % 4] += weighted;
            sums[1][i % 4] += weighted * levels[i];
            sums[2][i % 4] += weighted * self.values[i];
        }
        let [level, square, product] = sums.map(|lanes| lanes.iter().sum());
        Moments { level, square, product }
    }

    /// The weighted squared error, less the part that no ladder changes.
    fn error(&self, Ladder { step, base }: Ladder, sums: &Moments) -> f32 {
        step * (step * sums.square + 2.0 * (base * sums.level - sums.product))
            + base * (base * self.total - 2.0 * self.moment)
    }

    /// The choice whose ladder rounds best.
    pub fn best<T: Copy + Default>(&self, choices: impl Iterator<Item = T>, ladder: impl Fn(T) -> Ladder) -> T {
        least(choices.map(|choice| (self.error(ladder(choice), &self.moments(ladder(choice))), choice)))
    }

    /// Rounds with each guess, fits a ladder to the levels that it gave, and keeps the best of those.
    /// A base is at most zero, and exactly zero unless `with_base`.
    fn refit(&self, guesses: impl Iterator<Item = Ladder>, with_base: bool) -> Ladder {
        least(guesses.map(|guess| {
            let sums = self.moments(guess);
            let spread = self.total * sums.square - sums.level * sums.level;
            let base = match with_base {
                true if spread > 1e-3 => ((sums.square * self.moment - sums.level * sums.product) / spread).min(0.0),
                _ => guess.base,
            };
            let ladder = Ladder { step: (sums.product - base * sums.level) * inverse(sums.square), base };
            (self.error(ladder, &sums), ladder)
        }))
    }

    /// For levels from 0 up: tries each end of the values a little inside or outside the end levels.
    pub fn fit_with_base(&self) -> Ladder {
        const OVERHANGS: [f32; 5] = [-0.3, 0.0, 0.2, 0.45, 0.7];
        let (low, high) = self.values.iter().fold((0f32, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let guesses = OVERHANGS.into_iter().flat_map(|under| {
            OVERHANGS.map(|over| {
                let step = (high - low) / (self.levels.end() + under + over);
                Ladder { step, base: (low + under * step).min(0.0) }
            })
        });
        self.refit(guesses, true)
    }

    /// For levels on both sides of 0: tries the peak at places round the lowest level, which is the longer end.
    pub fn fit_about_zero(&self) -> Ladder {
        let (peak, lowest) = (peak(&self.values), *self.levels.start());
        self.refit((-4..16).map(|i| Ladder { step: peak / (lowest + 0.25 * i as f32), base: 0.0 }), false)
    }
}

fn least<T: Default>(scored: impl Iterator<Item = (f32, T)>) -> T {
    scored.fold((f32::INFINITY, T::default()), |best, next| if next.0 < best.0 { next } else { best }).1
}

/// The whole number nearest to `value ÷ unit`, and its two neighbours, as far as they are in range.
pub(crate) fn near(value: f32, unit: f32, range: RangeInclusive<i8>) -> impl Iterator<Item = i8> + Clone {
    let nearest = ((value * inverse(unit)).round() as i8).clamp(*range.start(), *range.end());
    [0, -1, 1].into_iter().filter_map(move |off| nearest.checked_add(off).filter(|whole| range.contains(whole)))
}
