//! Resizing that gives Pillow's bytes: a pass along each axis in fixed point, with 8 bits after each.

use std::f64::consts::PI;

use crate::pixels::{Bitmap, Rgb, Rows};
use crate::size::Size;

/// The fraction of a weight. With 8 bits of sample, it leaves an `i32` a sign and room to overshoot.
const FRACTION_BITS: u32 = 22;
const ONE: i32 = 1 << FRACTION_BITS;

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    /// Keys' cubic with a = -0.5.
    Bicubic,
    /// A sinc in a window of three lobes.
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, offset: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        let x = offset.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// One output position, as a weighted sum of the input positions from `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// The taps of each position of an axis whose length goes from `from` to `to`.
fn axis_taps(filter: Filter, from: usize, to: usize) -> Vec<Taps> {
    if from == to {
        return (0..to).map(|first| Taps { first, weights: vec![ONE] }).collect();
    }
    let scale = from as f64 / to as f64;
    // A shrinking filter is widened to cover every input.
    let widening = scale.max(1.0);
    let radius = filter.radius() * widening;
    let step = 1.0 / widening;
    let taps = |position: usize| {
        let center = (position as f64 + 0.5) * scale;
        let first = (center - radius + 0.5) as usize;
        let end = ((center + radius + 0.5) as usize).min(from);
        let exact: Vec<f64> = (first..end).map(|input| filter.at((input as f64 - center + 0.5) * step)).collect();
        let total: f64 = exact.iter().sum();
        Taps { first, weights: exact.iter().map(|weight| (weight / total * f64::from(ONE)).round() as i32).collect() }
    };
    (0..to).map(taps).collect()
}

fn to_byte(sum: i32) -> u8 {
    ((sum + ONE / 2) >> FRACTION_BITS).clamp(0, 255) as u8
}

fn resize_row(row: &[Rgb], across: &[Taps], out: &mut [Rgb]) {
    for (pixel, taps) in out.iter_mut().zip(across) {
        let mut sums = [0; 3];
        for (input, weight) in row[taps.first..].iter().zip(&taps.weights) {
            for channel in 0..3 {
                sums[channel] += i32::from(input[channel]) * weight;
            }
        }
        *pixel = sums.map(to_byte);
    }
}

/// Changes the height of an image `width` wide. It reads each row once, and holds only those under the filter.
fn resize_height(
    width: usize,
    down: &[Taps],
    mut read_row: impl FnMut(usize, &mut [Rgb]),
    mut write_row: impl FnMut(usize, &[Rgb]),
) {
    let held_rows = down.iter().map(|taps| taps.weights.len()).max().unwrap_or(1);
    let mut ring = vec![[0; 3]; held_rows * width];
    let place = |y: usize| y % held_rows * width..(y % held_rows + 1) * width;
    let mut rows_read = 0;
    let mut sums = vec![0; 3 * width];
    let mut row = vec![[0; 3]; width];
    for (y, taps) in down.iter().enumerate() {
        while rows_read < taps.first + taps.weights.len() {
            read_row(rows_read, &mut ring[place(rows_read)]);
            rows_read += 1;
        }
        sums.fill(0);
        for (input, weight) in (taps.first..).zip(&taps.weights) {
            for (sum, &value) in sums.iter_mut().zip(ring[place(input)].as_flattened()) {
                *sum += i32::from(value) * weight;
            }
        }
        for (value, &sum) in row.as_flattened_mut().iter_mut().zip(&sums) {
            *value = to_byte(sum);
        }
        write_row(y, &row);
    }
}

pub(crate) fn resize(source: &impl Rows, size: Size, filter: Filter) -> Bitmap {
    let from = source.size();
    let across = axis_taps(filter, from.width, size.width);
    let down = axis_taps(filter, from.height, size.height);
    let mut pixels = vec![[0; 3]; size.width * size.height];
    let place = |y: usize| y * size.width..(y + 1) * size.width;
    // The order changes the rounding. Pillow 13 takes the width first, unless the height loses over twice as much.
    if from.height.saturating_sub(size.height) > 2 * from.width.saturating_sub(size.width) {
        let read = |y, out: &mut [Rgb]| source.read_row(y, out);
        resize_height(from.width, &down, read, |y, row| resize_row(row, &across, &mut pixels[place(y)]));
    } else {
        let mut row = vec![[0; 3]; from.width];
        let read = |y, out: &mut [Rgb]| {
            source.read_row(y, &mut row);
            resize_row(&row, &across, out);
        };
        resize_height(size.width, &down, read, |y, row| pixels[place(y)].copy_from_slice(row));
    }
    Bitmap { size, pixels }
}
