//! Choosing the scales that round a group of values with the least error.

use std::array::from_fn;
use std::iter::once;
use std::ops::RangeInclusive;

use crate::types::float::put_half;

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

/// The levels that a type has.
pub(crate) trait Levels {
    /// The lowest and the highest.
    fn ends(&self) -> [f32; 2];
    fn nearest(&self, place: f32) -> f32;
}

/// Every whole number in the range.
impl Levels for RangeInclusive<f32> {
    fn ends(&self) -> [f32; 2] {
        [*self.start(), *self.end()]
    }

    #[inline(always)]
    fn nearest(&self, place: f32) -> f32 {
        // Adding this pushes the fraction out of an f32, and unlike `round` needs no newer instruction to vectorise.
        const WHOLE: f32 = 12_582_912.0;
        place.clamp(*self.start(), *self.end()) + WHOLE - WHOLE
    }
}

/// Values with how much the error in each counts. Large weights count for more: they steer a model's output most.
pub(crate) struct Group<const N: usize, L = RangeInclusive<f32>> {
    values: [f32; N],
    importance: [f32; N],
    levels: L,
    /// The mean of the importance that it was given, which sets it against other groups.
    weight: f32,
    /// Whether no value was given more importance than another. A short search then does nearly as well as a long one.
    pub is_even: bool,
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

impl<const N: usize, L: Levels> Group<N, L> {
    /// Only the ratios in `given` count. A value whose input was never seen to move still counts a little.
    pub fn new(values: &[f32], given: &[f32], levels: L) -> Self {
        const LEAST_SHARE: f32 = 1e-3;
        let values: [f32; N] = from_fn(|i| values[i]);
        let typical = (values.iter().map(|value| value * value).sum::<f32>() / N as f32).sqrt();
        let mean = given[..N].iter().sum::<f32>() / N as f32;
        let share = |i: usize| if mean.is_normal() { (given[i] / mean).max(LEAST_SHARE) } else { 1.0 };
        let is_even = given[..N].iter().all(|&each| each == given[0]);
        // A weight's size says less where the importance has been measured.
        let least = if is_even { 1.0 } else { 3.0 };
        let importance: [f32; N] = from_fn(|i| share(i) * (least + values[i].abs() * inverse(typical)));
        let (total, moment) = (importance.iter().sum(), importance.iter().zip(values).map(|(a, b)| a * b).sum());
        Self { values, importance, levels, weight: if mean.is_normal() { mean } else { 1.0 }, is_even, total, moment }
    }

    /// Each value's nearest level.
    #[inline(always)]
    pub fn levels(&self, ladder: Ladder) -> [f32; N] {
        let per_step = inverse(ladder.step);
        self.values.map(|value| self.levels.nearest((value - ladder.base) * per_step))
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
    fn best<T: Copy + Default>(&self, choices: impl Iterator<Item = T>, ladder: impl Fn(T) -> Ladder) -> T {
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
        let overhangs: &[f32] = if self.is_even {
            &[-0.3, 0.0, 0.2, 0.45, 0.7]
        } else {
            &[-0.7, -0.45, -0.2, 0.0, 0.2, 0.45, 0.7, 1.0, 1.4]
        };
        let (low, high) = self.values.iter().fold((0f32, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let guesses = overhangs.iter().flat_map(|under| {
            overhangs.iter().map(move |over| {
                let step = (high - low) / (self.levels.ends()[1] + under + over);
                Ladder { step, base: (low + under * step).min(0.0) }
            })
        });
        self.refit(once(self.refit(guesses, true)), true)
    }

    /// For levels on both sides of 0: tries the peak at `places`, which are about the lowest level or the highest.
    pub fn fit_about_zero(&self, places: impl Iterator<Item = f32>) -> Ladder {
        let peak = peak(&self.values);
        self.refit(once(self.refit(places.map(|place| Ladder { step: peak / place, base: 0.0 }), false)), false)
    }

    /// Places for the peak, `gap` apart: from so many inside to so many outside each end level.
    pub fn places(&self, gap: f32, inside: i16, outside: i16) -> impl Iterator<Item = f32> + use<N, L> {
        let about = move |end: f32| (-inside..=outside).map(move |i| end + gap.copysign(end) * f32::from(i));
        self.levels.ends().into_iter().flat_map(about)
    }
}

/// Fits the groups of a block whose scale and minimum are two f16s in `halves`, under which each group has two whole numbers
/// up to `top`. Gives those numbers, and the group's levels.
pub(crate) fn under_scale_and_minimum<const N: usize, const GROUPS: usize>(
    groups: [Group<N>; GROUPS],
    top: i8,
    halves: &mut [u8],
) -> [(u8, u8, [f32; N]); GROUPS] {
    let ideal = groups.each_ref().map(Group::fit_with_base);
    let ladder = |[scale, minimum]: [f32; 2], (a, b): (i8, i8)| Ladder {
        step: scale * f32::from(a),
        base: -minimum * f32::from(b),
    };
    let mut put = |[scale, minimum]: [f32; 2]| [put_half(halves, scale), put_half(&mut halves[2..], minimum)];
    let choose = |units: [f32; 2]| -> [(i8, i8); GROUPS] {
        from_fn(|g| {
            let minimums = near(-ideal[g].base, units[1], 0..=top);
            let pairs = near(ideal[g].step, units[0], 0..=top).flat_map(|a| minimums.clone().map(move |b| (a, b)));
            groups[g].best(pairs, |pair| ladder(units, pair))
        })
    };
    let peaks = [peak(&ideal.map(|ladder| ladder.step)), -peak(&ideal.map(|ladder| ladder.base))];
    let mut units = put(peaks.map(|peak| peak / f32::from(top)));
    let mut pairs = choose(units);
    // Coarse whole numbers, or groups that count unequally, leave something to gain from other units.
    let rounds = if top < 32 || groups.iter().any(|group| !group.is_even) { 2 } else { 0 };
    for _ in 0..rounds {
        let sums = from_fn(|g| groups[g].moments(ladder(units, pairs[g])));
        if let Some(better) = least_squares(&groups, &sums, &pairs) {
            units = put(better);
            pairs = choose(units);
        }
    }
    from_fn(|g| (pairs[g].0 as u8, pairs[g].1 as u8, groups[g].levels(ladder(units, pairs[g]))))
}

/// The block's scale and minimum that best suit its groups' whole numbers and levels, if those settle them.
fn least_squares<const N: usize, const GROUPS: usize>(
    groups: &[Group<N>; GROUPS],
    sums: &[Moments; GROUPS],
    pairs: &[(i8, i8); GROUPS],
) -> Option<[f32; 2]> {
    let mut totals = [0f64; 5];
    for ((group, sums), &(a, b)) in groups.iter().zip(sums).zip(pairs) {
        let (a, b) = (f32::from(a), f32::from(b));
        let terms = [a * a * sums.square, a * b * sums.level, b * b * group.total, a * sums.product, b * group.moment];
        totals = from_fn(|i| totals[i] + f64::from(group.weight) * f64::from(terms[i]));
    }
    let [aa, ab, bb, ax, bx] = totals;
    let determinant = aa * bb - ab * ab;
    let units = [ax * bb - ab * bx, ab * ax - aa * bx].map(|unit| (unit / determinant) as f32);
    (determinant > 1e-3 * aa * bb && units.iter().all(|unit| (0.0..=65504.0).contains(unit))).then_some(units)
}

/// Likewise for a block with one scale, under which each group has a whole number in `range`.
pub(crate) fn under_scale<const N: usize, const GROUPS: usize, L: Levels>(
    groups: [Group<N, L>; GROUPS],
    fit: impl Fn(&Group<N, L>) -> Ladder,
    range: RangeInclusive<i8>,
    half: &mut [u8],
) -> [(i8, [f32; N]); GROUPS] {
    let ideal = groups.each_ref().map(|group| fit(group).step);
    let scale = put_half(half, peak(&ideal) / f32::from(*range.start()));
    let ladder = |small: i8| Ladder { step: scale * f32::from(small), base: 0.0 };
    from_fn(|g| {
        let small = groups[g].best(near(ideal[g], scale, range.clone()), ladder);
        (small, groups[g].levels(ladder(small)))
    })
}

fn least<T: Default>(scored: impl Iterator<Item = (f32, T)>) -> T {
    scored.fold((f32::INFINITY, T::default()), |best, next| if next.0 < best.0 { next } else { best }).1
}

/// The whole number nearest to `value ÷ unit`, and its two neighbours, as far as they are in range.
fn near(value: f32, unit: f32, range: RangeInclusive<i8>) -> impl Iterator<Item = i8> + Clone {
    let nearest = ((value * inverse(unit)).round() as i8).clamp(*range.start(), *range.end());
    [0, -1, 1].into_iter().filter_map(move |off| nearest.checked_add(off).filter(|whole| range.contains(whole)))
}
